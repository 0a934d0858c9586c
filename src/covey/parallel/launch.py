"""Starting the workers of a data-parallel run. However they start, each then makes the same call of `train`."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from covey.parallel import local, process_group
from covey.parallel.process_group import ProcessGroup
from covey.util.resources import find_device


def torchrun_rank() -> int | None:
    """This process's rank, if torchrun started it as one of several."""
    launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return int(os.environ["RANK"]) if launched else None


def backend_for(device: str | torch.device | None) -> str:
    return "cpu:gloo,cuda:nccl" if str(device).startswith("cuda") else "gloo"


@contextlib.contextmanager
def joined(
    workers: int | None, device: str | torch.device | None, again: Callable[[], object]
) -> Iterator[tuple[ProcessGroup, str | torch.device | None]]:
    """This process's group and device. If the other workers are not running yet, they are started, and call `again`."""
    inner = process_group.current().size > 1  # A callback may train something of its own.
    if workers is None:
        workers = 1 if inner or torchrun_rank() is None else int(os.environ["WORLD_SIZE"])
    if workers == 1:
        with process_group.working_in(ProcessGroup()) as alone:
            yield alone, device
        return
    if inner:
        raise ValueError("a run with workers cannot start within another")
    with contextlib.ExitStack() as stack:
        running = dist.is_initialized() or torchrun_rank() is not None
        device = _own_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if running else workers)
        if not running:
            stack.enter_context(local.helpers(workers, backend_for(device), again))
        elif not dist.is_initialized():
            dist.init_process_group(backend_for(device), timeout=process_group.PATIENCE)  # It stays, for the next run.
        if dist.get_world_size() != workers:
            raise ValueError(f"workers={workers}, but this process is one of {dist.get_world_size()}")
        if isinstance(device, torch.device) and device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield stack.enter_context(process_group.working_in(ProcessGroup(dist.get_rank(), workers))), device


def _own_device(device: str | torch.device | None, here: int) -> torch.device | None:
    """One for each of the workers that are `here`, on this machine."""
    if device is None or (found := find_device(device)).type == "cpu":
        return None
    if found.type != "cuda" or torch.device(device).index is not None:
        raise ValueError(f"workers cannot share the device {device!r}. Use 'cpu', or 'cuda' to give each its own")
    if here > torch.cuda.device_count():
        raise ValueError(f"{here} workers need a GPU each, but this machine has {torch.cuda.device_count()}")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
