"""Running the parts of a launch side by side on the CPU."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
import warp as wp

from covey.compiler import native
from covey.compiler.threads import openmp
from covey.sim.kernels.types import FORWARD_ONLY

wp.set_module_options(FORWARD_ONLY)

Part = tuple[int, Any]
"""Its first env, and Warp's bounds for its number of envs."""
SECONDS_PER_THREAD = 12e-6
"""With less work than this each, waking threads costs more than it saves."""


def job_for(entry: Any, packet: Any, parts: Sequence[Part]) -> torch.Tensor:
    """What `run_job` needs to call a kernel's `entry` on each part."""
    kernel = native.address_of(entry), ctypes.addressof(packet), ctypes.sizeof(packet)
    each = [number for first, bounds in parts for number in (first, ctypes.addressof(bounds))]
    return torch.tensor([*openmp(), torch.get_num_threads(), *kernel, len(parts), *each], device="cpu")


# This borrows torch's threads, with no Python on the way. Each always gets the same envs, which stay in its cache.
@wp.func_native(
    """
    #ifndef __CUDA_ARCH__
    struct Job {
        void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
        signed (*thread)(), (*threads)();
        long long wanted;
        void (*entry)(void* bounds, void* packet);
        void* packet;
        long long size, count;
        struct { long long first; void* bounds; } parts[1];
    };
    ((Job*)job.data)->parallel([](void* given) {
        Job* job = (Job*)given;
        void* packet = __builtin_alloca(job->size);
        memcpy(packet, job->packet, job->size);
        for (int k = job->thread(); k < job->count; k += job->threads()) {
            *(int*)packet = (int)(job->parts + k)->first;
            job->entry((job->parts + k)->bounds, packet);
        }
    }, job.data, ((Job*)job.data)->wanted, 0);
    #endif
    """
)
def _in_parallel(job: wp.array[wp.int64]) -> None: ...


@wp.kernel
def run_job(first: int, job: wp.array[wp.int64]) -> None:
    _in_parallel(job)
