"""covey and VMAS on one NVIDIA GPU: python benchmarks/gpu.py

Env-steps per second as in `peers.py`, waiting for the GPU after each step. Then `covey train navigation`, as it
stands and with a batch that suits a GPU, scored over 1,000 episodes.
"""

import statistics

import torch
import vmas
from common import Table, describe_machine, finish, timed_training
from peers import vmas_seconds_per_step

import covey
from covey.api import timing

SECONDS = 0.3

if __name__ == "__main__":
    describe_machine("vmas")
    print(torch.cuda.get_device_name())
    table = Table("scenario", "envs", "covey", "VMAS", "ratio")
    for name in ("navigation", "balance", "simple_spread"):
        for size in (1024, 16384, 262144):
            ours, theirs = covey.make(name, size, device="cuda"), vmas.make_env(name, size, device="cuda", seed=0)
            timing.stagger(ours)
            turns = [(timing.seconds_per_step(ours, SECONDS), vmas_seconds_per_step(theirs, SECONDS)) for _ in range(3)]
            fast, slow = (size / statistics.median(times) for times in zip(*turns, strict=True))
            table.row(name, f"{size:,}", f"{fast / 1e6:,.1f}M", f"{slow / 1e6:,.2f}M", f"{fast / slow:.0f}x")

    table = Table("envs", "steps", "seconds", "success")
    covey.train("navigation", steps=1000, device="cuda", verbose=False)
    for num_envs, steps, settings in ((250, 300_000, {}), (8000, 8_000_000, {"minibatch_size": 16_000})):
        policy, seconds = timed_training(
            "navigation", steps=steps, num_envs=num_envs, algo_args=settings, device="cuda"
        )
        success = covey.evaluate(policy, episodes=1000, seed=1000).success_rate
        table.row(f"{num_envs:,}", f"{steps:,}", seconds, f"{success:.1%}", ok=success >= 0.9)
    finish()
