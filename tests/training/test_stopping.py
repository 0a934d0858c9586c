"""A job that is told to stop saves, and one that has lost a worker ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import gymnasium
import psutil
import pytest

import covey
from covey.parallel import process_group, watchdog
from covey.training import stopping
from covey.training.run import Run
from tests.support.envs import Counter
from tests.support.runs import rows

pytestmark = pytest.mark.posix
SMALL = {"num_envs": 2, "algo_args": {"rollout_steps": 4}, "checkpoint_seconds": 1000, "verbose": False}


@pytest.mark.slow
def test_sigterm_to_every_process_of_a_job_saves_however_often_it_is_passed_on(tmp_path):
    line = "-m covey train gym:CartPole-v1 --steps 5e6 --num-envs 16 --workers 2 --env-args processes=1"
    line += " --compile false --checkpoint-seconds 1000 --out"
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *line.split(), tmp_path], **pipes) as job:
        try:
            while job.poll() is None and not (Run(tmp_path).checkpoints()):
                time.sleep(0.05)
            processes = [*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)]
            for process in 2 * processes:
                process.terminate()
            error = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    saved = int(Run(tmp_path).read_checkpoint()["workers/1/counters"][0])
    assert (len(processes), job.returncode, saved > 0) == (4, 130, True)
    assert error.startswith(f"Stopped and saved at step {saved:,}. ")


@pytest.mark.parametrize(
    ("number", "echo_seconds", "saved"), [(signal.SIGTERM, 1000, 8), (signal.SIGTERM, -1, 0), (signal.SIGINT, 1000, 0)]
)
def test_a_second_request_stops_at_once_but_an_echo_does_not(number, echo_seconds, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", echo_seconds)
    with pytest.raises(KeyboardInterrupt):
        covey.train(Counter, steps=80, out=tmp_path, callbacks=[lambda *_: signal.raise_signal(number)] * 2, **SMALL)
    assert Run(tmp_path).saved_steps() == saved


def test_it_saves_when_the_signal_has_ended_an_envs_own_processes(tmp_path):
    class Late(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            if next(counted) == 18:
                for process in env.processes:
                    process.terminate()
                    process.join()
                signal.raise_signal(signal.SIGTERM)
            return super().step(actions)

    counted = iter(range(0, 1000, 2))
    env = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async")
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="cut short"):
        covey.train(Late(env), steps=80, out=tmp_path, **SMALL)
    with contextlib.suppress(OSError, EOFError):
        env.close(terminate=True)
    assert Run(tmp_path).saved_steps() == 16
    covey.train("gym:CartPole-v1", steps=8, init_from=tmp_path, **SMALL | {"checkpoint_seconds": 5})
    assert rows(tmp_path)[-1]["steps"] == 16


@pytest.mark.slow
def test_the_watchdog_frees_a_worker_that_waits_for_a_dead_one_and_nccl_stays_on_loopback(monkeypatch):
    def wait_as_nccl_would(*_):
        seen.append(os.environ["NCCL_SOCKET_IFNAME"])
        for helper in set(psutil.Process().children()) - others:
            helper.kill()
        threading.Event().wait(60)
        pytest.fail("it was left waiting")

    seen, others = [], set(psutil.Process().children())
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    monkeypatch.setattr(watchdog, "_NOTICING_SECONDS", 0.1)
    with pytest.raises(ConnectionError, match="worker 1 died"):
        covey.train("gym:CartPole-v1", steps=80, workers=2, callbacks=[wait_as_nccl_would], num_envs=2, verbose=False)
    assert seen[0].startswith("lo")
    assert os.environ["NCCL_SOCKET_IFNAME"] == "eth0"


def test_the_watchdog_aborts_nccl_and_ends_a_process_that_is_stuck(monkeypatch, capsys):
    dist, aborted, ended = mock.Mock(), threading.Event(), threading.Event()
    dist.get_backend.return_value = "cpu:gloo,cuda:nccl"
    dist.new_group().allreduce.side_effect = RuntimeError("connection closed by peer")
    dist.distributed_c10d._abort_process_group = aborted.set
    stubs = {"dist": dist, "_WAKEUP": None, "os": mock.Mock(_exit=lambda _: ended.set())}
    for name, value in (stubs | dict.fromkeys(["_BEAT_SECONDS", "_NOTICING_SECONDS", "_LEAVING_SECONDS"], 0)).items():
        monkeypatch.setattr(watchdog, name, value)
    with watchdog.watching(mock.Mock(process_group.ProcessGroup, rank=0, size=2)):
        assert ended.wait(60)
        assert aborted.wait(60)
    assert "worker 0 is stuck" in capsys.readouterr().err
