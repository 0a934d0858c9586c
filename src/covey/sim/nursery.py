"""Next episodes, prepared in bulk.

Running `reset` and `observe` on the few envs that finish in a step would cost as much in torch calls as the
step itself. So a second world holds every env's next episode, ready to be copied in. It is refilled, all at
once, when an env needs one that is not there. An episode's start depends only on the scenario's attributes
and on what outlasts an episode (seed, counters, masses, sizes), so a change in either forces a refill.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covey.core.step import Step
from covey.sim.engine import Engine
from covey.sim.hooks import Hooks
from covey.sim.kernels import episode
from covey.sim.kernels.launch import Launch
from covey.sim.world import World


def start_episodes(world: World, hooks: Hooks) -> None:
    """Move every env of `world` on to its next episode."""
    engine = world._engine
    episodic = engine.layout.episodic
    engine.rows[:, episodic] = engine.layout.blank[:, episodic]
    engine.fields["episode"].add_(1)
    hooks.call("reset", world)
    engine.begin_step()


class Nursery:
    def __init__(self, world: World, spare: World, hooks: Hooks, see: Callable[[World], Step]) -> None:
        self._engine = engine = world._engine
        self._spare = spare
        self._hooks = hooks
        self._see = see
        self._lasting = engine.rows[:, engine.layout.lasting]
        self._basis = self._lasting.clone()  # as it was at the last refill
        self._attributes: list[Any] = []  # likewise
        self._first: Step | None = None
        batch = (engine.num_envs, engine.device)
        self._compare = Launch(episode.compare_rows, *batch, self._lasting, self._basis, engine.flags)

    def deliver(self, where: Tensor, *, afresh: bool) -> Step:
        """Start the next episode in the envs `where`. The step that comes back is valid only there."""
        attributes = list(vars(self._hooks.scenario).values())
        self._compare(where)
        stale = self._engine.take_flags()[0] or not all(map(operator.is_, attributes, self._attributes))
        if self._first is None or stale or afresh:
            self._first = None
            self._spare._engine.rows[:, self._engine.layout.lasting] = self._lasting
            start_episodes(self._spare, self._hooks)
            self._first = self._see(self._spare)
            self._basis.copy_(self._lasting)
            self._attributes = attributes
        self._copy(where, self._spare._engine.rows, self._engine.rows)
        return self._first

    def merge(self, where: Tensor, new: Tensor, old: Tensor) -> Tensor:
        """`new` in the envs `where`, and `old` in the others: like torch.where, at the speed of a copy."""
        merged = old.clone(memory_format=torch.contiguous_format)
        self._copy(where, new.contiguous(), merged)
        return merged

    def _copy(self, where: Tensor, source: Tensor, target: Tensor) -> None:
        if source.shape != target.shape or source.dtype != target.dtype:
            raise ValueError(
                f"{type(self._hooks.scenario).__name__} gave {target.dtype} {list(target.shape)} during an "
                f"episode but {source.dtype} {list(source.shape)} at its start: they must be alike"
            )
        self._engine.prepared(_copier, target.nbytes)(where, source, target)


def _copier(engine: Engine, _size: int) -> Launch:
    return Launch(episode.copy_rows, engine.num_envs, engine.device)
