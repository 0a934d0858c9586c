"""Work in parallel threads gives what it gives alone."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import covey
from covey.util import seeds
from tests.adapters.vmas_support import Yard

COLD_START = """
import os, sys, threading
from concurrent.futures import ThreadPoolExecutor
import torch
import covey

def trace(name, num_envs, barrier=None):
    make = covey.make
    if barrier:
        barrier.wait()
    env = make(name, num_envs, seed=3, max_steps=9)
    env.reset()
    return [frame.obs for _ in range(20) for frame in env.step(env.sample_actions()).values()]

torch.set_num_threads(2)
sys.setswitchinterval(1e-5)
jobs, stderr = [("navigation", 4), ("navigation", 2048), ("simple_tag", 2048)], os.fstat(2)
barrier = threading.Barrier(len(jobs))
with ThreadPoolExecutor(len(jobs)) as pool:
    together = list(pool.map(lambda job: trace(*job, barrier), jobs))
print([all(map(torch.equal, found, trace(*job))) for found, job in zip(together, jobs)])
print(os.path.samestat(stderr, os.fstat(2)))
"""


@pytest.mark.slow
def test_scenarios_made_at_once_in_a_new_process_give_their_own_steps_and_leave_stderr_alone():
    done = subprocess.run([sys.executable, "-c", COLD_START], capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines() == ["[True, True, True]", "True"], done.stderr


def test_threads_that_borrow_the_global_generators_get_their_own_draws():
    class Slow(Yard):
        def reset_world_at(self, env_index=None):
            time.sleep(0.01)
            super().reset_world_at(env_index)

    def weights():
        with seeds.initializing(1, "weights"):
            time.sleep(0.01)
            return torch.rand(3)

    def draws(kind, barrier=None):
        env = covey.make(Slow, 2, seed=4) if kind == "bridge" else None
        if barrier:
            barrier.wait(60)
        return [(env.reset()["agents"].obs if env else weights()).tolist() for _ in range(5)]

    kinds, before = ["bridge", "bridge", "weights", "weights"], torch.get_rng_state()
    alone, barrier = [draws(kind) for kind in kinds], threading.Barrier(len(kinds))
    with ThreadPoolExecutor(len(kinds)) as pool:
        assert list(pool.map(lambda kind: draws(kind, barrier), kinds)) == alone
    assert torch.equal(torch.get_rng_state(), before)
