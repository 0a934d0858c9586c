"""Checking that what a scenario declared fits together."""

from collections.abc import Mapping

import torch

from covey.sim import safety
from covey.sim.controls import Controls, per_input
from covey.sim.dynamics import VelocityController
from covey.sim.model import DRIVES
from covey.sim.plan import AgentPlan, Plan, TeamPlan, as_names
from covey.util import options

_NAMING_TEAMS = ("sees", "blocked_by")
_FORCE_SETTINGS = ("max_force", "max_axis_force", "max_torque", "drag", "linear_friction", "angular_friction")


def check(plan: Plan) -> None:
    if not plan.groups:
        raise ValueError("the scenario has no agents: its build method must call world.add_agents(...)")
    if plan.pins and plan.substeps_given and plan.settings.substeps < 2:
        raise ValueError("joints are too stiff for one substep: call world.configure(substeps=...) with 2 or more")
    for team in plan.teams.values():
        parts = [*team.sensors.values(), team.agent and team.agent.radio]
        for names in (team.settings.collide, *(getattr(each, key, None) for each in parts for key in _NAMING_TEAMS)):
            for name in as_names(names) if isinstance(names, str | tuple) else ():
                plan.team(name)
        if team.agent and isinstance(model := team.agent.dynamics, VelocityController):
            limited = team.settings.max_force is not None or team.settings.max_axis_force is not None
            if not limited and model._overshoots(plan.settings.dt, plan.constants(team)["drag"]):
                raise ValueError(f"team {team.name!r}: {model} is unstable with dt={plan.settings.dt}: lower its gain")


def agent_memory(team: TeamPlan, agent: AgentPlan) -> dict[str, torch.Tensor]:
    """Check that an agent's parts fit together, and find what they remember."""
    dynamics, model = agent.dynamics, type(agent.dynamics).__name__
    ranges = options.read(f"{model}.ranges", dynamics.ranges, tuple[float, ...], above=0)
    if dynamics.drive not in DRIVES:
        raise options.unknown(f"{model}.drive", dynamics.drive, DRIVES)
    if dynamics.drive != "force" and not (team.settings.movable and team.settings.rotatable):
        raise ValueError(f"{model} sets the velocity and spin, so the team must be movable and rotatable")
    if dynamics.drive != "force" and any(getattr(team.settings, name) is not None for name in _FORCE_SETTINGS):
        raise ValueError(f"{model} sets the velocity, so it has no use for {', '.join(_FORCE_SETTINGS)}")
    unread = agent.script is not None or agent.action_space is not None
    if unread and agent.controls != Controls(noise=agent.controls.noise, delay=agent.controls.delay):
        raise ValueError("with a script or an action_space, only the noise and delay of Controls apply")
    if agent.script is not None and (not callable(agent.script) or agent.action_space is not None):
        raise ValueError("script must be a function of the world, and goes with no action_space")
    if not (ranges or agent.radio or agent.action_space is not None):
        raise ValueError(f"{model} has no inputs, so the team needs a radio or an action_space; or use add_bodies")
    for option in ("range", "low", "scale", "levels", "noise"):
        per_input(agent.controls, option, ranges)
    shapes = options.read(f"{model}.memory", dict(dynamics.memory), dict[str, tuple[int, ...]])
    for name in shapes:
        check_name("memory", name, {"message": None, "delayed": None})
    for name, sensor in team.held_sensors.items():
        check_name("memory", name, dict.fromkeys([*shapes, "message", "delayed", safety.MEMORY]))
        shapes[name] = sensor._held_shape()
    if agent.radio:
        shapes["message"] = (agent.radio.channels,)
    if agent.controls.delay:
        shapes["delayed"] = (agent.controls.delay, len(ranges))
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    return {f"{team.name}.{name}": zero.expand(team.count, *shape) for name, shape in shapes.items()}


def safety_memory(plan: Plan, team: TeamPlan) -> dict[str, torch.Tensor]:
    """Check that its filter fits the team, and find what that remembers. It needs the world's final `dt`."""
    if team.agent is None or team.agent.safety is None or not (count := safety.rule_of(plan, team).remembered):
        return {}
    return {f"{team.name}.{safety.MEMORY}": torch.zeros(team.count, count, 2, dtype=torch.float32, device="cpu")}


def check_name(kind: str, name: str, taken: Mapping[str, object]) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"a {kind}'s name must be letters, digits and underscores, got {name!r}")
    if name in taken:
        raise ValueError(f"there is already a {kind} called {name!r}")
