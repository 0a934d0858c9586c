"""Abuse that takes too long for a test: python benchmarks/endurance.py [kills] [memory] [disk FOLDER]

kills: `covey train` is killed 50 times, each at a random moment after it has begun to train. It saves after every
    update, so many kills fall within a checkpoint. The result must equal that of a run that was left alone.
memory: the process's size over 10 million steps, with checkpoints.
disk: FOLDER must be on a small disk of its own, such as a tmpfs of 4 MB, because this fills it in the middle of a run.
"""

import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import Table, describe_machine, finish

import covey
from covey.training.run import Run

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.runs import assert_same_run

KILLS = 50
LINE = "-u -m covey train navigation --steps 60k --num-envs 20 --rollout-steps 8 --episodes 1 --checkpoint-seconds 0"


def start(out):
    return subprocess.Popen([sys.executable, *LINE.split(), "--out", out], stdout=subprocess.PIPE, text=True)


def kills(scratch):
    draws, killed, torn = random.Random(0), 0, 0
    for _ in range(KILLS):
        with start(scratch / "cut") as process:
            next(line for line in process.stdout if str(scratch) in line)
            time.sleep(draws.uniform(0, 0.2))
            process.kill()
        killed += process.returncode < 0 and not (scratch / "cut/checkpoints/step-000000060000.safetensors").exists()
        torn += any(scratch.rglob("*.partial"))
    for name in ("cut", "whole"):
        start(scratch / name).communicate()
    assert_same_run(scratch / "cut", scratch / "whole")
    Table("kills", "that left a partial file", "result").row(killed, torn, "bit for bit", ok=killed == KILLS)


def memory(scratch):
    sizes = {}
    watch = [lambda row, _: sizes.update({row["steps"] // 10**6: psutil.Process().memory_info().rss / 1e6})]
    lean = {"epochs": 1, "minibatch_size": 2048, "hidden": (16, 16)}
    covey.train("navigation", steps=10**7, num_envs=1000, algo_args=lean, out=scratch, callbacks=watch, verbose=False)
    table = Table("MB after 1 million steps", "after 5 million", "after 10 million")
    table.row(*(f"{sizes[n]:.0f}" for n in (0, 4, 10)), ok=sizes[10] < 1.02 * sizes[0])


def disk(scratch, folder):
    def fill(row, _):
        with contextlib.suppress(OSError), (folder / "filler").open("ab", buffering=0) as file:
            while row["steps"] > 2000 and file.tell() < 10**8:
                file.write(bytes(4096))

    keywords = {"steps": 8000, "num_envs": 20, "checkpoint_seconds": 0, "algo_args": {"rollout_steps": 8}}
    try:
        covey.train("navigation", out=folder / "run", callbacks=[fill], verbose=False, **keywords)
    except OSError as error:
        print(error)
    kept = Run(folder / "run").checkpoints()[-1].name
    (folder / "filler").unlink()
    for out in (folder / "run", scratch):
        covey.train("navigation", out=out, verbose=False, **keywords)
    assert_same_run(folder / "run", scratch)
    Table("resumed from", "result").row(kept, "bit for bit", ok="8000" not in kept)


if __name__ == "__main__":
    describe_machine()
    words = iter(sys.argv[1:] or ("kills", "memory"))
    for part in words:
        with tempfile.TemporaryDirectory() as scratch:
            more = [Path(next(words))] if part == "disk" else []
            {"kills": kills, "memory": memory, "disk": disk}[part](Path(scratch), *more)
    finish()
