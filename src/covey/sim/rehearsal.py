"""Trying a scenario's hooks on a few envs: this finds the spaces, and most mistakes, as the env is made.

An env that will be compiled has no use for Warp's kernels, which take far longer to build than its own. So its hooks
are tried dry: under a tracer, which lets no value be read, with every launch left out. If only a launch can tell
whether a reset's bodies fit, as on a map, the compiled restart is tried too, which the env will need anyway.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.tracing import Tracer
from covey.core import spaces
from covey.core.step import Group
from covey.sim.bodies import ASSIGNABLE
from covey.sim.engine import Engine
from covey.sim.hooks import Hooks, Pausing
from covey.sim.segment import TRIAL_ROWS, Segment
from covey.sim.stages import Stages, run_eagerly
from covey.sim.traced import TracedEngine
from covey.sim.world import World
from covey.util import nested


class FoundSpaces(NamedTuple):
    groups: dict[str, Group]
    state_space: spaces.Space | None
    seen_bytes: int
    """Of one env's observations and state."""


class _DryEngine(TracedEngine):
    surely_fits = True

    def launch(self, kernel: Any, *fixed: Any) -> Callable[..., None]:
        return lambda *_: None

    def vary(self, team: str, constant: str) -> None:
        self.plan.varied.add((team, constant))


def rehearse(
    world: World, hooks: Hooks, stages: Stages, actions: Mapping[str, spaces.Space], owners: Sequence[Any], *, dry: bool
) -> FoundSpaces:
    """`owners` have the user's code. Whatever fails `dry` is tried in `world`, where a mistake raises its own error."""
    engine, scenario = world._engine, hooks.scenario
    engine.rehearsing = True

    def reset(world: World) -> None:
        run_eagerly(stages.restart()[:1], world, {})

    def play(world: World, paused: Pausing = contextlib.nullcontext) -> FoundSpaces:
        move = functools.partial(run_eagerly, stages.move(physics=False), world)
        groups = hooks.try_all(world, actions, lambda given: move({"actions": given}), paused)
        state, obs = hooks.state(world), hooks.observe(world)
        with paused():
            state_space = None if state is None else spaces.space_of(state, 1)
            return FoundSpaces(groups, state_space, nested.size_in_bytes((obs, state)) // world.num_envs)

    def play_dry(tracer: Tracer) -> tuple[FoundSpaces, bool, Engine]:
        """The stand-in must outlive the guard, which would take Warp's finalisers for the user's code."""
        reset(world := World(stand_in := _DryEngine(engine, tracer)))
        reset_fits, stand_in.surely_fits = stand_in.surely_fits, True
        return play(world, tracer.paused), reset_fits, stand_in

    if dry:
        tracer = Tracer(TRIAL_ROWS, Guard((), through=owners, suspect=False, assignable=ASSIGNABLE), engine.device)
        everywhere = torch.ones(world.num_envs, dtype=torch.bool, device=engine.device)
        with contextlib.suppress(Untraceable):
            tried: tuple[FoundSpaces, bool, Engine] = tracer.run(play_dry)
            found, reset_fits, stand_in = tried
            if stand_in.surely_fits and not tracer.draws:  # Torch's generator must move on as it does for an eager env.
                engine.remodel()
                if reset_fits or Segment(stages.restart(), engine, {}, owners).run(where=everywhere):
                    return found
        engine.remodel()
    attributes = dict(vars(scenario))
    reset(world)
    found = play(world)
    for name, value in vars(scenario).items():
        if isinstance(value, Tensor) and value.shape[:1] == (world.num_envs,) and value is not attributes.get(name):
            raise ValueError(
                f"{type(scenario).__name__} keeps per-env values in self.{name}, where resets cannot "
                f"reach them. Call world.remember({name!r}, ...) in build, and use world.memory[{name!r}]"
            )
    return found
