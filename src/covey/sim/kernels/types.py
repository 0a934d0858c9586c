"""What the kernels read: a fixed model, and plain per-env state. Units are m, s, kg and rad."""

import warp as wp

# Module options. Without fused multiply-adds, results do not depend on how a loop was vectorised.
FORWARD_ONLY = {"enable_backward": False, "fuse_fp": False}

# Kinds of shape. Where order matters, a pair of bodies is given with the greater kind first.
DISC = 0
LINE = 1
BOX = 2
HOLLOW_BOX = 3
POLYGON = 4
MAP = 5
EDGE = 6  # Not a body: a line of the outline of a polygon or map, whose solid is on its left.

# How a body is driven, and what its `command` then holds.
FORCE = 0  # nothing: it has `force` and `torque`
VELOCITY = 1  # m/s along x and y, and rad/s
WHEELS = 2  # m/s along its heading, and rad/s
STEERING = 3  # m/s, the rad between its heading and its course, and rad per metre


@wp.struct
class Constants:
    """A body's drag, friction and limits."""

    drag: float  # share of the velocity lost per step
    linear_friction: float  # m/s^2
    angular_friction: float  # rad/s^2
    max_speed: float  # m/s; this and the other limits are infinite when unset
    max_axis_speed: float  # m/s
    max_force: float  # N
    max_axis_force: float  # N
    max_torque: float  # N m


CONSTANTS = (*Constants.vars, "noise", "delay")
"""What `State.constants` holds for each body. Saved snapshots have them in this order."""
STRIDE = len(CONSTANTS)


@wp.struct
class Team:
    """Bodies `first` to `last` - 1, which share a kind of shape and these constants."""

    first: int
    last: int
    kind: int
    crowded: wp.bool  # whether it has enough bodies for a grid
    movable: wp.bool
    rotatable: wp.bool
    drive: int
    limited: wp.bool  # whether it has any friction or limit
    varied: wp.bool  # whether each body has its own constants, in `State.constants`
    constants: Constants


@wp.struct
class Pin:
    bodies: wp.vec2i
    kinds: wp.vec2i
    on_a: wp.vec2  # in the body's frame, as a share of the way from its centre to its edge
    on_b: wp.vec2
    locked: wp.bool


@wp.struct
class Layouts:
    """The outlines of a world's polygons and maps. Lengths are in a polygon's bounding radii, or in a map's cells."""

    of_body: wp.array[wp.vec2i]  # [body]: its first layout, and among how many an env may choose
    frames: wp.array[wp.vec4]  # [layout]: of a map, its corner's x and y (m), its angle, and its cells' side (m)
    interiors: wp.array[wp.vec3]  # [layout]: of a polygon, x and y of a point inside it, and its inertia per unit mass
    grids: wp.array[wp.vec4i]  # [layout]: its first cell, its columns, its rows, and its first bin
    room: wp.array[wp.int16]  # [cell], row by row: king's moves to a blocked cell; in one, minus those to a free cell
    starts: wp.array[int]  # [bin + 1]: its first edge. A polygon is one bin, and a map has rows of square ones
    edges: wp.array[wp.vec4]  # [edge]: x and y of its start, and of its end
    runs: wp.array[wp.vec4]  # [edge]: likewise, of the whole straight run that it is part of
    before: wp.array[wp.vec2]  # [edge]: the direction of the previous edge if their corner is convex, or else its own
    bin_cells: int  # along each side of a map's bins


@wp.struct
class Roadmap:
    """Shortest paths on the layouts of one map: see `sim.roadmaps`. Lengths are in spacings of a layout's samples."""

    grids: wp.array[wp.vec4i]  # [layout]: its first sample, its columns, its rows, and its first block
    scales: wp.array[
        wp.vec4
    ]  # [layout]: spacings along a cell, before the first cell, of the radius, and along a block
    clearances: wp.array[float]  # [sample], row by row: the distance to the nearest blocked cell
    corners: wp.array[wp.vec2]  # [corner]: where paths bend
    wedges: wp.array[wp.vec3]  # [corner]: see `clearances.Survey`, as for the next two
    ray_starts: wp.array[int]
    reaches: wp.array[wp.int16]
    block_starts: wp.array[int]  # [block + 1], row by row: the first of its `nearby`
    nearby: wp.array[int]  # the corners that a path from some point of a block may lead to first
    edge_starts: wp.array[int]  # [corner + 1]: the first of its `neighbors`
    neighbors: wp.array[int]  # the corners that a path may lead on to
    rows: wp.array[wp.vec2i]  # [corner]: add another corner to these for its length to this one's hub, or to this one
    to_hub: wp.array[float]  # [corner]: its path distance to its hub
    lengths: wp.array[float]  # path distances between corners. Those to any but a hub are known only within a cluster


LARGE = (Layouts, Roadmap)
"""A compiled step reads their arrays where they lie. Those of other structs are written into its source."""


@wp.struct
class Model:
    dynamic: wp.array[Team]  # the teams that can move or turn
    contacts: wp.array2d[Team]  # [pair, 2]: the teams that can collide, the greater kind first
    pins: wp.array[Pin]
    pinned: wp.array[wp.int64]  # sorted: ``a << 32 | b`` for each two bodies that share a pin, both ways round
    substeps: int
    h: float  # s: the length of a substep
    solid: wp.bool
    hard_walls: wp.bool
    stiffness: float  # N/m
    damping: float  # N s/m
    friction: float  # N per N
    joint_stiffness: float  # N/m
    lock_stiffness: float  # N m
    margin: float  # m
    bounded: wp.bool
    low: wp.vec2  # m: the bounds on every centre
    high: wp.vec2
    stop_at_bounds: wp.bool


