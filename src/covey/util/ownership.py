"""Whose code a file or a module is."""

import enum
import functools
import sys
import sysconfig
from pathlib import Path

_COVEY = Path(__file__).parents[1]


class Owner(enum.Enum):
    PYTHON = enum.auto()
    COVEY = enum.auto()
    LIBRARY = enum.auto()
    """Any other package that is installed, unless it is installed as editable."""
    USER = enum.auto()
    """All the rest, including code that has no file, as in a notebook."""


@functools.cache
def owner_of_file(file: str) -> Owner:
    path = Path(file)
    if path.is_relative_to(_COVEY):
        return Owner.COVEY
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        return Owner.LIBRARY
    return (
        Owner.PYTHON if file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib")) else Owner.USER
    )


def owner_of_module(name: str, file: str | None = None) -> Owner:
    """Without a `file`, it is that of the loaded module, or else of its package."""
    if file := file or file_of_module(name) or file_of_module(str(name).partition(".")[0]):
        return owner_of_file(file)
    return Owner.PYTHON if is_standard(name) else Owner.USER


def is_standard(module: str) -> bool:
    """Whether it is named as part of Python's own library."""
    return str(module).partition(".")[0] in sys.stdlib_module_names


def file_of_module(name: str) -> str:
    """It is empty if the module has none, or is not loaded."""
    return getattr(sys.modules.get(name), "__file__", None) or ""
