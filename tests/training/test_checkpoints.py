"""Checkpoints pass to and from the disk in pieces, on any file system."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

import covey
from covey.training.run import Run
from covey.util import tensor_files
from covey.util.tensor_files import Stream
from tests.support.envs import Counter
from tests.support.saved_runs import SAVED_RUNS

linux = pytest.mark.skipif(not psutil.LINUX, reason="it reads /proc")


def train(out, steps=80, **changes):
    settings = {"warmup_steps": 40, "buffer_size": 200, "minibatch_size": 8, "hidden": (8,)}
    return covey.train(Counter, "dqn", steps=steps, num_envs=4, out=out, algo_args=settings, verbose=False, **changes)


def flip(run, part):
    """One bit of the first tensor whose name has `part`."""
    data = bytearray((path := Run(run).checkpoints()[-1]).read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    entry = next(entry for name, entry in json.loads(data[8:start]).items() if part in name and all(entry["shape"]))
    data[start + entry["data_offsets"][0]] ^= 1
    path.write_bytes(data)


def test_the_safetensors_library_reads_what_is_written_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_PIECE_BYTES", 7)
    grid, path = torch.arange(15.0).view(3, 5), tmp_path / "file"
    tensors = {"flags": grid > 4, "turned": grid.T, "column": grid[:1, 1], "none": grid[:0], "é": grid[1, 1].double()}
    tensors |= {"half": grid.bfloat16(), "same": grid, "wide": torch.tensor([2**40]).expand(3)}
    tensor_files.write(path, {name: Stream.of(each) for name, each in tensors.items()}, {"note": "x"})
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, atol=0, rtol=0)
    with tensor_files.opened(path) as (streams, notes):
        torch.testing.assert_close({name: each.read() for name, each in streams.items()}, tensors, atol=0, rtol=0)
    assert notes == {"note": "x"}


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    tensors, path = {"a": torch.tensor([1.0, 2]), "b": torch.tensor([[3]])}, tmp_path / "file"
    tensor_files.write(path, {name: Stream.of(each) for name, each in tensors.items()}, {"note": "x"})
    data = path.read_bytes()
    for i in range(len(data)):
        path.write_bytes(data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :])
        with pytest.raises(tensor_files.DamageError), tensor_files.opened(path) as (streams, _):
            [each.check() for each in streams.values()]


def test_damage_to_the_replay_stops_only_a_resume(tmp_path):
    policy, obs = train(tmp_path / "a"), torch.rand(5, 1, 1)
    flip(tmp_path / "a", "replay/rings")
    assert torch.equal(covey.load(tmp_path / "a").act(obs, allow_unmasked=True), policy.act(obs, allow_unmasked=True))
    train(tmp_path / "b", init_from=tmp_path / "a")
    with pytest.raises(ValueError, match=r"damaged \(the checksum of workers/0/replay.*Delete it"):
        train(tmp_path / "a", 120)
    assert Run(tmp_path / "a").config().steps == 80
    flip(tmp_path / "b", "policy/")
    with pytest.raises(ValueError, match="checksum of policy/"):
        covey.load(tmp_path / "b")


def test_damage_to_a_checkpoint_of_format_1_is_noticed(tmp_path):
    flip(run := shutil.copytree(SAVED_RUNS / "format-1" / "qmix", tmp_path / "run"), "policy/")
    with pytest.raises(ValueError, match="checksum"):
        covey.load(run)


@linux
def test_a_resumed_run_holds_no_checkpoint_open_or_mapped(tmp_path):
    def look(*_):
        held.append(Path("/proc/self/maps").read_text() + str(psutil.Process().open_files()))

    held, keywords = [], {"eval_every": 1000, "eval_episodes": 1}
    train(tmp_path, **keywords)
    kept = train(tmp_path, 120, callbacks=[look], **keywords), covey.load(tmp_path)
    look(kept)
    assert len(held) > 1
    assert str(tmp_path / "checkpoints") not in "".join(held)


@pytest.mark.slow
@linux
def test_saving_resuming_and_loading_copy_no_replay_buffer(tmp_path):
    program = """
import pathlib, re, sys, gymnasium, numpy, psutil, covey, covey.algos.sizes

class Wide(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (25_000,)), gymnasium.spaces.Discrete(2)
    def reset(self, **_): return numpy.ones(25_000, "f"), {}
    def step(self, _): return numpy.ones(25_000, "f"), 0.0, False, False, {}

def peak(job):
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    job()
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1000

covey.algos.sizes.Sizes._fit_warm_up = lambda _: None  # These runs only fill the buffer.
algo = covey.DQN(buffer_size=1000, warmup_steps=2000, minibatch_size=2, hidden=(2,), normalize_obs=False)
train = lambda out, steps=1000: covey.train(Wide, algo, steps=steps, num_envs=10, out=out, verbose=False)
train(sys.argv[1] + "/first", 10)
usual, run = peak(lambda: train(None)), sys.argv[1] + "/run"
print(peak(lambda: train(run)) - usual, peak(lambda: train(run, 1010)) - usual)
before = psutil.Process().io_counters().read_chars
covey.load(run)
print((psutil.Process().io_counters().read_chars - before) / 1e6)
"""
    megabytes = subprocess.check_output([sys.executable, "-W", "ignore", "-c", program, tmp_path], text=True).split()
    assert Run(tmp_path / "run").checkpoints()[-1].stat().st_size > 100e6
    assert [float(each) < 40 for each in megabytes] == [True] * 3, megabytes
    shutil.rmtree(tmp_path / "run")


def failing_for_folders(monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


@linux
@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENOLCK])
@pytest.mark.posix
def test_a_file_system_without_folder_syncs_or_locks_gets_warnings(number, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    train(tmp_path)
    failing_for_folders(monkeypatch, number)
    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.warns(UserWarning, match="file system") as caught:
        train(tmp_path, 160, checkpoint_seconds=0)
    assert ["no locks" in str(each.message) for each in caught] == [True, False, False]  # The run has two folders.
    assert Run(tmp_path).saved_steps() == 160


@linux
def test_a_failing_disk_is_still_an_error(tmp_path, monkeypatch):
    failing_for_folders(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        train(tmp_path)
