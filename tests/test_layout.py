"""Rules for the names in the source."""

import ast
import collections
import subprocess
import sys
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
    reaching = {path.as_posix(): used & ours - defined for path, (defined, used) in files.items()}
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


def test_the_linter_refuses_a_function_of_more_than_80_lines_but_does_not_count_its_docstring(tmp_path):
    def function(name, lines):
        return f'def {name}():\n    """Three\n    lines.\n    """\n' + "    pass\n" * (lines - 1)

    (tmp_path / "some.py").write_text(function("fits", 80) + function("too_long", 81))
    tool = Path(__file__).parents[1] / "tools" / "function_lengths.py"
    done = subprocess.run([sys.executable, tool, tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.splitlines() == [f"{tmp_path / 'some.py'}:84: too_long has 81 lines, and may have 80"]
