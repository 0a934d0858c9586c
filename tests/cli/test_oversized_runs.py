"""Whatever a run's files ask for is checked first, even if its checkpoint has been made to match."""

import json
import shutil
from unittest import mock

import pytest

import covey
from covey.cli.main import main
from covey.parallel import children
from covey.policy.config import fingerprint
from covey.training.run import Run
from covey.util import tensor_files

HUGE = 10**13


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for env in ("navigation", "gym:CartPole-v1"):
        covey.train(env, covey.PPO(memory="gru"), steps=8, num_envs=4, out=folder / env[:3], verbose=False)
    return folder


def edited(source, folder, path, value, *, signed):
    run = shutil.copytree(source, folder / "run")
    part = config = json.loads((run / "config.json").read_text())
    *parents, key = path.split(".")
    for name in parents:
        part = part[name]
    part[key] = value
    (run / "config.json").write_text(json.dumps(config))
    if signed:
        with tensor_files.opened(Run(source).checkpoints()[-1]) as (streams, notes):
            tensor_files.write(Run(run).checkpoints()[-1], streams, notes | {"config": fingerprint(config)})
    return run


@pytest.fixture
def refusal(capsys, monkeypatch):
    monkeypatch.setattr(children, "Child", mock.Mock(side_effect=AssertionError))

    def line(*words):
        assert main([str(word) for word in words]) == 2
        (error,) = capsys.readouterr().err.splitlines()
        return error

    return line


@pytest.mark.parametrize(
    ("env", "path", "value", "message"),
    [
        ("nav", "groups.agents.size", HUGE, "has the size"),
        ("nav", "policies.agents.seats.agents", [0, 1, 2, HUGE], "other agents"),
        ("nav", "policies.agents.algo.hidden", [HUGE], "GiB of memory"),
        ("nav", "policies.agents.algo.memory_units", 10**7, "must be at most"),
        ("gym", "groups.agents.action_space.n", HUGE, "GiB of memory"),
        ("nav", "env_args.n_agents", HUGE, "GiB of memory"),
        ("nav", "env_args.n_lidar_rays", HUGE, "must be at most"),
        ("gym", "env_args.processes", 500, "processes cannot be among"),
        ("gym", "env_args.num_envs", 10**5, "num_envs cannot be among"),
        ("gym", "env_args.env_kwargs", {"num_envs": 10**5, "vectorization_mode": "async"}, "unexpected keyword"),
    ],
)
@pytest.mark.parametrize("signed", [False, True])
def test_opening_it_is_refused_in_one_line(env, path, value, message, signed, runs, refusal, tmp_path):
    run = edited(runs / env, tmp_path, path, value, signed=signed)
    commands = [["eval"], ["render", "--out", tmp_path / "a.png"], ["play"], ["export", "--out", tmp_path / "a.onnx"]]
    for command, *flags in commands[: 3 if signed and path.startswith("env_args") else 4]:
        error = refusal(command, run, *flags)
        assert message in error or (not signed and "does not belong" in error)


@pytest.mark.parametrize(
    ("path", "value"), [("num_envs", 99_999), ("workers", 500), ("policies.agents.algo.rollout_steps", HUGE)]
)
def test_resuming_it_builds_nothing(path, value, runs, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("covey.api.envs.make", mock.Mock(side_effect=AssertionError))
    run = edited(runs / "gym", tmp_path, path, value, signed=False)
    assert "does not belong" in refusal("train", "gym:CartPole-v1", "--out", run)


def test_plot_checks_what_it_reads(runs, refusal, tmp_path):
    run = edited(runs / "nav", tmp_path, "groups.agents.size", HUGE, signed=False)
    words = "plot", run, "--metric", "seconds", "--out", tmp_path / "a.png"
    assert "has the size" in refusal(*words)
    shutil.copy(runs / "nav" / "config.json", run)
    for line in ('{"steps": 1, "seconds": {}}', f'{{"steps": {10**400}, "seconds": 1}}', "[" * 10**5):
        (run / "metrics.jsonl").write_text(line + "\n")
        assert "damaged" in refusal(*words)


def test_a_checkpoint_cannot_claim_more_than_it_holds(runs, refusal, tmp_path):
    run = shutil.copytree(runs / "gym", tmp_path / "run")
    header = json.dumps({"x": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}}).encode()
    for length in (len(header), HUGE):
        Run(run).checkpoints()[-1].write_bytes(length.to_bytes(8, "little") + header)
        assert "is damaged" in refusal("eval", run)
