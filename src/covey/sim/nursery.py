"""Next episodes, prepared in bulk.

Running `reset` and `observe` on the few envs that finish in a step would cost as much in torch calls as the
step itself. So a second world holds every env's next episode, ready to be copied in. It is refilled, all at
once, when an env needs one that is not there. An episode's start depends only on the scenario's attributes
and on what outlasts an episode (seed, counters, masses, sizes, gravity), so a change in either forces a refill.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.core import nested
from covey.core.step import Step
from covey.sim.actuators import note_positions
from covey.sim.engine import Engine
from covey.sim.hooks import Hooks
from covey.sim.kernels import tensors
from covey.sim.kernels.launch import Launch
from covey.sim.storage import LASTING
from covey.sim.world import World

_PLAIN = {bool, int, float, str, type(None)}


def start_episodes(world: World, hooks: Hooks) -> None:
    """Move every env of `world` on to its next episode."""
    engine = world._engine
    engine.storage.clear()
    engine.fields["episode"].add_(1)
    if engine.tape:
        engine.tape.pull(lasting=False)
    hooks.call("reset", world)
    world.settle_joints()
    engine.inspect()
    note_positions(world)


class Nursery:
    def __init__(self, world: World, spare: World, hooks: Hooks, see: Callable[[World], Step]) -> None:
        self._engine = engine = world._engine
        self._spare = spare
        self._hooks = hooks
        self._see = see
        self._basis = engine.buffer.clone()  # the live world at the last refill
        self._attributes: list[Any] = []  # likewise
        self._first: Step | None = None
        lasting = engine.storage.spans(LASTING)
        self._compare = engine.bare_launch(tensors.compare_envs, lasting, engine.buffer, self._basis, engine.flags)

    def deliver(self, where: Tensor, *, afresh: bool) -> Step:
        """Start the next episode in the envs `where`. The step that comes back is valid only there."""
        attributes = _attributes(self._hooks.scenario)
        tape, spare_tape = self._engine.tape, self._spare._engine.tape
        if tape:
            tape.push()
        self._compare(where)
        stale = self._engine.take_flags()[0] or attributes != self._attributes
        if self._first is None or stale or afresh:
            self._first = None
            self._spare._engine.buffer.copy_(self._engine.buffer)
            if tape and spare_tape:
                spare_tape.inherit(tape)
            start_episodes(self._spare, self._hooks)
            self._first = self._see(self._spare)
            self._basis.copy_(self._engine.buffer)
            self._attributes = attributes
            self._kept = dict(vars(self._hooks.scenario))  # So that no new value can take an old one's id.
        self._engine.copy_envs(where, self._spare._engine.buffer, self._engine.buffer)
        first = self._first
        if tape and spare_tape:
            tape.adopt(where, spare_tape)
            tape.renew()
            self._first = None
        return first

    def merge(self, where: Tensor, new: Tensor, old: Tensor) -> Tensor:
        """`new` in the envs `where`, and `old` in the others: like torch.where, at the speed of a copy."""
        if new.shape != old.shape or new.dtype != old.dtype:
            raise ValueError(
                f"{type(self._hooks.scenario).__name__} gave {old.dtype} {list(old.shape)} during an episode, "
                f"but {new.dtype} {list(new.shape)} at its start: they must be alike"
            )
        if self._engine.tape or old.device != self._engine.device:
            return nested.select(where, new, old)
        old = old.contiguous()
        merged = torch.empty_like(old)
        self._engine.prepared(_selector, old.nbytes)(where, new.contiguous(), old, merged)
        return merged


def _selector(engine: Engine, _size: int) -> Launch:
    return engine.bare_launch(tensors.select_rows)


def _attributes(scenario: object) -> list[Any]:
    """Something that compares equal for as long as the scenario's attributes stay as they are."""
    slots = [getattr(scenario, name, None) for name in getattr(type(scenario), "__slots__", ())]
    return [v if type(v) in _PLAIN else _mark(v) for v in (*vars(scenario).values(), *slots)]


def _mark(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return [_mark(item) for item in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Tensor) and not value.is_inference():
        return id(value), value._version
    return value if type(value) in _PLAIN else id(value)
