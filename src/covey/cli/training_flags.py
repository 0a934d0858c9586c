"""The flags of `train`, some of which `tune` shares, and how flags override a config file."""

import argparse
import dataclasses
import typing
from typing import Any, Literal

from covey.algos import ALGORITHMS
from covey.cli import common
from covey.cli.main import Parser
from covey.experiments import config
from covey.util import options

SETTINGS = {name: field for kind in ALGORITHMS.values() for name, field in options.fields(kind).items()}
"""Of all the built-in algorithms. Each has a flag."""

_KEYWORDS = {*config.KEYWORDS} - {*config.TABLES, "sides"}  # Their flags take one word.
_METAVARS = {bool: "BOOL", int: "N", float: "FLOAT", options.Schedule: "SCHEDULE", tuple: "N,N,..."}


def add_basics(parser: Parser) -> None:
    """The algorithms' settings are among them, though ``--help`` leaves those to ``covey list ALGO``."""
    parser.usage = "%(prog)s ENV [flags]"
    parser.add_argument("env", metavar="ENV", nargs="?", help=common.ENV_HELP)
    parser.add_argument("--config", metavar="FILE", help="YAML keywords of covey.train; flags override them")
    parser.add_argument("--algo", metavar="ALGO", help="mappo, qmix, ... (see covey list), or FILE.py:Name")
    parser.add_argument("--preset", metavar="NAME", help="tuned settings: default, best or none")
    parser.add_argument("--steps", metavar="N", help="env steps in total, such as 500k or 5e5")
    parser.add_argument("--seed", metavar="SEED", help="default 0")
    common.add_env_flags(parser)
    common.add_list(parser, "--algo-args", "the algorithm's settings, such as lr=1e-3")
    unlisted = parser.add_unlisted_group()
    for name, field in SETTINGS.items():
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if field.type is bool else {}
        unlisted.add_argument(flag_of(name), metavar=metavar_of(field), **bare)


def add_further(flags: argparse._ActionsContainer) -> None:
    """The less common flags of `train`."""
    add = flags.add_argument
    add("--episodes", metavar="N", help="episodes for the closing score; default 500, or 100 if ENV is not a scenario")
    add("--checkpoint-seconds", metavar="SECONDS", help="how often to save; default 5")
    add("--no-mask", dest="use_masks", action="store_false", default=None, help="hide the action masks from the policy")
    add("--init-from", metavar="RUN", help="start from another run's weights")
    add("--eval-episodes", metavar="N", help="episodes in each evaluation during training; default 100")
    add("--eval-opponent", metavar="RUN", help=f"the opponent in those evaluations: {common.OPPONENT_HELP}")
    add("--target-return", metavar="RETURN", help="stop once an evaluation reaches this")
    add("--curriculum", metavar="FILE.py:Name", help="a function that sets the scenario's options as training goes")
    add("--self-play", metavar="pool", help="play some games against earlier snapshots, and rate them")
    add("--pool-share", metavar="SHARE", help="the share of games against snapshots; default 0.5")
    add("--keep-snapshots", action="store_true", default=None, help="save the policy at each evaluation")
    players = "for a group or agent, a policy to train; or random, heuristic, a run's path, or partners such as A,B"
    common.add_list(flags, "--policies", players, metavar="AGENT=NAME")
    common.add_sides(flags)
    add("--compile", nargs="?", const="true", metavar="WHEN", help="auto (the default), true or false")
    add("--deterministic-kernels", action="store_true", default=None, help="use only deterministic GPU kernels")
    add("--workers", metavar="N", help="processes that share the envs and the learning")
    add("--ray", metavar="ADDRESS", help="run the workers on this Ray cluster, such as auto")
    add("--wandb", metavar="PROJECT", help="log metrics and videos to Weights & Biases")


def further() -> list[tuple[str, str]]:
    """Each flag of `add_further`, with what it does."""
    add_further(parser := Parser(add_help=False))
    return parser.described()


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def metavar_of(field: dataclasses.Field[Any]) -> str:
    return "|".join(_forms(field.type))


def keywords(arguments: argparse.Namespace, section: str = "") -> dict[str, Any]:
    """Those of the config file, with the flags that have a keyword's name. The file may have that `section`."""
    flagged = [f"{name}={value}" for name in SETTINGS if (value := getattr(arguments, name)) is not None]
    given = {name: value for name, value in vars(arguments).items() if name in _KEYWORDS and value is not None}
    given |= {name: None for name in ("ray", "wandb") if str(given.get(name, "")).lower() == "none"}
    tables = {
        "env_args": common.key_values(arguments.env_args),
        "algo_args": common.key_values(flagged + arguments.algo_args, "--algo-args"),
    }
    saved = {} if arguments.config is None else config.load(arguments.config)
    found = config.overridden(saved, given | {name: table for name, table in tables.items() if table})
    if found.get("env") is None and not found.keys() & {"grid", "tasks"}:
        raise ValueError("the following arguments are required: ENV, unless a --config file has env")
    config.require_one_run(found, but=section)
    return found


def _forms(hint: Any) -> list[str]:
    """What may be typed for a value of that type."""
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in _METAVARS:
        return [_METAVARS[kind]]
    return list(parts) if kind is Literal else [form for part in parts for form in _forms(part)]
