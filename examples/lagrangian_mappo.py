"""A loss that reads a reward term: Lagrangian MAPPO (Gu et al. 2023) keeps collisions under a budget.

    covey train navigation --algo examples/lagrangian_mappo.py:Lagrangian --steps 600000

Collisions are a cost, with a critic of its own. A multiplier weighs that cost against the reward: it rises while the
cost is over the budget, and falls while it is under. For a cost in an env's info, read batch.info["cost"].
"""

from dataclasses import dataclass

import torch

import covey


@dataclass(frozen=True, kw_only=True)
class Lagrangian(covey.MAPPO):
    """MAPPO under a constraint on the mean cost."""

    budget: float = covey.option(2e-4, "the mean cost that is allowed, for each agent and step", above=0)
    multiplier_lr: float = covey.option(0.2, "the multiplier's largest step, in reward per unit of cost", least=0)

    def build(self, nets):
        super().build(nets)
        nets.cost_critic = covey.nn.Critic(nets.task, hidden=self.hidden, central=True)
        nets.register_buffer("multiplier", torch.zeros(()))  # It is saved with the run.

    def prepare(self, nets, batch):  # [time, env, agent], without gradients
        cost = -batch.reward_terms["collision"]
        costs = batch.replace(reward=cost).with_advantages(nets.cost_critic, self.gamma, self.gae_lambda)
        rewards = batch.with_advantages(lambda rows: self.estimate(nets, rows)["value"], self.gamma, self.gae_lambda)

        mean = (cost * batch.valid).sum() / batch.valid.sum().clamp(min=1)
        nets.multiplier.add_(self.multiplier_lr * (mean / self.budget - 1).clamp(max=1)).clamp_(min=0)
        advantage = rewards.advantage - nets.multiplier * costs.advantage
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        return super().prepare(nets, batch).replace(advantage=advantage, cost_target=costs.value + costs.advantage)

    def loss(self, nets, batch):  # [row, agent]
        error = nets.cost_critic(batch) - batch.cost_target
        return super().loss(nets, batch) | {"cost_value_loss": 0.5 * error.square()}

    def diagnostics(self, nets, batch):
        return super().diagnostics(nets, batch) | {"multiplier": nets.multiplier}


if __name__ == "__main__":
    print(covey.evaluate(covey.train("navigation", Lagrangian, steps=600_000)))
