import errno
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.algos import ALGORITHMS
from covey.api.train_options import TrainOptions
from covey.experiments import scores, search, trials
from covey.policy.facade import mapping_of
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


class Choice(covey.Scenario):
    """Each of two agents earns 1 for action 1, and the team return is their sum."""

    max_steps = 1

    def build(self, world):
        world.add_agents("agents", 2, action_space=gymnasium.spaces.Discrete(2))
        world.remember("earned")

    def reset(self, world):
        world.memory["earned"] = world.uniform(1)[:, 0] * 0

    def advance(self, world, actions):
        world.memory["earned"] = actions.float().sum(1)

    def observe(self, world):
        return world.join(world["agents"].active)

    def reward(self, world):
        return world.memory["earned"] / 2

    def info(self, world):
        return {"team_return": world.memory["earned"]}


@dataclass(frozen=True, kw_only=True)
class Marked(covey.PPO):
    """`mark` names a trial, and a huge one gives NaN."""

    mark: float = 0.0

    def loss(self, nets, batch):
        return super().loss(nets, batch) | {"mark": self.mark * (self.mark * nets.critic(batch).square())}


TINY = {"steps": 160, "num_envs": 4, "algo_args": {"rollout_steps": 4, "epochs": 1, "hidden": [8]}}


def score_by(monkeypatch, figure):
    """Each run is scored by `figure` of its config."""

    def score(policy, *_):
        return {True: scores.Scores({"return_mean": figure(mapping_of(policy).config)}, [], contest=False)}

    monkeypatch.setattr(scores, "score", score)


def outcomes(capsys):
    return re.findall(r"\] trial \d+ \((.*?)\): (.*)", capsys.readouterr().out)


@pytest.fixture
def batches(monkeypatch):
    """For each call of `train_together`, the size of the batch in which each run ended."""
    monkeypatch.setenv("COVEY_COMPILE", "1")
    found, train_together = [], trials.train_together

    def spy(*arguments):
        found.append([])
        for ending in train_together(*arguments):
            found[-1].append(ending.together)
            yield ending

    monkeypatch.setattr(trials, "train_together", spy)
    return found


def test_a_trial_is_scored_and_pruned_by_the_mean_of_its_seeds(tmp_path, monkeypatch, capsys):
    """At x=1 the mean is the higher, though the first seed and the last are lower; and the reverse at x=2."""
    table = {0: [1, 1, 1], 1: [0, 6, 0], 2: [2, -4, 2]}
    score_by(monkeypatch, lambda config: table[config.env_args.get("x", 0)][config.seed - 5])
    draws = iter([0, 0, 0, 2, 1])
    monkeypatch.setattr(search, "suggest", lambda trial, *_: {"env_args.x": next(draws, 1)})
    keywords = QUICK | {"out": tmp_path, "seed": 5, "space": {"env_args.x": [0, 1, 2]}}
    covey.tune(Peak, trials=6, seeds=3, **keywords)
    *_, (_, pruned), (_, kept) = outcomes(capsys)
    assert pruned.startswith("pruned at 73%")  # Two runs had ended, and the third was at its first check.
    assert kept.startswith("return_mean 2 (seeds from 0 to 6)")
    with pytest.raises(ValueError, match="seeds is 3 there but 2 here"):
        covey.tune(Peak, seeds=2, **keywords)


def test_one_seed_that_fails_fails_its_trial_and_spares_the_later_ones(tmp_path, capsys):
    seen = set()

    def fault(_, policy):
        config = mapping_of(policy).config
        seen.add(run := (config.env_args.get("x"), config.seed))
        if run == (3, 1):
            raise FloatingPointError("NaN")

    best = covey.tune(Peak, out=tmp_path, trials=2, seeds=3, space={"env_args.x": [3]}, callbacks=[fault], **QUICK)
    assert outcomes(capsys)[1] == ("env_args.x=3", "failed, NaN")
    assert "env_args" not in best
    assert {seed for x, seed in seen if x == 3} == {0, 1}


