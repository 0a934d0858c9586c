"""A report's tables, and their forms as text. Whatever a name holds, it stays text in each."""

import csv
import io
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.api.plotting import metric_in_words
from covey.experiments import ranking
from covey.experiments.estimates import Estimate, among_the_best, interquartile_mean, probability_of_improvement
from covey.experiments.grid import text_of
from covey.experiments.grouping import Condition
from covey.experiments.tasks import split
from covey.training.evaluation import way_of
from covey.util.options import printable

_MARKDOWN = re.compile(r"[\\`*\[\]|~$@#!]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    names: int = 1
    """How many of its first columns have names, rather than numbers."""
    best: frozenset[tuple[int, int]] = frozenset()
    """The row and column of each score that is the best on its task, or cannot be told from it."""

    def caption(self, mark: str) -> str:
        """Its title, and what the `mark` of its `best` means."""
        meaning = f". {mark} marks the best on each task, and those that Welch's t test cannot tell from it"
        return self.title + meaning * bool(self.best)


def tables_of(conditions: Sequence[Condition]) -> list[Table]:
    return [table for table in (_by_task(conditions), _overall(conditions), _improvements(conditions)) if table.rows]


def markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def text(words: str) -> str:
        escaped = _MARKDOWN.sub(lambda found: "\\" + found[0], one_line(words))
        return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    parts = []
    for table in tables:
        lines = [[*map(text, table.header)], ["---"] * table.names + ["--:"] * (len(table.header) - table.names)]
        for i, row in enumerate(table.rows):
            cells = enumerate(row)
            lines.append(
                [text(it) if j < table.names else f"**{it}**" if (i, j) in table.best else it for j, it in cells]
            )
        parts += [text(table.caption("Bold")), "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(parts + [f"Note: {text(note)}" for note in notes]) + "\n"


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
    cells, best = {}, set()
    for rivals in split(conditions, lambda each: each.task):
        largest = max(np.abs(each.scores()).max() for each in rivals)
        decimals = max(0, 3 - math.floor(math.log10(largest)) - (largest <= 1)) if largest else 0
        has_test = sum(len(each.runs) > 1 for each in rivals) > 1
        for each, is_best in zip(rivals, among_the_best([each.merits() for each in rivals]), strict=True):
            estimate = interquartile_mean([each.scores()], each.metric)
            cells[each.method, each.task] = _shown(estimate, decimals, len(each.runs))
            best |= {(each.method, each.task)} if is_best and has_test else set()
    down, across = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    if is_turned := len(across) > len(down):
        down, across = across, down
        cells, best = {key[::-1]: cell for key, cell in cells.items()}, {key[::-1] for key in best}
    rows = [[row, *(cells.get((row, column), "") for column in across)] for row in down]
    marked = frozenset((down.index(row), 1 + across.index(column)) for row, column in best)
    return Table(_title(conditions), ["Task" if is_turned else "Method", *across], rows, best=marked)


def _title(conditions: Sequence[Condition]) -> str:
    """What is usual, and then the exceptions."""
    tasks = [rivals[0] for rivals in split(conditions, lambda each: each.task)]
    commonest, *rest = sorted(split(tasks, lambda each: each.metric), key=len, reverse=True)
    title = metric_in_words(commonest[0].metric, capital=True) + " (lower is better)" * (conditions[0].sign < 0)
    for alike in rest:
        title += f" ({metric_in_words(alike[0].metric)} on {' and '.join(each.task for each in alike)})"
    counts = sorted({len(each.runs) for each in conditions})
    seeds = f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else f"{counts[0]} seed{'s' * (counts[0] > 1)}"
    title += f": the interquartile mean over {seeds}{', with its 95% interval' * (counts[-1] > 1)}"
    usual, others = 2 * sum(each.deterministic for each in conditions) >= len(conditions), []
    for own in split(conditions, lambda each: each.method):
        if unusual := [each.task for each in own if each.deterministic != usual]:
            others.append(own[0].method + f" on {' and '.join(unusual)}" * (len(unusual) < len(own)))
    title += f". Scored with {way_of(usual)} actions"
    return title + f", but {way_of(not usual)} ones for {'; '.join(others)}" * bool(others)


def _overall(conditions: Sequence[Condition]) -> Table:
    whole, tasks = ranking.on_every_task(conditions), len({each.task for each in conditions})
    rows = [[method, _shown(interquartile_mean(own), 2, min(map(len, own)))] for method, own in whole.items()]
    title = f"Over all {tasks} tasks, with each normalised from 0 for its worst run to 1 for its best"
    return Table(title, ["Method", "Interquartile mean"], rows)


def _improvements(conditions: Sequence[Condition]) -> Table:
    """A row for each method, against the best of the better ones that share a task with it."""
    scores, rows = ranking.normalised(conditions), []
    leaders = dict[str, tuple[int, str]]()  # by task, the first of the ranking that ran on it, with its place
    for place, method in enumerate(ranking.ranked(scores)):
        if (best := min(leaders.setdefault(task, (place, method)) for task in scores[method])[1]) != method:
            tasks = [task for task in scores[method] if task in scores[best]]
            x, y = ([scores[each][task] for task in tasks] for each in (best, method))
            rows.append(
                [best, method, str(len(tasks)), _shown(probability_of_improvement(x, y), 2, min(map(len, x + y)))]
            )
    title = "The probability of improvement: that a run of the best method beats a run of another, on a shared task"
    return Table(title, ["Best", "Other", "Tasks", "Probability"], rows, names=2)


def _shown(estimate: Estimate, decimals: int, seeds: int) -> str:
    value, low, high = (f"{each:z.{decimals}f}" for each in estimate)
    return f"{value} [{low}, {high}]" if seeds > 1 else value
