"""What this machine has: devices, cores and memory."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from covey.util import cgroups, members
from covey.util.exhaustion import TooLargeError

_CPU = torch.device("cpu")
_ALWAYS_FITS = 2**24  # bytes
_BYTES_PER_JSON_BYTE = 10  # once it is parsed
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


def find_device(name: str | torch.device) -> torch.device:
    """The torch device called `name`, with its index filled in."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'mps', got {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "mps":
        if device.index or not torch.backends.mps.is_available():
            raise ValueError(f"device {name!r} is not available: torch finds no such Apple GPU. Use 'cpu'")
        return torch.device("mps", 0)
    if (device.index or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise ValueError(f"device {name!r} is not available: torch finds {found} CUDA devices. Use 'cpu'")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def cores() -> int:
    """How many this process can keep busy, which under a scheduler or in a container are fewer than the machine's."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, cgroups.cpu_quota())))


@functools.cache
def fit_threads() -> None:
    """Torch starts a thread for each of the machine's cores, and under a quota they would wait for each other."""
    is_chosen = os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}
    if not is_chosen and torch.get_num_threads() > (quota := cgroups.cpu_quota()):
        torch.set_num_threads(max(1, int(quota)))


def require_memory(size: int, what: str, device: torch.device = _CPU) -> None:
    """Refuse an allocation of `size` bytes that cannot fit, before the system kills the process for it."""
    size *= members.current().count
    if size > _ALWAYS_FITS and size > (free := _free_memory(device)):
        raise TooLargeError(
            f"{what} would need about {min(size, 2**99) / 2**30:,.1f} GiB of memory, "
            f"but {free / 2**30:,.1f} GiB is free on {device}"
        )


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that makes uninitialised tensors, which must fit."""
    require_memory(math.prod(shape) * dtype.itemsize, f"a tensor of shape {list(shape)}", device)
    # With only a template to parse, this is the quickest way that torch has to allocate.
    return functools.partial(torch.empty_like, torch.empty((), dtype=dtype, device=device).expand(shape))


def require_readable(path: Path) -> None:
    """Refuse a JSON file that is too large to parse."""
    require_memory(_BYTES_PER_JSON_BYTE * path.stat().st_size, f"reading {path}")


class checking_tensors(torch.overrides.TorchFunctionMode):
    """While it lasts, each new tensor must fit: for building networks, whichever options their sizes come from."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            shape = args[0] if args and isinstance(args[0], Sequence) else args or kwargs.get("size", ())
            device = torch.device(kwargs.get("device") or _CPU)
            size = math.prod(map(int, shape)) * (kwargs.get("dtype") or torch.float32).itemsize
            require_memory(size * (device.type != "meta"), f"a network with a tensor of shape {list(shape)}", device)
        return func(*args, **kwargs)


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from handing mid-sized blocks back to the system, only to fault them in again next step.

    It raises its thresholds to the largest block it has seen freed, up to 32 MiB. Elsewhere this does nothing.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # torch would use it again.
        return torch.cuda.mem_get_info(device)[0] + cached
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available, *cgroups.headroom(used.rss)]
    if psutil.LINUX:  # as set by ulimit -v and -d
        caps = (process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)
        free += [cap - taken for cap, taken in caps if cap != psutil.RLIM_INFINITY]
    return max(min(free), 0)
