"""``covey sweep STUDY``"""

import argparse
import sys

from covey.cli import common
from covey.cli.report import print_report
from covey.experiments.reporting import report
from covey.experiments.sweeping import sweep
from covey.util import shell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Repeat the command to resume it, and to try again the runs that failed. It exits with 1 if any did."
    )
    parser.add_argument("study", metavar="STUDY", help="a YAML file with keywords of covey.train, and a grid")
    parser.add_argument("--out", metavar="DIR", help="it gets a folder for each run; by default the file's out")
    parser.add_argument("--jobs", metavar="N", help="how many processes train at once; by default, one for each core")
    parser.add_argument("--together", metavar="N", help="the most runs that train as one batch; by default, what suits")
    parser.add_argument("--shard", metavar="I/N", help="train only every Nth run, from the Ith, as in a SLURM array")
    parser.add_argument("--ray", metavar="ADDRESS", help="train each run as a task on this Ray cluster, such as auto")


def run(arguments: argparse.Namespace) -> None:
    try:
        result = sweep(arguments.study, **common.keywords(arguments, "out", "jobs", "together", "shard", "ray"))
    except KeyboardInterrupt:
        print("Stopped. To resume, repeat the command", file=sys.stderr)
        raise
    if result.runs and arguments.shard is None:
        print_report(report(result.runs))
    for heading, reasons in (("Skipped", result.skipped), ("Failed", result.failed)):
        for name, reason in reasons.items():
            common.say(f"{heading}: {name}: {reason}")
    if result.runs:
        common.say(f"For plots and files: {shell.command_line('covey', 'report', result.runs[0].parent)}")
    if result.failed:
        share = f"{len(result.failed)} of {len(result.failed) + len(result.runs)}"
        raise ChildProcessError(f"{share} runs failed. Each one's cell.json has the details")
    if result.skipped and not result.runs and arguments.shard is None:
        raise ValueError("every run was skipped")
