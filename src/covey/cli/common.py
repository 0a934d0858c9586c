"""Flags and tables that several commands share. Values stay text: the library reads them by type."""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from covey.api.progress import PlainConsole
from covey.training.evaluation import Result
from covey.util.options import Typed, printable

if TYPE_CHECKING:  # It brings SciPy and Matplotlib, which most commands do without.
    from covey.experiments.reporting import Report

ENV_HELP = "a built-in scenario (see covey list), gym:ID, pettingzoo:ID, vmas:NAME, my/file.py:Name or my.module:Name"
OPPONENT_HELP = "a run, random or heuristic"


def add_pairs(flags: argparse._ActionsContainer, flag: str, meaning: str, metavar: str = "KEY=VALUE") -> None:
    """A flag whose words `key_values` reads. It may be repeated."""
    flags.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=meaning)


def add_env_args(parser: argparse.ArgumentParser) -> None:
    add_pairs(parser, "--env-args", "the env's options, such as n_agents=8")


def add_env_flags(parser: argparse.ArgumentParser) -> None:
    add_env_args(parser)
    parser.add_argument("--num-envs", metavar="N", help="how many envs to step together")
    parser.add_argument("--device", metavar="DEVICE", help="cpu (the default), cuda or mps")


def add_code(parser: argparse.ArgumentParser, what: str) -> None:
    add_pairs(parser, "--code", f"your own {what}", metavar="NAME=FILE.py:Name")


def add_sides(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--sides",
        nargs="+",
        action="extend",
        metavar="GROUP,GROUP",
        help="for each side, the groups that cooperate; by default as the env declares",
    )


def sides_of(arguments: argparse.Namespace) -> list[list[str]] | None:
    return arguments.sides and [[name.strip() for name in side.split(",")] for side in arguments.sides]


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Whatever an env prints, from Python or from native code, must stay out of the JSON."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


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


def command_line(*words: object) -> str:
    """A line that this system's shell would read back as `words`."""
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: bool = False, names: int = 1) -> None:
    """With `numbers`, all but the first `names` columns are aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, title in enumerate(header):
        table.add_column(title, justify="right" if numbers and i >= names else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    PlainConsole().print(table)


def print_report(report: "Report") -> None:
    for title, header, rows, names in report.tables:
        print(printable(f"\n{title}"))
        print_table(header, rows, numbers=True, names=names)
    for note in report.notes:
        print(printable(f"Note: {note}"))


def print_results(results: Mapping[str, Result]) -> None:
    """One column for each policy."""
    columns = [_figures(result) for result in results.values()]
    episodes = next(iter(results.values())).episodes
    rows = [[label, *(column.get(label, "") for column in columns)] for label in columns[0]]
    print_table([f"mean of {episodes:,} episodes", *results], rows, numbers=True)


def _figures(result: Result) -> dict[str, str]:
    figures = {} if result.success_rate is None else {"success": f"{result.success_rate:.1%}"}
    for name, group in result.groups.items():
        prefix = f"{name}: " if len(result.groups) > 1 else ""
        figures[f"{prefix}return per agent"] = f"{group.return_mean:.2f}"
        figures |= {f"  {prefix}{term}": f"{value:z.2f}" for term, value in group.reward_terms.items()}
    figures["episode length"] = f"{result.length_mean:.1f}"
    figures |= {f"info: {name}": f"{value:z.4g}" for name, value in result.info.items()}
    return figures | {"illegal actions": f"{result.illegal_actions:,}"}
