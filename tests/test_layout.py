"""Rules for the names in the source."""

import ast
import collections
from pathlib import Path

import torch

import covey

SOURCE = Path(covey.__file__).parent


def private_names(tree):
    """Those that it defines, and those that it reads from anything but `self`."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            own = ast.unparse(node.value) in ("self", "super()")
            (defined if own else used).add(node.attr)
    return ({name for name in names if name[0] == "_" and name[1:2] != "_"} for names in (defined, used))


def test_no_file_reaches_into_anothers_private_names():
    files = {path.relative_to(SOURCE): [*private_names(ast.parse(path.read_bytes()))] for path in SOURCE.rglob("*.py")}
    ours = set().union(*(defined for defined, _ in files.values())) - set(vars(torch.nn.Module()))
    reaching = {str(path): used & ours - defined for path, (defined, used) in files.items()}
    assert reaching["sim/hooks.py"]  # The simulator still does, which shows that this can tell.
    assert {path: names for path, names in reaching.items() if names and not path.startswith("sim/")} == {}


def shared_class_names(sources):
    """Each name that several classes have, with or without an underscore, and their files."""
    files = collections.defaultdict(list)
    for file, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(file)
    return {name: found for name, found in files.items() if len(found) > 1}


def test_no_class_name_stands_for_two_things():
    sources = {path.relative_to(SOURCE).as_posix(): path.read_bytes() for path in SOURCE.rglob("*.py")}
    assert shared_class_names(sources) == {}
    assert shared_class_names(sources | {"new.py": "class _Batch: ..."}) == {"Batch": ["data/batch.py", "new.py"]}
