"""Workers on this machine. The calling process is the first, and the others are its helpers."""

import contextlib
import ipaddress
import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from covey.parallel import children
from covey.parallel.process_group import PATIENCE, LostWorkerError, pickled_job, portable
from covey.util.resources import fit_threads, require_memory

_BYTES_PER_WORKER = 2**28  # torch alone takes about this
_REPORTING_SECONDS = 10  # for the helper that caused a loss to end


@contextlib.contextmanager
def helpers(workers: int, backend: str, job: Callable[[], object]) -> Iterator[None]:
    """While it lasts, this process is rank 0 of a process group whose other ranks do `job`."""
    require_memory(workers * _BYTES_PER_WORKER, f"workers={workers:,}")
    pickled = pickled_job(job)
    fit_threads()
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(_on_loopback())
        store, share, others = str(Path(folder, "store")), max(1, threads // workers), []
        for rank in range(1, workers):
            variables = {"OMP_NUM_THREADS": str(share), "LOCAL_RANK": str(rank)}
            others.append(children.Child(f"worker {rank}", serve, variables, abrupt=True))
            stack.callback(others[-1].stop)
        for rank, child in enumerate(others, 1):
            child.send((store, backend, rank, workers, pickled))
        for child in others:  # Joining would wait in vain for one that cannot start.
            if (failure := _answer(child)) is not None:
                raise failure
        _join(store, backend, 0, workers)
        stack.callback(dist.destroy_process_group)
        torch.set_num_threads(share)
        stack.callback(torch.set_num_threads, threads)
        try:
            yield
        except LostWorkerError as lost:
            raise _cause(others) or lost from None


def serve(requests: Iterator[Any]) -> Generator[BaseException | None, None, None]:
    """In a helper: None once it is ready, and then its error, if it fails. The others learn of that as it ends."""
    warnings.simplefilter("ignore")  # The first worker has the same to say.
    store, backend, rank, workers, pickled = next(requests)
    try:
        job = pickle.loads(pickled)
        yield None
        _join(store, backend, rank, workers)
        job()
    except KeyboardInterrupt:  # The first worker has saved the run, and says so.
        pass
    except Exception as error:
        (sent := portable(error)).add_note(traceback.format_exc())
        yield sent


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


def _answer(child: children.Child) -> BaseException | None:
    try:
        return child.receive()  # type: ignore[no-any-return]
    except children.WorkerError as error:
        return LostWorkerError(str(error))


def _cause(others: Sequence[children.Child]) -> BaseException | None:
    """Why a helper stopped, other than that another did."""
    running, deadline = list(others), time.monotonic() + _REPORTING_SECONDS
    while running and time.monotonic() < deadline:
        for child in [each for each in running if each.process.poll() is not None]:
            running.remove(child)
            if not isinstance(error := _answer(child), LostWorkerError) or child.process.returncode:
                return error
        time.sleep(0.05)
    return None
