"""Telling another spelling of a path from another path, between a run's configuration and a call that resumes it."""

import os
import re
import sys
from pathlib import Path
from typing import Any


def respelled(wanted: Any, saved: Any, base: Path, key: str = "") -> Any:
    """`wanted`, with the spelling of `saved` wherever both name one file. `saved` was typed in the folder `base`."""
    if isinstance(wanted, dict) and isinstance(saved, dict):
        return {name: respelled(value, saved.get(name), base, f"{key}.{name}") for name, value in wanted.items()}
    if isinstance(wanted, list) and isinstance(saved, list) and len(wanted) == len(saved):
        return [respelled(ours, theirs, base, key) for ours, theirs in zip(wanted, saved, strict=True)]
    if not (isinstance(wanted, str) and isinstance(saved, str)) or wanted == saved:
        return wanted
    if key.startswith(".env_args.") or ".arguments." in key:  # Most of these are no paths at all.
        same = os.path.exists(_real(wanted)) and _real(wanted) == _real(saved, base)  # noqa: PTH110 (never raises)
    elif key == ".plan.init_from":
        same = _same_place(wanted, saved, base)
    else:
        same = (key == ".env" or key.endswith(".code")) and _same_code(wanted, saved, base)
    return saved if same else wanted


def from_here(saved: str, base: Path) -> str:
    """An env that was named in the folder `base`, spelled so that its file is found from the current folder."""
    file, colon, name = (saved, "", "") if saved.endswith(".py") else saved.rpartition(":")
    if not file.endswith(".py") or (there := _real(file, base)) == _real(file):
        return saved
    return f"{there}{colon}{name}" if os.path.isfile(there) else saved  # noqa: PTH113 (never raises)


def file_named(value: Any, base: Path = Path()) -> Path | None:
    """The file or folder that an option names, if it was typed in the folder `base`. A plain word names none."""
    if not isinstance(value, str) or not re.search(r"\w\.\w+$|[/\\]", value):
        return None
    return Path(there) if os.path.exists(there := _real(value, base)) else None  # noqa: PTH110 (never raises)


def with_files_from_here(saved: Any, base: Path) -> Any:
    """An option that was typed in the folder `base`, spelled so that its files are found from the current folder."""
    if isinstance(saved, dict):
        return {key: with_files_from_here(each, base) for key, each in saved.items()}
    if isinstance(saved, list):
        return [with_files_from_here(each, base) for each in saved]
    there = file_named(saved, base)
    return saved if there in (None, file_named(saved)) else str(there)


def module_name(reference: str) -> str:
    """Without its folders or packages."""
    return re.split(r"[./\\]", reference.rpartition(":")[0].removesuffix(".py"))[-1]


def _same_code(wanted: str, saved: str, base: Path) -> bool:
    (ours, _, name), (theirs, _, old_name) = wanted.rpartition(":"), saved.rpartition(":")
    if name != old_name or not (ours.endswith(".py") or theirs.endswith(".py")):
        return False
    return _same_place(_file(ours), _file(theirs), base)


def _file(source: str) -> str:
    """A module is looked up only if it is loaded already."""
    if source.endswith(".py"):
        return source
    return getattr(sys.modules.get(source), "__file__", None) or source.replace(".", "/") + ".py"


def _same_place(wanted: str, saved: str, base: Path) -> bool:
    """What is no longer where it was may have moved, so it is known by its name."""
    here, there = _real(wanted), _real(saved, base)
    if here in (there, _real(saved)):
        return True
    return not os.path.exists(there) and Path(saved).name in (Path(wanted).name, Path(here).name)  # noqa: PTH110


def _real(path: str, base: Path = Path()) -> str:
    return os.path.realpath(base / os.path.expanduser(path.replace("\0", "")))  # noqa: PTH111 (never raises)
