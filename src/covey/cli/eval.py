"""``covey eval RUN``"""

import argparse
import dataclasses
import json

from covey.api import envs
from covey.api.evaluation import evaluate
from covey.api.loading import load
from covey.cli import common
from covey.scenarios import BUILT_IN


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder that covey train wrote")
    parser.add_argument("--env", help=f"{common.ENV_HELP}; by default the one it was trained on")
    parser.add_argument("--episodes", metavar="N", default=200, help="default 200")
    parser.add_argument("--seed", metavar="S", default=1, help="default 1")
    parser.add_argument("--deterministic", metavar="BOOL", nargs="?", const=True, default=True, help="default true")
    common.add_env_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    policy = load(arguments.run, device=arguments.device or "cpu")
    trained_on = policy._config.env
    if arguments.env is None and trained_on not in BUILT_IN:
        line = common.command_line("covey", "eval", arguments.run, "--env", trained_on)
        raise ValueError(f"this run was trained on your own code, which is imported only if you name it: {line}")
    env = arguments.env or trained_on
    result = evaluate(
        policy,
        env,
        episodes=arguments.episodes,
        seed=arguments.seed,
        env_args=envs.arguments_again(env, policy._config) | common.key_values(arguments.env_args),
        num_envs=arguments.num_envs,
        deterministic=arguments.deterministic,
    )
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        common.print_results({"policy": result})
