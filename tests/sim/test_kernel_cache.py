"""A kernel cache that is damaged, or cannot be written, costs only time."""

import errno
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import warp as wp

from covey.compiler.native import start_warp
from covey.sim.kernels.launch import Launch


@wp.kernel(module="unique", enable_backward=False)
def double(first: int, values: wp.array[float]):
    values[first + wp.tid()] = 2.0 * values[first + wp.tid()]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """As a new process would, with a cache of its own. Returns the warnings."""
    start_warp()
    monkeypatch.setattr(wp.config, "kernel_cache_dir", str(tmp_path))

    def anew():
        double.module.unload()
        with warnings.catch_warnings(record=True, action="always") as caught:
            Launch(double, 1, torch.device("cpu"))(values := torch.tensor([20.5]))
        assert (values.item(), wp.config.kernel_cache_dir) == (41, str(tmp_path))
        return " ".join(str(each.message) for each in caught)

    return anew


def test_a_damaged_entry_is_rebuilt(launch, tmp_path):
    assert launch() == ""
    (code,), (meta,) = tmp_path.glob("*/*.o"), tmp_path.glob("*/*.meta")
    good = code.read_bytes()
    code.write_bytes(spoilt := good[:200] + bytes([good[200] ^ 1]) + good[201:])
    assert launch() == ""
    assert code.read_bytes() != spoilt
    for seal in tmp_path.glob("*/*.sha256"):  # As Warp alone would have left it.
        seal.unlink()
    meta.write_text("{")
    assert f"{tmp_path} cannot be used (an entry is damaged)" in launch()
    assert not meta.exists()


def test_a_cache_that_cannot_be_written_is_named(launch, tmp_path, monkeypatch):
    def mkdir(path, *arguments, make=Path.mkdir, **keywords):
        if path.is_relative_to(tmp_path):
            raise OSError(errno.EROFS, "Read-only file system")
        make(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "mkdir", mkdir)
    assert f"{tmp_path} cannot be used (Read-only file system)" in (said := launch())
    assert "WARP_CACHE_PATH" in said


def test_warp_starts_where_its_cache_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WARP_CACHE_PATH", str(tmp_path / "file" / "cache"))
    program = "from covey.compiler import native; print(native.cache_folder().parent)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert str(tmp_path / "file" / "cache") in done.stderr
    assert not Path(done.stdout.strip()).exists()
