"""A user's own numbers, schedules, and curves that are no staircases."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import covey
from covey.cli.main import main
from covey.util import options
from tests.support.envs import Counter
from tests.support.learners import SMALL, SMALL_DREAMS
from tests.support.runs import assert_same_run, rows
from tests.support.tasks import robots
from tests.support.worlds import scenario


class Shop(gymnasium.Env):
    """Episodes last 1 and 2 steps in turn, and pay 1 a step. Only the longer ones have a `delay`."""

    observation_space, action_space, episode = Box(0, 1, (1,)), Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = 0 if seed is not None else self.episode + 1, 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.t += 1
        info = {"makespan": 10.0 * self.t, "note": "text"} | ({"delay": 3} if self.t == 2 else {})
        return np.zeros(1, "f"), 1.0, self.t > self.episode % 2, False, info


def test_numbers_in_an_episodes_last_info_reach_the_metrics_tensorboard_the_result_and_plots(tmp_path):
    keywords = {"steps": 120, "num_envs": 2, "eval_every": 120, "eval_episodes": 2, "out": tmp_path, "verbose": False}
    policy = covey.train(Shop, **keywords)
    last = rows(tmp_path)[-1]
    assert (last["info/makespan"], last["info/delay"], last["eval/info/makespan"]) == (15, 3, 10)
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("info/makespan")[-1].value == 15
    assert main(["plot", str(tmp_path), "--metric", "info/makespan", "--out", str(tmp_path / "a.png")]) == 0
    result = covey.evaluate(policy, Shop, episodes=4, num_envs=1)
    assert (result.info, result.returns) == ({"makespan": 15, "delay": 3}, (1, 2, 1, 2))


def test_a_scenarios_info_is_that_of_the_last_step_of_whole_episodes(tmp_path):
    task = scenario(
        robots(2), info=lambda w: {"time": w.steps, "each": {"size": torch.tensor([1.0, 2]).expand(w.num_envs, 2)}}
    )
    settings = {"num_envs": 10, "env_args": {"max_steps": 12}, "algo_args": {"rollout_steps": 3}, "verbose": False}
    covey.train(task, steps=300, out=tmp_path, **settings)
    assert {(row["info/time"], row["info/each/size"]) for row in rows(tmp_path) if row["episodes"]} == {(12, 1.5)}
    assert covey.evaluate("random", task, episodes=3).info == {"time": 100, "each/size": 1.5}


def test_numbers_that_a_callback_adds_are_logged_but_it_cannot_change_coveys_own(tmp_path):
    def measure(row, policy):
        row.update(twice=2 * row.pop("steps"), tensor=torch.tensor([0.5]), episodes=-1, note="text")

    with pytest.warns(UserWarning, match="'note' to the metrics, but only numbers"):
        covey.train(Counter, steps=30, num_envs=10, callbacks=[measure], out=tmp_path, verbose=False)
    (row,) = rows(tmp_path)
    assert (row["steps"], row["twice"], row["tensor"], row["episodes"], "note" in row) == (30, 60, 0.5, 10, False)
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("twice")[-1].value == 60


@pytest.mark.parametrize(
    "given",
    [
        [(100, 0.5), (300, 0.1)],
        "[(100, 0.5), (300, 0.1)]",
        "100:0.5, 0.3k:1e-1",
        "[[1e2,.5],[300,.1]]",
        {100: 0.5, 300: 0.1},
    ],
)
def test_a_schedule_is_flat_outside_its_points_and_straight_between_them(given):
    assert [covey.PPO(lr=given).lr.at(steps) for steps in (0, 100, 150, 300, 999)] == [0.5, 0.5, 0.4, 0.1, 0.1]


@pytest.mark.parametrize(
    "given", [[], [(5, 1), (5, 2)], [(-1, 1)], [(0, -1)], [(0.5, 1)], [0, 1], "0,001", "0:1:2", "0:1,x"]
)
def test_a_bad_schedule_is_refused(given):
    with pytest.raises(ValueError, match="lr must be"):
        options.build(covey.PPO, {"lr": given})


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(("algo", "small"), [("ppo", {}), ("dqn", SMALL), ("sac", SMALL), ("dreamer", SMALL_DREAMS)])
def test_the_rate_follows_its_schedule_and_is_not_decayed_again(algo, small, tmp_path):
    settings = small | {"rollout_steps": 10, "lr": [(100, 0.01), (300, 0.002)]}
    covey.train(Counter, algo, steps=500, num_envs=10, algo_args=settings, out=tmp_path, verbose=False)
    assert [row["agents/lr"] for row in rows(tmp_path)[1:]] == pytest.approx([0.01, 0.006, 0.002, 0.002])


def test_the_entropy_bonus_follows_its_schedule_through_a_resume(tmp_path):
    settings = {"rollout_steps": 10, "entropy_coef": [(0, 0.4), (400, 0)]}
    keywords = {"steps": 500, "num_envs": 10, "env_args": {"continuous_actions": False}, "verbose": False}
    covey.train("simple", algo_args=settings, out=tmp_path / "a", **keywords)
    found = [-row.get("agents/entropy_loss", 0) / row["agents/entropy"] for row in rows(tmp_path / "a")]
    assert found == pytest.approx([0.4, 0.3, 0.2, 0.1, 0], abs=1e-6)
    covey.train("simple", algo_args=settings, out=tmp_path / "b", callbacks=[lambda *_: True], **keywords)
    covey.train("simple", out=tmp_path / "b", **keywords)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def endless(**hooks):
    return scenario(robots(), reward=lambda w: torch.ones(w.num_envs), **hooks)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("env", "env_args", "smooth_from"),
    [
        (endless(), {"max_steps": 40}, 40),
        (lambda: gymnasium.wrappers.TimeLimit(Counter(99), 40), {}, 40),
        (lambda: Counter(40), {}, 80),  # Its length is not known until an episode ends.
        (endless(terminated=lambda w: w.steps >= 40), {"max_steps": 10**6}, 80),
    ],
)
@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_some_episodes_end_in_every_rollout_and_only_whole_ones_count(env, env_args, smooth_from, algo, tmp_path):
    settings = {"rollout_steps": 5} | ({"warmup_steps": 16 * 159} if algo == "dqn" else {})
    covey.train(
        env, algo, steps=16 * 160, num_envs=16, env_args=env_args, algo_args=settings, out=tmp_path, verbose=False
    )
    counts = [row["episodes"] for row in rows(tmp_path) if row["steps"] >= 16 * smooth_from]
    assert set(np.diff(counts)) == {2}  # All at once, it would be 0 seven times, and then 16.
    assert {row["length_mean"] for row in rows(tmp_path)} == {None, 40}


def test_a_run_that_stops_while_its_envs_are_being_spread_out_resumes_bit_for_bit(tmp_path):
    keywords = {"steps": 1600, "num_envs": 16, "env_args": {"max_steps": 40}, "algo_args": {"rollout_steps": 5}}
    covey.train("simple", out=tmp_path / "a", verbose=False, **keywords)
    for callbacks in ([lambda row, _: row["steps"] == 240], []):
        covey.train("simple", out=tmp_path / "b", callbacks=callbacks, verbose=False, **keywords)
    assert_same_run(tmp_path / "a", tmp_path / "b")
