"""Picks the subcommand, and turns bad input into one line and exit code 2."""

import argparse
import importlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import covey
from covey.util.options import printable, unknown

# Only the chosen command's module is imported, so `covey --help` loads neither torch nor Warp.
COMMANDS = {
    "train": "train a policy, and score it beside a random one",
    "sweep": "train a grid of runs on every core, and print their scores",
    "tune": "search for an algorithm's settings, and write the best as a config file",
    "report": "compare runs: statistics, curves and videos, as a page and as tables",
    "eval": "score a saved run",
    "tournament": "play runs against each other, and rate them",
    "cross-play": "score teams whose members come from different runs",
    "render": "write a video or picture of a run or an env",
    "play": "drive an agent from the keyboard, in a window",
    "plot": "draw learning curves, with bands over seeds",
    "export": "write a run's policy as an ONNX file, for a robot",
    "list": "show the built-in scenarios and algorithms, or the options of one",
    "check": "play whole episodes of an env or scenario, and name what is wrong with it",
    "bench": "time a step or a round of training, and show where it goes",
}
_INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help")

    def add_unlisted_group(self) -> argparse._ArgumentGroup:
        """Its flags work, but ``--help`` leaves them out."""
        self._action_groups.remove(group := self.add_argument_group())
        return group

    def described(self) -> list[tuple[str, str]]:
        """Each argument that has a line of help, as it is typed, and that line."""
        return [
            (" ".join([*action.option_strings[-1:], str(action.metavar or "")]).strip(), action.help)
            for action in self._actions
            if action.help and action.dest != "help"
        ]

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        arguments, extra = self.parse_known_args(words)
        if extra and extra[0].startswith("--"):
            flags = [flag for action in self._actions for flag in action.option_strings]
            raise unknown("flag", extra[0].partition("=")[0], flags)
        if extra:
            self.error(f"unexpected argument {extra[0]!r}")
        return arguments


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"note: {message}")
            _dispatch(words)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        if os.environ.get("COVEY_TRACEBACK"):
            raise
        between = "\n" if isinstance(error, ChildProcessError) else " "  # That one quotes a traceback.
        text = f"out of memory. {error}".strip() if isinstance(error, MemoryError) else str(error)
        _complain(f"error: {between.join(text.splitlines())}{_place_in_users_code(error)}")
        return 2 if isinstance(error, ValueError | MemoryError) else 1
    return 0


def module_for(command: str) -> ModuleType:
    return importlib.import_module(f"covey.cli.{command.replace('-', '_')}")


def _complain(text: str) -> None:
    print(f"covey: {printable(text)}", file=sys.stderr)


def _dispatch(words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        parser = Parser(prog="covey", description="Multi-agent reinforcement learning on a fast 2D simulator.")
        parser.add_argument("--version", action="version", version=f"covey {covey.__version__}")
        commands = parser.add_subparsers(title="commands", metavar="COMMAND")
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse(words[:1])
        parser.print_help()
        return
    name, *rest = words
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    command = module_for(name)
    parser = Parser(prog=f"covey {name}", description=COMMANDS[name].capitalize() + ".", allow_abbrev=False)
    command.configure(parser)
    command.run(parser.parse(rest))


def _place_in_users_code(error: BaseException) -> str:
    """There is no traceback, so say which of the user's own lines led to the error, if one did."""
    libraries = (str(Path(covey.__file__).parent), sys.prefix, sys.base_prefix, "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    return f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
