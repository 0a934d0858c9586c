"""Networks that mix the action values of a team's agents into one value."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from covey.core import spaces
from covey.data.batch import Batch
from covey.nn.fusing import through
from covey.nn.layers import linear
from covey.nn.task import Task
from covey.nn.team_encoder import TeamEncoder


class VDNMixer(nn.Module):
    """Value decomposition (Sunehag et al. 2018): a team's value is the sum of its living agents'."""

    def forward(self, q: Tensor, batch: Batch, teams: Tensor) -> Tensor:
        """``[row, team]``, from ``[row, agent]``. `teams` is 1 where an ``[agent, team]`` belongs."""
        return (q * batch.alive) @ teams


class QMixer(nn.Module):
    """QMIX (Rashid et al. 2018): a network of the agents' values, whose weights are positive functions of the state.

    That state is what every living agent observes, and `Batch.state`. Each team has a hypernetwork of its own.
    """

    def __init__(self, tasks: Sequence[Task], teams: Tensor, units: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders := [TeamEncoder(task, task.critic_encoder) for task in tasks])
        self._encoders = encoders
        features = tasks[0].state_features
        features += sum(t.agents * spaces.feature_count(e.space) for t, e in zip(tasks, encoders, strict=True))
        self._members = [column.nonzero().flatten().tolist() for column in teams.T]
        self._sizes = [[len(members) * units, units, units, 1] for members in self._members]
        self.hypers = nn.ModuleList()
        for sizes in self._sizes:
            hidden, last = linear(features, 4 * units), linear(4 * units, sum(sizes), 0.1)
            self.hypers.append(nn.Sequential(hidden, nn.ReLU(), last))
            for weights in last.bias.detach().split(sizes)[::2]:  # It starts close to a sum.
                weights.fill_(units**-0.5)

    def forward(self, q: Tensor, batch: Batch, teams: Tensor) -> Tensor:
        """As `VDNMixer.forward`."""
        seen = [
            (spaces.features(encoder.space, encoder.forward(part)) * part.alive[..., None]).flatten(1)
            for encoder, part in zip(self._encoders, batch.parts, strict=True)
        ]
        state, q, totals = torch.cat(seen if batch.state is None else [*seen, batch.state], -1), q * batch.alive, []
        for hyper, members, sizes in zip(self.hypers, self._members, self._sizes, strict=True):
            w1, b1, w2, b2 = through(hyper, state).split(sizes, -1)
            own = q if len(members) == q.shape[1] else torch.stack([q[:, member] for member in members], 1)
            hidden = nn.functional.elu((own[..., None] * w1.abs().unflatten(1, (len(members), -1))).sum(1) + b1)
            totals.append((hidden * w2.abs()).sum(-1, keepdim=True) + b2)
        return totals[0] if len(totals) == 1 else torch.cat(totals, -1)
