"""Team algorithms stay team algorithms across groups, and never join the two sides of a contest."""

import json

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import covey
from covey.cli.main import main
from tests.support.learners import SMALL
from tests.support.worlds import scenario


class Favours(pettingzoo.ParallelEnv):
    """Action 1 costs its agent 0.2, and pays the other 1. So a team scores 0.8 each, and two egoists 0."""

    metadata, possible_agents = {}, ("crane", "truck")

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(2 if agent == "crane" else 3)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(np.ones(1, "f")), self.each({})

    def step(self, actions):
        self.agents, (a, b) = [], (float(actions[name] == 1) for name in self.possible_agents)
        rewards = {"crane": b - 0.2 * a, "truck": a - 0.2 * b}
        return self.each(np.ones(1, "f")), rewards, self.each(True), self.each(False), self.each({})


def train(env, algo, steps=1500, **keywords):
    return covey.train(env, algo, steps=steps, num_envs=10, algo_args=SMALL, verbose=False, **keywords)


def sides_of(run):
    return json.loads((run / "config.json").read_text())["sides"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("algo", "sides", "expected"),
    [
        ("dqn", None, 0),
        ("vdn", [["crane", "truck"]], 0.8),
        ("qmix", [["truck", "crane"]], 0.8),
        ("vdn", [["crane"], ["truck"]], 0),
        ("qmix", [["crane"]], 0),
    ],
)
def test_a_mixer_joins_the_groups_of_a_side_and_no_others(algo, sides, expected):
    assert covey.evaluate(train(Favours, algo, sides=sides), Favours, episodes=1).return_mean == pytest.approx(expected)


def test_a_mixer_joins_the_policies_of_one_group():
    options = {"env_args": {"n_agents": 2}, "policies": {"agents_1": "other"}}
    policy = train("navigation", "vdn", 200, **options)
    value = policy.inspect(covey.make("navigation", 3, n_agents=2, continuous_actions=False).reset()).value
    assert torch.equal(value[:, 0], value[:, 1])


def paid(rule, **sizes):
    """Groups of those sizes, for one step. `rule` gives the rewards from a random number for each, ``[env, agent]``."""

    def build(world):
        for name, size in sizes.items():
            world.add_agents(name, size, covey.Disc(), collide=False)

    def reward(world):
        rewards = rule(torch.cat([world[name].angle for name in sizes], 1))
        return dict(zip(sizes, rewards.split([*sizes.values()], 1), strict=True))

    def reset(world):
        for name, size in sizes.items():
            world[name].angle = world.uniform(size)

    def observe(world):
        return {name: world[name].pos for name in sizes}

    return scenario(build, reset=reset, observe=observe, reward=reward, terminated=lambda w: w.steps >= 1)


def signed(*signs):
    return lambda luck: luck[:, :1] * torch.tensor(signs)


def own(luck):
    return luck


def dilemma(luck):
    return luck.flip(1) - 0.3 * luck


def nothing(luck):
    return 0 * luck - 1


@pytest.mark.parametrize(
    ("rule", "sizes", "expected"),
    [
        (signed(1, -1), {"a": 1, "b": 1}, [["a"], ["b"]]),
        (signed(1, 1, 1), {"a": 2, "b": 1}, [["a", "b"]]),
        (signed(1, -2, 1), {"a": 1, "b": 1, "c": 1}, [["a", "c"], ["b"]]),
        (signed(1, -1), {"a": 2}, [["a_0"], ["a_1"]]),
        (signed(1, -1, 1, -1), {"a": 4}, [["a_0", "a_2"], ["a_1", "a_3"]]),
        (lambda luck: luck - luck.mean(1, keepdim=True), {"a": 3}, [["a_0"], ["a_1"], ["a_2"]]),
        (own, {"a": 3}, [["a"]]),
        (nothing, {"a": 2}, [["a"]]),
        (own, {"a": 1, "b": 1}, None),
        (nothing, {"a": 1, "b": 1}, None),
        (dilemma, {"a": 2}, None),
        # The first two may well be a team.
        (lambda luck: torch.cat([luck[:, :2], -luck[:, :2].sum(1, keepdim=True)], 1), {"a": 1, "b": 1, "c": 1}, None),
    ],
)
def test_undeclared_sides_are_those_that_the_rewards_show_or_must_be_given(rule, sizes, expected, tmp_path):
    if expected is None:
        with pytest.raises(ValueError, match=r"vdn needs to know.*Pass sides: sides=\[\['a'"):
            train(paid(rule, **sizes), "vdn", 120)
    else:
        train(paid(rule, **sizes), "vdn", 120, out=tmp_path)
        assert sides_of(tmp_path) == expected


