"""What the kernels take as fixed about a VMAS world, and the `Plan` that says the same."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from covey.adapters.vmas.library import is_stock, overridden
from covey.adapters.vmas.mirror_world import SHAPES, UnsupportedError, number, outline_of
from covey.sim.blueprint import Blueprint
from covey.sim.plan import Anchor, PinPlan, Plan

Settings: TypeAlias = tuple[tuple[str, Any], ...]

# covey's names for VMAS's attributes
_WORLD = {
    "drag": "_drag",
    "linear_friction": "_linear_friction",
    "angular_friction": "_angular_friction",
    "contact_stiffness": "_collision_force",
    "contact_margin": "_contact_margin",
    "joint_stiffness": "_joint_force",
    "lock_stiffness": "_torque_constraint_force",
}
_ENTITY = {
    "drag": "drag",
    "linear_friction": "linear_friction",
    "angular_friction": "angular_friction",
    "max_speed": "max_speed",
    "max_axis_speed": "v_range",
}


class Body(NamedTuple):
    kind: str
    movable: bool = False
    rotatable: bool = False
    settings: Settings = ()


class VmasLayout(NamedTuple):
    """Bodies are numbered as in ``world.entities``. A scenario may change any of it, at any step."""

    settings: Settings
    bodies: tuple[Body, ...]
    contacts: tuple[tuple[int, int], ...]
    pins: tuple[PinPlan, ...]


def read_layout(world: Any, entities: Sequence[Any]) -> VmasLayout:
    bodies = tuple(map(_body, entities))
    moves = [body.movable or body.rotatable for body in bodies]
    contacts = tuple(
        (i, j)
        for (i, a), (j, b) in itertools.combinations(enumerate(entities), 2)
        if (moves[i] or moves[j]) and a.collides(b) and b.collides(a)
    )
    if len(world._collidable_pairs) != math.comb(4, 2):  # of three kinds, with repeats
        raise UnsupportedError("it has changed which kinds of shape collide")
    if world.joints and len({entity.name for entity in entities}) < len(entities):
        raise UnsupportedError("two of its entities share a name, by which VMAS looks joints up")
    return VmasLayout(
        _settings(world), bodies, contacts, tuple(_pin(joint, entities, bodies) for joint in world.joints)
    )


def plan_for(layout: VmasLayout) -> tuple[Plan, list[int]]:
    """A plan, and for each of its bodies the number that the layout gives it."""
    partners: list[set[int]] = [set() for _ in layout.bodies]
    for i, j in layout.contacts:
        partners[i].add(j)
        partners[j].add(i)
    teams = {f"team{k}": members for k, members in enumerate(_alike(layout.bodies, partners))}
    plan = Plan()
    try:
        blueprint = Blueprint(plan)
        # VMAS's bodies can pass through walls, and its scenarios were tuned with that.
        blueprint.configure(hard_walls=False, solid=False, **dict(layout.settings))
        for name, members in teams.items():
            kind, movable, rotatable, settings = layout.bodies[members[0]]
            met = tuple(other for other, theirs in teams.items() if partners[members[0]].intersection(theirs))
            motion = {"movable": movable, "rotatable": rotatable, **dict(settings)}
            blueprint.add_bodies(name, len(members), SHAPES[kind], collide=met or False, **motion)
    except ValueError as error:
        raise UnsupportedError(f"a constant is out of covey's range ({error})") from None
    order = [i for members in teams.values() for i in members]
    plan.pins = [pin._replace(a=order.index(pin.a), b=order.index(pin.b)) for pin in layout.pins]
    return plan, order


def _alike(bodies: Sequence[Body], partners: Sequence[set[int]]) -> list[list[int]]:
    """Bodies that share their constants and collide with the same others. The kernels like few, large teams."""
    teams: list[list[int]] = []
    for i, body in enumerate(bodies):
        for team in teams:
            if bodies[team[0]] == body and partners[team[0]] - {i} == partners[i] - {team[0]}:
                team.append(i)
                break
        else:
            teams.append([i])
    return teams


def _settings(world: Any) -> Settings:
    found = [("substeps", world._substeps), ("dt", number(world._sub_dt, "dt") * world._substeps)]
    for name, half in (("x_bounds", world._x_semidim), ("y_bounds", world._y_semidim)):
        if half is not None:
            found.append((name, (-number(half, "a bound"), number(half, "a bound"))))
    return (*found, *_constants(world, _WORLD, "the world"))


def _constants(owner: Any, names: Mapping[str, str], whose: str) -> Settings:
    values = ((ours, theirs, getattr(owner, theirs)) for ours, theirs in names.items())
    return tuple(
        (ours, number(x, f"the {theirs.lstrip('_')} of {whose}")) for ours, theirs, x in values if x is not None
    )


def _body(entity: Any) -> Body:
    kind, _ = outline_of(entity)
    if not (entity.movable or entity.rotatable):
        return Body(kind)
    inertia = getattr(type(entity).moment_of_inertia, "fget", None)
    if not is_stock(inertia) or overridden(entity.shape, ["moment_of_inertia"]):
        raise UnsupportedError(f"{entity.name!r} overrides moment_of_inertia")
    return Body(kind, bool(entity.movable), bool(entity.rotatable), _constants(entity, _ENTITY, repr(entity.name)))


def _pin(joint: Any, entities: Sequence[Any], bodies: Sequence[Body]) -> PinPlan:
    name = f"the joint between {joint.entity_a.name!r} and {joint.entity_b.name!r}"
    if joint.dist != 0 or overridden(joint, ["pos_point", "get_delta_anchor"]):
        raise UnsupportedError(f"{name} is not a plain pin")
    if joint.entity_a not in entities or joint.entity_b not in entities:
        raise UnsupportedError(f"{name} has an end that is not in the world")
    a, b = entities.index(joint.entity_a), entities.index(joint.entity_b)
    on_a, on_b = _anchor(joint.anchor_a, bodies[a].kind), _anchor(joint.anchor_b, bodies[b].kind)
    return PinPlan(a, b, on_a, on_b, not joint.rotate, None)


def _anchor(given: Sequence[Any], kind: str) -> Anchor:
    x, y = (number(part, "an anchor") for part in given)
    beyond = max(1.0, math.hypot(x, y)) if kind == "disc" else 1.0
    return x / beyond, 0.0 if kind == "line" else y / beyond
