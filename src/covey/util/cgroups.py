"""The memory and CPU time that Linux's control groups leave this process: a container's, or a SLURM job's."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# By controller, which version 2 leaves blank: the files of the limit and the usage, and the prefix in memory.stat.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def headroom(own_bytes: int) -> Iterator[int]:
    """Bytes, under each limit of its own group and those above. `own_bytes` stands in for a usage that is hidden."""
    for controller, (limit_file, usage_file, prefix) in _FILES.items():
        for folder in _folders(controller):
            if (limit := _text(folder / limit_file)).isdigit():
                stats = dict(line.partition(" ")[::2] for line in _text(folder / "memory.stat").splitlines())
                cached = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                usage = _text(folder / usage_file)
                yield int(limit) - (max(int(usage) - cached, 0) if usage.isdigit() else own_bytes)


def cpu_quota() -> float:
    """How many CPUs' worth of time it may use, under the lowest quota of its own group and those above."""
    quotas = [_text(folder / "cpu.max").partition(" ")[::2] for folder in _folders("")]
    quotas += [(_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")) for folder in _folders("cpu")]
    return min(
        (int(time) / int(period) for time, period in quotas if time.isdigit() and period.isdigit()), default=math.inf
    )


def _folders(controller: str) -> list[Path]:
    """Of its own group and those above. Version 1 may mount several controllers as one, such as ``cpu,cpuacct``."""
    mounts, own = {controller}, PurePosixPath()
    for line in _text(_MEMBERSHIP).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            mounts, own = {controller, controllers}, PurePosixPath(path.lstrip("/"))
    return [_MOUNT / mount / group for mount in mounts for group in (own, *own.parents)]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text("utf-8").strip()
    return ""
