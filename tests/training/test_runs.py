import json
import os
import shutil
import signal
from dataclasses import make_dataclass

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import covey
from covey.policy.config import FORMAT
from covey.scenarios import SimpleSpread
from covey.training.collector import Collector
from covey.training.run import Run
from covey.util import files
from tests.support.runs import assert_same_run, rows
from tests.support.saved_runs import CONNECTORS, FAMILIES, POOL, SAVED_RUNS, SINCE_FORMAT, behaviour


def train(out, **changes):
    changes.setdefault("algo_args", None if "algo" in changes else {"rollout_steps": 16})
    settings = {"steps": 2400, "num_envs": 20, "env_args": {"max_steps": 13}, "checkpoint_seconds": 0, "verbose": False}
    return covey.train(changes.pop("env", "navigation"), out=out, **settings | changes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "my run é")


class Crash(BaseException):
    pass


def at_call(monkeypatch, owner, name, number, event):
    """Make `event` happen just before the `number`th call of a function."""
    original, calls = getattr(owner, name), iter(range(1, 10**9))
    monkeypatch.setattr(owner, name, lambda *a, **k: (event() if next(calls) == number else None, original(*a, **k))[1])


def crash():
    raise Crash


def test_a_run_is_json_safetensors_and_tensorboard_events(run):
    assert json.loads((run / "config.json").read_text())["format"] == FORMAT
    assert {"steps", "seconds", "return_mean"} <= json.loads((run / "metrics.jsonl").read_text().splitlines()[0]).keys()
    last = rows(run)[-1]
    assert (last["steps"], last["length_mean"], last["episodes"]) == (2400, 13, 180)
    assert sum(v for k, v in last.items() if "/reward/" in k) == pytest.approx(last["return_mean"], abs=1e-5)
    event = EventAccumulator(str(run)).Reload().Scalars("return_mean")[-1]
    assert (event.step, event.value) == (2400, pytest.approx(last["return_mean"]))
    assert [path.suffix for path in (run / "checkpoints").iterdir()] == [".safetensors"] * 2


