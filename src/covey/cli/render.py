"""``covey render RUN_OR_ENV --out FILE``"""

import argparse

from covey.api.recording import record
from covey.cli import common, runs
from covey.policy.specs import RANDOM
from covey.training.evaluation import way_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", required=True, help="ends in .mp4, .gif or .png")
    parser.add_argument("--steps", metavar="N", help="default 200; or 0 for a PNG, which shows the last")
    parser.add_argument("--num-envs", metavar="N", help="show this many, in a grid")
    runs.add_deterministic(parser)
    runs.add_subject(parser)


def run(arguments: argparse.Namespace) -> None:
    policy, env = runs.open_subject("render", arguments, "--out", arguments.out)
    given = common.keywords(arguments, "out", "steps", "num_envs", "seed", "deterministic", "fps", "side")
    given["opponent"] = runs.open_opponent(arguments.opponent, arguments)
    way = record(policy or RANDOM, env, **given, **runs.shot_of(arguments)).deterministic
    print(f"Wrote {arguments.out}" + f", with {way_of(way)} actions" * (way is not None))
