"""Plots: learning curves, methods compared in a panel for each task, and a search's scores against their cost."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from covey.render.files import drafting
from covey.util.colors import rgb

SUFFIXES = (".png", ".pdf", ".svg")
_POINTS = 200
_COLUMNS = 3
_PANEL = (2.3, 2.0)  # inches. Three fill the width of a paper's text, at which its lettering has 8 points.
_ALONE = (3.4, 2.4)  # inches. One fills a column.
_LONGEST = 60  # characters of a name
_DASHES = ("-", "--", "-.")
_COLORS = (*(tuple(rgb(k)[0]) for k in range(6)), tuple(rgb("black")[0]))  # Yellow is too faint for a line.


class Series(NamedTuple):
    """Values, each with an interval."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    is_reference: bool = False


class Panel(NamedTuple):
    title: str
    x_label: str | None
    """None if each series is one interval, beside a dot for each of its `x`: the scores of its runs."""
    y_label: str
    series: Sequence[Series]


def band(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For curves ``[point, 2]``: x where they all overlap, and each one's y there, ``[curve, x]``."""
    start, end = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    if start > end:
        raise ValueError("runs that differ only in their seed must overlap, but one ends before another's first point")
    x = np.linspace(start, end, _POINTS) if len(curves) > 1 else curves[0][:, 0]
    return x, np.array([np.interp(x, *curve.T) for curve in curves])


def draw_curves(experiments: Mapping[str, Sequence[np.ndarray]], x_label: str, y_label: str, out: Path) -> Figure:
    """A line at each experiment's mean, in a band from its lowest seed to its highest."""
    with plain_text(10):
        figure = Figure(figsize=(6.4, 4), dpi=150, layout="constrained")
        axes = _styled(figure.subplots())
        for k, (name, curves) in enumerate(experiments.items()):
            (x, y), color = band(curves), tuple(rgb(k)[0])
            label = f"{name} ({len(curves)} seeds)" if len(curves) > 1 else name
            style = {"linestyle": ("-", "--", ":")[k // 7 % 3], "marker": "o" if x[0] == x[-1] else ""}
            axes.plot(x, y.mean(0), color=color, label=label, **style)  # type: ignore[arg-type]
            axes.fill_between(x, y.min(0), y.max(0), color=color, alpha=0.2, linewidth=0)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        _relabel(
            axes.legend(axes.lines, ["?"] * len(axes.lines), frameon=False), [str(it.get_label()) for it in axes.lines]
        )
        with drafting(out) as draft:
            figure.savefig(draft)
    return figure


def draw_panels(panels: Sequence[Panel], names: Sequence[str], forms: Sequence[str]) -> dict[str, bytes]:
    """One figure under one legend, as a file in each of the `forms`: svg, pdf or png.

    A series takes its colour from its place among the `names`, so that it has the same in every figure.
    """
    is_reference = {each.name: each.is_reference for panel in panels for each in panel.series}
    styles: dict[str, dict[str, Any]] = {}
    for k, name in enumerate(dict.fromkeys([*names, *is_reference])):
        dashes = ":" if is_reference.get(name) else _DASHES[k // len(_COLORS) % len(_DASHES)]
        style = {"color": _COLORS[k % len(_COLORS)], "linestyle": dashes, "linewidth": 1.3}
        styles |= {name: style} if name in is_reference else {}
    rows = math.ceil(len(panels) / _COLUMNS)
    columns, labels = math.ceil(len(panels) / rows), [shortened(name) for name in styles]
    entries = [0.55 + 0.065 * len(each) for each in labels]  # inches, of the legend
    width, height = _PANEL if len(panels) > 1 else _ALONE
    width = max(width * columns, *entries)
    lines = 1 if sum(entries) <= width else math.ceil(len(labels) / (width // max(entries)))
    with plain_text(8):
        layout = ConstrainedLayoutEngine(wspace=0.06, hspace=0.06)
        figure = Figure((width, height * rows + 0.18 * lines), dpi=200, layout=layout)
        for i, panel in enumerate(panels):
            axes = _styled(figure.add_subplot(rows, columns, i + 1))
            (_draw_lines if panel.x_label else _draw_intervals)(axes, panel.series, styles)
            axes.set_title(textwrap.fill(shortened(panel.title), 28), fontsize=9)
            axes.set(xlabel=panel.x_label, ylabel=textwrap.fill(shortened(panel.y_label), 28))
        keys = [Line2D([], [], **style) for style in styles.values()]
        across = math.ceil(len(keys) / lines)
        legend = figure.legend(keys, ["?"] * len(keys), loc="outside upper center", ncols=across, frameon=False)
        _relabel(legend, labels)
        found = {}
        for form in forms:
            undated = {"svg": {"Creator": None, "Date": None}, "pdf": {"Creator": None, "CreationDate": None}}
            figure.savefig(file := io.BytesIO(), format=form, metadata=undated.get(form))
            figure.set_layout_engine("none")  # The others keep this layout, which took half of the time.
            found[form] = file.getvalue()
    return found


def trade_off(trials: Mapping[int, tuple[float, float]], front: Sequence[int], y_label: str) -> bytes:
    """A PNG of each trial's seconds and score, by its number. Those of the `front` are joined, in its order."""
    with plain_text():
        figure = Figure(figsize=(6.4, 4), dpi=150, layout="constrained")
        axes = _styled(figure.subplots())
        axes.plot(*zip(*trials.values(), strict=True), "o", color=tuple(rgb("grey")[0]))
        axes.plot(*zip(*(trials[number] for number in front), strict=True), "o-", color=_COLORS[0])
        for number in trials.keys() & {0, *front}:
            label = f"trial {number}" if number else "untuned"
            axes.annotate(label, trials[number], xytext=(5, -10), textcoords="offset points", fontsize=8)
        axes.set(xlabel="seconds of training", ylabel=shortened(y_label))
        axes.margins(0.1)
        figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _draw_lines(axes: Axes, series: Sequence[Series], styles: Mapping[str, dict[str, Any]]) -> None:
    for each in series:
        axes.plot(each.x, each.y, **styles[each.name], marker="o" if each.x[0] == each.x[-1] else "")
        axes.fill_between(each.x, each.low, each.high, color=styles[each.name]["color"], alpha=0.15, linewidth=0)
    lowest, highest = min(min(each.y) for each in series), max(max(each.y) for each in series)
    if room := (highest - lowest) / 4:  # The bands of two or three seeds would flatten the lines.
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, lowest - room), min(top, highest + room))
    end = max(each.x[-1] for each in series)
    axes.set_xlim(0, end * 1.02 or None)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if end >= 1000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_intervals(axes: Axes, series: Sequence[Series], styles: Mapping[str, dict[str, Any]]) -> None:
    for i, each in enumerate(series):
        color = styles[each.name]["color"]
        axes.fill_between([i - 0.3, i + 0.3], each.low[0], each.high[0], color=color, alpha=0.25, linewidth=0)
        axes.plot([i - 0.3, i + 0.3], [*each.y] * 2, **styles[each.name])
        axes.plot([i] * len(each.x), each.x, ".", color=color, markersize=3)
    axes.set(xticks=[], xlim=(-0.7, len(series) - 0.3))


def _relabel(legend: Legend, names: Sequence[str]) -> None:
    """Given a name that starts with an underscore, a legend would leave it out."""
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


@contextlib.contextmanager
def plain_text(points: int = 9) -> Iterator[None]:
    """Names are not read as TeX. In an SVG they stay text, so that the viewer's fonts draw any alphabet."""
    settings = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "covey"}
    with matplotlib.rc_context(settings | {"font.size": points, "pdf.fonttype": 42}), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def shortened(name: str, most: int = _LONGEST) -> str:
    return name if len(name) <= most else f"{name[: most // 3]}...{name[most // 3 + 3 - most :]}"