def test_the_metric_is_the_team_return_if_there_is_one_but_an_older_search_keeps_its_own(tmp_path, capsys):
    keywords = TINY | {"algo": "ppo", "space": {"algo_args.lr": [0.1]}}
    for count in (1, 2):
        covey.tune(Choice, out=tmp_path / "new", trials=count, **keywords)
    assert outcomes(capsys)[1][1].startswith("info/team_return 2 in")
    covey.tune(Choice, out=tmp_path / "new", trials=2, metric="info/team_return", **keywords)

    covey.tune(Choice, out=tmp_path / "old", trials=1, metric="return_mean", verbose=False, **keywords)
    logs = [*map(json.loads, (path := tmp_path / "old/optuna.log").read_text().splitlines())]
    for attributes in (log.get("user_attr", {}) for log in logs):
        for key in ("at_once", "place"):
            attributes.pop(key, None)
        attributes.get("asked", {}).pop("seeds", None)
    path.write_text("".join(json.dumps(log) + "\n" for log in logs if log.get("user_attr") != {}))
    with pytest.raises(ValueError, match="seeds is 1 there but 3 here"):
        covey.tune(Choice, out=tmp_path / "old", seeds=3, **keywords)
    covey.tune(Choice, out=tmp_path / "old", trials=2, **keywords)
    assert outcomes(capsys)[0][1].startswith("return_mean 1 in")


@pytest.mark.parametrize("flag", ["seeds", "together"])
def test_no_runs_at_all_is_a_mistake(flag, covey_line):
    assert f"{flag} must be at least 1" in covey_line(f"tune simple --out search --{flag} 0", code=2)


@pytest.mark.slow
def test_trials_share_a_batch_and_its_seconds_and_each_ends_alone(tmp_path, monkeypatch, capsys, batches):
    import optuna

    score_by(monkeypatch, lambda config: config.algo.mark + config.seed)
    draws, suggest = iter([1, 2, 3, 4, 1e38, -5, 6, 7]), search.suggest

    def scripted(trial, *rest):
        if isinstance(trial, optuna.Trial):
            mark = next(draws)
            trial.study.sampler.sample_independent = lambda *_: mark
        return suggest(trial, *rest)

    monkeypatch.setattr(search, "suggest", scripted)
    space = {"algo_args.mark": {"low": -10, "high": 2e38}}
    best = covey.tune(Choice, Marked, out=tmp_path, trials=9, seeds=2, space=space, compile=True, **TINY)
    ends = dict(outcomes(capsys))
    assert batches[:2] == [[2] * 2, [8] * 8]
    assert sorted(batches[2])[-6:] == [6] * 6
    assert ends["mark=1e+38"].startswith("failed")
    assert ends["mark=-5.0"].startswith("pruned at 20%")
    assert ends["mark=6.0"].startswith("return_mean 6.5 (seeds from 6 to 7)")
    assert best["algo_args"]["mark"] == 7
    logs = map(json.loads, (tmp_path / "optuna.log").read_text().splitlines())
    alone, *rest = [log["user_attr"]["seconds"] for log in logs if "seconds" in log.get("user_attr", {})]
    assert sorted(rest) == pytest.approx([alone * 0.2] + [alone] * 6)
    assert len([*tmp_path.glob("trial-*.yaml")]) == 1


@pytest.mark.slow
def test_a_batch_that_is_cut_short_loses_only_the_trials_under_way(tmp_path, monkeypatch, capsys, batches):
    scored = []

    def figure(config):
        scored.append(config.algo.mark)
        if len(scored) == 5 + 4 * 4 + 2:  # The first of the batch has ended.
            raise KeyboardInterrupt
        return 0

    score_by(monkeypatch, figure)
    keywords = TINY | {"out": tmp_path, "space": {"algo_args.mark": {"low": 1, "high": 2}}, "compile": True}
    with pytest.raises(KeyboardInterrupt):
        covey.tune(Choice, Marked, **keywords)
    assert len(outcomes(capsys)) == 2
    batches.clear()
    covey.tune(Choice, Marked, trials=5, together=2, **keywords)
    assert re.findall(r"\[(\d)/5\] trial (\d)", capsys.readouterr().out) == [("3", "2"), ("4", "3"), ("5", "4")]
    assert batches == [[2, 2], [1]]


@pytest.mark.slow
def test_trials_that_differ_in_their_work_are_timed_each_by_itself(tmp_path, monkeypatch, batches):
    score_by(monkeypatch, lambda _: 0)
    space = {"algo_args.mark": {"low": 1, "high": 2}, "algo_args.epochs": [1, 2]}
    covey.tune(Choice, Marked, out=tmp_path, trials=3, seeds=2, space=space, compile=True, **TINY)
    assert batches == [[2, 2]] * 3
