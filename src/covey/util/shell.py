"""Commands that are shown for the user to paste."""

import os
import re
import shlex
from collections.abc import Mapping

_WINDOWS = os.name == "nt"
_PLAIN = re.compile(r"[\w./:=+-]+")


def command_line(*words: object) -> str:
    """A line that this system's shells would read back as `words`, or on Windows as words for the same files."""
    return " ".join((_for_windows if _WINDOWS else shlex.quote)(str(word)) for word in words)


def code_flags(places: Mapping[str, object]) -> list[str]:
    """The words that name the user's own code, from its places by name."""
    return [word for name, place in places.items() for word in ("--code", f"{name}={place}")]


def _for_windows(word: str) -> str:
    """cmd, PowerShell and Git Bash agree on forward slashes and double quotes, but on no way to escape $, % or `."""
    word = word.replace("\\", "/")
    return word if _PLAIN.fullmatch(word) else f'"{word}"'
