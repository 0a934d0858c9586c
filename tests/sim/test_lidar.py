import math

import pytest
import torch
from vmas.simulator import core, sensors

import covey
from tests.support import peer
from tests.support.worlds import close, sandbox


def scanning(lidar, shape, num_envs=1, **placement):
    def build(world):
        world.add_agents("agents", 1, covey.Disc(), sensors={"lidar": lidar})
        world.add_bodies("things", 1, shape, collide=False, **placement)

    return sandbox(build, num_envs).world


@pytest.mark.parametrize("arc", [(0.0, math.tau), (-0.6, 1.1)])
@pytest.mark.parametrize("shape", peer.SHAPES)
def test_lidar_matches_vmas_from_outside(shape, arc):
    theirs = core.World(500, torch.device("cpu"))
    sensor = sensors.Lidar(theirs, angle_start=arc[0], angle_end=arc[1], n_rays=9, max_range=0.6)
    theirs.add_agent(agent := core.Agent("a", sensors=[sensor]))
    theirs.add_landmark(thing := core.Landmark("b", shape=peer.vmas_shape(peer.SHAPES[shape])))
    peer.shake(agent, 0.5)
    peer.shake(thing, 0.5)
    world = scanning(covey.Lidar(9, 0.6, start=arc[0], end=arc[1]), peer.SHAPES[shape], 500)
    peer.copy_state({"agents": [agent], "things": [thing]}, world)
    outside = ~theirs.is_overlapping(agent, thing)
    expected = sensor.measure()[outside]
    assert (expected < 0.6).sum() > 50
    close(world["agents"].sense("lidar")[outside, 0], expected, peer.OBSERVATION)


@pytest.mark.parametrize(
    ("shape", "readings"),
    [
        (covey.Disc(0.3), [0, 0, 0, 0]),
        (covey.Box(0.6, 0.4), [0, 0, 0, 0]),
        (covey.Box(0.6, 0.4, hollow=True), [0.4, 0.2, 0.2, 0.2]),
    ],
)
def test_from_inside_a_solid_reads_zero_and_a_hollow_box_shows_its_walls(shape, readings):
    close(scanning(covey.Lidar(4), shape, pos=(0.1, 0))["agents"].sense("lidar"), readings)


def test_a_full_turn_never_repeats_a_ray_whatever_its_start():
    for start in torch.arange(0, 6.3, 0.01).tolist():
        directions = covey.Lidar(4, start=start, end=start + math.tau)._directions(torch.device("cpu"))
        close(directions.sum(1), 0)


def test_a_ray_along_an_edge_or_a_line_misses():
    assert scanning(covey.Lidar(1), covey.Line(0.5), pos=(0.5, 0))["agents"].sense("lidar").item() == 1
    assert scanning(covey.Lidar(1), covey.Box(0.5, 0.25), pos=(0.5, 0.125))["agents"].sense("lidar").item() == 1


def test_lidar_sees_only_the_active_bodies_of_the_teams_named():
    world = scanning(covey.Lidar(1), covey.Disc(0.1), 2, pos=(0.5, 0))
    world["things"].active[1] = False
    close(world["agents"].sense("lidar").flatten(), [0.4, 1.0])
    assert scanning(covey.Lidar(1, sees="agents"), covey.Disc(0.1), pos=(0.5, 0))["agents"].sense("lidar").item() == 1


def test_proximity_is_range_minus_distance():
    close(scanning(covey.Lidar(2, proximity=True), covey.Disc(0.1), pos=(0.5, 0))["agents"].sense("lidar"), [0.6, 0])
