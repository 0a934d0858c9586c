import math

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from tests.support.outlines import ELL, SKIN, WEDGE, outlines_of, ray_lengths
from tests.support.worlds import close, pair_world, push, sandbox

SQUARE = covey.Polygon([(0.1, 0.1), (-0.1, 0.1), (-0.1, -0.1), (0.1, -0.1)])
OTHERS = [covey.Disc(0.05), covey.Line(0.2), covey.Box(0.1, 0.05), covey.Box(1, 1, hollow=True), WEDGE, ELL]


@st.composite
def stars(draw):
    """Polygons with a corner at each of some even bearings, so most are not convex. They go either way round."""
    radii = np.array(draw(st.lists(st.floats(0.05, 0.5), min_size=3, max_size=12)))
    turns = draw(st.sampled_from([-1, 1])) * np.arange(len(radii)) * math.tau / len(radii)
    return covey.Polygon(radii[:, None] * np.c_[np.cos(turns), np.sin(turns)] + draw(st.floats(-0.2, 0.2)))


def shaken(build, num_envs=100):
    def reset(world):
        for team in map(world.__getitem__, world.teams):
            team.pos, team.angle = world.uniform(len(team), 2, low=-0.4, high=0.4), world.uniform(len(team), high=7)

    return sandbox(build, num_envs, reset=reset).world


@settings(max_examples=30, derandomize=True, deadline=None)
@given(stars(), st.sampled_from(OTHERS))
def test_distances_and_rays_agree_with_shapely(polygon, other):
    def build(world):
        world.add_agents("agents", 1, other, sensors={"lidar": covey.Lidar(7, 0.8)})
        world.add_bodies("rock", 1, polygon)

    world = shaken(build)
    me, rocks = world["agents"], outlines_of(world, "rock")[:, 0]
    mine = outlines_of(world, "agents")[:, 0]
    apart = torch.tensor(shapely.distance(mine, rocks)) - SKIN - getattr(other, "radius", 0)
    overlapping = torch.tensor(shapely.intersects(mine, rocks))
    for clearance in (world.clearance("agents", "rock")[:, 0], world.clearance("rock", "agents")[:, 0]):
        close(clearance[~overlapping], apart[~overlapping], 2e-5)
        assert (clearance[overlapping] <= -SKIN + 1e-6).all()
    assert torch.equal(world.touching("agents", "rock")[:, 0] > 0, apart <= 0)
    centres = shapely.points(me.pos[:, 0].numpy())
    signed = shapely.distance(centres, shapely.boundary(rocks)) * np.where(shapely.contains(rocks, centres), -1, 1)
    close(world.clearance_at(me.pos, "rock")[:, 0, 0], signed - SKIN, 2e-6)
    poses = zip(rocks, me.pos[:, 0].tolist(), me.angle[:, 0].tolist(), strict=True)
    close(me.sense("lidar")[:, 0], np.stack([ray_lengths(*pose, 7, 0.8) for pose in poses]), 1e-4)


def test_a_ray_through_a_corner_does_not_leak():
    def build(world):
        world.add_agents("agents", 1, covey.Disc(), sensors={"lidar": covey.Lidar(4, 2)})
        world.add_bodies("rock", 1, covey.Polygon([(1, 0), (1.5, 0.5), (2, 0), (1.5, -0.5)]))

    close(sandbox(build).world["agents"].sense("lidar"), [1, 2, 2, 2])


@pytest.mark.parametrize("other", [covey.Disc(0.05), covey.Box(0.1, 0.05)])
def test_a_square_polygon_is_pushed_and_turned_as_a_box_is(other):
    envs = [pair_world(shape, other, 4000, solid=False) for shape in (SQUARE, covey.Box(0.2, 0.2))]
    pos, angle = 0.4 * torch.rand(4000, 1, 2) - 0.2, 7 * torch.rand(4000, 1)
    for env in envs:
        env.world["b"].pos, env.world["b"].angle = pos, angle
    clearance = envs[1].world.clearance("a", "b")[:, 0]
    touching = (clearance < 0) & (clearance > 1e-3 - SKIN - getattr(other, "radius", 0))
    for env in envs:
        push(env)
    assert touching.sum() > 50
    same = [
        (getattr(envs[0].world[t], f) - getattr(envs[1].world[t], f)).flatten(1).abs().amax(1) < 1e-3
        for t in "ab"
        for f in ("vel", "spin")
    ]
    # Two corners of a box can each touch an edge of their own.
    assert torch.stack(same).all(0)[touching].float().mean() > (0.999 if isinstance(other, covey.Disc) else 0.9)


