"""``covey plot RUN ...``"""

import argparse

from covey.api.plotting import experiments, metric_in_words, usual_metric
from covey.render import files, plots


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Runs that differ only in their seed share a line, at their mean, in a band from lowest to highest."
    parser.add_argument("runs", metavar="RUN", nargs="+", help="the folder of a run, or a folder of runs")
    parser.add_argument("--out", metavar="FILE", default="curves.png", help="PNG, PDF or SVG; default curves.png")
    metric = "in metrics.jsonl; by default info/team_return if the runs have it, or else return_mean"
    parser.add_argument("--metric", metavar="NAME", help=metric)
    parser.add_argument("--against", metavar="NAME", default="steps", help="steps (the default) or seconds")


def run(arguments: argparse.Namespace) -> None:
    out = files.destination(arguments.out, plots.SUFFIXES)
    if arguments.against not in ("steps", "seconds"):
        raise ValueError(f"--against must be steps or seconds, got {arguments.against!r}")
    metric = usual_metric(arguments.runs) if arguments.metric is None else arguments.metric
    labels = "Environment steps" if arguments.against == "steps" else "Seconds", metric_in_words(metric, capital=True)
    plots.draw_curves(experiments(arguments.runs, arguments.against, metric), *labels, out)
    print(f"Wrote {arguments.out}")
