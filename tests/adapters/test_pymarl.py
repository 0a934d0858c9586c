"""PyMARL's env interface, on stand-ins whose answers are known."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.cli.main import main
from tests.adapters import pymarl_envs
from tests.adapters.pymarl_envs import FiveValues, Matrix, OwnRewards, Skirmish, Varied

FORMS = [Skirmish, Varied, FiveValues, Skirmish(), Varied(), FiveValues(3), lambda: Varied()]
WIN, WAIT = [[2, 2], [2, 0], [2, 0]], [[1, 1], *[[1, 0]] * 4]


def play(env, moves):
    env.reset()
    return [env.step(torch.tensor([move] * env.num_envs)) for move in moves]


def ending(step):
    frame = step["agents"]
    assert step.done.all()
    assert (frame.terminated != frame.truncated).all()
    return "terminated" if frame.terminated.all() else "truncated" if frame.truncated.all() else None


@pytest.mark.parametrize("source", FORMS)
def test_a_win_pays_everyone_and_counts_once(source):
    with covey.make(source, 2) as env:
        steps = play(env, WIN)
        assert env.step_limit() == 5
        assert env.mask_sources == {"agents": "env.get_avail_actions"}
        assert env.render().max() == 4
    assert [step["agents"].reward.tolist() for step in steps] == [[[r, r]] * 2 for r in (0.5, 0.25, 0.25)]
    assert steps[0]["agents"].mask[0].tolist() == [[False, True, True], [True, False, False]]
    assert steps[0]["agents"].obs[0, :, :2].tolist() == [[0, 1], [1, 1]]
    assert [step.state[0, 0] for step in (*steps, steps[-1].final)] == [2, 1, 4, 0]
    assert ending(steps[-1]) == "terminated"
    assert steps[-1].info["success"].all()
    assert [info["team_return"] for info in steps[-1].info["envs"]] == [1, 1]


@pytest.mark.parametrize("source", [Skirmish, Varied, FiveValues])
@pytest.mark.parametrize("continuing", [False, True])
def test_the_time_limit_truncates(source, continuing):
    last = play(covey.make(source, continuing_episode=continuing), WAIT)[-1]
    assert ending(last) == "truncated"
    assert not last.info["success"].any()


def test_a_real_ending_in_the_last_step_terminates():
    assert ending(play(covey.make(Skirmish, episode_limit=3), WIN)[-1]) == "terminated"
    assert ending(play(covey.make(Skirmish, lost_at=5), WAIT)[-1]) == "terminated"
    assert ending(play(covey.make(Matrix), [[1, 2]])[-1]) == "terminated"


@pytest.mark.parametrize(
    ("over", "info", "expected"),
    [(False, {}, "truncated"), (True, {"battle_won": False}, "truncated"), (True, {"battle_won": True}, "terminated")],
)
def test_the_limit_of_an_env_that_counts_no_timeouts(over, info, expected):
    env = Matrix()
    env.step = lambda actions: (0, over, info)
    assert ending(play(covey.make(env), [[0, 0]])[-1]) == expected


def test_a_time_limit_within_truncates_unless_the_step_says_otherwise():
    env = Matrix()
    env._env = gymnasium.make("CartPole-v1", max_episode_steps=1)
    assert ending(play(covey.make(env), [[0, 0]])[-1]) == "truncated"
    env.step = lambda actions: (None, 0, True, True, {})
    assert ending(play(covey.make(env), [[0, 0]])[-1]) == "terminated"


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=2), min_size=4, max_size=4))
def test_rewards_of_each_agent_are_summed_for_each_episode(moves):
    steps = play(covey.make(OwnRewards), moves)
    assert [step["agents"].reward[0].tolist() for step in steps] == moves
    assert [steps[t].info["envs"][0]["team_return"] for t in (1, 3)] == [np.sum(moves[:2]), np.sum(moves[2:])]
    assert ending(steps[1]) == "truncated"


def test_an_early_reset_launches_no_second_game_and_keeps_the_rewards_scale():
    env = covey.make(game := Skirmish(), seed=7)
    play(env, WAIT[:1])
    env.reset()
    assert play(env, WIN)[0]["agents"].reward[0, 0] == 0.5
    assert game.launches == [7]


def test_each_env_gets_its_own_seed():
    class Seeded(Matrix):
        def seed(self, seed):
            self.drawn = seed

    class Made(Matrix):
        def __init__(self, seed=None):
            self.drawn = seed

    for source in (Skirmish, Varied, FiveValues, Varied()):
        assert covey.make(source, 2, seed=7).reset().state[:, 1].tolist() == [7, 1000010]
    for source in (OwnRewards, Seeded, Made):
        assert covey.make(source, 2, seed=7).reset()["agents"].obs[:, 0, 0].tolist() == [7, 1000010]


def test_generators_within_an_env_follow_the_seed():
    def terrains(seed):
        return covey.make(Varied(), 3, seed=seed).reset()["agents"].obs[:, 0, 2].tolist()

    assert terrains(1) == terrains(1)
    assert len({*terrains(1), *terrains(2)}) == 6


def test_only_the_envs_that_covey_made_are_closed():
    made, own = [], Skirmish()
    for source in (lambda: made.append(Skirmish()) or made[-1], own, Matrix):
        with covey.make(source, 2) as env:
            env.reset()
    assert [each._sc2_proc for each in (*made, own)] == [None, None, "running"]


def test_check_asks_for_repeated_episodes_only_of_an_env_that_takes_a_seed():
    class Global(Matrix):
        def reset(self):
            self.drawn = np.random.random()

    class Deaf(Global):
        def seed(self, seed):
            pass

    assert [covey.check(each) for each in (Skirmish, Varied(), FiveValues, OwnRewards, Global)] == [[]] * 5
    assert "the same seed" in covey.check(Deaf)[0]


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("step", (0, True), r"step must return \(reward"),
        ("step", ([1, 2, 3], True, {}), "one reward, or one for each agent"),
        ("get_obs", np.zeros((3, 3)), r"get_obs\(\) must give a list"),
        ("get_state", np.zeros(5), "has 5 values, but its state_shape has 2"),
        ("get_env_info", {"n_agents": 2}, r"n_actions in Matrix.get_env_info\(\)"),
        ("get_env_info", {"actions_dtype": np.float32}, "continuous actions"),
    ],
)
def test_a_faulty_env_is_named(method, result, message):
    setattr(env := Matrix(), method, lambda *_: result)
    with pytest.raises(ValueError, match=message):
        play(covey.make(env), [[0, 0]])


@pytest.mark.slow
def test_a_forwarding_wrapper_plays_alike_in_a_subprocess():
    with covey.make(Varied(), 2, seed=3, processes=1) as remote:
        pairs = zip(play(remote, WIN), play(covey.make(Varied, 2, seed=3), WIN), strict=True)
        assert remote.render().max() == 4
    for ours, theirs in pairs:
        assert torch.equal(ours["agents"].obs, theirs["agents"].obs)
        assert torch.equal(ours.state, theirs.state)
        assert ours.info["envs"] == theirs.info["envs"]


@pytest.mark.slow
def test_an_object_is_trained_to_win():
    policy = covey.train(Varied(episode_limit=3), "mappo", steps=6000, eval_every=3000, verbose=False)
    result = covey.evaluate(policy, Varied(episode_limit=3), episodes=20, deterministic=True)
    assert (result.success_rate, result.return_mean, result.info["team_return"]) == (1, 1, 1)


@pytest.mark.slow
def test_the_command_line(tmp_path, capsys):
    name = f"{pymarl_envs.__file__}:FiveValues"
    assert not main(["check", name])
    assert not main(["train", name, "--algo", "qmix", "--steps", "300", "--episodes", "4", "--out", str(tmp_path)])
    capsys.readouterr()
    assert not main(["eval", str(tmp_path), "--env", name, "--episodes", "4", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["info"]["team_return"] == pytest.approx(result["return_mean"])
