"""Loading the user's own code, named as ``my/file.py:Name`` or ``my.module:Name``."""

import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from covey.util.options import unknown
from covey.util.references import FILE_MODULE_PREFIX


def is_reference(text: str) -> bool:
    return ":" in text or text.endswith(".py")


def load_reference(text: str) -> Any:
    """Import the file or module that `text` names, and return the object."""
    source, _, name = text.rpartition(":")  # The last colon, because a Windows path has one of its own.
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"expected 'my/file.py:Name' or 'my.module:Name', got {text!r}")
    found = _load_file(Path(source)) if source.endswith(".py") else _load_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            defined = [key for key, value in vars(found).items() if callable(value) and key[0] != "_"]
            raise unknown(f"name in {source}:", part, defined)
        found = getattr(found, part)
    return found


def find_in_file(file: str, name: str) -> Any:
    """What `file` calls `name`; None if there is no such file or name."""
    return getattr(_load_file(Path(file)), name, None) if Path(file).expanduser().is_file() else None


def _load_file(path: Path) -> ModuleType:
    file = path.expanduser().resolve()
    if not file.is_file():
        raise ValueError(f"there is no file {path}")
    source = file.read_bytes()
    # One module per file and content: classes keep their identity, and an edited file is read again.
    name = f"{FILE_MODULE_PREFIX}{hashlib.sha256(bytes(file) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        _allow_imports_from(file.parent)
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)  # A subprocess could not import it by this name.
    return sys.modules[name]


def _load_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is neither a module nor a file ending in .py")
    _allow_imports_from(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise ValueError(f"there is no module {name!r} on the Python path or in this folder") from None


def _allow_imports_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
