"""A report's tables in real pdflatex. `make test-paper` insists on it."""

import shutil
import subprocess
import sys

import pytest
from pylatexenc.latexencode import get_builtin_uni2latex_dict

import covey
from covey.experiments import latex
from covey.experiments.tables import Table
from tests.support.studies import add_study

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("pdflatex"), reason="it needs pdflatex")]


def compiled(folder, body, packages="booktabs"):
    """Its log, or None if it has an error."""
    text = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    (folder / "paper.tex").write_text(text, encoding="utf-8")
    command = ["pdflatex", "-interaction=batchmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    failed = subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode
    return None if failed else (folder / "paper.log").read_text(errors="replace")


def test_a_studys_tables_and_figures_compile_and_fit_the_page(tmp_path):
    (tmp_path / "runs").mkdir()
    covey.report(add_study(tmp_path / "runs"), out=tmp_path, videos=0)
    assert compiled(tmp_path, r"\input{table}")
    figures = "".join(rf"\noindent\includegraphics[width=\linewidth]{{{it}.pdf}}\par" for it in ("curves", "aggregate"))
    assert "Overfull" not in compiled(tmp_path, r"\input{table}" + figures, "booktabs,graphicx")


def test_any_character_compiles_in_a_cell_and_in_a_caption(tmp_path):
    assert compiled(tmp_path, "λ") is None
    every = "".join(map(chr, {*range(128), *get_builtin_uni2latex_dict(), ord("語"), 0x1F600, sys.maxunicode}))
    names = [every[i : i + 20] for i in range(0, len(every), 20)] + ["[1pt]", "*", r"\end{tabular}"]
    for i, name in enumerate(names):
        table = Table(name, [name, name], [[name, "1 [0, 2]"]], best=frozenset({(0, 1)}))
        (tmp_path / f"{i}.tex").write_text(latex.document([table], [name]), encoding="ascii")
    assert compiled(tmp_path, "".join(rf"\input{{{i}}}\clearpage" for i in range(len(names))))