@wp.struct
class State:
    bodies: int
    pos: wp.array2d[wp.vec2]  # [env, body] m
    vel: wp.array2d[wp.vec2]  # [env, body] m/s
    angle: wp.array2d[float]  # [env, body] rad
    spin: wp.array2d[float]  # [env, body] rad/s
    force: wp.array2d[wp.vec2]  # [env, body] N: applied in every substep
    torque: wp.array2d[float]  # [env, body] N m
    command: wp.array2d[wp.vec3]  # [env, body]: see the kinds of drive
    active: wp.array2d[wp.bool]  # [env, body]
    prev_pos: wp.array2d[wp.vec2]  # [env, body] m: as the step began
    alive: wp.array2d[wp.bool]  # [env, body]: active, as the agents were last told
    joined: wp.array2d[wp.bool]  # [env, body]: an agent that has taken part in this episode
    mass: wp.array2d[float]  # [env, body] kg
    size: wp.array2d[wp.vec2]  # [env, body] m: (radius, -), (length, -) or (length, width)
    gravity: wp.array2d[wp.vec2]  # [env, body] m/s^2
    constants: wp.array2d[float]  # [env, body * STRIDE]
    layout: wp.array2d[int]  # [env, body]: which of its layouts a map has; or [env, 0], if there is no map
    lock_angle: wp.array2d[float]  # [env, pin] rad: the first body's angle less the second's, that a lock holds
    steps: wp.array[int]  # [env]: taken in this episode
    episode: wp.array[wp.int64]  # [env]
    env_id: wp.array[wp.int64]  # [env]: its index in the whole batch
    seed: wp.array[wp.int64]  # [env]
    scratch: wp.array2d[int]  # [env, ...]: room for a `grid.Grid`
    layouts: Layouts


@wp.struct
class EnvBodies:
    """One env's part of the `State`: the same arrays, ``[body]``."""

    pos: wp.array[wp.vec2]
    vel: wp.array[wp.vec2]
    angle: wp.array[float]
    spin: wp.array[float]
    force: wp.array[wp.vec2]
    torque: wp.array[float]
    command: wp.array[wp.vec3]
    active: wp.array[wp.bool]
    prev_pos: wp.array[wp.vec2]
    alive: wp.array[wp.bool]
    mass: wp.array[float]
    size: wp.array[wp.vec2]
    gravity: wp.array[wp.vec2]
    constants: wp.array[float]
    layout: wp.array[int]
    scratch: wp.array[int]
    layouts: Layouts


@wp.struct
class Work:
    """One env's scratch space during a step."""

    load: wp.array[wp.vec3]  # [body]: N, N and N m. For bodies that can move or turn, it starts and ends as 0
    start: wp.array[wp.vec3]  # [body]: the x, y and angle of those bodies as the substep began
    extremes: wp.array[wp.vec3]  # [body]: at the first of each such team, what `solids.measure` found
    due: wp.array[wp.vec2]  # [pair of teams] m: how far bodies may have closed in before each slack is used up
    lead: wp.array[float]  # [body]: see `solids`. It starts and ends as 0
    support: wp.array[float]  # [body]: likewise
    latest: wp.array[float]  # [body]: likewise
    log: wp.array[int]  # see `events`
    log_size: int


# Warp indexes with run-time strides and wraps negative indices, which costs a CPU more than our maths does.
# A row has constants in those places, so the compiler folds both away.
_ROW = """
    auto row = array;
    row.data = (decltype(row.data))((char*)array.data + (size_t)index * array.strides[0]);
    if (array.grad) row.grad = (decltype(row.grad))((char*)array.grad + (size_t)index * array.strides[0]);
    row.ndim = 1;
    row.shape[0] = 0;
    row.strides[0] = sizeof(*row.data);
    return row;
"""

for _element in (float, int, wp.bool, wp.uint8, wp.vec2, wp.vec2i, wp.vec3):

    @wp.func_native(_ROW)
    def row(array: wp.array2d[_element], index: int) -> wp.array[_element]:
        """``array[index]``, cheap to index. The row must be contiguous; it has no shape."""


@wp.func
def bodies_of(state: State, env: int) -> EnvBodies:
    return EnvBodies(
        row(state.pos, env),
        row(state.vel, env),
        row(state.angle, env),
        row(state.spin, env),
        row(state.force, env),
        row(state.torque, env),
        row(state.command, env),
        row(state.active, env),
        row(state.prev_pos, env),
        row(state.alive, env),
        row(state.mass, env),
        row(state.size, env),
        row(state.gravity, env),
        row(state.constants, env),
        row(state.layout, env),
        row(state.scratch, env),
        state.layouts,
    )


@wp.func(inline=True)
def is_fixed(team: Team) -> bool:
    return not team.movable and not team.rotatable


@wp.func
def fill(values: wp.array[float], count: int, value: float) -> None:
    k = int(0)
    while k < count:
        values[k] = value
        k += 1
