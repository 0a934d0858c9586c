"""A scenario's limits and units, for `covey list` and the manual. They are read from what its `build` declares."""

import math
from collections.abc import Iterator

from covey.sim.blueprint import draw_up
from covey.sim.controls import per_input
from covey.sim.plan import Plan, TeamPlan
from covey.sim.scenario import Scenario


def limits_of(scenario: Scenario) -> Iterator[tuple[str, str]]:
    """What is limited, and how, with its usual actions. A `control` hook is taken to keep their meaning."""
    plan = draw_up(scenario.build, scenario.max_steps, scenario.continuous_actions, extensible=True)
    yield "episode", f"at most {plan.max_steps} steps" + f" of {plan.settings.dt:g} s" * bool(plan.embodied)
    if plan.embodied:
        bounds = {"x": plan.settings.x_bounds, "y": plan.settings.y_bounds}
        yield "bounds", ", ".join(f"{key} from {x[0]:g} to {x[1]:g} m" for key, x in bounds.items() if x) or "none"
    for name, team in plan.groups.items():
        yield from ((f"{name}: {what}", text) for what, text in _of_group(plan, team))


def _of_group(plan: Plan, team: TeamPlan) -> Iterator[tuple[str, str]]:
    agent, known = team.agent, plan.constants(team)
    assert agent is not None
    lows, ranges, scales = (per_input(agent.controls, key, agent.dynamics.ranges) for key in ("low", "range", "scale"))
    inputs = zip(agent.dynamics.inputs, lows, ranges, scales, strict=False)
    parts = [f"{name} from {low:g} to {most:g}, times {scale:g} {unit}" for (name, unit), low, most, scale in inputs]
    parts += [f"a message of {agent.radio.channels} numbers from 0 to 1"] if agent.radio else []
    yield "action", "; ".join(parts) if agent.action_space is None else str(agent.action_space)
    if agent.action_space is None and len(ranges):
        speed = ranges[0] * scales[0]
        if agent.dynamics.inputs[0][1] == "N":  # It is a force, which speeds the body up until the drag balances it.
            force = min(speed, known["max_force"], known["max_axis_force"])
            gain = plan.settings.dt * (force / team.mass.min().item() - known["linear_friction"])  # m/s in a step
            speed = gain / known["drag"] if known["drag"] else math.inf
        yield "top speed", f"{min(speed, known['max_speed'], known['max_axis_speed']):.2g} m/s along an axis, unloaded"
