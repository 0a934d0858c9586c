"""covey beside its peers: python benchmarks/peers.py [vmas] [jaxmarl] [collector] [learning] [startup]

Each part rewrites its table in docs/benchmarks.md, and `vmas` also draws the plot. The two sides take turns, so that
both meet the same drift in the machine's speed. That page describes each method.

JaxMARL's pins conflict with covey's, so `jaxmarl` needs JAXMARL_PYTHON: the Python of an environment that has it.
"""

import functools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import vmas
from common import NAVIGATION, Race, Table, describe_machine, finish, median_race, speed_up, thread_counts
from matplotlib.figure import Figure

import covey
from covey.api import timing

DOCS = Path(__file__).parents[1] / "docs"
SCENARIOS = (
    "simple_spread",
    "navigation",
    "balance",
    "transport",
    "flocking",
    "discovery",
    "give_way",
    "joint_passage",
)
SIZES = (64, 1024, 16384)
TURNS, SECONDS = 5, 0.2


def vmas_seconds_per_step(env, seconds):
    spent, steps = 0.0, 0
    while spent < seconds:
        actions = env.get_random_actions()
        start = time.perf_counter()
        env.step(actions)
        if actions[0].is_cuda:
            torch.cuda.synchronize()
        spent += time.perf_counter() - start
        steps += 1
    return spent / steps


def in_turns(*sides):
    """Each side's median seconds, at whichever thread count suits it best. The first turn is left out."""
    times = {}
    for _ in range(TURNS + 1):
        for threads in thread_counts():
            torch.set_num_threads(threads)
            for side in sides:
                times.setdefault(side, {}).setdefault(threads, []).append(side())
    return [min(statistics.median(each[1:]) for each in times[side].values()) for side in sides]


def stepper(name, num_envs, **options):
    timing.stagger(env := covey.make(name, num_envs, **options))
    return functools.partial(timing.seconds_per_step, env, SECONDS)


def rate(count):
    return f"{count / 1e3:,.{0 if count >= 1e4 else 1}f}k"


def against_vmas():
    table, ratios = Table("scenario", *(f"{size:,} envs" for size in SIZES)), {}
    for name in SCENARIOS:
        cells = []
        for size in SIZES:
            peer = functools.partial(vmas_seconds_per_step, vmas.make_env(name, size, seed=0), SECONDS)
            ours, theirs = in_turns(stepper(name, size), peer)
            ratios[name, size] = theirs / ours
            cells.append(f"{rate(size / ours)}, {rate(size / theirs)}: {speed_up(theirs / ours)}")
        table.row(name, *cells, ok=ratios[name, 1024] >= 25)
    means = [statistics.geometric_mean(ratios[name, size] for name in SCENARIOS) for size in SIZES]
    table.row("geometric mean", *(speed_up(mean) for mean in means), ok=min(means[:2]) >= 60 and means[2] >= 40)
    draw(ratios)
    return table


def draw(ratios):
    axes = Figure((7, 3.6), layout="constrained").subplots()
    names = sorted(SCENARIOS, key=lambda name: ratios[name, 1024])
    for size, marker in zip(SIZES, "^os", strict=True):
        axes.plot([ratios[name, size] for name in names], names, marker, label=f"{size:,} envs")
    ticks = [1, 3, 10, 30, 100, 300, 1000]
    axes.set(xscale="log", xlim=(1, None), xlabel="covey's env-steps a second, as a multiple of VMAS's")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.grid(color="0.9")
    axes.legend(loc="upper left")
    axes.figure.savefig(DOCS / "images" / "speed.png", dpi=110)


def against_jaxmarl():
    table = Table("agents", "envs", "covey", "JaxMARL", "ratio")
    for agents, size in ((3, 1024), (3, 16384), (100, 64)):
        words = [os.environ["JAXMARL_PYTHON"], Path(__file__).with_name("jaxmarl_peer.py"), str(size), str(agents)]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def peer(process=process):
                print(file=process.stdin, flush=True)
                return float(next(line for line in process.stdout if line.startswith("seconds")).split()[1])

            peer()
            ours, theirs = in_turns(stepper("simple_spread", size, n_agents=agents), peer)
        cells = rate(size / ours), rate(size / theirs), speed_up(theirs / ours)
        table.row(agents, f"{size:,}", *cells, ok=theirs >= 5 * ours)
    return table


def collector():
    import torchrl_peer

    table = Table("policy", "on covey", "on VMAS", "ratio")
    for policy in ("TorchRL's random one", "two layers of 64 units"):
        envs = covey.to_torchrl("navigation", num_envs=512), torchrl_peer.vmas_env("navigation", 512)
        batches = [torchrl_peer.seconds_per_batch(env, 100, random="random" in policy) for env in envs]
        ours, theirs = in_turns(*(each.__next__ for each in batches))
        table.row(policy, rate(51200 / ours), rate(51200 / theirs), speed_up(theirs / ours), ok=theirs >= 10 * ours)
    return table


def learning():
    import torchrl_peer

    def theirs(settings, limit, *task):
        race = Race(*task)
        for steps, act in torchrl_peer.mappo(*task[:2], 0, **settings):
            if race.check(steps, lambda step, act=act: act(step["agents"].obs)) or race.spent > limit:
                break
        return race

    covey.train("navigation", steps=1000, verbose=False)  # Pays for the imports.
    balance = "balance", {"n_agents": 4}, lambda r: r.return_mean >= 50
    table = Table("task", "covey, median of 3 seeds", "TorchRL's settings", "TorchRL", "ratio")
    for task, label, limit, target in (
        (NAVIGATION, "tutorial", 300, 25),
        (NAVIGATION, "tuned", 60, 0),
        (balance, "tuned", 240, 5),
    ):
        if label == "tutorial" or task is balance:
            median = median_race(*task)
        peer = theirs(getattr(torchrl_peer, label.upper()), limit, *task)
        ratio = peer.spent / median.spent
        table.row(
            task[0],
            median,
            label,
            peer,
            f"{'' if peer.won else 'over '}{speed_up(ratio)}",
            ok=median.won and ratio >= target,
        )
    return table


def startup():
    def seconds(*words, **variables):
        start = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL, env=os.environ | variables)
        return time.perf_counter() - start

    table, program = (
        Table("", "seconds"),
        "import covey; e = covey.make('navigation'); e.reset(); e.step(e.sample_actions())",
    )
    table.row("`covey --help`", f"{(quick := seconds('-m', 'covey', '--help')):.2f}", ok=quick < 1)
    table.row("`import torch` alone", f"{seconds('-c', 'import torch'):.1f}")
    with tempfile.TemporaryDirectory() as cache:
        for label in ("to the first step of `navigation`, compiling its kernels", "the same on later runs"):
            table.row(label, f"{seconds('-c', program, WARP_CACHE_PATH=cache):.1f}")
    return table


if __name__ == "__main__":
    describe_machine("vmas", "torchrl")
    parts = {
        "vmas": against_vmas,
        "jaxmarl": against_jaxmarl,
        "collector": collector,
        "learning": learning,
        "startup": startup,
    }
    for part in sys.argv[1:] or parts:
        text, page = str(parts[part]()), DOCS / "benchmarks.md"
        page.write_text(
            re.sub(rf"(<!-- {part} -->\n\n)(\|.*\n)*", lambda found, text=text: found[1] + text, page.read_text())
        )
    finish()
