import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import covey
from covey.cli.main import main
from tests.support.worlds import close

SMALL = {"n_floors": 4, "n_agents": 3, "n_lidar_rays": 72}
GRID = "type octile\nheight 3\nwidth 4\nmap\n....\n.@@.\n....\n"
SCEN = "version 1\n0\tmy grid.map\t4\t3\t0\t0\t3\t2\t5\n0\tmy grid.map\t4\t3\t3\t0\t1\t2\t4.4\n"


def hall(folder, length, width=2.0, wall_at=None):
    """The options for an empty one of so many metres."""
    cells = np.full((round(10 * width), round(10 * length)), 255, np.uint8)
    cells[:, [round(10 * wall_at)] if wall_at else []] = 0
    Image.fromarray(cells).save(path := folder / f"hall{length}.png")
    return {"map": str(path), "cell": 0.1}


def placed(env, starts, goals):
    env.reset()
    env.world["agents"].pos, env.world["agents"].angle, env.world["goals"].pos = starts, 0, goals
    env.step(0 * env.sample_actions()["agents"])
    return env


def test_a_robot_earns_its_progress_and_stays_in_the_way_once_it_has_arrived(tmp_path):
    env = placed(covey.make("fleet", n_agents=2, **hall(tmp_path, 4)), [(2, 1), (0.5, 1)], [(2.22, 1), (3.5, 1.5)])
    steps = [env.step(torch.tensor([[[0.22, 0], [0, 0]]])) for _ in range(3)]
    close(torch.stack([step["agents"].reward[0, 0] for step in steps]), (0.044, 1.044, 0), 1e-5)
    first, last = steps[0]["agents"].obs, steps[-1]["agents"].obs
    close(torch.cat([first["velocity"][0, 0], first["waypoint"][0, 0]]), (0.22, 0, 0.176, 0), 1e-5)
    close(last["waypoint"][0, 1], 0.8 * torch.tensor([3, 0.5]) / math.hypot(3, 0.5), 1e-5)
    close(last["scan"][0, 1, ::90], (2.088 - 0.11 - 0.5, 1, 0.5, 1), 1e-5)
    assert {key: steps[-1].info[key].item() for key in ("arrived", "collided")} == {"arrived": 0.5, "collided": 0}


@pytest.mark.parametrize("safe", [True, False])
def test_to_touch_a_wall_on_the_way_is_no_success_and_the_filter_prevents_it(safe, tmp_path):
    env = placed(covey.make("fleet", n_agents=1, safe=safe, **hall(tmp_path, 4)), (3.6, 1), (1, 1))
    for _ in range(12):
        env.step(torch.tensor([[[0.22, 0]]]))
    env.world["goals"].pos = env.world["agents"].pos
    step = env.step(torch.zeros(1, 1, 2))
    assert [step.info[key].item() for key in ("arrived", "collided", "success")] == [1, not safe, safe]


def test_starts_and_goals_span_the_largest_connected_area_or_their_regions(tmp_path):
    def ends(**regions):
        env = covey.make("fleet", 200, n_agents=3, **hall(tmp_path, 8, wall_at=2), **regions)
        env.reset()
        assert min(env.world.nearest(team).min() for team in ("agents", "goals")) >= 0.599
        return [x.item() for team in ("agents", "goals") for x in env.world[team].pos[..., 0].aminmax()]

    assert ends() == pytest.approx([2.45, 7.65] * 2, abs=0.11)
    assert ends(starts=((0, 4), (0, 2)), goals=((6, 9), (0, 2))) == pytest.approx([2.45, 3.95, 6.05, 7.65], abs=0.11)
    with pytest.raises(ValueError, match=r"no room within .* for 3 starts"):
        ends(starts=((0, 2), (0, 2)))


