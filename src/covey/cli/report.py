"""``covey report DIR``"""

import argparse
import json
from pathlib import Path

from covey.api.code import load_reference
from covey.cli import common, runs
from covey.experiments.reporting import Report, report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It writes report.html; table.md, .tex and .csv; curves, scores and aggregate, each as .pdf and .png; "
        "curves.json and marl-eval.json."
    )
    parser.add_argument("runs", metavar="DIR", nargs="+", help="every finished run under it counts")
    parser.add_argument("--out", metavar="DIR", help="for the files; by default DIR/report")
    metric = "such as success_rate; by default info/team_return for each task that has it, or else return_mean"
    parser.add_argument("--metric", metavar="NAME", help=metric)
    parser.add_argument("--minimize", action="store_true", help="a lower value of that metric is better")
    parser.add_argument("--episodes", metavar="N", default=200, help="fresh ones, for each run's score; default 200")
    runs.add_deterministic(parser)
    curves = "to draw beside these: covey's presets or algorithms, or another report's curves.json"
    common.add_list(parser, "--reference", curves, "CURVES")
    parser.add_argument("--videos", metavar="N", default=12, help="the most that the page may show; default 12")
    common.add_code(parser, "scenarios and methods, for videos and for runs that no sweep has scored")
    parser.add_argument("--json", action="store_true", help="print the rows and the notes as JSON")


def run(arguments: argparse.Namespace) -> None:
    out = Path(arguments.runs[0], "report") if arguments.out is None else arguments.out
    with common.keeping_json_clean(arguments):
        code = {name: load_reference(place) for name, place in common.key_values(arguments.code, "--code").items()}
        given = common.keywords(arguments, "metric", "minimize", "episodes", "deterministic", "reference", "videos")
        found = report(arguments.runs, out=out, code=code, **given)
    if arguments.json:
        print(json.dumps({"rows": found.rows, "notes": found.notes}))
    else:
        print_report(found)
        common.say(f"Wrote {Path(out, 'report.html')}, and the other files beside it")


def print_report(found: Report) -> None:
    for table in found.tables:
        common.say(f"\n{table.caption('A star')}")
        rows = [["* " * ((i, j) in table.best) + it for j, it in enumerate(row)] for i, row in enumerate(table.rows)]
        common.print_table(table.header, rows, numbers=True, names=table.names)
    for note in found.notes:
        common.say(f"Note: {note}")
