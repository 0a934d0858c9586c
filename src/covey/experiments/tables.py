"""A report's tables, and their forms as text. Whatever a name holds, it stays text in each."""

import csv
import io
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.experiments.estimates import Estimate, interquartile_mean, probability_of_improvement
from covey.experiments.grid import text_of
from covey.experiments.grouping import Condition, metrics_of
from covey.experiments.tasks import split
from covey.training.evaluation import way_of
from covey.util.options import printable

_LATEX = {each: f"\\{each}" for each in "#$%&_{}"} | {each: f"{{{each}}}" for each in "[]*-'`"}
_LATEX |= {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}"}
_MARKDOWN = re.compile(r"[\\`*\[\]|~$@#!]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    names: int = 1
    """How many of its first columns have names, rather than numbers."""


def tables_of(conditions: Sequence[Condition]) -> list[Table]:
    scores: dict[str, dict[str, np.ndarray]] = {}  # by method and task
    for each in conditions:
        scores.setdefault(each.method, {})[each.task] = each.scores()
    tables = _by_task(conditions), _overall(scores), _improvements(scores)
    return [table for table in tables if table.rows]


def markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def text(words: str) -> str:
        escaped = _MARKDOWN.sub(lambda found: "\\" + found[0], one_line(words))
        return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    parts = []
    for title, header, rows, names in tables:
        lines = [[*map(text, header)], ["---"] * names + ["--:"] * (len(header) - names)]
        lines += [[*map(text, row[:names]), *row[names:]] for row in rows]
        parts += [text(title), "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts + [f"Note: {text(note)}" for note in notes]) + "\n"


def latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def text(words: str) -> str:
        return "".join(_LATEX.get(each, each) for each in one_line(words))

    lines = [r"% These need \usepackage{booktabs}.", *(f"% {text(note)}" for note in notes)]
    for title, header, rows, names in tables:
        lines += ["", r"\begin{table}", r"\centering", rf"\caption{{{text(title)}}}"]
        lines += [rf"\begin{{tabular}}{{{'l' * names}{'r' * (len(header) - names)}}}", r"\toprule"]
        lines += [" & ".join(map(text, header)) + r" \\", r"\midrule"]
        for row in rows:
            numbers = ["$" + each.replace(" ", r"\;") + "$" if each else "" for each in row[names:]]
            lines.append(" & ".join([*map(text, row[:names]), *numbers]) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def comma_separated(rows: Sequence[Mapping[str, Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if isinstance(value, int | float):
            return value
        text = one_line(text_of(value))
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text

    figures = list(rows[0])[-5:]
    header = [*(key for key in dict.fromkeys(itertools.chain(*rows)) if key not in figures), *figures]
    csv.writer(file := io.StringIO(), lineterminator="\n").writerows(
        [map(cell, header), *([cell(row.get(key, "")) for key in header] for row in rows)]
    )
    return file.getvalue()


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def _by_task(conditions: Sequence[Condition]) -> Table:
    """The longer of its two axes runs down the page."""
    cells, metrics = {}, metrics_of(conditions)
    for rivals in split(conditions, lambda each: each.task):
        largest = max(np.abs(each.scores()).max() for each in rivals)
        decimals = max(0, 3 - math.floor(math.log10(largest)) - (largest <= 1)) if largest else 0
        for each in rivals:
            estimate = interquartile_mean([each.scores()], each.metric)
            task = f"{each.task} ({each.metric})" if len(metrics) > 1 else each.task
            cells[task, each.method] = _shown(estimate, decimals, len(each.runs))
    tasks, methods = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    counts = sorted({len(each.runs) for each in conditions})
    seeds = f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else f"{counts[0]} seed{'s' * (counts[0] > 1)}"
    metric = " or ".join(metrics)
    title = f"{metric}: the interquartile mean over {seeds}{', with its 95% interval' * (counts[-1] > 1)}"
    usual = 2 * sum(each.deterministic for each in conditions) >= len(conditions)
    title += f". Scored with {way_of(usual)} actions"
    if others := [each.name for each in conditions if each.deterministic != usual]:
        title += f", but {way_of(not usual)} ones for {'; '.join(others)}"
    if len(tasks) > len(methods):
        return Table(title, ["task", *methods], [[t, *(cells.get((t, m), "") for m in methods)] for t in tasks])
    return Table(title, ["method", *tasks], [[m, *(cells.get((t, m), "") for t in tasks)] for m in methods])


def _overall(scores: Mapping[str, Mapping[str, np.ndarray]]) -> Table:
    """For the methods that ran on every task."""
    tasks = list(dict.fromkeys(itertools.chain(*scores.values())))
    whole = {method: own for method, own in scores.items() if len(own) == len(tasks)}
    rows = []
    if len(tasks) > 1 and len(whole) > 1:
        pooled = {task: np.concatenate([own[task] for own in whole.values()]) for task in tasks}
        for method, own in whole.items():
            sample = [(own[task] - each.min()) / (np.ptp(each) or 1) for task, each in pooled.items()]
            rows.append([method, _shown(interquartile_mean(sample), 2, min(map(len, sample)))])
    title = f"Over all {len(tasks)} tasks, with each scaled from 0 for its lowest run to 1 for its highest"
    return Table(title, ["method", "interquartile mean"], rows)


def _improvements(scores: Mapping[str, Mapping[str, np.ndarray]]) -> Table:
    rows = []
    for (first, ours), (second, theirs) in itertools.combinations(scores.items(), 2):
        if tasks := [task for task in ours if task in theirs]:
            x, y = [ours[task] for task in tasks], [theirs[task] for task in tasks]
            found, names = probability_of_improvement(x, y), [first, second]
            if found.value < 0.5:
                found, names = Estimate(1 - found.value, 1 - found.high, 1 - found.low), names[::-1]
            rows.append([*names, str(len(tasks)), _shown(found, 2, min(map(len, x + y)))])
    title = "The probability of improvement: that a run of X scores higher than one of Y, on a task that they share"
    return Table(title, ["X", "Y", "tasks", "probability"], rows, names=2)


def _shown(estimate: Estimate, decimals: int, seeds: int) -> str:
    value, low, high = (f"{each:z.{decimals}f}" for each in estimate)
    return f"{value} [{low}, {high}]" if seeds > 1 else value
