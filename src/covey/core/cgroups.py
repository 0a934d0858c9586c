"""The memory that Linux's control groups leave this process: a container's, a SLURM job's, or a service's."""

import contextlib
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
    groups = dict.fromkeys(_FILES, "/")
    for line in _text(_MEMBERSHIP).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        groups |= dict.fromkeys(_FILES.keys() & controllers.split(","), path)
    for controller, (limit_file, usage_file, prefix) in _FILES.items():
        own = PurePosixPath(groups[controller].lstrip("/"))
        for folder in (_MOUNT / controller / group for group in (own, *own.parents)):
            if (limit := _text(folder / limit_file)).isdigit():
                stats = dict(line.partition(" ")[::2] for line in _text(folder / "memory.stat").splitlines())
                cached = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                usage = _text(folder / usage_file)
                yield int(limit) - (max(int(usage) - cached, 0) if usage.isdigit() else own_bytes)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
