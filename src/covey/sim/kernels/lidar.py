"""The lidar kernel."""

import warp as wp

from covey.sim.kernels import rays
from covey.sim.kernels.geometry import farther_than, heading, outline_of, point_outline, rotate, seen_from
from covey.sim.kernels.grid import Grid, candidate, is_crowd, no_grid, search, within_reach
from covey.sim.kernels.types import DISC, FORWARD_ONLY, EnvBodies, State, Team, bodies_of, fill, row

wp.set_module_options(FORWARD_ONLY)


@wp.struct
class Beams:
    directions: wp.array2d[float]  # [2, ray]: unit vectors in the carrier's frame
    reach: float  # m
    offset: float  # m: the most from a carrier's centre to its lidar
    proximity: wp.bool  # Read reach - distance, not the distance.


@wp.func(inline=True)
def origin_of(bodies: EnvBodies, carrier: int, mount: wp.vec2) -> wp.vec2:
    return bodies.pos[carrier] + rotate(mount, heading(bodies.angle[carrier]))


@wp.func(inline=True)
def _scan_team(
    bodies: EnvBodies,
    carriers: Grid,
    seen: Team,
    kind: int,
    beams: Beams,
    mounts: wp.array[wp.vec2],
    readings: wp.array[float],
    hits: wp.array[int],
    identify: bool,
) -> None:
    count = beams.directions.shape[1]
    xs = row(beams.directions, 0)
    ys = row(beams.directions, 1)
    j = seen.first
    while j < seen.last:
        body = outline_of(bodies, j, kind)
        found = search(carriers, body.centre)
        c = int(0)
        while c < found:
            i = candidate(carriers, c)
            near = j != i and not farther_than(body, point_outline(bodies.pos[i]), beams.reach + beams.offset)
            if near and bodies.active[i] and bodies.active[j]:
                origin = bodies.pos[i]
                if beams.offset > 0.0:
                    origin = origin_of(bodies, i, mounts[i - carriers.first])
                target = seen_from(body, origin, heading(bodies.angle[i]))
                start = (i - carriers.first) * count
                k = int(0)
                while k < count:
                    distance = rays.hit(bodies.layouts, target, wp.vec2(xs[k], ys[k]), beams.reach)
                    if distance < beams.reach:
                        old = readings[start + k]
                        closeness = wp.max(beams.reach - distance, old)
                        readings[start + k] = wp.where(beams.proximity, closeness, wp.min(distance, old))
                        if identify and readings[start + k] != old:
                            hits[start + k] = j
                    k += 1
            c += 1
        j += 1


@wp.kernel
def scan(
    first: int,
    state: State,
    team: Team,
    seen: wp.array[Team],
    beams: Beams,
    mounts: wp.array2d[wp.vec2],  # [env, body] m, in the carrier's frame
    hits: wp.array2d[int],  # [env, body * ray]: gets the body that each ray hits, if any; or [env, 0]
    out: wp.array2d[float],  # [env, body * ray] m
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    readings = row(out, env)
    fill(readings, out.shape[1], wp.where(beams.proximity, 0.0, beams.reach))
    identify = hits.shape[1] > 0
    for t in range(seen.shape[0]):
        other = seen[t]
        if other.kind == DISC and not identify and not is_crowd(team, other):
            _scan_team(
                bodies, no_grid(bodies, team), other, DISC, beams, row(mounts, env), readings, row(hits, env), False
            )
        else:
            carriers = within_reach(bodies_of(state, env), team, other, beams.reach + beams.offset)
            _scan_team(bodies, carriers, other, other.kind, beams, row(mounts, env), readings, row(hits, env), identify)
