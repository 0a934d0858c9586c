"""Seeds as one batch, beside the same seeds one after another: python benchmarks/together.py [WORD ...]

Each time is of a whole `covey.sweep` in one process on one thread, with its start, its checkpoints and its scoring, and
with the kernels in the cache.
"""

import sys
import tempfile
import time

from common import JAXMARL, Table, describe_machine, finish

import covey

SPREAD = {"env": "mpe/simple_spread", "algo": "ppo", "preset": "none", "num_envs": 16}
FORAGING = {"env": "lbf/8x8-2p-2f-coop", "num_envs": 16}
CASES = {
    "IPPO, JaxMARL's settings": SPREAD | {"algo_args": JAXMARL, "steps": 100_000},
    "the same, for longer": SPREAD | {"algo_args": JAXMARL, "steps": 500_000},
    "A2C": SPREAD | {"algo": "a2c", "steps": 100_000},
    "QMIX": FORAGING | {"algo": "qmix", "steps": 20_000},
}


def seconds_of(study, seeds, together):
    with tempfile.TemporaryDirectory() as out:
        start, grid = time.perf_counter(), {"grid": {"seed": list(range(seeds))}}
        assert not covey.sweep(study | grid, out=out, jobs=1, together=together, verbose=False).failed
        return time.perf_counter() - start


if __name__ == "__main__":
    describe_machine()
    table = Table("16 seeds of 16 envs", "steps", "one after another, s", "as one batch, s", "share of the time")
    for name, study in CASES.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            seconds_of(study | {"steps": 5000, "compile": True}, 1, 1)
            apart, together = (seconds_of(study, 16, size) for size in (1, 16))
            share = together / apart
            table.row(name, f"{study['steps']:,}", f"{apart:.1f}", f"{together:.1f}", f"{share:.2f}", ok=share <= 0.7)
    finish()
