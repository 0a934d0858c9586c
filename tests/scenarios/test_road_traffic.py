import itertools
import math

import numpy as np
import pytest
import shapely
import torch

import covey
from covey.scenarios.road_traffic import AXLE, JITTER, LENGTH, ROADS, TOP_STEERING, WIDTH, RoadTraffic
from covey.scenarios.roads import LANE
from tests.support.stepping import assert_steps_alike, compiled_and_eager, eager_stages

LINES = ROADS.lines[..., :2].double().numpy()
RINGS = [shapely.LinearRing(line) for line in LINES]
EAST, NORTH, WEST = 0.0, math.pi / 2, math.pi


def route_through(*points):
    """The shortest route that passes all of them."""
    found = [k for k, ring in enumerate(RINGS) if ring.distance(shapely.points(points)).max() < 1e-3]
    return min(found, key=lambda k: RINGS[k].length)


# Through the crossroads, in the right-hand lane.
EASTWARD, WESTWARD = route_through((-1, -0.1), (1, -0.1)), route_through((1, 0.1), (-1, 0.1))
NORTHWARD = route_through((0.1, -1), (0.1, 1))


def staged(*cars, num_envs=1, **options):
    """Each car is a route, x, y and heading."""
    env = covey.make("road_traffic", num_envs, n_agents=len(cars), **options)
    env.reset()
    world = env.world
    world["agents"].pos, world["agents"].angle = [car[1:3] for car in cars], [car[3] for car in cars]
    world.memory["route"] = torch.tensor([car[0] for car in cars])
    world.memory["along"] = torch.tensor([RINGS[route].project(shapely.Point(x, y)) for route, x, y, _ in cars])
    env.observe()
    return env


def drive(env, *actions):
    return env.step(torch.tensor(actions, dtype=torch.float32).expand(env.num_envs, -1, -1))


def outlines(cars):
    """Shapely's polygons, ``[env, agent]``."""
    corners = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])
    corners = (corners.real * LENGTH + 1j * corners.imag * WIDTH) / 2 * np.exp(1j * cars.angle.numpy())[..., None]
    return shapely.polygons(cars.pos.numpy()[:, :, None] + np.stack([corners.real, corners.imag], -1))


def least_gap(cars):
    shapes, (a, b) = outlines(cars), np.triu_indices(len(cars), 1)
    return shapely.distance(shapes[:, a], shapes[:, b]).min()


def test_the_map_is_four_and_a_half_metres_by_four():
    assert shapely.union_all(shapely.buffer(RINGS, LANE / 2)).bounds == pytest.approx((-2.25, -2, 2.25, 2), abs=1e-3)


def test_routes_cross_and_merge():
    crossing = RINGS[EASTWARD].intersection(RINGS[NORTHWARD]).intersection(shapely.box(-0.5, -0.5, 0.5, 0.5))
    assert crossing.coords[:] == [pytest.approx((0.1, -0.1))]
    # From the west, the south and the north, into the lane that leaves eastwards.
    merging = {route_through(start, (1, -0.1)) for start in ((-1, -0.1), (0.1, -1), (-0.1, 1))}
    assert len(merging) == 3


def test_routes_are_closed_evenly_sampled_and_within_the_steering_limit():
    chords = np.diff(LINES[..., 0] + 1j * LINES[..., 1])  # [route, sample]
    assert (LINES[:, 0] == LINES[:, -1]).all()
    np.testing.assert_allclose(abs(chords) * chords.shape[1] / ROADS.lengths[:, None].numpy(), 1, atol=1e-3)
    tangents = torch.view_as_complex(ROADS.lines[:, :-1, 2:].contiguous()).numpy()
    assert abs(tangents - chords / abs(chords)).max() < 0.03
    radius = 1 / abs(np.angle(np.roll(chords, 1, 1) / chords) / chords).max()
    assert radius == pytest.approx(0.3, abs=0.005)
    assert radius > 1.5 * math.hypot(AXLE, 2 * AXLE / math.tan(TOP_STEERING))


