"""Ending a run whose worker has died or failed. Gloo notices that by itself, but NCCL would wait out its patience."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from covey.parallel.process_group import PATIENCE, LostWorkerError, ProcessGroup

_BEAT_SECONDS = 1.0
_NOTICING_SECONDS = 3.0  # for this worker to meet the loss by itself
_LEAVING_SECONDS = 20.0  # and then to heed the error, before its process is ended
_WAKEUP = getattr(signal, "SIGURG", None)  # Nothing else uses it, and by default it does nothing.
_MESSAGE = "another worker has died or failed"
# It outlives the connections. To free it, Gloo's thread would need the GIL, which torch 2.7 holds while joining it.
_COUNTS = torch.zeros(2, dtype=torch.int32, device="cpu")


@contextlib.contextmanager
def watching(group: ProcessGroup) -> Iterator[None]:
    """Meanwhile, a thread in each worker asks after the others, over connections of its own.

    If one is lost, the others get a `LostWorkerError`. A process that is too stuck to take that is ended.
    """
    if group.size == 1:
        yield
        return
    left, failed, lost = threading.Event(), threading.Event(), threading.Event()

    def raise_if_lost(*_: object) -> None:
        if lost.is_set() and not left.is_set():
            raise LostWorkerError(_MESSAGE)

    def watch() -> None:
        if _all_end_well(heartbeats, group.size, left, failed) or left.wait(_NOTICING_SECONDS):
            return
        lost.set()
        if wakeup is not None:
            signal.pthread_kill(caller, wakeup)
        if "nccl" in dist.get_backend():  # This frees a thread that waits for the GPU, but may itself wait.
            threading.Thread(target=dist.distributed_c10d._abort_process_group, daemon=True).start()
        if not left.wait(_LEAVING_SECONDS):
            print(f"covey: error: {_MESSAGE}, and worker {group.rank} is stuck waiting", file=sys.stderr, flush=True)
            os._exit(1)

    group.any(False)  # Connecting would wait in vain for one that is dead already.
    heartbeats = dist.new_group(backend="gloo", timeout=PATIENCE)
    caller, wakeup = threading.get_ident(), _WAKEUP if threading.current_thread() is threading.main_thread() else None
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group, heartbeats)
        if wakeup is not None:
            stack.callback(signal.signal, wakeup, signal.signal(wakeup, raise_if_lost) or signal.SIG_DFL)
        (thread := threading.Thread(target=watch, name="covey watchdog", daemon=True)).start()
        try:
            yield
        except BaseException:
            failed.set()
            raise
        finally:
            left.set()
            thread.join(_NOTICING_SECONDS if failed.is_set() else None)


def _all_end_well(heartbeats: Any, workers: int, left: threading.Event, failed: threading.Event) -> bool:
    """Returns once every worker has left, or any has failed or died."""
    while True:
        _COUNTS.numpy()[:] = left.wait(_BEAT_SECONDS), failed.is_set()
        try:
            heartbeats.allreduce([_COUNTS]).wait()
        except RuntimeError:
            return False
        have_left, have_failed = _COUNTS.tolist()
        if have_failed or have_left == workers:
            return not have_failed
