"""Saved runs that name `RewardRoute`. Those in saved_runs/with-route are sweeps that were made while it existed."""

import json
import shutil
from unittest import mock

import pytest
import torch

import covey
from covey.experiments.cells import Record
from covey.policy.config import fingerprint
from covey.training.run import Run
from tests.support.runs import in_this_process, rows
from tests.support.saved_runs import SAVED_RUNS, behaviour

FOLDER = SAVED_RUNS / "with-route"
KEYWORDS = {"num_envs": 4, "compile": False, "env_args": {"max_steps": 5}, "eval_every": 40, "eval_episodes": 2}
KEYWORDS |= {"algo_args": {"hidden": [8], "rollout_steps": 10}}
OBS = (torch.arange(2 * 4 * 16) * 7 % 23 / 8 - 1).view(2, 4, 16)
WARNING = "scripted route, which covey no longer has"


def assert_near(found, path):
    torch.testing.assert_close(found.flatten(), torch.tensor(json.loads(path.read_text())), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("version", [2, 3])
def test_it_acts_alike_and_resumes_again_and_again_on_the_scenarios_own_reward(version, tmp_path):
    run = shutil.copytree(FOLDER / f"format-{version}" / "seed=0", tmp_path / "run")
    assert "RewardRoute" in (run / "config.json").read_text()
    assert_near(covey.load(run).act(OBS), FOLDER / f"format-{version}.json")
    earlier, rewards, real = rows(run), [], covey.A2C.prepare

    def prepare(self, nets, batch):
        rewards.append(batch.reward.clone())
        return real(self, nets, batch)

    for steps in (120, 160):
        with pytest.warns(UserWarning, match=WARNING), mock.patch.object(covey.A2C, "prepare", prepare):
            covey.train("dispersion", steps=steps, out=run, verbose=False, **KEYWORDS)
    assert rows(run)[: len(earlier)] == earlier
    assert Run(run).read_weights()["policy/0.pipeline.pieces.1.moments.0.count"] == 160 * 4
    shares = 12 * torch.cat(rewards)  # A piece of food is split between at most four robots.
    torch.testing.assert_close(shares, shares.round())


def test_a_new_run_starts_from_it_or_plays_beside_it():
    old, keywords = FOLDER / "format-2" / "seed=0", {"steps": 8, "num_envs": 2, "verbose": False, "compile": False}
    settings = {"hidden": [8], "lr": 1e-9, "agent_ids": False, "share_weights": True}
    started = covey.train("dispersion", init_from=old, algo_args=settings, **keywords)
    torch.testing.assert_close(started.act(OBS), covey.load(old).act(OBS), atol=0.05, rtol=0)
    beside = covey.train("dispersion", policies={"agents_3": old}, **keywords)
    torch.testing.assert_close(beside.act(OBS)[:, 3], covey.load(old).act(OBS)[:, 3])


@pytest.mark.parametrize("version", [2, 3])
def test_a_sweep_keeps_its_finished_cell(version, tmp_path):
    out = shutil.copytree(FOLDER / f"format-{version}", tmp_path / "study")
    cell = Run(out / "seed=0")
    scores, weights = Record.of(cell).scores, cell.checkpoints()[-1].read_bytes()
    with mock.patch("covey.parallel.executors.processes", in_this_process):
        covey.sweep(KEYWORDS | {"env": "dispersion", "steps": 80, "grid": {"seed": [0]}}, out=out, verbose=False)
    assert Record.of(cell).error is None
    assert Record.of(cell).scores == scores != None  # noqa: E711
    assert cell.checkpoints()[-1].read_bytes() == weights


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_connectors_after_a_route_keep_their_weights_and_memories(version, tmp_path):
    """Those runs begin with another connector that has no state, which is renamed here."""
    run = shutil.copytree(SAVED_RUNS / f"format-{version}" / "ppo", tmp_path / "run")
    data = json.loads((run / "config.json").read_text())
    saved = fingerprint(data)
    data["policies"]["agents"]["connectors"][0] |= {"name": "RewardRoute", "arguments": {"route": "passage"}}
    (run / "config.json").write_text(json.dumps(data))
    with mock.patch("covey.training.run.fingerprint", return_value=saved):
        assert_near(behaviour(covey.load(run)), SAVED_RUNS / f"format-{version}" / "ppo.json")
        with pytest.warns(UserWarning, match=WARNING):
            covey.train("navigation", steps=240, env_args=data["env_args"], out=run, verbose=False)
    assert rows(run)[-1]["steps"] == 240
