"""A critic of your own: each agent's value attends to its living teammates.

    python examples/attention_critic.py

Given as `team_encoder` instead, the same module would let the actors attend to each other too.
"""

import torch

import covey


class Attention(torch.nn.Module):
    def __init__(self, space, width=32):
        super().__init__()
        self.embed = torch.nn.Linear(space.shape[0], width)
        self.project = torch.nn.Linear(width, 3 * width)

    def forward(self, obs, alive):
        """From [batch, agent, feature] and bool [batch, agent], to [batch, agent, 2 * width]."""
        own = self.embed(obs).relu()
        query, key, value = self.project(own).chunk(3, -1)
        scores = query @ key.mT / key.shape[-1] ** 0.5  # [batch, agent, other]
        weights = scores.masked_fill(~alive[:, None], -1e9).softmax(-1)
        return torch.cat([own, weights @ value], -1)


if __name__ == "__main__":
    print(covey.evaluate(covey.train("navigation", "mappo", critic_encoder=Attention)))