def test_a_loaded_policy_acts_like_the_trained_one_and_without_out_nothing_is_written(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    obs = torch.randn(5, 4, 18)
    assert torch.equal(covey.load(run).act(obs), train(None, checkpoint_seconds=5).act(obs))
    assert list(tmp_path.iterdir()) == [run]
    assert covey.evaluate(run, episodes=2).length_mean == 13


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (Collector, "_store", 1),
        (Collector, "_store", 29),
        (os, "fsync", 1),
        (os, "fsync", 4),
        (os, "fsync", 7),
        (os, "fsync", 8),
        (Run, "write_checkpoint", 2),
    ],
)
def test_a_run_that_dies_resumes_bit_for_bit(owner, name, number, finished, tmp_path, monkeypatch):
    at_call(monkeypatch, owner, name, number, crash)
    with pytest.raises(Crash):
        train(tmp_path)
    train(tmp_path)
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize(
    "changes",
    [
        {"env": "balance", "algo": "ppo", "algo_args": {"share_weights": False, "rollout_steps": 8}},
        {"env": "simple_spread", "env_args": {"continuous_actions": False}},
    ],
)
def test_ctrl_c_saves_and_the_run_resumes_bit_for_bit(changes, tmp_path, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    train(tmp_path / "whole", **changes)
    at_call(monkeypatch, Collector, "_store", 20, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", **changes, checkpoint_seconds=1000)
    assert 400 <= Run(tmp_path / "cut").read_checkpoint()["workers/0/counters"][0] < 2400
    assert signal.getsignal(signal.SIGINT) is handler
    train(tmp_path / "cut", **changes)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_half_written_row_and_checkpoint_are_dropped(run, finished):
    newest = Run(run).checkpoints()[-1]
    newest.rename(newest.with_name(newest.name + files.PARTIAL))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 13')
    train(run)
    assert_same_run(run, finished)
    assert not list(run.rglob("*.partial"))


def test_only_steps_may_change_and_only_upwards(run):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for changes, message in [
        ({"seed": 1}, "seed is 0 there but 1 here"),
        ({"algo_args": {"lr": 0.5, "rollout_steps": 16}}, r"algo.lr is [\d.]+ there but 0.5 here"),
        ({"env_args": {"max_steps": 13, "shared_rew": False}}, "env_args.shared_rew"),
        ({"steps": 100}, "raised but not lowered"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(run, **changes)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    earlier = rows(run)
    train(run, steps=3000, env_args={"max_steps": "13", "n_agents": 4})
    assert rows(run)[: len(earlier)] == earlier
    assert rows(run)[-1]["steps"] == Run(run).config().steps == 3000


def test_a_second_trainer_in_the_same_folder_is_refused(run):
    with Run(run).claim(Run(run).config()), pytest.raises(ValueError, match="another process is training"):
        train(run)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(ValueError, match="is not empty"):
        train(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        train(tmp_path / "thesis.tex")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def newest(run):
    return Run(run).checkpoints()[-1]


DAMAGE = {
    "no config": (lambda run: (run / "config.json").unlink(), "has no config.json"),
    "cut config": (lambda run: edit(run / "config.json", lambda b: b[:50]), "config.json is damaged"),
    "foreign config": (lambda run: (run / "config.json").write_text("[]"), "no format version"),
    "missing key": (lambda run: edit(run / "config.json", lambda b: b.replace(b'"algo"', b'"x"')), "lacks 'algo'"),
    "newer format": (
        lambda run: edit(run / "config.json", lambda b: b.replace(f'"format": {FORMAT}'.encode(), b'"format": 99')),
        "Upgrade",
    ),
    "edited config": (
        lambda run: edit(run / "config.json", lambda b: b.replace(b"relu", b"tanh")),
        "does not belong|different run",
    ),
    "no checkpoints": (lambda run: shutil.rmtree(run / "checkpoints"), "checkpoint"),
    "empty checkpoint": (lambda run: newest(run).write_bytes(b""), "is damaged"),
    "cut checkpoint": (lambda run: edit(newest(run), lambda b: b[:-9]), "is damaged.*Delete it to go back to step-"),
    "flipped bit": (lambda run: edit(newest(run), lambda b: b[:-999] + bytes([b[-999] ^ 1]) + b[-998:]), "checksum"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_run_is_refused_clearly(kind, run):
    damage, message = DAMAGE[kind]
    damage(run)
    for use in (covey.load, train):
        with pytest.raises(ValueError, match=message):
            use(run)


def test_damaged_metrics_stop_a_resume_but_not_loading(run):
    edit(run / "metrics.jsonl", lambda data: b"garbage\n" + data)
    covey.load(run)
    with pytest.raises(ValueError, match=r"metrics\.jsonl is damaged at line 1"):
        train(run, steps=3000)


@pytest.mark.parametrize(
    ("version", "family"), [(v, family) for family in FAMILIES for v in range(SINCE_FORMAT.get(family, 1), FORMAT + 1)]
)
def test_a_saved_run_of_each_format_and_family_still_acts_and_resumes(version, family, tmp_path):
    run = shutil.copytree(SAVED_RUNS / f"format-{version}" / family, tmp_path / "run")
    expected = json.loads((SAVED_RUNS / f"format-{version}" / f"{family}.json").read_text())
    torch.testing.assert_close(behaviour(covey.load(run)), torch.tensor(expected), atol=1e-4, rtol=1e-4)
    config, earlier = Run(run).config(), rows(run)
    same = {"algo": config.algo, "num_envs": config.num_envs, "env_args": config.env_args}
    same |= POOL if family == "vdn" else {}
    train(run, steps=2 * config.steps, connectors=CONNECTORS if family == "ppo" else None, **same)
    assert rows(run)[: len(earlier)] == earlier
    assert rows(run)[-1]["steps"] == 2 * config.steps


def test_a_copy_of_a_checkpoint_is_neither_loaded_nor_deleted(run):
    copy = shutil.copy(Run(run).checkpoints()[0], run / "checkpoints" / "step-best.safetensors")
    train(run, steps=3000)
    assert copy.exists()
    assert Run(run).read_checkpoint()["workers/0/counters"][0] == 3000


def test_a_run_resumes_after_its_scenario_gains_an_option(tmp_path):
    older = make_dataclass("Task", [], bases=(SimpleSpread,), kw_only=True)
    newer = make_dataclass("Task", [("wind", float, 0.0)], bases=(SimpleSpread,), kw_only=True)
    train(tmp_path, env=older, steps=120, env_args={})
    with pytest.raises(ValueError, match=r"env_args\.wind is None there but 1\.0 here"):
        train(tmp_path, env=newer, steps=240, env_args={"wind": 1})
    train(tmp_path, env=newer, steps=240, env_args={})
    assert rows(tmp_path)[-1]["steps"] == 240
