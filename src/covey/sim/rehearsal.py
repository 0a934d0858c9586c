"""Trying a scenario's hooks on a few envs: this finds the spaces, and most mistakes, as the env is made.

An env that will be compiled has no use for Warp's kernels, which take far longer to build than its own. So its hooks
are tried dry: under a tracer, which lets no value be read, with every launch left out.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.tracing import Tracer
from covey.core import nested, spaces
from covey.core.step import Group
from covey.sim.bodies import ASSIGNABLE
from covey.sim.hooks import Aside, Hooks
from covey.sim.segment import TRIAL_ROWS
from covey.sim.stages import Stages, run_eagerly
from covey.sim.traced import TracedEngine
from covey.sim.world import World


class Findings(NamedTuple):
    groups: dict[str, Group]
    state_space: spaces.Space | None
    seen_bytes: int
    """Of one env's observations and state."""


class _Dry(TracedEngine):
    rehearsing = True

    def launch(self, kernel: Any, *fixed: Any) -> Callable[..., None]:
        return lambda *_: None

    def vary(self, team: str, constant: str) -> None:
        self.plan.varied.add((team, constant))


def rehearse(
    world: World,
    hooks: Hooks,
    stages: Stages,
    actions: Mapping[str, spaces.Space],
    owners: Sequence[Any],
    *,
    dry: bool,
) -> Findings:
    """`owners` have the user's code. Whatever fails `dry` is tried in `world`, where a mistake raises its own error."""
    engine, scenario = world._engine, hooks.scenario

    def play(world: World, aside: Aside = contextlib.nullcontext) -> Findings:
        run_eagerly(stages.restart()[:1], world, {})
        move = functools.partial(run_eagerly, stages.move(physics=False), world)
        groups = hooks.meet(world, actions, lambda given: move({"actions": given}), aside)
        state, obs = hooks.state(world), hooks.observe(world)
        with aside():
            state_space = None if state is None else spaces.space_of(state, 1)
            return Findings(groups, state_space, nested.size_in_bytes((obs, state)) // world.num_envs)

    if dry:
        tracer = Tracer(TRIAL_ROWS[0], Guard((), through=owners, suspect=False, assignable=ASSIGNABLE), engine.device)
        with contextlib.suppress(Untraceable):
            # The stand-in outlives the guard, which would take Warp's finalisers for the user's code.
            kept = tracer.run(lambda _: (play(stand_in := World(_Dry(engine, tracer)), tracer.paused), stand_in))
            found: Findings = kept[0]
            if not tracer.draws:  # Torch's generator must move on as it does for an eager env.
                return found
        engine.remodel()
    engine.rehearsing, attributes = True, dict(vars(scenario))
    found = play(world)
    for name, value in vars(scenario).items():
        if isinstance(value, Tensor) and value.shape[:1] == (world.num_envs,) and value is not attributes.get(name):
            raise ValueError(
                f"{type(scenario).__name__} keeps per-env values in self.{name}, where resets cannot "
                f"reach them. Call world.remember({name!r}, ...) in build, and use world.memory[{name!r}]"
            )
    return found
