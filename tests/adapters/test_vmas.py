"""A bridged VMAS scenario as an `Env`: its names, its contract, and the commands."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import vmas
from gymnasium.spaces import Box, Discrete

import covey
from covey.api.trained_on import env_for
from covey.cli.main import main
from tests.adapters.vmas_support import Yard, yard
from tests.support import peer

STILL = torch.zeros(4, 2, 2)
OWN_FILE = """
from vmas.scenarios.mpe.simple_spread import Scenario as Spread

open("imported", "w").close()


class Scenario(Spread):
    pass
"""


def play(env, steps, **start):
    played = [env.reset(**start), *(env.step(env.sample_actions()) for _ in range(steps))]
    return torch.stack([step["agents"].obs for step in played])


def test_a_name_a_class_an_object_and_a_file_give_the_same_env(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(OWN_FILE)
    kind = type(covey.make("vmas:simple_spread").scenario)
    expected = play(covey.make("vmas:simple_spread", 3, n_agents=2), 2)
    assert expected.shape == (3, 3, 2, 10)
    for source in (kind, kind(), "mine.py", "mine.py:Scenario"):
        assert torch.equal(play(covey.make(source, 3, n_agents=2), 2), expected)


def test_one_object_can_serve_several_envs():
    scenario = Yard()
    scenario.note = ["mine"]
    one, other = covey.make(scenario, 4), covey.make(scenario, 2)
    assert (play(one, 1).shape[1], play(other, 1).shape[1], one.scenario.note) == (4, 2, ["mine"])


def test_groups_follow_names_and_spaces():
    env = covey.make("vmas:simple_tag")
    assert {name: group.ids for name, group in env.groups.items()} == {
        "adversary": ("adversary_0", "adversary_1", "adversary_2"),
        "agent": ("agent_0",),
    }
    assert (env.dt, env.max_steps) == (0.1, 100)
    talking = covey.make("vmas:simple_reference").groups["agents"]
    assert talking.action_space == Box(np.float32([-1] * 2 + [0] * 10), np.ones(12, np.float32))
    assert covey.make("vmas:simple_reference", continuous_actions=False).groups["agents"].action_space == Discrete(90)

    swapped = covey.make(Yard, 4, groups={"both": ["robot_1", "robot_0"]})
    assert torch.equal(swapped.reset()["both"].obs, covey.make(Yard, 4).reset()["agents"].obs.flip(1))


def test_dict_observations_and_infos_are_copies():
    def observation(self, agent):
        return {"pos": agent.state.pos, "senses": {"lidar": agent.sensors[0].measure()}}

    def reward(self, agent):
        self.shared = getattr(self, "shared", torch.zeros(4)).add_(1)
        return self.shared

    env = covey.make(yard(observation=observation, reward=reward, info=lambda self, _: {"calls": self.shared}), 4)
    first = env.reset()
    kept = first["agents"].obs["pos"].clone()
    step = env.step(STILL)
    env.step(STILL)
    env.reset(torch.tensor([True, False, False, False]))
    assert step["agents"].obs["senses"]["lidar"].shape == (4, 2, 5)
    assert step["agents"].reward.tolist() == [[1, 2]] * 4
    assert step.info["robot_1"]["calls"].tolist() == [2] * 4
    assert torch.equal(first["agents"].obs["pos"], kept)


def test_the_callers_actions_are_not_changed():
    env, actions = covey.make("vmas:het_mass", 4), torch.ones(4, 2, 2)  # Its hook zeroes one input in place.
    env.reset()
    assert (env.step(actions)["agents"].obs[..., 3] == 0).all()
    assert (actions == 1).all()


def test_termination_truncation_and_restarts():
    env = covey.make(Yard, 4, max_steps=3, finish=5)
    env.reset()
    env.world.agents[0].set_pos(torch.tensor([6.0, 0.0]), 1)
    step = env.step(STILL)
    assert step.done.tolist() == step["agents"].terminated.all(1).tolist() == [False, True, False, False]
    assert not step["agents"].truncated.any()
    assert step.final["agents"].obs[1, 0, 0] == step["agents"].reward[1, 0] == 6
    assert step["agents"].obs[1, 0, 0] < 1
    assert not env.step(STILL).done.any()
    step = env.step(STILL)
    assert step.done.tolist() == step["agents"].truncated.all(1).tolist() == [True, False, True, True]
    assert not step["agents"].terminated.any()
    assert env.step(STILL).done.tolist() == [False, True, False, False]


def test_without_auto_reset_an_env_stays_done():
    env = covey.make(Yard, 4, max_steps=1, auto_reset=False)
    env.reset()
    assert env.step(STILL)["agents"].truncated.all()
    step = env.step(STILL)
    assert step.done.all()
    assert not step["agents"].alive.any()
    assert not step["agents"].reward.any()


@pytest.mark.parametrize("name", ["waterfall", "joint_passage", "drone"])
def test_a_partial_reset_is_that_of_vmas_and_leaves_the_other_envs_alone(name):
    ours, theirs = covey.make(f"vmas:{name}", 4), vmas.make_env(name, 4, seed=0)
    ours.reset()
    for _ in range(3):
        ours.step(ours.sample_actions())

    def state(world):
        locks = [joint.fixed_rotation for joint in world.joints if isinstance(joint.fixed_rotation, torch.Tensor)]
        return torch.cat([part.flatten(1) for part in (*peer.state_of(world.entities).values(), *locks)], 1)

    before, where = state(ours.world), torch.tensor([False, True, False, True])
    ours._reseed(5)
    ours.reset(where)
    theirs.seed(5)
    theirs.get_from_scenario(True, False, False, False)  # covey observes first, which may draw noise.
    for index in (1, 3):
        theirs.reset_at(index, return_observations=False)
    assert torch.equal(state(ours.world)[~where], before[~where])
    assert torch.equal(state(ours.world)[where], state(theirs.world)[where])


def test_what_only_a_full_reset_draws_is_drawn_when_all_episodes_end():
    env = covey.make("vmas:simple_reference", 4, max_steps=1)
    goal_colours = play(env, 12)[:, 0, 0, 8:11]
    assert len(goal_colours.unique(dim=0)) == 3


def test_a_seed_decides_the_episodes_and_the_callers_generators_are_untouched():
    def observation(self, agent):
        return agent.state.pos + torch.rand(2) + np.random.normal() + random.random()

    def draws():
        return torch.rand(1).item(), np.random.normal(), random.random()

    def seed_all():
        torch.manual_seed(1), np.random.seed(1), random.seed(1), draws()

    seed_all()
    expected = draws()
    seed_all()
    env = covey.make(yard(observation=observation), 4, seed=3, max_steps=2)
    first = play(env, 5)
    with pytest.raises(ValueError, match="refuses"):
        covey.make(Yard, finish=-2)
    assert draws() == expected
    assert torch.equal(play(env, 5, seed=3), first)
    assert not torch.equal(play(env, 5, seed=4), first)


def test_it_steps_in_and_out_of_inference_mode():
    with torch.inference_mode():
        env = covey.make("vmas:dispersion", 4, max_steps=3)
        play(env, 2)
        env.render(size=32)
    env.reset(torch.tensor([True, False, False, False]))
    assert env.step(env.sample_actions()).done.tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ("vmas:futball", {}, "unknown VMAS scenario 'futball'. Did you mean 'football'"),
        ("vmas:../mine.py", {}, "unknown VMAS scenario"),
        ("vmas:navigation", {"n_agent": 2}, "unknown scenario option 'n_agent'. Did you mean 'n_agents'"),
        ("vmas:navigation", {"n_agents": "many"}, "refuses the options {'n_agents': 'many'}"),
        (Yard, {"finish": -2}, "refuses the options .* assert self.finish > -1"),
        (Yard, {"max_steps": 0}, "max_steps must be at least 1"),
        (Yard, {"multidiscrete_actions": True}, "needs continuous_actions=False"),
        (Yard, {"num_envs": 2**31 - 1}, "GiB of memory"),
        (Yard.__base__, {}, "must define make_world, observation"),
        (yard(observation=lambda self, agent: [1.0]), {}, "observation of 'robot_0' must be a tensor"),
        (yard(observation=lambda self, agent: torch.zeros(3, 2)), {}, r"'robot_0' must have shape \[1, 2\]"),
        (yard(reward=lambda self, agent: 0.0), {}, r"reward of 'robot_0' must be a tensor of shape \[1\]"),
        (yard(pre_step=lambda self: setattr(self.ball, "mass", 0)), {}, "the mass of 'ball' must be positive"),
    ],
)
def test_mistakes_are_named(source, keywords, message):
    with pytest.raises(ValueError, match=message):
        play(covey.make(source, **keywords), 1)


@pytest.mark.slow
def test_vmas_is_imported_only_for_its_scenarios_and_its_absence_is_explained(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_FILE)
    script = """
