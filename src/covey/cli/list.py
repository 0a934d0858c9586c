"""``covey list [NAME]``"""

import argparse
import dataclasses
import inspect
from typing import Any

from covey.algos import ALGORITHMS, ALIASES, Algorithm
from covey.api import code
from covey.api.presets import PRESETS
from covey.api.progress import format_value
from covey.cli import training_flags
from covey.cli.common import print_table
from covey.scenarios import BUILT_IN
from covey.sim.limits import limits_of
from covey.util import options, references

_LIMITS = {"above": "above", "least": "at least", "most": "at most"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="a scenario or algorithm, also as my/file.py:Name, to show its options"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.name is None:
        scenarios = [
            (name, _summary(kind), PRESETS[name].algo + ", or best" * bool(PRESETS[name].best))
            for name, kind in BUILT_IN.items()
        ]
        print_table(["scenario", "task", "preset"], scenarios)
        aliases = [(name, f"Another name for {kind.name}.") for name, kind in ALIASES.items()]
        print_table(["algorithm", ""], [(name, _summary(kind)) for name, kind in ALGORITHMS.items()] + aliases)
        print("For the options of one: covey list NAME")
        return
    known: dict[str, type] = {**BUILT_IN, **ALGORITHMS, **ALIASES}
    if arguments.name not in known and not code.is_reference(arguments.name):
        raise options.unknown("scenario or algorithm", arguments.name, known)
    kind = known.get(arguments.name) or references.named(code.load_reference(arguments.name))
    print(inspect.getdoc(kind))
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        if arguments.name in BUILT_IN:
            print_table(["limit", "by default; a preset may set another max_steps"], limits_of(kind()))
        print_table(["option", "default", "meaning"], option_rows(kind))
        return
    print_table(
        ["option and flag", "default", "meaning"], [(_with_flag(name), *rest) for name, *rest in option_rows(kind)]
    )
    print("A SCHEDULE is STEPS:VALUE,... such as 0:1e-3,100k:1e-4. Any option can be given as --algo-args KEY=VALUE.")
    print_table(["more flags of covey train", "meaning"], training_flags.further())


def option_rows(kind: type) -> list[tuple[str, str, str]]:
    """The name, default and meaning of each, with the range outside which it is refused."""
    return [
        (name, format_value(field.default), _meaning(field))
        for name, field in options.fields(kind).items()
        if field.default is not dataclasses.MISSING
    ]


def _meaning(field: dataclasses.Field[Any]) -> str:
    limits = [f"{_LIMITS[key]} {x}" for key, x in field.metadata.get("limits", {}).items() if x is not None]
    return str(field.metadata.get("doc", "")) + f" ({', '.join(limits)})" * bool(limits)


def _with_flag(name: str) -> str:
    field = training_flags.SETTINGS.get(name)
    return name if field is None else f"{name}\n  {training_flags.flag_of(name)} {training_flags.metavar_of(field)}"


def _summary(kind: type) -> str:
    return (inspect.getdoc(kind) or "").partition("\n")[0]
