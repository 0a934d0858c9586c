"""``covey eval RUN``"""

import argparse
import dataclasses
import json

from covey.api.evaluation import evaluate
from covey.api.loading import load
from covey.cli import common, runs
from covey.policy.specs import RANDOM


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder that covey train wrote")
    parser.add_argument("--episodes", metavar="N", default=200, help="default 200")
    parser.add_argument("--seed", metavar="S", default=1, help="default 1")
    parser.add_argument("--deterministic", metavar="BOOL", nargs="?", const=True, default=True, help="default true")
    common.add_env_flags(parser)
    runs.add_run_flags(parser)
    parser.add_argument("--opponent", metavar="RUN", help="a run, or random, to play against from each side in turn")
    parser.add_argument("--no-mask", action="store_true", help="hide the masks, and count the illegal actions")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    policy, env, env_args = runs.open_run("eval", arguments)
    result = evaluate(
        policy,
        env,
        episodes=arguments.episodes,
        seed=arguments.seed,
        env_args=env_args,
        num_envs=arguments.num_envs,
        deterministic=arguments.deterministic,
        opponent=arguments.opponent if arguments.opponent in (None, RANDOM) else load(arguments.opponent),
        use_masks=False if arguments.no_mask else None,
    )
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        common.print_results({"policy": result})
