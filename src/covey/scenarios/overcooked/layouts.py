"""Kitchens as text: the five classic ones, and reading one's own."""

import functools
import re
from typing import NamedTuple

from covey.util import options

FLOOR, COUNTER, POT, HATCH, ONION_PILE, PLATE_PILE = range(6)

CLASSIC = {
    "cramped_room": """
        WWPWW
        OA AO
        W   W
        WBWXW
    """,
    "asymm_advantages": """
        WWWWWWWWW
        O WXWOW X
        W   P   W
        W A PA  W
        WWWBWBWWW
    """,
    "coord_ring": """
        WWWPW
        W A P
        BAW W
        O   W
        WOXWW
    """,
    "forced_coord": """
        WWWPW
        O W2P
        O1W W
        B W W
        WWWXW
    """,
    "counter_circuit": """
        WWWPPWWW
        W A    W
        B WWWW X
        W     AW
        WWWOOWWW
    """,
}

_COOKS = "A12"
_KINDS = {"W": COUNTER, "P": POT, "X": HATCH, "O": ONION_PILE, "B": PLATE_PILE} | dict.fromkeys(" " + _COOKS, FLOOR)
_NEEDED = {"P": "pot", "X": "serving hatch", "O": "pile of onions", "B": "pile of plates"}
_LEGEND = ", ".join(f"{symbol} ({name})" for symbol, name in ({"W": "counter", "A": "cook"} | _NEEDED).items())


class KitchenLayout(NamedTuple):
    """Cells are numbered row by row, from the top left."""

    rows: int
    columns: int
    kinds: tuple[int, ...]
    """Of each cell."""
    starts: tuple[int, ...]
    """The cell of each cook."""


@functools.cache
def read_layout(layout: str) -> KitchenLayout:
    """From the name of a classic kitchen, or from text with a line for each row."""
    if re.fullmatch(r".*\.[a-z]+", layout):
        raise ValueError(f"layout is a kitchen's text, not a path: read {layout!r}, and give what it holds")
    if layout not in CLASSIC and re.fullmatch(r"\w+", layout):
        raise options.unknown("layout", layout, CLASSIC)
    rows = _rows_of(CLASSIC.get(layout, layout))
    for number, row in enumerate(rows, 1):
        edge = row if number in (1, len(rows)) else row[0] + row[-1]
        if any(_KINDS[symbol] == FLOOR for symbol in edge):
            raise ValueError(f"layout: row {number}, {row!r}, has floor or a cook on the edge. Close it with W")
    cells = "".join(rows)
    if missing := [f"{symbol} ({name})" for symbol, name in _NEEDED.items() if symbol not in cells]:
        raise ValueError(f"layout: no soup can be served, as it has no {' and no '.join(missing)}")
    cooks = sorted((symbol, cell) for cell, symbol in enumerate(cells) if symbol in _COOKS)
    if (found := [symbol for symbol, _ in cooks]) not in (["A", "A"], ["1", "2"]):
        raise ValueError(f"layout: it needs two cooks, as A and A or as 1 and 2, but has {found or 'none'}")
    return KitchenLayout(len(rows), len(rows[0]), tuple(map(_KINDS.__getitem__, cells)), tuple(at for _, at in cooks))


def _rows_of(text: str) -> list[str]:
    """Known symbols in rows of one length. No row starts or ends with floor, so the space around each can go."""
    text = text.lstrip("\N{BYTE ORDER MARK}").replace("\N{NO-BREAK SPACE}", " ")  # Files and web pages bring these.
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    rows = [line.lstrip() for line in lines]
    if "\\n" in text:
        raise ValueError("layout: it has a backslash and an n in place of a line break. Put each row on its own line")
    for number, row in enumerate(rows, 1):
        if strange := [symbol for symbol in row if symbol not in _KINDS]:
            found = "a tab" if strange[0] == "\t" else repr(strange[0])
            raise ValueError(f"layout: row {number}, {row!r}, has {found}. Use {_LEGEND}, and a space for floor")
        if len(row) != len(rows[0]):
            raise ValueError(
                f"layout: row {number}, {row!r}, has {len(row)} cells, but row 1 has {len(rows[0])}. "
                "Spaces around a row do not count, so fill the corners and the edge with W"
            )
    if len(rows) < 3:
        raise ValueError(f"layout: it needs 3 rows or more, each on its own line, but has {len(rows)}")
    indents = [len(line.expandtabs()) - len(row) for line, row in zip(lines, rows, strict=True)]
    for number, indent in enumerate(indents, 1):
        # The first row may follow the opening quotes, or have lost its indentation in copying.
        if indent != indents[1] and (number > 1 or indent > 0):
            raise ValueError(f"layout: row {number} is indented by {indent} spaces, but row 2 by {indents[1]}")
    return rows
