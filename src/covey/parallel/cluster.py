"""Workers on a Ray cluster. Ray Train places them, and starts them all again if one dies; they then resume the run."""

import contextlib
import functools
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from covey.parallel.launch import backend_for
from covey.parallel.process_group import PATIENCE, LostWorkerError, pickled_job, portable
from covey.util.extras import needing

_RESTARTS = 3


def run(job: Callable[[], Any], address: str, workers: int, device: str | torch.device | None, folder: Path) -> Any:
    """The first worker's result of `job`. `folder` is where the run's own folder lies."""
    with needing("ray", "training on a Ray cluster"):
        from ray import train
        from ray.train.torch import TorchConfig, TorchTrainer
        from ray.util.queue import Queue
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if str(device or "cpu") not in ("cpu", "cuda"):
        raise ValueError(f"on a Ray cluster, device must be 'cpu', or 'cuda' for a GPU each; got {device!r}")
    gpu, order = str(device) == "cuda", pickled_job(job)
    variables = {
        name: value for name, value in os.environ.items() if name.startswith("WANDB_") and name != "WANDB_API_KEY"
    }
    with contextlib.ExitStack() as stack:
        ray = stack.enter_context(connected(address))
        _require_room(ray, workers, "GPU" if gpu else "CPU")
        # Ray Train keeps its own notes in a folder, and checks that every worker can reach it.
        notes = folder / f".ray-{uuid.uuid4().hex[:8]}"
        stack.callback(shutil.rmtree, notes, ignore_errors=True)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        errors = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        stack.callback(errors.shutdown)
        failures = train.FailureConfig(max_failures=_RESTARTS, controller_failure_limit=_RESTARTS)  # No endless wait.
        trainer = TorchTrainer(
            functools.partial(_work, order, os.getcwd(), variables, errors),  # noqa: PTH109
            torch_config=TorchConfig(backend=backend_for(device), timeout_s=int(PATIENCE.total_seconds())),
            scaling_config=train.ScalingConfig(num_workers=workers, use_gpu=gpu),
            run_config=train.RunConfig(name=notes.name, storage_path=str(folder), failure_config=failures),
        )
        if threading.current_thread() is threading.main_thread():  # Ray Train would leave its own handler behind.
            stack.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        try:
            result = trainer.fit().return_value
        except SystemExit:  # That is how its handler ends.
            raise KeyboardInterrupt from None
        except train.TrainingFailedError as error:
            if errors.empty():
                raise LostWorkerError(f"the workers died or found no room {_RESTARTS + 1} times: {error}") from error
        if not errors.empty():
            raise errors.get()
        return cloudpickle.loads(result)


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """The module `ray`. A connection that the user has made already is used, and stays."""
    with needing("ray", "a Ray cluster"):
        import ray
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address)
            except ConnectionError as error:
                raise ValueError(f"there is no Ray cluster at {address!r}: {error}") from None
            stack.callback(ray.shutdown)
        yield ray


def _work(order: bytes, folder: str, variables: dict[str, str], errors: Any) -> bytes | None:
    """A death makes Ray Train start over. An error of the run's own would only come again, so it ends all quietly."""
    os.environ.update(variables)
    with contextlib.suppress(OSError):  # Relative paths mean what they did to the caller.
        os.chdir(folder)
    try:
        return cloudpickle.dumps(cloudpickle.loads(order)())  # type: ignore[no-any-return]
    except LostWorkerError:
        if errors.empty():
            raise
    except Exception as error:
        errors.put(portable(error))
    torch.distributed.destroy_process_group()  # The others are waiting for this one.
    return None


def _require_room(ray: Any, workers: int, kind: str) -> None:
    """Ray itself would wait for the cluster to grow."""
    total, free = ray.cluster_resources().get(kind, 0), ray.available_resources().get(kind, 0)
    if free < workers:
        raise ValueError(f"workers={workers} need a {kind} each, but {free:g} of the cluster's {total:g} are free")
