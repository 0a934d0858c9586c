"""Running independent jobs: in child processes that stay for the next job, or as tasks on a Ray cluster."""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from covey.parallel import children, cluster

Submit: TypeAlias = Callable[[bytes], "Future[Any]"]
"""It takes a job, as `process_group.pickled_job` gives it."""


@contextlib.contextmanager
def processes(count: int) -> Iterator[Submit]:
    """Each has one thread. One that dies fails its job with a ChildProcessError, and is replaced."""
    own: dict[int, children.Child] = {}  # by thread
    starting, over = threading.Lock(), threading.Event()

    def ask(job: bytes) -> Any:
        with starting:
            if over.is_set():
                return None
            if (child := own.get(thread := threading.get_ident())) is None or child.process.poll() is not None:
                child = own[thread] = children.Child("its process", serve, {"OMP_NUM_THREADS": "1"}, abrupt=True)
        child.send(job)
        try:
            return child.receive()
        except children.WorkerError:
            if code := child.process.returncode:
                raise ChildProcessError(f"its process ended with the code {code}") from None
            raise

    with ThreadPoolExecutor(count) as threads:
        try:
            yield lambda job: threads.submit(ask, job)
        finally:
            with starting:
                over.set()
            for child in own.values():
                child.stop()


def serve(jobs: Iterator[bytes]) -> Generator[Any, None, None]:
    """In a child. It ends as soon as its parent does, even within a job, so that it holds no lock for long."""
    return (pickle.loads(job)() for job in jobs)


@contextlib.contextmanager
def ray_tasks(address: str, cpus: int, gpus: int) -> Iterator[Submit]:
    """Each task gets that many. Ray runs one again if its process or machine dies."""
    with cluster.connected(address) as ray:
        for kind, wanted in (("CPU", cpus), ("GPU", gpus)):  # Ray itself would wait for the cluster to grow.
            if (most := max(node["Resources"].get(kind, 0) for node in ray.nodes())) < wanted:
                raise ValueError(f"each run needs {wanted} {kind}s, but no machine of the cluster has over {most:g}")
        task, started = ray.remote(num_cpus=cpus, num_gpus=gpus)(_work), []

        def submit(job: bytes) -> "Future[Any]":
            started.append(task.remote(job, Path.cwd()))
            return started[-1].future()  # type: ignore[no-any-return]

        try:
            yield submit
        finally:
            for each in started:
                ray.cancel(each)


def _work(job: bytes, folder: Path) -> Any:
    with contextlib.suppress(OSError):  # Relative paths mean what they did to the caller.
        os.chdir(folder)
    return pickle.loads(job)()
