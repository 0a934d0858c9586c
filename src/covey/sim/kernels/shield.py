"""How much room each move leaves a robot to stop in.

Along the line to each obstacle, a robot must be able to make its move and then brake within the gap. Two teammates
first set aside what each already needs to stop, and then take half of the rest, so both may move at once.
"""

import warp as wp

from covey.sim.kernels import forces, pieces
from covey.sim.kernels.geometry import (
    SKIN,
    Outline,
    bounding_radius,
    contains,
    outline_of,
    point_outline,
    project,
    right_of,
)
from covey.sim.kernels.grid import candidate, grid_of, is_crowd, largest, no_grid, search
from covey.sim.kernels.types import BOX, DISC, EDGE, FORWARD_ONLY, EnvBodies, Model, State, Team, bodies_of, fill, row

wp.set_module_options(FORWARD_ONLY)


@wp.struct
class Robot:
    team: Team
    moves: wp.array[wp.vec2]  # N
    dt: float  # s
    early: float  # the share of dt * dt * acceleration that a step covers, which falls to 1/2 with many substeps


@wp.func
def _acceleration(robot: Robot, bodies: EnvBodies, i: int, k: int, towards: wp.vec2) -> float:
    own = forces.constants_of(robot.team, bodies, i)
    force = forces.limit(robot.moves[k], own.max_force, own.max_axis_force)
    return wp.dot(force / bodies.mass[i] + bodies.gravity[i], towards)


@wp.func
def _braking(robot: Robot, bodies: EnvBodies, i: int, towards: wp.vec2) -> float:
    """m/s^2, at best."""
    most = float(1.0e-6)
    for k in range(robot.moves.shape[0]):
        most = wp.max(most, -_acceleration(robot, bodies, i, k, towards))
    return most


@wp.func
def _stopping_distance(robot: Robot, bodies: EnvBodies, i: int, speed: float, braking: float) -> float:
    left = wp.max((1.0 - forces.constants_of(robot.team, bodies, i).drag) * speed, 0.0)
    return 0.5 * left * left / braking


@wp.func
def _need(robot: Robot, bodies: EnvBodies, i: int, towards: wp.vec2) -> float:
    return _stopping_distance(robot, bodies, i, wp.dot(bodies.vel[i], towards), _braking(robot, bodies, i, towards))


@wp.func
def _allow(robot: Robot, bodies: EnvBodies, i: int, towards: wp.vec2, distance: float, spare: wp.array[float]) -> None:
    """Robot `i` may go no more than `distance` metres in that direction."""
    braking = _braking(robot, bodies, i, towards)
    speed = (1.0 - forces.constants_of(robot.team, bodies, i).drag) * wp.dot(bodies.vel[i], towards)
    start = (i - robot.team.first) * robot.moves.shape[0]
    for k in range(robot.moves.shape[0]):
        gain = robot.dt * _acceleration(robot, bodies, i, k, towards)
        travel = robot.dt * (speed + robot.early * gain) + _stopping_distance(robot, bodies, i, speed + gain, braking)
        spare[start + k] = wp.min(spare[start + k], distance - travel)


@wp.func
def _horizon(robot: Robot, bodies: EnvBodies, team: Team) -> float:
    """m: more than any body of `team` can cover before it has stopped, or than it is expected to."""
    most = float(0.0)
    for i in range(team.first, team.last):
        speed = wp.length(bodies.vel[i])
        if team.first == robot.team.first:
            weakest = float(wp.inf)
            strongest = float(0.0)
            for side in range(4):
                braking = _braking(robot, bodies, i, wp.vec2(float((side - 1) % 2), float((side - 2) % 2)))
                weakest = wp.min(weakest, braking)
                strongest = wp.max(strongest, braking)
            speed += 1.5 * strongest * robot.dt
            most = wp.max(most, robot.dt * speed + _stopping_distance(robot, bodies, i, speed, 0.7 * weakest))
        else:
            most = wp.max(most, 2.0 * robot.dt * speed)
    return most


@wp.func
def _avoid(
    robot: Robot,
    bodies: EnvBodies,
    i: int,
    j: int,
    other: Team,
    body: Outline,
    gap: float,
    far: float,
    spare: wp.array[float],
) -> None:
    """`gap` is how near the centre of `i` may come to the surface of `body`, which is a piece of `j`."""
    offset = body.centre - bodies.pos[i]
    if other.kind != DISC:
        offset = project(body, bodies.pos[i]) - bodies.pos[i]
    free = wp.length(offset) - gap - wp.where(other.kind == DISC, body.radius, SKIN)
    if free > far or (other.kind == BOX and contains(body, point_outline(bodies.pos[i]))):
        return
    if body.kind == EDGE and wp.dot(offset, right_of(body.axis)) > 0.0:  # It is seen from behind.
        return
    towards = wp.normalize(offset)
    if other.first == robot.team.first:
        free = 0.5 * (free + _need(robot, bodies, i, towards) - _need(robot, bodies, j, -towards))
    else:
        free -= 2.0 * robot.dt * wp.max(-wp.dot(bodies.vel[j], towards), 0.0)
    _allow(robot, bodies, i, towards, free, spare)


@wp.kernel
def room(
    first: int,
    state: State,
    model: Model,
    robot: Robot,
    obstacles: wp.array[Team],
    margin: float,  # m
    out: wp.array2d[float],  # [env, agent * move] m; negative for a move that is not safe
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    team = robot.team
    spare = row(out, env)
    fill(spare, out.shape[1], wp.inf)
    horizon = _horizon(robot, bodies, team)
    for t in range(obstacles.shape[0]):
        other = obstacles[t]
        far = horizon + wp.where(other.first == team.first, 2.0 * horizon, _horizon(robot, bodies, other))
        others = no_grid(bodies, other)
        if is_crowd(team, other):
            others = grid_of(bodies, other, far + largest(bodies, team) + largest(bodies, other) + margin + SKIN)
        for i in range(team.first, team.last):
            gap = bounding_radius(team.kind, bodies.size[i]) + margin
            for c in range(search(others, bodies.pos[i])):
                j = candidate(others, c)
                if j != i and bodies.active[j]:
                    body = outline_of(bodies, j, other.kind)
                    found = pieces.near(bodies.layouts, body, bodies.pos[i], far + gap + SKIN)
                    for n in range(found.count):
                        part = pieces.piece(bodies.layouts, body, pieces.nth(bodies.layouts, body, found, n))
                        _avoid(robot, bodies, i, j, other, part, gap, far, spare)
    for i in range(team.first, wp.where(model.bounded, team.last, team.first)):
        for axis in range(2):
            towards = wp.vec2(float(1 - axis), float(axis))
            _allow(robot, bodies, i, towards, model.high[axis] - bodies.pos[i][axis], spare)
            _allow(robot, bodies, i, -towards, bodies.pos[i][axis] - model.low[axis], spare)
