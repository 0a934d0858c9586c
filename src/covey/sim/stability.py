"""How many substeps a world's springs need. docs/physics.md has the rule."""

import itertools
import math
import warnings
from dataclasses import replace

import numpy as np

from covey.sim.model import can_collide
from covey.sim.plan import Plan, TeamPlan
from covey.sim.shapes import inertia_of

# rad of the quickest oscillation in a substep. Two bodies diverge at 2, and a packed crowd from about 1.8.
_STABLE, _CHOSEN = 1.7, 1.0
_MOST_CHOSEN = 1000


def choose_substeps(plan: Plan) -> None:
    """Unless the scenario has set them. A world that is stable with one keeps that."""
    if plan.substeps_given:
        return
    phase, cause = _phase(plan, np.concatenate([team.mass.numpy(force=True) for team in plan.teams.values()]))
    if phase > _MOST_CHOSEN * _CHOSEN:
        raise ValueError(f"{cause} would need {phase / _CHOSEN:,.0f} substeps. Lower the stiffness, or set substeps")
    if phase > _STABLE or plan.pins:
        plan.settings = replace(plan.settings, substeps=max(math.ceil(phase / _CHOSEN), 2))


class StabilityWatch:
    """For masses that call for more substeps than the world has.

    If covey chose that number, they are refused. If the scenario did, it is warned whenever the need has grown.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._asked = plan, 0
        self._lightest = np.full(plan.num_bodies, math.inf)

    def check(self, lightest: np.ndarray) -> None:
        """kg, ``[body]``: the least mass that each has in any env."""
        if not (lightest < self._lightest).any() or not (lightest > 0).all():  # The engine refuses the latter.
            return
        (phase, cause), substeps = _phase(self._plan, lightest), self._plan.settings.substeps
        unstable, enough = phase > _STABLE * substeps, math.ceil(phase / _CHOSEN)
        if unstable and not self._plan.substeps_given:
            raise ValueError(
                f"substeps={substeps} was chosen for the masses that build declared. With the lighter ones that are "
                f"set now, {cause} would gain energy and may explode. Call world.configure(substeps={enough}) in "
                "build, or declare the least mass there"
            )
        self._lightest = lightest
        if unstable and enough > self._asked:
            self._asked = enough
            warnings.warn(
                f"with substeps={substeps}, {cause} will gain energy and may explode. "
                f"world.configure(substeps={enough}) would do",
                stacklevel=1,
            )


def _phase(plan: Plan, mass: np.ndarray) -> tuple[float, str]:
    """rad: how far the quickest spring oscillates in a whole step; and which that is. `mass` is kg, ``[body]``."""
    settings, owners, masses = plan.settings, plan.owners, list[float](mass.tolist())

    def give(body: int) -> float:
        """1/kg. A driven body limits its own response."""
        return _is_pushed(owners[body]) * owners[body].settings.movable / masses[body]

    def turn(body: int) -> float:
        """1/(kg m^2)"""
        team = owners[body]
        if not (_is_pushed(team) and team.settings.rotatable):
            return 0.0
        return 1 / (masses[body] * inertia_of(team.shapes[(body - team.bodies.start) % len(team.shapes)]))

    def lightest(team: TeamPlan) -> list[int]:
        return [team.bodies.start + i for i in mass[team.bodies].argsort()[:2].tolist()]

    rates = [(0.0, "")]  # (rad/s)^2
    for a, b in itertools.combinations_with_replacement(plan.teams.values(), 2):
        if can_collide(a, b):
            pair = lightest(a) if a is b else (lightest(a)[0], lightest(b)[0])
            rate = settings.contact_stiffness * sum(map(give, pair))
            rates.append((rate, f"contacts between {a.name!r} and {b.name!r}"))
    for pin in plan.pins:
        ends = f"between {owners[pin.a].name!r} and {owners[pin.b].name!r}"
        rates.append((settings.joint_stiffness * (give(pin.a) + give(pin.b)), f"the pin {ends}"))
        rates.append((pin.locked * settings.lock_stiffness * (turn(pin.a) + turn(pin.b)), f"the lock {ends}"))
    rate, cause = max(rates)
    return settings.dt * math.sqrt(rate), cause


def _is_pushed(team: TeamPlan) -> bool:
    return team.agent is None or team.agent.dynamics.drive == "force"
