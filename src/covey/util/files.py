"""Files that survive a crash: atomic writes, locks and checksums."""

import contextlib
import errno
import functools
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import filelock
import torch
from torch import Tensor

PARTIAL = ".partial"

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. If all goes well it is synced, and then takes the place of `path` in one step."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # The rename is durable only once its folder is synced.
        _sync(path.parent)


@contextlib.contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """The system releases the lock if the process dies. If another has it, `refusal` is raised as a ValueError."""
    lock = filelock.FileLock(path, fallback_to_soft=False)  # A soft lock would outlive a kill.
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(refusal) from None
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
            raise
        warn_once(f"the file system of {path.parent} has no locks, so nothing keeps a second process out of it")
    try:
        yield
    finally:
        lock.release()


@functools.cache
def warn_once(message: str) -> None:
    """Python's own record of what it has shown is cleared whenever any code changes the filters."""
    warnings.warn(message, stacklevel=1)


def checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = label_crc(name, tensors[name].shape, tensors[name].dtype, crc)
        crc = zlib.crc32(bytes_of(tensors[name]).cpu().numpy().tobytes(), crc)
    return f"{crc:08x}"


def label_crc(name: str, shape: Sequence[int], dtype: torch.dtype, crc: int = 0) -> int:
    """A tensor's checksum covers this, and then its bytes."""
    return zlib.crc32(f"{name}{list(shape)}{dtype}".encode(), crc)


def bytes_of(tensor: Tensor) -> Tensor:
    """Flat. It is a view, if `tensor` is contiguous."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _sync(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED, errno.EBADF, errno.EACCES, errno.EPERM}:
            raise
        warn_once(f"the file system cannot sync the folder {folder}, so a power cut may lose its newest files")
