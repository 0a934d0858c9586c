"""Workers on this machine. The calling process is the first, and the others are its helpers."""

import contextlib
import ipaddress
import os
import pickle
import socket
import subprocess
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from covey.parallel import children
from covey.parallel.process_group import PATIENCE, LostWorkerError, parcel, portable
from covey.util.resources import fit_threads, require_memory

_BYTES_PER_WORKER = 2**28  # torch alone takes about this
_LAST_WORDS_SECONDS = 10


@contextlib.contextmanager
def helpers(workers: int, backend: str, job: Callable[[], object]) -> Iterator[None]:
    """While it lasts, this process is rank 0 of a process group whose other ranks do `job`."""
    require_memory(workers * _BYTES_PER_WORKER, f"workers={workers:,}")
    order = parcel(job)
    fit_threads()
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(_on_loopback())
        store, share, processes = str(Path(folder, "store")), max(1, threads // workers), []
        for rank in range(1, workers):
            processes.append(children.start(serve, {"OMP_NUM_THREADS": str(share), "LOCAL_RANK": str(rank)}))
            stack.callback(children.stop, processes[-1])
        for rank, process in enumerate(processes, 1):
            children.send(process, pickle.dumps((store, backend, rank, workers, order)))
        for rank, process in enumerate(processes, 1):  # Joining would wait in vain for one that cannot start.
            if (failure := _answer(process, rank)) is not None:
                raise failure
        _join(store, backend, 0, workers)
        stack.callback(dist.destroy_process_group)
        torch.set_num_threads(share)
        stack.callback(torch.set_num_threads, threads)
        try:
            yield
        except LostWorkerError as lost:
            raise _cause(processes) or lost from None


def serve() -> None:
    """A helper's whole life. It answers None once it is ready; and then again, with its error, if it fails."""
    orders, replies = children.streams()
    warnings.simplefilter("ignore")  # The first worker has the same to say.
    try:
        store, backend, rank, workers, order = pickle.load(orders)
        threading.Thread(target=lambda: (orders.read(), os._exit(0)), daemon=True).start()  # It outlives no caller.
        job = pickle.loads(order)
        pickle.dump(None, replies)
        replies.flush()
        _join(store, backend, rank, workers)
        job()
    except KeyboardInterrupt:  # The first worker has saved the run, and says so.
        pass
    except Exception as error:
        (sent := portable(error)).add_note(traceback.format_exc())
        with contextlib.suppress(OSError), replies:
            pickle.dump(sent, replies)
    os._exit(0)  # At once, which is how the others learn of a failure.


def _join(store: str, backend: str, rank: int, workers: int) -> None:
    dist.init_process_group(backend, init_method=f"file://{store}", timeout=PATIENCE, rank=rank, world_size=workers)


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """There, no other machine can reach the workers. NCCL reads its variable only when it is first used."""
    loopback = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(each.family == socket.AF_INET and ipaddress.ip_address(each.address).is_loopback for each in addresses)
    )
    before = {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    os.environ.update(dict.fromkeys(before, loopback))
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _answer(process: children.Child, rank: int) -> BaseException | None:
    assert process.stdout is not None
    try:
        error: BaseException | None = pickle.load(process.stdout)
    except (EOFError, pickle.UnpicklingError):
        return LostWorkerError(f"worker {rank} died, with exit code {process.wait()}")
    return error


def _cause(processes: Sequence[children.Child]) -> BaseException | None:
    """Why a helper stopped, other than that another did."""
    for _ in range(10 * _LAST_WORDS_SECONDS):
        for rank, process in enumerate(processes, 1):
            with contextlib.suppress(subprocess.TimeoutExpired):
                if process.stdout and not process.stdout.closed and process.wait(0.1 / len(processes)) is not None:
                    error = _answer(process, rank)
                    process.stdout.close()
                    if process.returncode or not isinstance(error, LostWorkerError):
                        return error
    return None
