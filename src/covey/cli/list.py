"""``covey list [NAME]``"""

import argparse
import dataclasses
import inspect
from typing import Any

from covey.algos import ALGORITHMS, ALIASES, Algorithm
from covey.api import code
from covey.api.env_resolution import unknown_env
from covey.api.presets import preset_for
from covey.api.progress import format_value
from covey.cli import training_flags
from covey.cli.common import print_table
from covey.scenarios import BUILT_IN, FAMILIES, built_in
from covey.sim.limits import limits_of
from covey.util import options, references

_LIMITS = {"above": "above", "least": "at least", "most": "at most"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="a scenario, family or algorithm, or my/file.py:Name, to show more of"
    )


def run(arguments: argparse.Namespace) -> None:
    if (name := arguments.name) is None:
        _print_all()
    elif name.removesuffix("/") in FAMILIES:
        _print_family(name.removesuffix("/"))
    elif (scenario := built_in(name)) is not None:
        scenario = scenario() if isinstance(scenario, type) else scenario
        options.validate(scenario)
        limits = [*limits_of(scenario)]
        print(inspect.getdoc(scenario))
        print_table(["limit", "by default; a preset may set another max_steps"], limits)
        if rows := option_rows(scenario):
            print_table(["option", "default", "meaning"], rows)
    elif name in (known := {**ALGORITHMS, **ALIASES}) or code.is_reference(name):
        _print_options(known.get(name) or references.named(code.load_reference(name)))
    elif "/" in name:
        raise unknown_env(name)
    else:
        raise options.unknown("scenario or algorithm", name, [*BUILT_IN, *FAMILIES, *known])


def _print_all() -> None:
    print_table(
        ["scenario", "task", "preset"], [(name, _summary(kind), _preset(name)) for name, kind in BUILT_IN.items()]
    )
    families = [(f"{name}/", each.summary, ", ".join(each.tasks)) for name, each in FAMILIES.items()]
    print_table(["family", "game", "tasks"], families)
    aliases = [(name, f"Another name for {kind.name}.") for name, kind in ALIASES.items()]
    print_table(["algorithm", ""], [(name, _summary(kind)) for name, kind in ALGORITHMS.items()] + aliases)
    print("For the options of one: covey list NAME")


def _print_family(name: str) -> None:
    print(FAMILIES[name].summary)
    tasks = [f"{name}/{task}" for task in FAMILIES[name].tasks]
    summaries = {task: _summary(built_in(task)) for task in tasks}
    if len(set(summaries.values())) > 1:
        print_table(["task", "", "preset"], [(task, summary, _preset(task)) for task, summary in summaries.items()])
    else:
        print_table(["task", "preset"], [(task, _preset(task)) for task in tasks])
    print(f"For the options of one: covey list {tasks[0]}")


def _preset(name: str) -> str:
    preset = preset_for(name)
    return preset.algo + ", or best" * bool(preset.best)


def _print_options(kind: Any) -> None:
    print(inspect.getdoc(kind))
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        print_table(["option", "default", "meaning"], option_rows(kind))
        return
    print_table(
        ["option and flag", "default", "meaning"], [(_with_flag(name), *rest) for name, *rest in option_rows(kind)]
    )
    print("A SCHEDULE is STEPS:VALUE,... such as 0:1e-3,100k:1e-4. Any option can be given as --algo-args KEY=VALUE.")
    print_table(["more flags of covey train", "meaning"], training_flags.further())


def option_rows(kind: Any) -> list[tuple[str, str, str]]:
    """The name, default and meaning of each, with the range outside which it is refused. `kind` may be an object."""
    return [
        (name, format_value(field.default if isinstance(kind, type) else getattr(kind, name)), _meaning(field))
        for name, field in options.fields(kind).items()
        if field.default is not dataclasses.MISSING
    ]


def _meaning(field: dataclasses.Field[Any]) -> str:
    limits = [f"{_LIMITS[key]} {x}" for key, x in field.metadata.get("limits", {}).items() if x is not None]
    return str(field.metadata.get("doc", "")) + f" ({', '.join(limits)})" * bool(limits)


def _with_flag(name: str) -> str:
    field = training_flags.SETTINGS.get(name)
    return name if field is None else f"{name}\n  {training_flags.flag_of(name)} {training_flags.metavar_of(field)}"


def _summary(kind: Any) -> str:
    return (inspect.getdoc(kind) or "").partition("\n")[0]
