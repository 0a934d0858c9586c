"""What holds for every family of games, and how their tasks are named."""

import numpy as np
import pytest
import torch

import covey
from covey.api.presets import tuned_for
from covey.cli.main import main
from covey.policy.facade import mapping_of
from covey.scenarios import FAMILIES, built_in
from tests.support.stepping import GAMES, assert_steps_alike, compiled_and_eager, eager_stages, everything

FORAGING = "lbf/8x8-2p-2f-coop"


def test_each_family_is_tried_and_each_listed_task_has_a_preset():
    assert {name.partition("/")[0] for name in GAMES} == FAMILIES.keys()
    for name, family in FAMILIES.items():
        for task in family.tasks:
            assert isinstance(built_in(f"{name}/{task}"), covey.Scenario)
            assert covey.MAPPO(**tuned_for(f"{name}/{task}").settings)


@pytest.mark.parametrize("name", GAMES)
def test_a_game_steps_and_restarts_as_in_eager_and_draws(name):
    compiled, eager = compiled_and_eager(name, compile=True, max_steps=9)
    assert_steps_alike(compiled, eager, 20, 1e-4, 1)
    assert eager_stages(compiled) == set()
    assert np.ptp(compiled.render(size=128).astype(int), axis=-1).max() > 100


def test_a_restart_after_many_steps_without_one_is_as_in_eager():
    envs = compiled, eager = compiled_and_eager("overcooked/cramped_room", max_steps=40)
    for env in envs:
        env.reset(seed=3)
        env.world.steps[::2] = 5  # These restart first.
    restarts = []
    for _ in range(120):
        actions = eager.sample_actions()
        ours, theirs = compiled.step(actions), eager.step(actions)
        torch.testing.assert_close(everything(ours), everything(theirs))
        restarts += [int(ours.done.sum())] * (ours.final is not None)
    assert restarts == [11, 10] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", GAMES)
def test_a_game_passes_its_check(name):
    assert covey.check(name, episodes=1, env_args={"max_steps": 20}) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("smax/2s3zz", "unknown task 'smax/2s3zz'. Did you mean 'smax/2s3z'"),
        ("2s3z", "Choose from: smax/2s3z"),
        ("smac/2s3z", "smax/TASK"),
        ("lbf/", "unknown task"),
    ],
)
def test_a_wrong_name_is_told_the_right_one(name, message):
    with pytest.raises(ValueError, match=message):
        covey.make(name)


def test_list_shows_the_families_their_tasks_and_a_tasks_own_options(capsys):
    for line, expected in ([], "cramped_room"), (["smax"], "smax/3s5z"), (["rware/small-4ag"], "request_queue_size"):
        assert main(["list", *line]) == 0
        assert expected in capsys.readouterr().out
    main(["list", "lbf/10x10-3p-3f"])
    assert ["players", "3"] in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]


def test_list_refuses_a_task_that_make_would_and_repeats_nothing(capsys):
    assert main(["list", "lbf/2x2-2p-1f"]) == 2
    assert "field_size" in capsys.readouterr().err
    assert main(["list", "lbf"]) == 0
    assert capsys.readouterr().out.count("collect") == 1


@pytest.mark.parametrize("name", [FORAGING, "connect_four"])
def test_a_game_with_only_discrete_actions_says_so(name):
    assert covey.make(name).continuous_actions is False
    with pytest.raises(ValueError, match="has only discrete actions"):
        covey.make(name, continuous_actions=True)


def test_a_tasks_name_is_an_env_in_a_command_unless_a_run_lies_there(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / FORAGING).mkdir(parents=True)
    assert main(["render", FORAGING, "--out", "env.png", "--steps", "1", "--policy", "random"]) == 0
    covey.train(FORAGING, steps=40, num_envs=2, out=FORAGING, env_args={"sight": 1}, verbose=False)
    assert main(["render", FORAGING, "--out", "run.png", "--steps", "1", "--policy", "random"]) != 0
    assert "a run has its own" in capsys.readouterr().err
    lengths = [
        covey.evaluate(FORAGING, env, episodes=1, env_args={"max_steps": 3}).length_mean for env in (None, FORAGING)
    ]
    assert lengths == [3, 3]
    assert mapping_of(covey.load(FORAGING)).config.env_args["sight"] == 1


def shaping_of(out=None, stop_at=None, **keywords):
    rows = []
    callbacks = [lambda row, _: rows.append(row) or row["steps"] == stop_at]
    keywords |= {"steps": 32, "num_envs": 2, "algo_args": {"rollout_steps": 2, "minibatch_size": 4}, "verbose": False}
    policy = covey.train("overcooked/cramped_room", out=out, callbacks=callbacks, **keywords)
    return [row.get("curriculum/shaping") for row in rows], policy


def test_the_kitchens_shaping_fades_also_after_resuming_and_is_never_scored(tmp_path):
    (first, _), (rest, policy) = shaping_of(tmp_path, stop_at=8), shaping_of(tmp_path)
    assert first + rest == [1, 0.75, 0.5, 0.25, 0, 0, 0, 0]
    assert mapping_of(policy).config.env_args["shaping"] == 0
    for keywords in ({"env_args": {"shaping": 0}}, {"preset": "none"}):
        assert set(shaping_of(**keywords)[0]) == {None}


def test_the_team_return_sums_the_agents_rewards_over_an_episode():
    env, total = covey.make("mpe/simple_spread", 4), 0
    env.reset()
    for _ in range(25):
        step = env.step(env.sample_actions())
        total += sum(frame.reward.sum(1) for frame in step.values())
    torch.testing.assert_close(step.info["team_return"], total)
