"""``covey eval RUN``"""

import argparse
import dataclasses
import json

from covey.api import envs
from covey.api.code import load_reference
from covey.api.evaluation import evaluate
from covey.api.loading import load
from covey.cli import common
from covey.training.roles import RANDOM
from covey.training.run import Run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder that covey train wrote")
    parser.add_argument("--env", help=f"{common.ENV_HELP}; by default the one it was trained on")
    parser.add_argument("--episodes", metavar="N", default=200, help="default 200")
    parser.add_argument("--seed", metavar="S", default=1, help="default 1")
    parser.add_argument("--deterministic", metavar="BOOL", nargs="?", const=True, default=True, help="default true")
    common.add_env_flags(parser)
    parser.add_argument(
        "--code",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=FILE.py:Name",
        help="your own connectors, encoders and scripted opponents",
    )
    parser.add_argument("--opponent", metavar="RUN", help="a run, or random, to play against from each side in turn")
    parser.add_argument("--no-mask", action="store_true", help="hide the masks, and count the illegal actions")
    parser.add_argument("--last", action="store_true", help="take the last weights, even if earlier ones did better")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    given = common.key_values(arguments.code, "--code")
    config = Run(arguments.run).config()
    needed = {
        piece.name: piece.code if piece.class_is_enough else "FILE.py:function_that_makes_it"
        for role in config.roles.values()
        for piece in role.pieces()
        if piece.code
    }
    env = arguments.env or config.env
    if needed.keys() - given.keys() or not (arguments.env or envs.is_safe_name(env)):
        flags = [] if envs.is_safe_name(env) else ["--env", env]
        flags += [word for name, where in (needed | given).items() for word in ("--code", f"{name}={where}")]
        line = common.command_line("covey", "eval", arguments.run, *flags)
        raise ValueError(f"this run uses your own code, which is imported only if you name it: {line}")
    code = {name: load_reference(where) for name, where in given.items()}
    policy = load(arguments.run, code=code, best=not arguments.last, device=arguments.device or "cpu")
    result = evaluate(
        policy,
        env,
        episodes=arguments.episodes,
        seed=arguments.seed,
        env_args=envs.arguments_again(env, policy._config, common.key_values(arguments.env_args)),
        num_envs=arguments.num_envs,
        deterministic=arguments.deterministic,
        opponent=arguments.opponent if arguments.opponent in (None, RANDOM) else load(arguments.opponent),
        use_masks=False if arguments.no_mask else None,
    )
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        common.print_results({"policy": result})