def test_a_lone_car_laps_every_route_at_top_speed():
    env = covey.make("road_traffic", 200, n_agents=1, max_steps=1000)
    env.reset()
    assert len(env.world.memory["route"].unique()) == len(RINGS)
    for _ in range(320):
        step = env.step(env.scenario.heuristic(env.world))
    assert not step.info["crashes"].any()
    assert step.info["distance"].min() > ROADS.lengths.max()
    np.testing.assert_allclose(step.info["distance"], 16, rtol=0.02)
    points = shapely.points(env.world["agents"].pos[:, 0].numpy())
    routes, along = env.world.memory["route"][:, 0], env.world.memory["along"][:, 0]
    expected = shapely.line_interpolate_point(np.array(RINGS)[routes], (along % ROADS.lengths[routes]).numpy())
    np.testing.assert_allclose(
        shapely.distance(points, expected), shapely.distance(points, np.array(RINGS)[routes]), atol=1e-3
    )


def test_an_observation_is_as_worked_out_by_hand():
    cars = (NORTHWARD, 0.08, -0.55, NORTH), (WESTWARD, 1.0, 0.1, WEST), (EASTWARD, -0.3, -0.1, EAST)
    obs = drive(staged(*cars, neighbors=3), (1, 0), (0, 0.2), (0.4, 0))["agents"].obs[0]
    own = [1, 0, 0.02, 0.04, 0.08, 0.15, -0.02, 0.35, -0.02, 0.6, -0.02]
    nearest, next_nearest = [0.4, 0.36, 0, -1, 0.4, 0.01, 0.4], [0.6, -0.92, 0, 1, 0.6, -0.57, 0]
    assert obs[0].tolist() == pytest.approx(own + nearest + next_nearest + [0] * 7, abs=1e-4)
    assert obs[1, :2].tolist() == pytest.approx([0, 0.2])


def test_the_gaps_to_the_edges_are_shapelys():
    env = covey.make("road_traffic", 30)
    env.reset()
    world, cars = env.world, env.world["agents"]
    world.memory["along"] = 16 * torch.rand(30, 20)
    centre, tangent = ROADS.at(world.memory["route"], world.memory["along"])
    cars.pos = centre + 0.02 * torch.randn(30, 20, 1) * tangent.flip(-1) * torch.tensor([-1, 1])
    cars.angle = torch.atan2(tangent[..., 1], tangent[..., 0]) + 0.15 * torch.randn(30, 20)
    found, shapes = env.observe()["agents"].obs[..., 3:5].numpy(), outlines(cars)
    for side, gaps in zip((1, -1), np.moveaxis(found, -1, 0), strict=True):
        edges = [shapely.Polygon(ring).buffer(side * (0.5 - ring.is_ccw) * LANE).exterior for ring in RINGS]
        expected = shapely.distance(shapes, np.array(edges)[world.memory["route"]])
        assert (expected == 0).any()
        np.testing.assert_allclose(gaps.clip(0), expected, atol=0.004)


def test_cars_that_touch_both_crash_and_start_again_while_the_rest_drive_on():
    cars = (EASTWARD, -1.0, -0.1, EAST), (EASTWARD, -0.77, -0.1, EAST), (WESTWARD, -0.8, 0.1, WEST)
    env, actions = staged(*cars, num_envs=50), ((1, 0), (0, 0), (0.5, 0))
    step = drive(env, *actions)  # The gap falls from 0.07 m to 0.02.
    np.testing.assert_allclose(step["agents"].reward[0], [0.05 - 0.2, -0.2, 0.025], atol=1e-4)
    assert not step.info["crashes"].any()
    step = drive(env, *actions)
    assert step["agents"].reward_terms["crash"][0].tolist() == [-10, -10, 0]
    expected = {"crashes": 2 / 3, "car_crashes": 2 / 3, "edge_crashes": 0, "distance": 0.05, "speed": 0.5}
    assert {name: step.info[name][0].item() for name in expected} == pytest.approx(expected, abs=1e-4)
    after = env.world["agents"]
    np.testing.assert_allclose(after.pos[:, 2], [(-0.85, 0.1)] * 50, atol=1e-5)
    assert least_gap(after) > 0.15
    assert not after.vel[:, :2].any()
    np.testing.assert_allclose(step["agents"].obs[:, :2, :3], 0, atol=1e-5)  # At rest, on the centre line.
    assert drive(env, (0, 0), (0, 0), (0, 0))["agents"].reward.abs().max() < 1e-4  # The jump is no progress.


