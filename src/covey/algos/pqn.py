"""Q-learning on rollouts, with no replay buffer and no target network."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from covey.algos.base import Algorithm, Networks, Terms
from covey.algos.dqn import QLearning
from covey.data import returns
from covey.data.batch import Batch
from covey.data.sequences import discounted_sums
from covey.nn.actors import Actor
from covey.nn.task import Task
from covey.util.options import Scheduled, inherit, option


@dataclass(frozen=True, kw_only=True)
class PQN(QLearning):
    """Parallelised Q-network (Gallici et al. 2024): Q(lambda) on rollouts, with layer norm and VDN's sum for a side.

    A side has a turn whenever any of its agents acts. Its value is the sum over those that do, and it learns from the
    mean reward of all.
    """

    name: ClassVar[str] = "pqn"
    joint: ClassVar[bool] = True

    lr: Scheduled = inherit(Algorithm, "lr", 3e-3)
    dueling: bool = inherit(QLearning, "dueling", True)
    layer_norm: bool = inherit(QLearning, "layer_norm", True)
    td_lambda: float = option(0.65, "the lambda of Q(lambda) returns; 0 for one-step targets", least=0, most=1)
    normalize_values: bool = option(True, "the network predicts returns divided by their running root mean square")
    epochs: int = option(2, "passes over each rollout", least=1)
    minibatch_size: int = option(256, "env steps per gradient step, each with all of its agents", least=1)
    sequence_length: int = option(32, "how many steps back the memory's gradient reaches", least=1)

    def actor(self, task: Task) -> Actor:
        return self._actor(task, scaled=self.normalize_values)

    def explore(self, nets: Networks, actor: Any, batch: Batch) -> dict[str, Any]:
        q, memory = actor.step(batch)
        action = actor.choose(q, batch, nets.generator, self._epsilon(nets))
        return {"action": action, "next_memory": memory, "highest_q": q.highest(batch.mask)}

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        """Adds the `target`, Peng and Williams's (1996) lambda return, and whether a side `plays` a turn that has one.

        Both are ``[time, env, side]``.
        """
        teams, scale = nets.teams, _scale(nets)
        reward, acting = batch.reward @ (teams / teams.sum(0)), _count(batch.acting, teams) > 0
        goes_on = _count(batch.next.alive & ~batch.done & ~batch.terminated, teams) > 0
        if self.normalize_values:  # From the rewards alone, since the first values are noise of any size.
            to_go = discounted_sums(reward, self.gamma * goes_on)
            for actor in nets.actors:
                actor.scale.returns.update(to_go, acting)
        value = _total(batch.highest_q, batch.acting, teams) * (_scale(nets) / scale)
        next_q = batch.end_values(functools.partial(self._highest_q, nets))
        advantage, plays = returns.advantages(
            value=value,
            reward=reward,
            acting=acting,
            ended=~goes_on,
            end_value=_value_when_truncated(next_q, batch, teams),
            last_value=_total(next_q[-1], batch.next.acting[-1], teams),
            last_acting=_count(batch.next.acting[-1], teams) > 0,
            gamma=self.gamma,
            gae_lambda=self.td_lambda,
        )
        return batch.replace(target=value + advantage, plays=plays, valid=batch.acting & (_count(plays, teams.T) > 0))

    def minibatches(self, nets: Networks, batch: Batch) -> Iterable[Batch]:
        for _ in range(self.epochs):
            yield from batch.minibatches(self.minibatch_size, nets.generator, sequence_length=self.sequence_length)

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        q, scale = _total(self._q(nets, batch), batch.acting, nets.teams), _scale(nets)
        return {"q_loss": (self._td_loss(q, batch.target) * batch.plays).sum(-1) / scale**2}

    def _value_of(self, nets: Networks, batch: Batch, q: Tensor) -> Tensor:
        return _total(q, batch.acting, nets.teams) @ nets.teams.T


def _scale(nets: Networks) -> Any:
    """It is the same for all the actors."""
    scale = nets.actors[0].scale
    return 1.0 if scale is None else scale().to(nets.teams.device)


def _value_when_truncated(next_q: Tensor, batch: Batch, teams: Tensor) -> Tensor:
    """``[time, env, side]``. Among turns, who would act next is unknown, so it is as many as now, and at least one."""
    cut = _count(batch.truncated, teams).clamp_min(1)
    acting = _count(batch.acting, teams).clamp_min(1).minimum(cut)
    share = (acting / cut).where(_count(batch.alive & ~batch.acting, teams) > 0, 1.0)
    return share * _total(next_q, batch.truncated, teams)


def _total(q: Tensor, counted: Tensor, teams: Tensor) -> Tensor:
    """``[..., side]``, from ``[..., agent]``."""
    return q.where(counted, 0.0) @ teams


def _count(flags: Tensor, teams: Tensor) -> Tensor:
    return flags.float() @ teams
