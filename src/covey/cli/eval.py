"""``covey eval RUN``"""

import argparse
import dataclasses
import json
import math

from covey.api.evaluation import evaluate
from covey.cli import common, runs
from covey.training.evaluation import way_of
from covey.training.run import Run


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
    with common.keeping_json_clean(arguments):
        policy, env = runs.open_run("eval", arguments)
        given = common.keywords(arguments, "episodes", "seed", "num_envs", "deterministic")
        given["use_masks"] = False if arguments.no_mask else None
        result = evaluate(policy, env, opponent=runs.open_opponent(arguments.opponent, arguments), **given)
    if arguments.json:
        info = {name: value if math.isfinite(value) else None for name, value in result.info.items()}
        data = dataclasses.asdict(result) | {"info": info, "trained_steps": trained, "planned_steps": planned}
        print(json.dumps(data, allow_nan=False))
    else:
        common.say(f"{folder.path} has trained for {trained:,} of its {planned:,} steps")
        common.print_results({f"policy, {way_of(result.deterministic)}": result})