@pytest.mark.parametrize(("name", "speed"), [("fleet", 0.22), ("maze", 0.6)])
def test_the_time_limit_follows_the_plan_also_for_a_policy_from_another(name, speed, tmp_path):
    long = hall(tmp_path, 60) | {"n_agents": 1}
    env = covey.make(name, **long)
    assert 1.4 < env.max_steps * env.world.dt * speed / 60 < 1.7
    assert covey.make(name, max_steps=5, **long).max_steps == 5
    covey.train(
        name, steps=4, num_envs=2, env_args=hall(tmp_path, 3) | {"n_agents": 1}, out=tmp_path / "run", verbose=False
    )
    assert json.loads((tmp_path / "run" / "config.json").read_text())["env_args"]["max_steps"] is None


def on_grid(folder, text):
    (folder / "grid.map").write_text(GRID)
    (folder / "trips.scen").write_bytes(text.encode())
    return covey.make("fleet", n_agents=2, map=str(folder / "grid.map"), scen=str(folder / "trips.scen"))


@pytest.mark.parametrize("text", [SCEN, "\ufeff" + SCEN.replace("\n", " \r\n\r\n").replace("\t", "  ")])
def test_a_scen_file_counts_its_rows_from_the_top(text, tmp_path):
    (env := on_grid(tmp_path, text)).reset()
    close(env.world["agents"].pos, [(0.5, 2.5), (3.5, 2.5)])
    close(env.world["goals"].pos, [(3.5, 0.5), (1.5, 0.5)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version 1\n", "", "must start with"),
        ("4\t3\t0\t0", "5\t3\t0\t0", "line 2 is for a map of 5 x 3"),
        ("3\t0\t1\t2", "1\t1\t1\t2", r"line 3 has the cell \(1, 1\), which is not free"),
        ("3\t0\t1\t2", "0\t0\t1\t2", "share a start"),
        ("3\t0\t1\t2", "x\t0\t1\t2", "line 3 must be"),
        ("\n0\tmy grid.map\t4\t3\t3\t0\t1\t2\t4.4", "", "1 trips, but there are 2 robots"),
    ],
)
def test_a_scen_file_that_does_not_fit_is_refused(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=f"cannot read the trips in .*{message}"):
        on_grid(tmp_path, SCEN.replace(old, new))


def test_the_dynamic_window_planner_arrives_without_the_filter():
    result = covey.evaluate("heuristic", "fleet", episodes=8, env_args=SMALL | {"safe": False, "max_steps": 250})
    assert (result.info["arrived"] > 0.85, result.info["collided"] < 0.2) == (True, True)


@pytest.mark.parametrize("name", ["maze", "navigation"])
def test_other_scenarios_tell_the_share_that_has_collided_and_the_table_shows_it(name, tmp_path, capsys):
    (env := covey.make(name, max_steps=2, **{"n_floors": 1} if name == "maze" else {})).reset()
    env.world["agents"].pos[:, 0] = env.world["agents"].pos[:, 1] + torch.tensor(
        [0.199 if name == "navigation" else 0.1, 0]
    )
    assert env.step(0 * env.sample_actions()["agents"]).info["collided"] == 0.5
    snapshot = {key: value for key, value in env.snapshot().items() if "collided" not in key}  # As older runs have.
    env.step(0 * env.sample_actions()["agents"])
    assert env.step(0 * env.sample_actions()["agents"]).info["collided"] == 0
    env.restore(snapshot)
    main(["train", name, "--steps", "4", "--num-envs", "2", "--episodes", "2", "--env-args", "max_steps=2"])
    assert "info: collided" in capsys.readouterr().out


def test_a_picture_is_cropped_to_the_mapped_area(tmp_path):
    cells = np.zeros((200, 200), np.uint8)
    cells[20:50, 120:150] = 255
    Image.fromarray(cells).save(tmp_path / "map.png")
    (env := covey.make("fleet", n_agents=1, map=str(tmp_path / "map.png"), cell=0.1)).reset()
    assert (env.render(size=100).min(-1) > 200).mean() > 0.5  # The floor is a fortieth of the image.
