"""From C++ to a function that Python can call, by the clang inside Warp, with a cache on disk."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import warp as wp
from warp._src import build, context

from covey.compiler.graph import Untraceable
from covey.util import files

LOADING = threading.RLock()
"""Held for whatever may start Warp, or compile or load a module: two threads must not do that at once."""

_FLAGS = "-march=native -mprefer-vector-width=512 -fno-unroll-loops"
_QUIET = "-Wfatal-errors -Wno-psabi"  # Vectors are passed only among a kernel's own functions, so their ABI is moot.
TILE = 32
"""Rows that a learner's kernel takes together."""
_DIGEST_BYTES = 32
_HEADERS = ("lanes.h", "runtime.h", "sorting.h", "products.h", "sequences.h")


class BuildError(Untraceable):
    """This platform's compiler or linker has refused a kernel."""


class BuildTarget(NamedTuple):
    """What a kernel is compiled for."""

    lanes: int
    """How many floats a vector holds; or 1, for a row in each thread."""
    tile: int
    """How many rows go through the graph together."""
    fused: bool
    """Whether the headers' products and polynomials use fused multiply-adds. A traced `a * b + c` never does."""

    def preamble(self) -> str:
        headers = (Path(__file__).with_name(name).read_text() for name in _HEADERS)
        return "\n".join([f"#define LANES {self.lanes}", f"#define TILE {self.tile}", *headers])


_LOADED: dict[tuple[str, BuildTarget], bytes] = {}  # the name of each source's module


@functools.cache
def vector_lanes() -> int:
    """How many floats a vector holds. It follows torch, so ``ATEN_CPU_CAPABILITY=avx2`` switches AVX-512 off."""
    return {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)


def for_learning(tile: int = TILE) -> BuildTarget:
    """Matrix products are quickest with a tile of two vectors or more."""
    return BuildTarget(vector_lanes(), tile, fused=True)


def for_simulating() -> BuildTarget:
    """The fewer envs a tile has, the more often none needs a piece of work. Rounding is that of Warp's kernels."""
    return BuildTarget(vector_lanes(), vector_lanes(), fused=False)


def load(
    source: str, name: str = "run", announce: Callable[[], None] | None = None, target: BuildTarget | None = None
) -> Callable[[int], None]:
    """The function ``extern "C" void name(void*)`` of `source`, which may use the headers.

    `announce` is called first, if it is not in the cache. It raises `BuildError`.
    """
    with LOADING:
        start_warp()
        llvm = cast(Any, context.runtime).llvm
        if (key := (source, target or for_learning())) not in _LOADED:
            _LOADED[key] = _link(llvm, *key, announce)
        if not (address := llvm.wp_lookup(_LOADED[key], name.encode())):  # Only now are its symbols resolved.
            raise BuildError("its kernel could not be linked")
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """For a call of Warp's compiler, which raises plain exceptions."""
    try:
        yield
    except Exception as error:
        raise BuildError(f"its kernel could not be built ({error})") from error


def cache_folder() -> Path:
    """It lies in Warp's, which ``WARP_CACHE_PATH`` moves."""
    start_warp()
    return Path(str(wp.config.kernel_cache_dir), "covey")


def start_warp() -> None:
    """Start Warp without its banner, or its warning to CPU users that there is no CUDA driver."""
    with LOADING:
        _start_quietly()


def warn_of_cache(folder: object, problem: str) -> None:
    files.warn_once(
        f"the kernel cache in {folder} cannot be used ({problem}), so kernels are compiled anew. "
        "If that goes on, delete it, or set WARP_CACHE_PATH to a folder that you can write to"
    )


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _link(llvm: Any, source: str, target: BuildTarget, announce: Callable[[], None] | None) -> bytes:
    flags = _FLAGS + {16: "", 8: " -target-feature -avx512f"}.get(vector_lanes(), "")
    flags += " -ffp-contract=on" * target.fused  # Warp's `fuse_fp` only permits it.
    text = f"{target.preamble()}\n{source}"
    cpu = llvm.wp_get_host_cpu_name(), sorted(llvm.wp_get_host_cpu_features().split(b","))
    machine = llvm.wp_llvm_version(), llvm.wp_get_cpu_target_triple(), cpu
    key = hashlib.sha256(repr((text, flags, machine)).encode()).hexdigest()[:32]
    if (code := _read(path := cache_folder() / f"{key}.o")) is None:
        if announce is not None:
            announce()
        code = _compile(text, flags, target.fused, path)
    if llvm.wp_load_obj_from_bytes(code, len(code), module := f"covey_{key}".encode(), wp.config.legacy_cpu_linker):
        raise BuildError(f"its kernel could not be loaded ({path})")
    return module


def _read(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if data[:_DIGEST_BYTES] == _digest(path, data[_DIGEST_BYTES:]):
            return data[_DIGEST_BYTES:]
    return None


def _compile(text: str, flags: str, fused: bool, path: Path) -> bytes:
    with building(), tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "kernel.cpp"), Path(folder, "kernel.o")
        source.write_text(text)
        build.build_cpu(str(built), str(source), extra_flags=f"{flags} {_QUIET}", fuse_fp=fused)
        code = built.read_bytes()
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            partial.write_bytes(_digest(path, code) + code)
    return code


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _find_cache() -> None:
    """Warp cannot start without a folder."""
    chosen = wp.config.kernel_cache_dir
    try:
        build.init_kernel_cache(chosen)
    except OSError as error:
        warn_of_cache(wp.config.kernel_cache_dir, str(error.strerror))
        chosen = tempfile.mkdtemp(prefix="covey-kernels-")
        atexit.register(shutil.rmtree, chosen, ignore_errors=True)
    finally:
        wp.config.kernel_cache_dir = chosen


@functools.cache
def _start_quietly() -> None:
    if context.runtime is None:
        _find_cache()
    if wp.config.log_level == wp.LOG_INFO:
        wp.config.log_level = wp.LOG_WARNING
    # The warning comes from native code, so it has to be caught at the file descriptor.
    with tempfile.TemporaryFile() as caught:
        original = os.dup(2)
        os.dup2(caught.fileno(), 2)
        try:
            wp.init()
        finally:
            os.dup2(original, 2)
            os.close(original)
        caught.seek(0)
        for line in caught.read().decode(errors="replace").splitlines():
            if "CUDA" not in line or torch.cuda.is_available():
                print(line, file=sys.stderr)
