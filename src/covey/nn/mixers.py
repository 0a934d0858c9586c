"""Networks that mix the action values of a side's agents into one value."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from covey.core import spaces
from covey.data.batch import Batch, joined
from covey.nn.fusing import through
from covey.nn.layers import linear
from covey.nn.q_values import QValues
from covey.nn.task import Task
from covey.nn.team_encoder import TeamEncoder


class ChosenValues:
    """An action for every agent, and its value. An agent that is not alive has zeros throughout."""

    def __init__(self, batch: Batch, policies: Sequence[tuple[Task, QValues, Sequence[Tensor]]]) -> None:
        """Each of the batch's `parts` has its task, its action values, and the action."""
        self._batch, self._policies = batch, policies
        self.q = joined([values.of(action) for _, values, action in policies]).where(batch.alive, 0.0)
        """``[row, agent]``: the value of each agent's action."""

    def best(self) -> Tensor:
        """``[row, agent]``: the value of each agent's best legal action."""
        pairs = zip(self._policies, self._batch.parts, strict=True)
        return joined([q.highest(part.mask) for (_, q, _), part in pairs]).where(self._batch.alive, 0.0)

    def joint_action(self) -> Tensor:
        """``[row, feature]``: all the actions, one-hot and side by side."""
        features = [spaces.features(task.action_space, task.heads.join(action)) for task, _, action in self._policies]
        return joined(_of_the_living(features, self._batch))


class Mixer(nn.Module):
    """The base of a mixer that depends on the state. `forward(chosen, batch)` gives the value ``[row, side]``.

    `chosen.q` and `chosen.best()` are ``[row, agent]``: the values of the agents' actions, and of their best legal
    ones. `chosen.joint_action()` is ``[row, action_features]``, one-hot. All are 0 for an agent that is not alive.
    """

    def __init__(self, tasks: Sequence[Task], teams: Tensor) -> None:
        """Pass it `nets.tasks` and `nets.teams`."""
        super().__init__()
        self.encoders = nn.ModuleList(encoders := [TeamEncoder(task, task.critic_encoder) for task in tasks])
        self._encoders = encoders
        self.teams = teams
        """``[agent, side]``: 1 where the agent is on that side, so ``x @ teams`` is a sum for each."""
        seen = sum(t.agents * spaces.feature_count(e.space) for t, e in zip(tasks, encoders, strict=True))
        self.state_features = seen + tasks[0].state_features
        """The width of `state`."""
        self.action_features = sum(task.agents * spaces.feature_count(task.action_space) for task in tasks)
        """The width of the joint action."""

    def state(self, batch: Batch) -> Tensor:
        """``[row, state_features]``: what the living agents observe, after any `critic_encoder`; and `batch.state`."""
        pairs = zip(self._encoders, batch.parts, strict=True)
        seen = _of_the_living([spaces.features(encoder.space, encoder.forward(part)) for encoder, part in pairs], batch)
        return torch.cat(seen if batch.state is None else [*seen, batch.state], -1)


class VDNMixer(nn.Module):
    """Value decomposition (Sunehag et al. 2018): a side's value is the sum of its living agents'."""

    def __init__(self, teams: Tensor) -> None:
        super().__init__()
        self.teams = teams

    def forward(self, chosen: ChosenValues, batch: Batch) -> Tensor:
        return chosen.q @ self.teams


class QMixer(Mixer):
    """QMIX (Rashid et al. 2018): a network of the agents' values, whose weights are positive functions of the state.

    Each side has a hypernetwork of its own.
    """

    def __init__(self, tasks: Sequence[Task], teams: Tensor, units: int) -> None:
        super().__init__(tasks, teams)
        self._members = [column.nonzero().flatten().tolist() for column in teams.T]
        self._sizes = [[len(members) * units, units, units, 1] for members in self._members]
        self.hypers = nn.ModuleList()
        for sizes in self._sizes:
            hidden, last = linear(self.state_features, 4 * units), linear(4 * units, sum(sizes), 0.1)
            self.hypers.append(nn.Sequential(hidden, nn.ReLU(), last))
            for weights in last.bias.detach().split(sizes)[::2]:  # It starts close to a sum.
                weights.fill_(units**-0.5)

    def forward(self, chosen: ChosenValues, batch: Batch) -> Tensor:
        state, q, totals = self.state(batch), chosen.q, []
        for hyper, members, sizes in zip(self.hypers, self._members, self._sizes, strict=True):
            w1, b1, w2, b2 = through(hyper, state).split(sizes, -1)
            own = q if len(members) == q.shape[1] else torch.stack([q[:, member] for member in members], 1)
            hidden = nn.functional.elu((own[..., None] * w1.abs().unflatten(1, (len(members), -1))).sum(1) + b1)
            totals.append((hidden * w2.abs()).sum(-1, keepdim=True) + b2)
        return joined(totals)


def _of_the_living(features: Sequence[Tensor], batch: Batch) -> list[Tensor]:
    """``[row, agent * feature]`` for each of the batch's `parts`, from ``[row, agent, feature]``."""
    return [(each * part.alive[..., None]).flatten(1) for each, part in zip(features, batch.parts, strict=True)]
