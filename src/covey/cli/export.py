"""``covey export RUN --out FILE.onnx``"""

import argparse
import math
import statistics

from covey.api.env_resolution import is_safe_name
from covey.api.evaluation import trials
from covey.api.exporting import export
from covey.api.trained_on import env_for, name_from_here
from covey.cli import common, runs
from covey.policy.facade import Policy
from covey.util import shell

_EPISODES = 100
_MUCH, _STANDARD_ERRORS = 0.1, 3  # A gap must be this share of the larger return, and beyond chance.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder that covey train wrote")
    parser.add_argument("--out", metavar="FILE", required=True, help="ends in .onnx")
    parser.add_argument("--group", metavar="NAME", help="the group or agent to export, if their networks differ")
    parser.add_argument("--outputs", metavar="NAME", nargs="+", default=[], help="any of probs, mean, std and value")
    meaning = "your own env, in which to check that greedy actions do as well as sampled ones"
    parser.add_argument("--env", dest="checked_in", metavar="ENV", help=meaning)
    runs.add_policy_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    policy = runs.open_policy("export", arguments, "--out", arguments.out)
    export(policy, arguments.out, group=arguments.group, outputs=" ".join(arguments.outputs))
    print(f"Wrote {arguments.out}")
    if remark := _remark(policy, arguments):
        common.say(remark)


def _remark(policy: Policy, arguments: argparse.Namespace) -> str | None:
    """On what the file loses by its greedy actions."""
    name, unchecked = name_from_here(policy), "Its greedy actions were not compared with sampled ones"
    if arguments.checked_in is None and not is_safe_name(name):
        return f"{unchecked}, which may earn more. To compare them, add {shell.command_line('--env', name)}"
    try:
        tried = trials(policy, env_for(policy, arguments.checked_in), _EPISODES)
    except (ValueError, ImportError) as error:  # The file is good without its env.
        return f"{unchecked}: {error}"
    (greedy, sampled), (ours, theirs) = (each.returns for each in tried), (each.return_mean for each in tried)
    if greedy and sampled:
        error_of_gap = math.sqrt((statistics.variance(greedy) + statistics.variance(sampled)) / len(greedy))
        if theirs - ours <= max(_STANDARD_ERRORS * error_of_gap, _MUCH * max(abs(ours), abs(theirs))):
            return None
    elif not sampled:
        return None
    return (
        "The file gives greedy (deterministic) actions, and those are much worse than sampled ones: "
        f"{f'they earn {ours:.4g}' if greedy else 'their episodes do not end'}, against {theirs:.4g}. "
        "To sample from it, export with --outputs probs, or for a Box with --outputs mean std"
    )
