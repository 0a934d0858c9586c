import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import covey
from covey.scenarios import maze
from tests.support.worlds import close

FEW = {"n_floors": 8}


@pytest.mark.parametrize(("rooms", "extra_doors"), [(1, 0.5), (3, 0), (5, 1)])
def test_every_generated_plan_is_one_connected_floor_for_a_robot(rooms, extra_doors):
    for plan in maze.floor_plans(50, rooms, extra_doors, 0):
        assert ndimage.label(ndimage.binary_erosion(~plan, np.ones((2, 2))))[1] == 1


def test_another_seed_gives_other_plans():
    seen, unseen = ({plan.tobytes() for plan in maze.floor_plans(128, 3, 0.6, seed)} for seed in (0, 1))
    assert len(seen) == len(unseen) == 128
    assert not seen & unseen


def test_a_robot_sees_its_goal_from_its_own_heading_earns_its_progress_and_leaves_on_arriving(tmp_path):
    Image.new("L", (40, 40), 255).save(tmp_path / "hall.png")
    env = covey.make("maze", n_agents=2, map=str(tmp_path / "hall.png"), cell=0.1)
    env.reset()
    world = env.world
    world["agents"].pos, world["agents"].angle, world["goals"].pos = [(1, 1), (3, 3)], math.pi / 2, [(1, 1.3), (2, 3)]
    world.memory["to_go"] = (0.3, 1)
    frames = [env.step(torch.tensor([[[1.0, 0], [0, 0]]]))["agents"] for _ in range(4)]
    close(frames[0].obs[0, :, :5], [[1, 0, 0.24, 0.6, 0], [0, 1, 1, 0, 0]], 1e-5)
    close(frames[0].obs[0, 1, 5], 2 - 1, 1e-5)  # The wall is 1 m ahead.
    close(torch.stack([frame.reward[0, 0] for frame in frames]), [0.06, 0.06, 1.06, 0], 1e-5)
    assert [frame.terminated[0].tolist() for frame in frames[1:3]] == [[False, False], [True, False]]


def test_robots_start_clear_of_the_walls_and_with_a_way_to_their_goals(tmp_path):
    shades = np.full((40, 40), 255, np.uint8)
    shades[:, 6] = 0  # A closed strip.
    Image.fromarray(shades).save(tmp_path / "hall.png")
    env = covey.make("maze", 200, map=str(tmp_path / "hall.png"), cell=0.1)
    env.reset()
    assert env.world.clearance("agents", "walls").min() > 0
    assert env.world.memory["to_go"].isinf().float().mean() < 0.01


def test_the_heuristic_arrives_and_chance_does_not():
    arrived = [
        covey.evaluate(policy, "maze", episodes=20, env_args=FEW).info["arrived"] for policy in ("heuristic", "random")
    ]
    assert arrived[0] > 0.9
    assert arrived[1] < 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": 0.1}, "for your own map"),
        ({"agent_radius": 0.3}, "do not fit"),
        ({"map": "no.yaml"}, r"(Errno|WinError) 2\].*no.yaml"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        covey.make("maze", **options)
