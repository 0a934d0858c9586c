"""``covey eval RUN``"""

import argparse
import contextlib
import dataclasses
import json
import math

from covey.api.evaluation import evaluate
from covey.cli import common, runs
from covey.training.evaluation import Result, way_of
from covey.training.run import Run
from covey.util.options import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder that covey train wrote")
    parser.add_argument("--episodes", metavar="N", default=200, help="default 200")
    parser.add_argument("--seed", metavar="SEED", help="by default, one whose episodes the run has not seen")
    runs.add_deterministic(parser)
    common.add_env_flags(parser)
    runs.add_run_flags(parser)
    parser.add_argument("--opponent", metavar="RUN", help=f"{common.OPPONENT_HELP}, to play from each side in turn")
    parser.add_argument("--no-mask", action="store_true", help="hide the masks, and count the illegal actions")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    folder = Run(arguments.run)
    planned, trained = folder.config().steps, folder.saved_steps()
    with common.printing_to_stderr() if arguments.json else contextlib.nullcontext():
        result = _score(arguments)
    if arguments.json:
        info = {name: value if math.isfinite(value) else None for name, value in result.info.items()}
        data = dataclasses.asdict(result) | {"info": info, "trained_steps": trained, "planned_steps": planned}
        print(json.dumps(data, allow_nan=False))
    else:
        print(printable(f"{folder.path} has trained for {trained:,} of its {planned:,} steps"))
        common.print_results({f"policy, {way_of(result.deterministic)}": result})


def _score(arguments: argparse.Namespace) -> Result:
    policy, env, env_args = runs.open_run("eval", arguments)
    return evaluate(
        policy,
        env,
        episodes=arguments.episodes,
        seed=arguments.seed,
        env_args=env_args,
        num_envs=arguments.num_envs,
        deterministic=arguments.deterministic,
        opponent=runs.open_opponent(arguments.opponent, arguments),
        use_masks=False if arguments.no_mask else None,
    )
