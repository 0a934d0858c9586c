"""A report's tables as LaTeX, which plain pdflatex compiles whatever characters a name has."""

import re
import unicodedata
from collections.abc import Sequence

from pylatexenc.latexencode import get_builtin_uni2latex_dict

from covey.experiments.tables import Table, one_line

_SPELLINGS = {chr(code): text for code, text in get_builtin_uni2latex_dict().items() if chr(code) not in "⊏⊐⟿"}
_SPELLINGS |= {each: each for each in "[]*-'`"} | {"|": r"\textbar", '"': r"\texttt{\char34}"}  # or TeX reads them
_SPELLINGS |= {each: rf"\ensuremath{{{_SPELLINGS[each]}}}" for each in "ɛΐϒ♭♮♯"}
_SPELLINGS |= {each: rf"\fontencoding{{T1}}\selectfont{_SPELLINGS[each]}" for each in "«»ÐÞðþĄąĐđĘęĮįŊŋŲų˛‚„‹›"}  # noqa: RUF001
_NEEDS_NO_PACKAGE = re.compile("[\0-\u0148\u014a-\u017f\u0391-\u03c9]")  # Latin and Greek
_FIT = r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"


def document(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """For ``\\input``."""
    lines = [r"% These need \usepackage{booktabs}. With \usepackage{graphicx}, a wide table shrinks to fit the line."]
    lines += [f"% {text(note)}" for note in notes]
    for table in tables:
        names, numbers = table.names, len(table.header) - table.names
        lines += ["", r"\begin{table}", r"\centering\small", rf"\caption{{{text(table.caption('Bold'))}.}}"]
        lines += [r"\smallskip", rf"\sbox0{{\begin{{tabular}}{{{'l' * names}{'c' * numbers}}}", r"\toprule"]
        lines += [" & ".join(map(text, table.header)) + r" \\", r"\midrule"]
        for i, row in enumerate(table.rows):
            cells = [text(it) if j < names else _number(it, (i, j) in table.best) for j, it in enumerate(row)]
            lines.append(" & ".join(cells) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}}%", _FIT, r"\usebox0", r"\end{table}"]
    return "\n".join(lines) + "\n"


def text(words: str) -> str:
    """In ASCII. A character that the document has no command for is shown by its code point, as in U+8A9E."""
    return "".join(map(_character, unicodedata.normalize("NFC", one_line(words))))


def _character(character: str) -> str:
    code = f"U+{ord(character):04X}"
    if (spelling := _SPELLINGS.get(character)) is None:
        return character if character.isascii() else f"{{{code}}}"
    if not _NEEDS_NO_PACKAGE.match(character):
        for command in sorted({*re.findall(r"\\[A-Za-z]+", spelling)} - {r"\ensuremath"}):
            spelling = rf"\ifdefined{command}{{{spelling}}}\else {code}\fi"
    return spelling if re.fullmatch(r"\\[\W_]|\\ensuremath\{[^{}]*\}", spelling) else f"{{{spelling}}}"


def _number(cell: str, is_best: bool) -> str:
    """A value, and then perhaps its interval."""
    value, _, interval = cell.partition(" ")
    shown = rf"{{\boldmath${value}$}}" if is_best else f"${value}$" if value else ""
    return rf"{shown} {{\scriptsize${interval}$}}" if interval else shown
