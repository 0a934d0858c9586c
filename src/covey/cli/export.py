"""``covey export RUN --out FILE.onnx``"""

import argparse

from covey.api.exporting import export
from covey.cli import runs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder that covey train wrote")
    parser.add_argument("--out", metavar="FILE", required=True, help="ends in .onnx")
    parser.add_argument("--group", metavar="NAME", help="the group or agent to export, if their networks differ")
    parser.add_argument("--outputs", metavar="NAME", nargs="+", default=[], help="any of probs, mean, std and value")
    runs.add_policy_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    policy = runs.open_policy("export", arguments, "--out", arguments.out)
    export(policy, arguments.out, group=arguments.group, outputs=" ".join(arguments.outputs))
    print(f"Wrote {arguments.out}")
