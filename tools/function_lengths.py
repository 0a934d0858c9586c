"""Fails if a function in the given folder is too long. ruff can limit statements, but not lines."""

import ast
import sys
from pathlib import Path

MOST_LINES = 80
"""With its signature, and without its docstring."""


def lines_of(node: ast.stmt) -> int:
    return (node.end_lineno or node.lineno) - node.lineno + 1


def complaints(path: Path) -> list[str]:
    found = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            lines = lines_of(node) - (0 if ast.get_docstring(node) is None else lines_of(node.body[0]))
            if lines > MOST_LINES:
                found.append(f"{path}:{node.lineno}: {node.name} has {lines} lines, and may have {MOST_LINES}")
    return found


if __name__ == "__main__":
    found = [complaint for path in sorted(Path(sys.argv[1]).rglob("*.py")) for complaint in complaints(path)]
    print(*found or [f"No function has more than {MOST_LINES} lines"], sep="\n")
    sys.exit(bool(found))
