"""What a step, a restart and a look at the world consist of. Every back end runs these same stages."""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.core.step import Frame
from covey.sim.actuators import Actuators
from covey.sim.engine import Engine
from covey.sim.hooks import Hooks
from covey.sim.kernels import episode
from covey.sim.plan import Plan
from covey.sim.world import World
from covey.util.nested import Nested
from covey.util.tracing import is_tracing

Values: TypeAlias = dict[str, Any]
"""What stages are given and give, by name: nested tensors that lead with ``[env]``."""


class Stage(NamedTuple):
    name: str
    """That of the hook that it calls, if any."""
    run: Callable[..., Values | None]
    """A function of the world, and of the values that it `needs`."""
    needs: tuple[str, ...] = ()


def run_eagerly(stages: Sequence[Stage], world: World, values: Values) -> Values:
    """`values` gains what each gives."""
    for _, run, needs in stages:
        if given := run(world, *map(values.__getitem__, needs)):
            values |= given
    return values


def acting_in(values: Values) -> Mapping[str, Tensor]:
    """``[env, agent]`` by group. Without turns, these are the very tensors that say who is alive."""
    acting: Mapping[str, Tensor] = values.get("acting") or values["alive"]
    return acting


def frames_in(values: Values, groups: Iterable[str]) -> dict[str, Frame]:
    """What those groups see, with no reward or ending."""
    obs, masks, alive, acting = values["obs"], values.get("masks"), values["alive"], acting_in(values)
    frames = {name: Frame.start(obs[name], masks and masks[name], alive[name], acting[name]) for name in groups}
    for name, position in values.get("positions", {}).items():
        frames[name].position = position
    return frames


class Stages:
    def __init__(self, plan: Plan, hooks: Hooks, actuators: Actuators) -> None:
        self._plan, self._hooks, self._actuators = plan, hooks, actuators
        edges = itertools.accumulate((team.count for team in plan.groups.values()), initial=0)
        self._columns = dict(zip(plan.groups, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        self.locating = False
        """Whether the agents' positions go with their observations."""

    def move(self, *, physics: bool = True) -> list[Stage]:
        """From the checked "actions" to the world's next state."""
        advance = self._if_defined(Stage("advance", self._advance, ("inputs",)))
        passing = Stage("physics", self._simulate) if self._plan.embodied else Stage("counting", _count)
        return [
            Stage("control", self._control, ("actions",)),
            *self._if_defined(Stage("before_step", lambda world: self._hooks.call("before_step", world))),
            *(advance or [passing] * physics),
            *self._if_defined(Stage("after_step", lambda world: self._hooks.call("after_step", world))),
            *self._sensing(),
        ]

    def step(self, *, holding: bool, eager: Container[str]) -> list[Stage]:
        """If it is `holding`, the envs that have "finished" stay as they are. `eager` gains each stage that is."""

        def hold(world: World, finished: Tensor) -> Values:
            if is_tracing() and any(stage.name in eager for stage in move):
                raise Untraceable("it is compiled only together with all that moves the world")
            return {"release": world._engine.hold(finished)}

        move, release = self.move(), Stage("holding", lambda _, put_back: put_back(), ("release",))
        return [
            *([Stage("holding", hold, ("finished",)), *move, release] if holding else move),
            Stage("reward", lambda world: {"rewards": self._hooks.rewards(world)}),
            Stage("terminated", self._end_episodes),
            *self._observe(),
            *self._if_defined(Stage("info", lambda world: {"info": self._hooks.info(world)})),
            *self._if_defined(Stage("success", self._success, ("done",))),
            *self._state(),
        ]

    def look(self) -> list[Stage]:
        return [*self._sensing(), *self._observe(), Stage("note_alive", self._note_alive), *self._state()]

    def restart(self) -> list[Stage]:
        """Every env of the world moves on to its next episode."""
        return [Stage("reset", self._reset), *self.look()]

    def positions(self, world: World) -> Values:
        return {"positions": {name: world._engine.unshared(world[name].pos.detach()) for name in self._columns}}

    def _if_defined(self, *stages: Stage) -> list[Stage]:
        return [stage for stage in stages if self._hooks.defines(stage.name)]

    def _sensing(self) -> list[Stage]:
        return [Stage("sensing", _sense)] if any(team.held_sensors for team in self._plan.teams.values()) else []

    def _observe(self) -> list[Stage]:
        masks = Stage("action_mask", lambda world: {"masks": self._hooks.masks(world)})
        observe = Stage("observe", lambda world: {"obs": self._hooks.observe(world)})
        turns = Stage("acting", self._acting)
        return [observe, *self._if_defined(masks, turns), *[Stage("positions", self.positions)] * self.locating]

    def _acting(self, world: World) -> Values:
        return {"acting": {name: turn & world[name].active for name, turn in self._hooks.turns(world).items()}}

    def _state(self) -> list[Stage]:
        return self._if_defined(Stage("state", lambda world: {"state": self._hooks.state(world)}))

    def _control(self, world: World, actions: Mapping[str, Nested]) -> Values | None:
        inputs = self._actuators.apply(world, actions)
        return {"inputs": inputs} if self._hooks.defines("advance") else None

    def _advance(self, world: World, inputs: Mapping[str, Nested]) -> None:
        self._hooks.with_actions("advance", world, inputs)
        _count(world)

    def _simulate(self, world: World) -> None:
        world._engine.simulate()
        if self._plan.pins:  # A lock's torque is exponential, so it can overflow within an episode.
            world._engine.inspect(always=True)

    def _end_episodes(self, world: World) -> Values:
        finish, per_env, per_agent = world._engine.prepared(_finisher)
        over, done = self._hooks.flags("terminated", world), per_env()
        lives = per_agent(), per_agent(), per_agent(), per_agent()
        finish(per_env().zero_() if over is None else over, done, *lives)
        alive, terminated, truncated, joined = (
            {name: each if len(self._columns) == 1 else each[:, columns] for name, columns in self._columns.items()}
            for each in lives
        )
        return {"done": done, "alive": alive, "terminated": terminated, "truncated": truncated, "joined": joined}

    def _success(self, world: World, done: Tensor) -> Values:
        success = self._hooks.flags("success", world) if world._engine.some_done() else None
        return {"success": done if success is None else success & done}

    def _reset(self, world: World) -> None:
        world._engine.clear()
        world._engine.fields["episode"].add_(1)
        self._hooks.call("reset", world)
        world.settle_joints()
        world._engine.inspect()
        world._engine.note_positions()

    def _note_alive(self, world: World) -> Values:
        """The agents that are active now are the ones that will be asked to act."""
        world._engine.flush()
        world._engine.fields["alive"].copy_(world._engine.fields["active"])
        return {"alive": {name: world._engine.unshared(world[name].active) for name in self._columns}}


def _sense(world: World) -> None:
    """Bring the sensors that hold a reading up to date. Doing that twice in a step changes nothing."""
    world._engine.renew()
    for team in world._engine.plan.teams.values():
        for name, sensor in team.held_sensors.items():
            sensor._update(world[team.name], name)


def _count(world: World) -> None:
    """A step in which no physics runs."""
    world._engine.fields["steps"].add_(1)


def _finisher(engine: Engine) -> tuple[Callable[..., None], Callable[[], Tensor], Callable[[], Tensor]]:
    groups = engine.plan.groups
    launch = engine.launch(episode.finish, engine.model.groups(), engine.plan.max_steps, engine.flags)
    agents = sum(team.count for team in groups.values())
    return launch, engine.allocator((), torch.bool), engine.allocator((agents,), torch.bool)
