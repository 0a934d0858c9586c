"""``covey tune ENV``"""

import argparse
from pathlib import Path

from covey.cli import common, runs, training_flags
from covey.cli.main import Parser
from covey.experiments.tuning import tune
from covey.util import shell


def configure(parser: Parser) -> None:
    parser.epilog = (
        "Settings that you give, such as --lr (see covey list ALGO), stay fixed. "
        "A space in the config file replaces the algorithm's usual ranges."
    )
    training_flags.add_basics(parser)
    parser.add_argument("--out", metavar="DIR", help="for the search and its best.yaml; repeat it to resume")
    parser.add_argument("--trials", metavar="N", default=30, help="how many in all; default 30")
    parser.add_argument("--seeds", metavar="N", default=1, help="score each trial by its mean over so many; default 1")
    parser.add_argument("--together", metavar="N", help="the most runs that train as one batch; by default, what suits")
    parser.add_argument("--metric", metavar="NAME", help="such as success_rate; default: team return or return_mean")
    parser.add_argument("--minimize", action="store_true", help="look for its lowest value")
    parser.add_argument("--seconds", metavar="SECONDS", help="prune any trial that trains for longer")
    runs.add_deterministic(parser)


def run(arguments: argparse.Namespace) -> None:
    keywords = training_flags.keywords(arguments, section="space")
    if arguments.out is None:
        raise ValueError("tuning needs --out, a folder for the search")
    own = ("trials", "seeds", "together", "metric", "minimize", "seconds", "deterministic")
    tune(**keywords, **common.keywords(arguments, *own))
    line = shell.command_line("covey", "train", "--config", Path(arguments.out, "best.yaml"))
    common.say(f"Train with the best: {line}")
