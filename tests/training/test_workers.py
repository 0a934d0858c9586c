import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium
import psutil
import pytest
import torch
import torch.distributed as dist

import covey
from covey.algos import ALGORITHMS
from covey.algos.optimizer import Optimizer
from covey.parallel import process_group
from covey.parallel.pooling import pooling
from covey.training.run import Run
from covey.training.trainer import Trainer
from covey.util import files, moments, nested
from tests.support.envs import Counter, Gift
from tests.support.learners import SMALL, SMALL_DREAMS
from tests.support.runs import assert_same_run, rows


def under_torchrun(folder):
    """What each of two workers does."""
    real, updates = Trainer.advance, []

    def advance(trainer, *arguments):
        real(trainer, *arguments)
        updates.append(checksums := trainer.group.gather(files.checksum(trainer.weights())))
        assert len(set(checksums)) == 1

    for algo, kind in ALGORITHMS.items():
        settings = SMALL_DREAMS if kind.models else SMALL if kind.replays else {"rollout_steps": 4}
        keywords = {"steps": 160, "num_envs": 4, "algo_args": settings | {"normalize_obs": True}, "verbose": False}
        keywords |= {"env_args": {"max_steps": 9}, "eval_every": 80, "eval_episodes": 2}
        keywords["compile"] = algo in ("ppo", "qmix")
        with mock.patch.object(Trainer, "advance", advance):
            covey.train("navigation", algo, out=folder / algo, **keywords)
        assert updates[-1] != updates[0]
        updates.clear()
        if algo in ("ppo", "sac"):
            for callbacks in ([lambda row, _: row["steps"] > 120], []):
                covey.train("navigation", algo, out=folder / f"{algo}-resumed", callbacks=callbacks, **keywords)
    with mock.patch.object(Trainer, "advance", advance):
        torch.manual_seed(dist.get_rank())
        covey.train(Counter, steps=8, num_envs=2, encoder=torch.nn.Linear(1, 3), verbose=False)
        covey.train(Gift, steps=200, num_envs=2, algo_args={"rollout_steps": 1}, verbose=False)

    rank = dist.get_rank()
    with process_group.working_in(process_group.ProcessGroup(rank, 2)) as pair:
        for compiled in (False, True):  # Clipped before averaging, the two entries would be alike.
            flags = torch.zeros(1, dtype=torch.int32) if compiled else None
            optimizer = Optimizer([torch.nn.Parameter(torch.zeros(2))], 1, flags=flags)
            optimizer.step(torch.tensor([[6.0, 0], [0, 8]])[rank], torch.zeros(()))
            assert optimizer.latest[0] == 5
            assert optimizer.mean.tolist() == pytest.approx([0.06, 0.08])
        samples, pooled = 1000 + torch.randn(30, 3, generator=torch.Generator()), moments.Moments((3,))
        for parts in (samples[:10].split([3, 7]), samples[10:].split([20, 0])):
            with pooling([pooled], pair):
                pooled.update(parts[rank])
        torch.testing.assert_close(
            (pooled.mean.float(), pooled.variance.float()), (samples.mean(0), samples.var(0, False)), atol=1e-3, rtol=0
        )
    need_a_folder = ["--checkpoint-seconds", "1", "--eval-every", "500", "--eval-episodes", "2", "--keep-snapshots"]
    assert covey.cli.main.main(["train", "navigation", "--steps", "500", "--episodes", "2", *need_a_folder]) == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback device")
def test_under_torchrun_every_algorithms_workers_hold_the_same_weights_after_each_update_and_resume(tmp_path):
    script = f"import covey.cli.main, pathlib, {__name__} as t; t.under_torchrun(pathlib.Path())"
    words = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words += ["--nproc-per-node=2", "--no-python", sys.executable, "-c", script]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Workers, with 125 envs each: 0 on cpu of") == len(list(tmp_path.glob("runs/*"))) == 1
    for algo in ("ppo", "sac"):
        assert_same_run(tmp_path / algo, tmp_path / f"{algo}-resumed")
    saved = Run(tmp_path / "dqn").read_checkpoint()
    assert [saved[f"workers/{rank}/env/inner/env_id"].tolist() for rank in (0, 1)] == [[0, 1], [2, 3]]
    assert not torch.equal(saved["workers/0/generator"], saved["workers/1/generator"])
    assert nested.under("workers/1/replay", saved)
    assert (rows(tmp_path / "ppo")[-1]["steps"], rows(tmp_path / "ppo")[-1]["episodes"]) == (160, 16)


@pytest.mark.slow
def test_two_workers_learn_navigation():
    others = psutil.Process().children()
    policy = covey.train("navigation", steps=120_000, workers=2, env_args={"shared_rew": False}, verbose=False)
    assert covey.evaluate(policy).success_rate > 0.8
    assert psutil.Process().children() == others


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raise", "die"])
@pytest.mark.posix
def test_a_helpers_failure_is_the_callers_error_and_keeps_the_checkpoint(how, tmp_path):
    class Failing(Counter):
        def step(self, action):
            if process_group.current().rank:
                return 1 / 0 if how == "raise" else os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    gymnasium.register(f"{how}-v0", Failing, disable_env_checker=True)
    kind, message = (ZeroDivisionError, "division") if how == "raise" else (ConnectionError, "worker 1 died")
    with pytest.raises(kind, match=message):
        covey.train(f"gym:{how}-v0", workers=2, num_envs=2, out=tmp_path, verbose=False)
    assert covey.load(tmp_path).groups["agents"].size == 1
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"workers": 0}, "workers must be at least 1"),
        ({"workers": 10**6}, "workers=1,000,000 would need"),
        ({"workers": 2, "num_envs": 5}, "multiple of workers=2"),
        ({"workers": 2, "ray": "auto"}, "ray needs out"),
    ],
)
def test_impossible_requests_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        covey.train("navigation", **keywords)