@pytest.mark.parametrize(
    "keywords", [{"algo": "qmix"}, {"algo": "happo"}, {"algo": "masac"}, {"algo": "matd3"}, {"eval_every": 10}]
)
def test_whatever_uses_sides_refuses_to_guess_them_unless_the_run_has_its_own(keywords, tmp_path):
    keywords = {"num_envs": 10, "verbose": False, "out": tmp_path} | keywords
    with pytest.raises(ValueError, match=r"sides=\[\['crane', 'truck'\]\] \(--sides crane,truck\) if they cooperate"):
        covey.train(Favours, steps=20, **keywords)
    covey.train(Favours, steps=20, sides=[["crane", "truck"]], **keywords)
    covey.train(Favours, steps=30, **keywords)
    assert sides_of(tmp_path) == [["crane", "truck"]]


def test_self_play_finds_the_teams_in_one_group_and_refuses_a_team(tmp_path):
    keywords = {"steps": 10, "num_envs": 10, "self_play": "pool", "eval_episodes": 2, "verbose": False}
    covey.train(paid(signed(1, -1, -1, 1), a=4), out=tmp_path, **keywords)
    assert sides_of(tmp_path) == [["a_0", "a_3"], ["a_1", "a_2"]]
    for env in (paid(signed(1, 1), a=2), paid(signed(1, 1), a=1, b=1), paid(own, a=2, b=2)):
        with pytest.raises(ValueError, match="Pass sides"):
            covey.train(env, **keywords)


def test_looking_at_the_rewards_leaves_training_as_it_was():
    env, obs = paid(signed(1, -1), a=1, b=1), torch.rand(5, 1, 2)
    found, told = (train(env, "vdn", 200, sides=sides) for sides in (None, [["a"], ["b"]]))
    assert torch.equal(found.inspect(obs, group="a").q, told.inspect(obs, group="a").q)


@pytest.mark.filterwarnings("error")
def test_a_scenarios_own_sides_hold_are_printed_and_may_be_overridden(tmp_path, capsys):
    words = [
        "train",
        "simple_world_comm",
        "--algo",
        "vdn",
        "--steps",
        "100",
        "--episodes",
        "1",
        "--env-args",
        "max_steps=3",
        "--warmup-steps",
        "0",
    ]
    assert main([*words, "--out", str(tmp_path / "a")]) == 0
    assert "Sides: leader, adversaries | agents" in capsys.readouterr().out
    assert main([*words, "--out", str(tmp_path / "b"), "--sides", "leader,agents", "adversaries"]) == 0
    assert sides_of(tmp_path / "b") == [["leader", "agents"], ["adversaries"]]
    assert main([*words, "--out", str(tmp_path / "b"), "--steps", "200"]) == 0
    assert main([*words, "--out", str(tmp_path / "a"), "--sides", "leader,agnts"]) == 2
    assert "Did you mean 'agents'" in capsys.readouterr().err


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ["mappo", "qmix", "masac"])
@pytest.mark.parametrize("opponent", ["random", lambda frame: torch.zeros_like(frame.acting, dtype=torch.long)])
def test_a_central_critic_knows_what_only_an_opponent_sees(algo, opponent):
    def build(world):
        for name in ("us", "them"):
            world.add_agents(name, 1, covey.Disc(), collide=False)
        world.set_sides(["us"], ["them"])

    task = scenario(
        build,
        reset=lambda w: setattr(w["them"], "angle", w.uniform(1)),
        observe=lambda w: {name: 100 + w[name].angle[..., None] for name in ("us", "them")},
        reward=lambda w: {"us": w["them"].angle, "them": -w["them"].angle},
        terminated=lambda w: w.steps >= 1,
    )
    options, settings = {"continuous_actions": False}, {"rollout_steps": 4} if algo == "mappo" else SMALL
    keywords = {"env_args": options, "algo_args": settings, "policies": {"them": opponent}, "verbose": False}
    policy = covey.train(task, algo, steps=4000, num_envs=10, **keywords)
    step = covey.make(task, 50, **options).reset()
    truth = step["them"].obs[..., 0] - 100
    assert (policy.inspect(step, group="us").value - truth).abs().mean() < 0.05  # Its mean would be off by 0.25.
