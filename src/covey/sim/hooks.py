"""Calling a scenario's hooks, and turning what they return into the contract's shapes or a clear error."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.numbers import is_number
from covey.core import spaces
from covey.core.picture import Canvas
from covey.core.step import Group, heads_of
from covey.sim.bodies import describe
from covey.sim.live_options import as_float
from covey.sim.rewards import Reward, Terms, is_shared
from covey.sim.scenario import Scenario
from covey.sim.world import World
from covey.util import nested
from covey.util.nested import Nested
from covey.util.tracing import is_tracing

_REQUIRED = ("build", "reset", "observe", "reward")
_NUMBER = int | float
_TERM_TYPES = (torch.float32, torch.bool)
_WRITERS = ("reset", "control", "before_step", "advance", "after_step")
_HOOKS = [name for name, member in vars(Scenario).items() if callable(member)]

Pausing: TypeAlias = Callable[[], AbstractContextManager[Any]]
"""It gives a context for work that no tracer is to see."""


class Hooks:
    """Nothing that these methods return shares memory with the world."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self._owner = type(scenario).__name__
        self._defined = {hook for hook in _HOOKS if getattr(type(scenario), hook) is not getattr(Scenario, hook)}
        for hook in _REQUIRED:
            if hook not in self._defined:
                raise ValueError(f"{self._owner} must define {hook}(self, world)")
        self._masked: dict[str, bool] = {}
        self._sizes: dict[str, int] = {}
        self._shapes: dict[str, Nested] = {}
        self._groups: dict[str, Group] = {}
        self.fault: str | None = None
        """A write by a hook that may only read, which the rehearsal has seen."""

    def try_all(
        self, world: World, action_spaces: Mapping[str, spaces.Space], begin: Callable[[Any], object], paused: Pausing
    ) -> dict[str, Group]:
        """Learn the groups' spaces from what the hooks return, and try every hook. `begin` tries the step hooks."""
        for name, obs in self.first_observe(world, action_spaces).items():
            with paused():
                space = self._observation_space(world, name, spaces.space_of(obs, 2))
                self._groups[name] = Group(name, self._sizes[name], space, action_spaces[name])
        self.masks(world)
        self.turns(world)
        begin({name: _example(space, world, self._sizes[name]) for name, space in action_spaces.items()})
        self.rewards(world)
        self.flags("terminated", world)
        self.flags("success", world)
        self.info(world)
        return self._groups

    def first_observe(self, world: World, groups: Iterable[str]) -> dict[str, Nested]:
        self._sizes = {name: len(world[name]) for name in groups}
        return self.observe(world)

    def defines(self, hook: str) -> bool:
        return hook in self._defined

    def call(self, hook: str, world: World) -> Any:
        if hook not in self._defined:
            return None
        function, engine = getattr(self.scenario, hook), world._engine
        if hook in _WRITERS:
            self._run(hook, function, world)
            return None
        marks = engine.writes()
        before = engine.copy_of_fields() if engine.rehearsing and not is_tracing() else None
        result = self._run(hook, function, world)
        field = None if before is None else engine.changed_since(before)
        if field or marks != engine.writes():
            part = f"'s {field}" if field else ""
            fault = (
                f"{self._owner}.{hook} changes the world{part}: do that in before_step or after_step. "
                "The world's tensors are live views, so clone() one before you change it in place"
            )
            if before is None:
                raise ValueError(fault)
            self.fault = self.fault or fault
        return result

    def with_actions(self, hook: str, world: World, actions: Mapping[str, Nested]) -> Any:
        """A lone group's actions are given bare."""
        given = next(iter(actions.values())) if len(actions) == 1 else dict(actions)
        return self._run(hook, getattr(self.scenario, hook), world, given)

    def control(self, world: World, actions: Mapping[str, Nested]) -> Mapping[str, Any]:
        """The inputs of those groups for which the hook gives any."""
        if "control" not in self._defined:
            return {}
        inputs = self.with_actions("control", world, nested.apply(torch.clone, dict(actions)))
        if isinstance(inputs, dict) and inputs.keys() <= actions.keys():
            return inputs
        return self._by_group("control", inputs)

    def draw(self, world: World, canvas: Canvas) -> None:
        self._run("draw", self.scenario.draw, world, canvas)

    def heuristic(self, world: World) -> Mapping[str, Nested]:
        return self._by_group("heuristic", self.call("heuristic", world))

    def script(self, team: str, script: Callable[[World], Any], world: World) -> Any:
        return self._run(f"script of {team}", script, world)

    def observe(self, world: World) -> dict[str, Nested]:
        seen = {}
        for group, given in self._by_group("observe", self.call("observe", world)).items():
            seen[group] = obs = self._tensors("observe", given, world, (world.num_envs, self._sizes[group]))
            shapes = nested.apply(lambda part: [*part.shape[2:]], obs)
            if self._shapes.setdefault(group, shapes) != shapes:
                raise ValueError(
                    f"{self._owner}.observe gave each of {group!r} {self._shapes[group]}, and now {shapes}"
                )
        return seen

    def state(self, world: World) -> Nested:
        state = self.call("state", world)
        return None if state is None else self._tensors("state", state, world, (world.num_envs,))

    def info(self, world: World) -> dict[str, Any]:
        if (info := self.call("info", world)) is None:
            return {}
        if not isinstance(info, Mapping):
            raise ValueError(f"{self._owner}.info must return a dict, got {describe(info)}")
        return {key: self._tensors("info", value, world, (world.num_envs,)) for key, value in info.items()}

    def masks(self, world: World) -> dict[str, Nested]:
        if "action_mask" not in self._defined:
            return dict.fromkeys(self._groups)
        masks, result = self.call("action_mask", world), {}
        if is_tracing() and any(getattr(part, "dtype", None) != torch.bool for part in nested.tensors(masks)):
            raise Untraceable("its masks are not bool tensors, so each has to be checked")
        given = dict.fromkeys(self._groups) if masks is None else self._by_group("action_mask", masks)
        for name, mask in given.items():
            batch, label = (world.num_envs, self._sizes[name]), f"{self._owner}.action_mask for {name!r}"
            mask = heads_of(self._groups[name]).conform_mask(mask, batch, world.device, label)
            if self._masked.setdefault(name, mask is not None) != (mask is not None):
                raise ValueError(f"{label} must always be a mask or always None. To allow everything, give all true")
            result[name] = nested.apply(world._engine.unshared, mask)
        return result

    def turns(self, world: World) -> dict[str, Tensor]:
        """Bool ``[env, agent]`` for each group, whether its agents are alive or not; nothing without the hook."""
        if "acting" not in self._defined:
            return {}
        turns = dict(self._by_group("acting", self.call("acting", world)))
        for name, turn in turns.items():
            shape = (world.num_envs, self._sizes[name])
            if not isinstance(turn, Tensor) or (turn.shape, turn.dtype, turn.device) != (
                shape,
                torch.bool,
                world.device,
            ):
                raise ValueError(
                    f"{self._owner}.acting must give {name!r} a bool tensor [env, agent] = {list(shape)} on "
                    f"{world.device}, got {describe(turn)}"
                )
        return turns

    def rewards(self, world: World) -> dict[str, Reward]:
        result = {}
        for group, value in self._by_group("reward", self.call("reward", world)).items():
            shape = (world.num_envs, self._sizes[group])
            named = isinstance(value, dict) and len(value) > 0
            given = value if named else {"": value}
            terms = {name: self._term(name, term, world, shape) for name, term in given.items()}
            shared = all(is_shared(term) for _, term in terms.values())
            first, *rest = Terms(terms, shape).values()
            total = sum(rest, first) if rest else first.clone(memory_format=torch.contiguous_format)
            result[group] = total.contiguous(), terms if named else {}, shared
        return result

    def flags(self, hook: str, world: World) -> Tensor | None:
        """What `terminated` or `success` returns: bool ``[env]``, or None."""
        if (value := self.call(hook, world)) is None:
            return None
        fits = isinstance(value, Tensor) and value.shape in ((world.num_envs,), (world.num_envs, 1))
        if fits and value.dtype == torch.bool and value.device == world.device:
            return world._engine.unshared(value if value.ndim == 1 else value[:, 0]).contiguous()
        raise ValueError(
            f"{self._owner}.{hook} must return a bool tensor [env] = [{world.num_envs}] on {world.device}, "
            f"got {describe(value)}"
        )

    def _run(self, hook: str, function: Callable[..., Any], world: World, *more: Any) -> Any:
        if hook in _WRITERS:
            world._engine.renew()
        world._hook, world._draws = hook, 0
        try:
            return function(world, *more)
        finally:  # The user's own draws, between steps, must not depend on which hook ran last.
            world._hook, world._draws = "", 0

    def _observation_space(self, world: World, group: str, widest: spaces.Space) -> spaces.Space:
        """The one that `build` declared, which may differ from the `widest` only in its bounds."""

        def form(space: spaces.Space) -> dict[nested.Path, Any]:
            return {path: (type(leaf), leaf.shape, leaf.dtype) for path, leaf in spaces.leaves(space)}

        agent = world._engine.plan.teams[group].agent
        if agent is None or (declared := agent.observation_space) is None:
            return widest
        if form(declared) != form(widest):
            raise ValueError(
                f"{self._owner}.observe gives {group!r} {widest}. Its observation_space may differ from that only "
                f"in the bounds, but is {declared}"
            )
        return declared

    def _by_group(self, hook: str, value: Any) -> Mapping[str, Any]:
        if isinstance(value, dict) and value.keys() == self._sizes.keys():
            return value
        if len(self._sizes) > 1:
            expected = f"a dict with the keys {list(self._sizes)}"
            raise ValueError(f"{self._owner}.{hook} must return {expected}, got {describe(value)}")
        return dict.fromkeys(self._sizes, value)

    def _tensors(self, hook: str, value: Any, world: World, batch: tuple[int, ...]) -> Nested:
        if isinstance(value, Tensor) and value.shape[: len(batch)] == batch and value.device == world.device:
            return world._engine.unshared(value.float() if value.dtype == torch.float64 else value)
        if isinstance(value, dict) and value:
            return {key: self._tensors(f"{hook}[{key!r}]", part, world, batch) for key, part in value.items()}
        if isinstance(value, tuple) and value:
            return tuple(self._tensors(f"{hook}[{i}]", part, world, batch) for i, part in enumerate(value))
        axes = ", ".join(["env", "agent"][: len(batch)])
        raise ValueError(
            f"{self._owner}.{hook} must give a tensor on {world.device} whose shape starts "
            f"[{axes}] = {list(batch)}, got {describe(value)}"
        )

    def _term(self, name: str, value: Any, world: World, shape: tuple[int, int]) -> tuple[float, Tensor]:
        weight = 1.0
        if type(value) is tuple and len(value) == 2 and isinstance(value[0], _NUMBER):
            weight, value = as_float(value[0]), value[1]
            if is_number(weight):
                weight, value = 1.0, weight * value.float()
        fits = isinstance(value, Tensor) and value.shape in (shape, shape[:1], (shape[0], 1))
        if not fits or value.device != world.device:
            raise ValueError(
                f"{self._owner}.reward{[name] if name else ''} must be a tensor on {world.device}, [env, agent] = "
                f"{list(shape)} or [env] for all agents alike, got {describe(value)}"
            )
        if value.dtype not in _TERM_TYPES:
            return weight, value.float().contiguous()
        return weight, world._engine.unshared(value).contiguous()


def _example(space: spaces.Space, world: World, agents: int) -> Nested:
    """Actions for a rehearsal."""
    batch, device = (world.num_envs, agents), world.device

    def make(_: nested.Path, leaf: Any) -> Tensor:
        if isinstance(leaf, Box):
            return torch.tensor(np.clip(0, leaf.low, leaf.high), dtype=torch.float32, device=device)
        return torch.tensor(np.zeros(leaf.shape) + getattr(leaf, "start", 0), dtype=torch.int64, device=device)

    return nested.apply(lambda one: one.expand(*batch, *one.shape).clone(), spaces.assemble(space, make))
