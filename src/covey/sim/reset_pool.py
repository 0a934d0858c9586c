"""Next episodes, prepared in bulk, for a scenario whose restart is not compiled.

Running `reset` and `observe` on the few envs that finish in a step would cost as much in torch calls as the
step itself. So a second world holds every env's next episode, ready to be copied in. It is refilled, all at
once, when an env needs one that is not there. An episode's start depends only on the scenario's attributes
and globals, and on what outlasts an episode (seed, counters, masses, sizes, gravity). A change forces a refill.
"""

import functools
import inspect
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.compiler.purity import is_pure, is_transparent, nested_codes
from covey.core import nested
from covey.sim.engine import Engine
from covey.sim.kernels import tensors
from covey.sim.kernels.launch import Launch
from covey.sim.scenario import Scenario
from covey.sim.stages import Stage, Values, run_eagerly
from covey.sim.storage import LASTING
from covey.sim.world import World

_PLAIN = {bool, int, float, str, type(None)}


class ResetPool:
    def __init__(self, world: World, spare: World, scenario: object, stages: Sequence[Stage]) -> None:
        """The `stages` start the next episode in every env, and look at it."""
        self._engine = engine = world._engine
        self._spare, self._scenario, self._stages = spare, scenario, stages
        self._named = _named_by(scenario)
        self._basis = engine.buffer.clone()  # the live world at the last refill
        self._attributes: list[Any] = []  # likewise
        self._first: Values | None = None
        lasting = engine.storage.spans(LASTING)
        self._compare = engine.bare_launch(tensors.compare_envs, lasting, engine.buffer, self._basis, engine.flags)

    def deliver(self, where: Tensor, *, afresh: bool) -> Values:
        """Start the next episode in the envs `where`. What the stages gave is valid only there."""
        engine, spare, seen = self._engine, self._spare._engine, dict[int, Any]()
        attributes = _mark([self._scenario, *(namespace.get(name) for namespace, name in self._named)], seen)
        engine.flush()
        self._compare(where)
        stale = engine.take_fault() or attributes != self._attributes
        if self._first is None or stale or afresh:
            self._first = None
            spare.copy_from(engine)
            self._first = run_eagerly(self._stages, self._spare, {})
            self._basis.copy_(engine.buffer)
            self._attributes = attributes
            self._kept = seen  # So that no new value can take an old one's id.
        engine.adopt(where, spare)
        first = self._first
        self._first = None if engine.differentiable else first  # A history can be handed over only once.
        return first


def merged(engine: Engine, where: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`new` in the envs `where`, and `old` in the others: like torch.where, at the speed of a copy."""
    if engine.keeps_to_torch or old.device != engine.device:
        return nested.select(where, new, old)
    old = old.contiguous()
    result = torch.empty_like(old)
    engine.prepared(_selector, old.nbytes)(where, new.contiguous(), old, result)
    return result


def _selector(engine: Engine, _size: int) -> Launch:
    return engine.bare_launch(tensors.select_rows)


def _named_by(scenario: object) -> list[tuple[Any, str]]:
    """The attributes of its classes, and the globals that their methods mention, each as a namespace and a name."""
    found: dict[tuple[int, str], tuple[Any, str]] = {}
    for kind in filter(_is_users, type(scenario).__mro__):
        for name, member in vars(kind).items():
            if inspect.isfunction(function := getattr(member, "__func__", member)):
                mentioned = {each for code in nested_codes(function.__code__) for each in code.co_names}
                shared = function.__globals__
                found |= {(id(shared), each): (shared, each) for each in sorted(mentioned & shared.keys())}
            elif not name.startswith("__"):
                found[id(kind), name] = vars(kind), name
    return list(found.values())


def _mark(value: Any, seen: dict[int, Any]) -> Any:
    """Something that compares equal for as long as `value` stays as it is, and what is `seen` is kept."""
    if type(value) in _PLAIN or isinstance(value, np.ndarray):
        return value.tobytes() if isinstance(value, np.ndarray) else value
    if id(value) in seen:
        return id(value)
    seen[id(value)] = value
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    if isinstance(value, dict):
        return [(key, _mark(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_mark(item, seen) for item in value]
    kind: type = type(value)
    if not isinstance(value, torch.nn.Module) and (isinstance(value, type) or not _is_users(kind)):
        return id(value)
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return id(value), [_mark(item, seen) for item in (*getattr(value, "__dict__", {}).values(), *slots)]


@functools.lru_cache(maxsize=256)
def _is_users(kind: type) -> bool:
    return kind is SimpleNamespace or (not is_pure(kind) and (is_transparent(kind) or issubclass(kind, Scenario)))
