"""``covey bench ENV``"""

import argparse
import collections
from collections.abc import Mapping
from typing import Any

import torch

from covey.api import envs, profiling, timing
from covey.api.env_resolution import resolve_env
from covey.api.evaluation import USUAL_NUM_ENVS
from covey.cli import common
from covey.util import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help=common.ENV_HELP)
    common.add_env_flags(parser)
    parser.add_argument("--seconds", metavar="SECONDS", default=2.0, help="how long to measure for; default 2")
    parser.add_argument("--train", action="store_true", help="time a round of training, in place of the env's step")
    parser.add_argument("--algo", metavar="NAME", help="with --train: the algorithm; by default the preset's")
    common.add_list(parser, "--algo-args", "with --train: its options, such as epochs=4")


def run(arguments: argparse.Namespace) -> None:
    seconds = options.read("seconds", arguments.seconds, float, above=0)
    env_args = common.key_values(arguments.env_args)
    if arguments.train:
        _time_training(arguments, seconds, env_args)
        return
    if arguments.algo or arguments.algo_args:
        raise ValueError("--algo and --algo-args need --train")
    source, where = resolve_env(arguments.env, env_args), common.keywords(arguments, "num_envs", "device")
    with envs.opened(source, usual_num_envs=USUAL_NUM_ENVS, seed=0, **where) as env:
        timing.stagger(env)
        per_step = timing.seconds_per_step(env, seconds / 2)
        shares = timing.shares_of_step(env, seconds / 2)
    print(
        f"{arguments.env}: {env.num_envs / per_step:,.0f} env-steps/s "
        f"({env.num_envs:,} envs on {env.device}, {torch.get_num_threads()} threads, random actions, with resets)"
    )
    stages = collections.defaultdict(list)
    for name, reason in env.compiled_parts().items():
        stages[reason].append(name)
    for reason, names in stages.items():
        print(
            f"Compiled: {', '.join(names)}" if reason is None else f"Not compiled: {', '.join(names)}, because {reason}"
        )
    rows = [(phase, f"{1e6 * share * per_step:,.0f}", f"{share:.0%}") for phase, share in shares.items()]
    common.print_table(
        ["phase", "us per step", "share"], [*rows, ("total", f"{1e6 * per_step:,.0f}", "")], numbers=True
    )


def _time_training(arguments: argparse.Namespace, seconds: float, env_args: Mapping[str, Any]) -> None:
    given = {"env_args": env_args, "algo_args": common.key_values(arguments.algo_args, "--algo-args")}
    given |= common.keywords(arguments, "num_envs", "device")
    found = profiling.profile_training(arguments.env, arguments.algo, seconds, **given)
    total, counts = sum(found.seconds.values()), found.counts
    print(
        f"{arguments.env}: {found.steps / total:,.0f} env-steps/s in training "
        f"({found.steps:,} in a round, on {arguments.device or 'cpu'}, {torch.get_num_threads()} threads)"
    )
    print(
        f"A round makes {counts.reads:,} reads and {counts.launches:,} launches, {counts.replayed:,} of them replayed."
    )
    for line in found.fallbacks:
        print(line)
    rows = [(name, f"{1e3 * spent:,.2f}", f"{spent / total:.0%}") for name, spent in found.seconds.items()]
    common.print_table(
        ["section", "ms per round", "share"], [*rows, ("total", f"{1e3 * total:,.2f}", "")], numbers=True
    )
