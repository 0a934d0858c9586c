import errno
import os
import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.algos import ALGORITHMS
from covey.api.train_options import TrainOptions
from covey.experiments import search
from covey.training.run import Run
from covey.util import options


class Peak(gymnasium.Env):
    """Whatever the policy does, it pays most where `x` is 3."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, x=0.0):
        self.x = x

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), -abs(self.x - 3), True, False, {}


QUICK = {"steps": 40, "num_envs": 2, "algo_args": {"rollout_steps": 2, "epochs": 1}}


def test_a_search_finds_a_known_peak_prunes_the_hopeless_and_resumes(tmp_path, capsys):
    keywords = QUICK | {"out": tmp_path, "space": {"env_args.x": {"low": 0.0, "high": 10.0}}}
    covey.tune(Peak, trials=6, **keywords)
    best = covey.tune(Peak, trials=16, **keywords)
    shown = capsys.readouterr().out
    assert best["env_args"]["x"] == pytest.approx(3, abs=0.5)
    assert (shown.count("/16] trial"), shown.count("(untuned): return_mean -3 in")) == (10, 1)
    assert "pruned at 20%" in shown
    assert covey.read_config(tmp_path / "best.yaml")["env_args"] == best["env_args"]
    assert (tmp_path / "trials.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="holds a different search: steps is 40 there but 60 here"):
        covey.tune(Peak, **keywords | {"steps": 60})


def test_a_search_can_minimize_go_on_past_a_bad_trial_and_limit_its_seconds(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)  # On Windows, it may not tick in so short a trial.
    space = {"env_args.x": [9], "algo_args.gamma": [np.float64(0.5), 2]}
    best = covey.tune(Peak, out=tmp_path / "low", trials=8, minimize=True, space=space, **QUICK)
    assert best["env_args"] == {"x": 9}
    assert "failed, gamma must be at most 1" in capsys.readouterr().out
    with pytest.raises(ValueError, match="no trial finished within seconds"):
        covey.tune(Peak, out=tmp_path / "quick", trials=2, seconds=1e-6, **QUICK)
    with pytest.raises(ValueError, match="no trial finished within seconds"):  # A single update takes time too.
        covey.tune(Peak, out=tmp_path / "single", trials=1, seconds=1e-6, **QUICK | {"steps": 4})


@given(st.floats(-1e6, 1e6), st.floats(1e-6, 1e3), st.floats(0, 1))
def test_a_rounded_value_stays_in_its_range_and_near_where_it_was(low, width, share):
    value = search.Interval(low, low + width).rounded(drawn := low + share * width)
    assert low <= value <= low + width
    assert abs(value - drawn) <= 0.051 * width


@pytest.mark.slow
def test_a_search_loses_only_the_trial_that_a_full_disk_or_a_kill_cut_short(tmp_path, monkeypatch, capsys):
    def tried(out, trials):
        covey.tune(Peak, out=out, trials=trials, space={"env_args.x": {"low": 2.999, "high": 2.9999}}, **QUICK)
        return [float(each) for each in re.findall(r"x=([\d.]+)", capsys.readouterr().out)]

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "symlink")
    whole, first = tried("whole", 4), tried("runs/cut", 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            tried("runs/cut", 3)
    with Path("runs/cut/optuna.log").open("a") as file:  # What a kill left of an older search.
        file.write('{"op_code":4,"wor')
    Path("runs/cut/optuna.log.lock").touch()
    assert first + tried("runs/cut", 4) == whole
    assert len(set(whole)) == 3
    assert all(2.999 <= each <= 2.9999 for each in whole)


def test_a_search_that_drew_whole_numbers_goes_on_with_them(tmp_path, monkeypatch, capsys):
    keywords = QUICK | {"out": tmp_path, "space": {"env_args.x": {"low": 0, "high": 9}}}
    with monkeypatch.context() as patch:
        patch.setattr(search, "_kind", lambda _: None)
        covey.tune(Peak, trials=2, **keywords)
    covey.tune(Peak, trials=3, **keywords)
    assert re.search(r"trial 2 \(env_args.x=\d\)", capsys.readouterr().out)


def test_the_command_writes_a_config_that_trains_and_keeps_what_was_given(covey_line):
    shown = covey_line("tune simple --out search --trials 3 --steps 200 --num-envs 10 --lr 0.01 --env-args max_steps=5")
    assert "clip=" in shown
    assert "lr=" not in shown
    covey_line(shown.splitlines()[-1].partition("covey ")[2] + " --out run --episodes 2")
    config = Run("run").config()
    assert (config.env, config.steps, config.algo.lr, config.env_args["max_steps"]) == ("simple", 200, 0.01, 5)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_takes_both_ends_of_its_usual_space(name):
    space = search.usual_space(ALGORITHMS[name], TrainOptions(), has_box=True)
    assert len(space) >= 5
    for end in (0, -1):
        values = {key: (each if isinstance(each, list) else [each.low, each.high])[end] for key, each in space.items()}
        options.build(ALGORITHMS[name], {key.removeprefix("algo_args."): value for key, value in values.items()})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("space: {algo_args.lr: {low: 2, high: 1}}", "low must be below high"),
        ("space: {algo_args.lr: {low: 1, hihg: 2}}", "needs the option 'high'"),
        ("space: {algo_args.lr: 3}", "must be a list of values"),
        ("space: {algo_args.gama: [0.9]}", "Did you mean 'gamma'"),
        ("algo_args: {gamma: 2}", "gamma must be at most 1"),
        ("grid: {seed: [1]}", "is for covey sweep"),
    ],
)
def test_a_mistake_in_a_search_is_named(text, message, covey_line):
    Path("search.yaml").write_text(f"env: simple\nsteps: 20\n{text}")
    assert message in covey_line("tune --config search.yaml --out search", code=2)


def test_settings_that_cannot_go_together_cost_no_trial(tmp_path, capsys):
    space = {"algo_args.minibatch_size": [8, 64, 65, 66, 67], "algo_args.rollout_steps": [4]}
    covey.tune(Peak, "ppo", space=space, steps=80, num_envs=2, trials=4, out=tmp_path)
    assert capsys.readouterr().out.count("(minibatch_size=8 rollout_steps=4)") == 3
    fixed = TrainOptions(algo_args={"memory": "gru", "exploration": "soft"})
    varied = search.usual_space(covey.DQN, fixed, has_box=False)
    assert varied.keys() & {"algo_args.n_step", "algo_args.temperature"} == {"algo_args.temperature"}


def test_without_optuna_it_says_what_to_install(covey_line, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "tuning needs optuna" in covey_line("tune simple --out search", code=2)


def test_a_short_search_draws_only_sizes_that_fit_unless_it_began_with_all():
    import optuna

    whole = search.usual_space(covey.PPO, TrainOptions(), has_box=True)
    short = search.usual_space(covey.PPO, TrainOptions(steps=64, num_envs=2), has_box=True)
    assert short["algo_args.rollout_steps"] == [8, 16, 32]
    assert "algo_args.minibatch_size" not in short
    search.suggest((study := optuna.create_study()).ask(), whole, {"env": "simple"})
    assert search.as_drawn(short, study.trials) == whole