@pytest.mark.parametrize(("left", "crashes"), [(0.058, 0), (0.062, 1), (-0.058, 0), (-0.062, 1)])
def test_touching_either_edge_of_the_lane_is_a_crash(left, crashes):
    info = drive(staged((EASTWARD, -1.0, -0.1 + left, EAST)), (1, 0)).info
    assert [info[name].item() for name in ("crashes", "edge_crashes", "car_crashes")] == [crashes, crashes, 0]


def test_no_car_starts_touching_another_even_on_a_full_map():
    assert torch.pdist(ROADS.spots).min() / 2 - JITTER - 0.01 > math.hypot(LENGTH, WIDTH)
    env = covey.make("road_traffic", 12, n_agents=24)
    env.reset()
    for _ in range(40):
        assert least_gap(env.world["agents"]) > 0
        step = env.step(env.sample_actions())
    assert step.info["crashes"].min() > 1


def test_evaluate_gives_each_episodes_own_totals():
    def creep(step):
        return torch.tensor([0.2, 0]).expand(2, 20, 2)

    info = covey.evaluate(creep, "road_traffic", episodes=6, num_envs=2, env_args={"max_steps": 10}).info
    assert [info[name] for name in ("crashes", "distance", "speed")] == pytest.approx([0, 0.1, 0.2], abs=1e-4)


def test_discrete_actions_are_three_speeds_and_five_angles():
    env = staged((EASTWARD, -1.0, -0.1, EAST), num_envs=15, continuous_actions=False)
    step = env.step(torch.tensor([*itertools.product(range(3), range(-2, 3))])[:, None])
    expected = [*itertools.product((0, 0.5, 1), np.radians([-35, -17.5, 0, 17.5, 35]))]
    np.testing.assert_allclose(step["agents"].obs[:, 0, :2], expected, atol=1e-6)
    swerves = step["agents"].reward_terms["steering"][:5, 0]
    np.testing.assert_allclose(swerves, -0.01 * np.radians([35, 17.5, 0, 17.5, 35]), atol=1e-7)


def test_the_heuristic_crashes_far_less_than_one_that_ignores_other_cars():
    class Reckless(RoadTraffic):
        def heuristic(self, world):
            return super().heuristic(world).index_fill(-1, torch.tensor(0), 1.0)

    careful, reckless = (covey.evaluate("heuristic", kind, episodes=4).info for kind in (RoadTraffic, Reckless))
    assert careful["crashes"] / careful["distance"] < 0.1 * reckless["crashes"] / reckless["distance"]
    assert careful["speed"] > 0.8


@pytest.mark.slow
def test_the_whole_step_compiles_and_equals_eager_through_crashes_and_restarts():
    compiled, eager = compiled_and_eager("road_traffic", max_steps=30)
    assert_steps_alike(compiled, eager, 55, 1e-4, 0.99)
    assert eager_stages(compiled) == set()
    assert eager.world.memory["car_crashes"].any()
    assert eager.world.memory["edge_crashes"].all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n_agents": 25}, "n_agents must be at most 24, got 25"),
        ({"n_agents": 0}, "n_agents must be at least 1, got 0"),
        ({"neighbors": 0}, "neighbors must be at least 1, got 0"),
        ({"crash_penalti": -1}, "Did you mean 'crash_penalty'"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        covey.make("road_traffic", **given)
