"""The data files that the user's code names in its own text, such as ``np.load("goals.npy")``."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from covey.util import digests, options
from covey.util.reachable import names_in, nested_codes, texts_in

_WRITES = re.compile(r"write\w*|save\w*|dump\w*|to_(csv|json|pickle|parquet)|touch|FileHandler|basicConfig")
_WRITING_MODE = re.compile(r"[wax][bt+]{0,2}|r[bt]?\+[bt]?")


def named_in(thing: Any) -> dict[str, str]:
    """A digest of each, by its name. It is looked for in the current folder, and then beside the code.

    A function that seems to write a file is passed over, since a log is no part of a task. So are the attributes of
    classes, if there is such a function.
    """
    code = [each for each, _ in digests.own_code(thing)]
    functions = [each for each in code if isinstance(each, FunctionType)]
    readers = [each for each in functions if not _writes(each.__code__)]
    values = [value for each in readers for value in _values(each)]
    if len(readers) == len(functions):
        for kind in (each for each in code if isinstance(each, type)):
            known = options.fields(kind)  # Their defaults may not be what the run has.
            values += [value for name, value in vars(kind).items() if name[:2] != "__" and name not in known]
    folders = dict.fromkeys([Path(), *(Path(each.__code__.co_filename).parent for each in functions)])
    found = dict[str, str]()
    for text in (os.fspath(each) for each in values if isinstance(each, str | Path)):
        if re.search(r"\w\.\w+$", text) and not text.endswith(".py"):
            digest = next(filter(None, (digest_of(folder / text) for folder in folders)), None)
            found |= {Path(text).name: digest} if digest else {}
    return found


def digest_of(path: Path) -> str | None:
    """None, unless it is a file that can be read."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:12]
    except (OSError, ValueError):
        return None


def _writes(code: CodeType) -> bool:
    used, texts = names_in(code), texts_in(code)
    return any(map(_WRITES.fullmatch, used)) or ("open" in used and any(map(_WRITING_MODE.fullmatch, texts)))


def _values(function: FunctionType) -> Iterator[Any]:
    """Its constants, and the globals that it reads."""
    for code in nested_codes(function.__code__):
        yield from code.co_consts
        yield from (function.__globals__.get(name) for name in code.co_names if name[:2] != "__")