def test_its_inertia_is_that_of_a_plate_and_its_size_scales_it():
    def build(world):
        world.configure(drag=0)
        world.add_agents("agents", 1, covey.Disc(), pos=(9, 0))
        world.add_bodies("plate", 1, covey.Polygon([(0, 0), (0.3, 0), (0, 0.4)]), rotatable=True, mass=2)

    env = sandbox(build, 2)
    close(env.world["plate"].size, 0.4)
    env.world["plate"].size[1] *= 2
    close(env.world.clearance("agents", "plate")[:, 0] + SKIN + 0.05, [8.7, 8.4], 1e-5)
    env.world["plate"].torque = 0.1
    push(env)
    close(env.world["plate"].spin[:, 0], [0.01 / (2 * 0.25 / 6), 0.01 / (2 * 1 / 6)])


def test_a_disc_pushed_into_a_hollow_corner_feels_both_sides():
    def build(world):
        world.configure(substeps=4)
        world.add_agents("agents", 1, covey.Disc(0.05), pos=(0.1, 0.06))
        world.add_bodies("rock", 1, ELL)

    env = sandbox(build)
    for _ in range(100):
        push(env, (-1.0, -1.0))
    close(env.world["agents"].pos, -0.03 + 0.05 + SKIN - 0.01, 1e-4)


@pytest.mark.parametrize("shape", [covey.Disc(0.03), covey.Box(0.05, 0.03), covey.Polygon(np.array(WEDGE.points) / 5)])
def test_it_expels_what_is_put_inside_it(shape):
    def build(world):
        world.add_agents("agents", 1, shape)
        world.add_bodies("rock", 1, covey.Polygon(4 * np.array(ELL.points)))

    env = sandbox(
        build, 100, reset=lambda world: setattr(world["agents"], "pos", world.uniform(1, 2, low=-0.38, high=-0.14))
    )
    assert (env.world.clearance("agents", "rock") < 1e-6 - SKIN).all()
    for _ in range(50):
        push(env)
    assert (env.world.clearance("agents", "rock") > 0).all()


def test_scatter_never_starts_a_body_on_one_unless_it_is_only_a_zone():
    def build(world):
        world.add_agents("agents", 3, covey.Disc(0.05))
        world.add_bodies("goals", 3, covey.Box(0.1, 0.1), collide=False)
        world.add_bodies("pieces", 2, [WEDGE, ELL], movable=True)
        world.add_bodies("rock", 1, covey.Polygon(4 * np.array(ELL.points)))
        world.add_bodies("zone", 1, covey.Polygon([(0, 0), (1, 0), (1, 1)]), collide=False)

    world = sandbox(build, 500, reset=lambda world: world.scatter("agents", "pieces", "goals", within=(-1, 1))).world
    for a, b in [(a, b) for a in ("agents", "goals", "pieces") for b in ("pieces", "rock")]:
        assert 0 < world.clearance(a, b, all_pairs=True).min() < 0.1
    assert world.clearance("agents", "zone").min() < -0.1
    world.scatter("agents", within=(-1, 1), avoid="zone")
    assert world.clearance("agents", "zone").min() > 0


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([(0, 0), (1, 1)], "three or more"),
        ([(0, 0), (1, 1), (1, 0), (0, 1)], "must not meet itself"),
        ([(0, 0), (1, 1), (2, 2)], "must not meet itself"),
        ([(0, 0), (1, 0), (0, math.nan)], "points must be"),
        ([(0, 0, 0), (1, 0, 0), (0, 1, 0)], "points must be"),
    ],
)
def test_an_outline_that_is_none_is_refused(points, message):
    with pytest.raises(ValueError, match=message):
        covey.Polygon(points)


def test_a_closed_ring_or_a_repeated_point_is_the_same_outline():
    def clearances(points):
        def build(world):
            world.add_agents("agents", 1, covey.Disc())
            world.add_bodies("rock", 1, covey.Polygon(points))

        return shaken(build).clearance("agents", "rock")

    first, *rest = ELL.points
    close(clearances(torch.tensor([first, first, *rest, first])), clearances(ELL.points))