import sys, covey
covey.make("simple_spread")
assert "vmas" not in sys.modules
sys.modules["vmas"] = None
for name in ("vmas:football", "mine.py"):
    try:
        covey.make(name)
    except ValueError as error:
        print(error)
"""
    shown = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert shown.stdout.splitlines() == [
        f'{name} needs vmas: pip install "vmas>=1.5.2,<1.6"' for name in ("vmas:football", "mine.py")
    ]


def test_a_picture_has_the_colours_rays_and_visibility_of_the_scenario():
    env = covey.make(Yard, 2)
    env.reset()
    env.scenario.ball.is_rendering[1] = False
    red = [(env.render(i, size=128, view=(-1, 1)) == (255, 0, 0)).all(-1).sum() for i in range(2)]
    assert red[0] > 0.5 * np.pi * (0.1 * 64) ** 2
    assert red[1] == 0
    robot = next(figure for figure in env.picture(0).figures if figure.name == "agents_0")
    readings = env.observe()["agents"].obs[0, 0, 4:].numpy()
    assert np.linalg.norm(robot.rays[:, :2] - robot.pos, axis=1) == pytest.approx(readings, abs=1e-6)
    assert robot.rays[:, 2].tolist() == (readings < 0.3).tolist()
    assert "pyglet.gl" not in sys.modules


def test_a_picture_has_messages_and_bounds():
    env = covey.make("vmas:simple_reference", continuous_actions=False)
    env.reset()
    env.step(torch.tensor([[3, 7]]))
    assert [figure.message.argmax() for figure in env.picture(0).figures if figure.role == "agent"] == [3, 7]
    env = covey.make("vmas:balance")
    env.reset()
    assert env.picture(0).bounds == (None, (-1, 1))
    assert env.picture(0).view == ((-1.44, 1.44), (-1.44, 1.44))  # and not all 10 m of its floor


def test_a_bridged_scenario_is_learned():
    settings = {"env_args": {"max_steps": 25}, "seed": 0}
    policy = covey.train("vmas:simple", steps=60_000, verbose=False, **settings)
    trained, untrained = (covey.evaluate(each, "vmas:simple", **settings).return_mean for each in (policy, "random"))
    assert trained > 0.6 * untrained  # Both are negative.


def test_the_commands_take_a_name_and_a_run_reopens_by_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    given = "vmas:navigation --env-args n_agents=2 max_steps=10"
    for line in (
        f"train {given} --steps 300 --num-envs 10 --out run --eval-every 200 --eval-episodes 4",
        "eval run --episodes 4",
        "eval run --episodes 4 --env navigation",
        "render run --out run.gif --steps 3 --size 64",
        f"play {given} --steps 2 --size 64 --fps 1000",
        f"check {given}",
        f"bench {given} --num-envs 8 --seconds 0.1",
    ):
        assert main(line.split()) == 0, line
    assert "scenario: reward" in capsys.readouterr().out
    assert covey.evaluate("run", episodes=4).length_mean <= 10
    assert Path("run.gif").stat().st_size


def test_a_native_policy_is_evaluated_in_the_same_task_of_vmas():
    policy = covey.train("navigation", steps=100, num_envs=10, env_args={"n_agents": 2}, verbose=False)
    assert env_for(policy, "vmas:navigation", None).args["n_agents"] == 2
    again = env_for(policy, "vmas:navigation", {"max_steps": 2}).args
    assert covey.evaluate(policy, "vmas:navigation", env_args=again, episodes=3).episodes == 3


def test_a_file_is_the_users_code(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(OWN_FILE)
    covey.train("mine.py", steps=100, num_envs=10, out="run", env_args={"n_agents": 2, "max_steps": 5}, verbose=False)
    Path("imported").unlink()
    Path("mine.py").rename("moved.py")
    assert main(["eval", "run"]) == 2
    assert "--env mine.py:Scenario" in capsys.readouterr().err
    assert not Path("imported").exists()
    assert main(["eval", "run", "--env", "moved.py", "--episodes", "2"]) == 0
