"""A mixer of your own: QPLEX (Wang et al. 2021).

    covey train lbf/8x8-2p-2f-coop --algo examples/qplex.py:QPLEX --steps 1000000

Each agent's advantage gets a positive weight that depends on the joint action. So the agents' greedy actions are still
the best joint one, but unlike in QMIX, the value need not be monotonic in theirs.
"""

from dataclasses import dataclass

import torch
from torch import nn

import covey


def mlp(inputs, units, outputs):
    return nn.Sequential(
        nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, units), nn.ReLU(), nn.Linear(units, outputs)
    )


class DuplexDueling(covey.nn.Mixer):
    def __init__(self, nets, units, heads):
        super().__init__(nets.tasks, nets.teams)
        agents, self.heads = len(nets.teams), heads
        self.transform = mlp(self.state_features, units, 2 * agents)
        self.keys = mlp(self.state_features, units, heads * (1 + agents))
        self.action_gates = mlp(self.state_features + self.action_features, units, heads * agents)

    def forward(self, chosen, batch):
        """[row, side]"""
        state = self.state(batch)
        scale, bias = self.transform(state).chunk(2, -1)  # [row, agent]
        scale = (1 + scale).abs()  # It starts close to VDN's sum.
        advantage = (scale * (chosen.q - chosen.best())).detach()  # At most 0.

        keys = self.keys(state).unflatten(1, (self.heads, -1))  # [row, head, 1 + agent]
        gates = self.action_gates(torch.cat([state, chosen.joint_action()], -1)).unflatten(1, (self.heads, -1))
        importance = (keys[..., :1].abs() * keys[..., 1:].sigmoid() * gates.sigmoid()).sum(1)  # [row, agent]
        return (scale * chosen.q + bias * batch.alive + (importance - 1) * advantage) @ self.teams


@dataclass(frozen=True, kw_only=True)
class QPLEX(covey.QMIX):
    """QMIX with a duplex dueling mixer."""

    mixer_heads: int = covey.option(10, "attention heads for the advantages' weights", least=1)

    def mixer(self, nets):
        return DuplexDueling(nets, 4 * self.mixer_units, self.mixer_heads)


if __name__ == "__main__":
    print(covey.evaluate(covey.train("lbf/8x8-2p-2f-coop", QPLEX, steps=1_000_000)))
