"""From actions to each team's command: decoding, `control`, scripts, safety, noise, delay and dynamics."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from covey.core.spaces import Space
from covey.sim import queries, safety
from covey.sim.bodies import Bodies, describe
from covey.sim.controls import ActionDecoder, per_input
from covey.sim.hooks import Hooks
from covey.sim.plan import AgentPlan, Plan
from covey.sim.world import World
from covey.util import nested
from covey.util.nested import Nested
from covey.util.tracing import is_tracing

_WIDTHS = {"force": (2, 3), "velocity": (2, 3), "wheels": (2,), "steering": (3,)}


class Actuators:
    def __init__(self, plan: Plan, hooks: Hooks, device: torch.device) -> None:
        self._hooks = hooks
        self._decoders: dict[str, ActionDecoder] = {}
        self.spaces: dict[str, Space] = {}
        self._driven: dict[str, AgentPlan] = {}
        for name, team in plan.teams.items():
            if (agent := team.agent) is None:
                continue
            if agent.action_space is not None:
                if not hooks.defines("control") and not hooks.defines("advance"):
                    raise ValueError(
                        f"team {name!r} has its own action_space, so the scenario needs control or advance"
                    )
                self.spaces[name] = agent.action_space
            elif agent.script is None:
                decoder = ActionDecoder(
                    agent.controls, agent.dynamics.ranges, agent.radio, plan.continuous_actions, device
                )
                self._decoders[name], self.spaces[name] = decoder, decoder.space
            if agent.dynamics.ranges and (agent.action_space is None or hooks.defines("control")):
                self._driven[name] = agent
        # If none of the user's code runs on the way, nothing can move a body or make a value that needs checking.
        self._trusted = not hooks.defines("control") and all(map(_is_plain, self._driven.values()))

    def apply(self, world: World, actions: Mapping[str, Nested]) -> dict[str, Nested]:
        """Begin a step. Returns each group's inputs, or its actions if nothing made inputs of them."""
        engine, given = world._engine, dict(actions)
        trusted = self._trusted and not any(name == "noise" for _, name in engine.plan.varied)
        unnoted = trusted and bool(self._driven)
        if not unnoted:
            engine.note_positions()
        turns = self._hooks.turns(world) if self._decoders or self._driven else {}
        for name, decode in self._decoders.items():
            given[name], message = decode(actions[name])
            if message is not None:
                speaks = engine.alive(name) & turns[name] if turns else engine.alive(name)
                world[name].memory["message"] = message * speaks[..., None]
        if not trusted:
            given |= self._hooks.control(world, given)
        for name, agent in self._driven.items():
            inputs = self._hooks.script(name, agent.script, world) if agent.script else given[name]
            if name in turns and isinstance(inputs, Tensor) and inputs.shape[:2] == turns[name].shape:
                inputs = given[name] = nested.select(turns[name], inputs, torch.zeros_like(inputs))
            if trusted:
                command = inputs
            else:
                inputs, command = _command(world[name], agent, inputs, world.dt)
                given |= {} if agent.script else {name: inputs}
            engine.command(name, command, noting=unnoted)
            unnoted = False
        return given


def _is_plain(agent: AgentPlan) -> bool:
    exact = not agent.controls.delay and agent.controls.noise == 0 and agent.script is None and agent.safety is None
    return exact and agent.dynamics._passes_inputs_on() and len(agent.dynamics.ranges) in _WIDTHS[agent.dynamics.drive]


def _command(me: Bodies, agent: AgentPlan, given: Any, dt: float) -> tuple[Tensor, Tensor]:
    """The inputs after the safety filter, noise and delay, and the command for them."""
    engine, controls, dynamics = me._engine, agent.controls, agent.dynamics
    source = "its script" if agent.script else "control"
    inputs: Tensor = _checked(given, me, (len(dynamics.ranges),), source)
    if agent.safety is not None:
        inputs = safety.filtered(me, inputs)
    if (varies := (me.name, "noise") in engine.plan.varied) or controls.noise != 0:
        declared = per_input(controls, "noise", dynamics.ranges)
        deviation = inputs.new_tensor(declared)
        if varies:  # The inputs keep their proportions.
            deviation = me.noise[..., None] * (deviation / float(declared.max()) if declared.any() else 1.0)
        inputs = inputs + deviation * queries.noise(engine, inputs, f"{me.name} acts")
    if controls.delay:
        queue = torch.cat([me.memory["delayed"], inputs[:, :, None]], 2)
        inputs, me.memory["delayed"] = queue[:, :, 0], queue[:, :, 1:]
        if (me.name, "delay") in engine.plan.varied:
            index = (controls.delay - me.delay.long()).clamp(0, controls.delay)
            inputs = queue.gather(2, index[..., None, None].expand(-1, -1, 1, queue.shape[-1]))[:, :, 0]
    command = dynamics.command(me, inputs, dt)
    names = [name for name in me.memory if name != "message" and name not in me._plan.sensors]
    for name in names if names and (is_tracing() or not me.active.all()) else ():  # One that comes back starts afresh.
        me.memory[name] = nested.select(me.active, me.memory[name], torch.zeros_like(me.memory[name]))
    if command is inputs and inputs.shape[-1] in _WIDTHS[dynamics.drive]:
        return inputs, command
    return inputs, _checked(command, me, _WIDTHS[dynamics.drive], f"{type(dynamics).__name__}.command")


def _checked(value: Any, me: Bodies, widths: tuple[int, ...], source: str) -> Tensor:
    shapes = [[me._engine.num_envs, len(me), width] for width in widths]
    if not isinstance(value, Tensor) or list(value.shape) not in shapes or value.device != me._engine.device:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"team {me.name!r}: {source} must give a tensor of shape {expected}, got {describe(value)}")
    suspect = is_tracing() or not math.isfinite(value.detach().sum())
    if suspect and me._engine.finds(bad := ~value.isfinite() & me.active[..., None]):
        env, agent, _ = bad.nonzero()[0].tolist()
        raise ValueError(f"env {env}, agent {me.name}_{agent}: {source} gave NaN or infinity")
    return value.float()
