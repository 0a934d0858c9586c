"""Flags and tables that several commands share. Values stay text: the library reads them by type."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from covey.api.progress import PlainConsole
from covey.core.infos import TEAM_RETURN
from covey.training.evaluation import Result
from covey.util.options import Typed, printable

ENV_HELP = "a built-in scenario (see covey list), gym:ID, pettingzoo:ID, vmas:NAME, my/file.py:Name or my.module:Name"
OPPONENT_HELP = "a run, random or heuristic"


def add_list(flags: argparse._ActionsContainer, flag: str, meaning: str, metavar: str = "KEY=VALUE") -> None:
    """A flag that takes several words, and may be repeated."""
    flags.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=meaning)


def add_env_args(parser: argparse.ArgumentParser) -> None:
    add_list(parser, "--env-args", "the env's options, such as n_agents=8")


def add_env_flags(parser: argparse.ArgumentParser) -> None:
    add_env_args(parser)
    parser.add_argument("--num-envs", metavar="N", help="how many envs to step together")
    parser.add_argument("--device", metavar="DEVICE", help="cpu (the default), cuda or mps")


def add_code(parser: argparse.ArgumentParser, what: str) -> None:
    add_list(parser, "--code", f"your own {what}", metavar="NAME=FILE.py:Name")


def add_sides(flags: argparse._ActionsContainer) -> None:
    meaning = "for each side, the groups that cooperate; by default as the env declares"
    add_list(flags, "--sides", meaning, "GROUP,GROUP")


def sides_of(arguments: argparse.Namespace) -> list[list[str]] | None:
    return [[name.strip() for name in side.split(",")] for side in arguments.sides] or None


def keywords(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those flags, for a function whose keywords have their names."""
    return {name: getattr(arguments, name) for name in names}


@contextlib.contextmanager
def keeping_json_clean(arguments: argparse.Namespace) -> Iterator[None]:
    """With ``--json``, whatever an env prints, from Python or from native code, goes to stderr."""
    with contextlib.ExitStack() as stack:
        if arguments.json:
            sys.stdout.flush()
            stack.callback(os.close, original := os.dup(1))
            stack.callback(os.dup2, original, 1)
            stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


def key_values(words: Iterable[str], flag: str = "--env-args") -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.strip().replace("-", "_")
        if not key or not equals:
            raise ValueError(f"{flag} takes KEY=VALUE, got {word!r}")
        if key in pairs:
            raise ValueError(f"{flag} gives {key} twice")
        pairs[key] = Typed(value)
    return pairs


def say(line: str) -> None:
    """Print a line that may hold a user's names."""
    print(printable(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: bool = False, names: int = 1) -> None:
    """With `numbers`, all but the first `names` columns are aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, title in enumerate(header):
        table.add_column(title, justify="right" if numbers and i >= names else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    PlainConsole().print(table)


def print_results(results: Mapping[str, Result]) -> None:
    """One column for each policy."""
    columns = [_figures(result) for result in results.values()]
    episodes = next(iter(results.values())).episodes
    rows = [[label, *(column.get(label, "") for column in columns)] for label in columns[0]]
    print_table([f"mean of {episodes:,} episodes", *results], rows, numbers=True)


def _figures(result: Result) -> dict[str, str]:
    figures = {} if result.success_rate is None else {"success": f"{result.success_rate:.1%}"}
    if (team := (info := dict(result.info)).pop(TEAM_RETURN, None)) is not None:
        figures["team return"] = f"{team:z.2f}"
    for name, group in result.groups.items():
        prefix = f"{name}: " if len(result.groups) > 1 else ""
        figures[f"{prefix}return per agent"] = f"{group.return_mean:.2f}"
        figures |= {f"  {prefix}{term}": f"{value:z.2f}" for term, value in group.reward_terms.items()}
    figures["episode length"] = f"{result.length_mean:.1f}"
    figures |= {f"info: {name}": f"{value:z.4g}" for name, value in info.items()}
    return figures | {"illegal actions": f"{result.illegal_actions:,}"}
