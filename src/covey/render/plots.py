"""Plots: learning curves, methods compared in a panel for each task, and a search's scores against their cost."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from covey.render.files import drafting
from covey.util.colors import rgb

SUFFIXES = (".png", ".pdf", ".svg")
_POINTS = 200
_COLUMNS = 3
_PANEL = (3.4, 2.6)  # inches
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


Panels = Mapping[str, Sequence[Series]]


def band(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For curves ``[point, 2]``: x where they all overlap, and each one's y there, ``[curve, x]``."""
    start, end = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
    if start > end:
        raise ValueError("runs that differ only in their seed must overlap, but one ends before another's first point")
    x = np.linspace(start, end, _POINTS) if len(curves) > 1 else curves[0][:, 0]
    return x, np.array([np.interp(x, *curve.T) for curve in curves])


def draw_curves(experiments: Mapping[str, Sequence[np.ndarray]], x_label: str, y_label: str, out: Path) -> Figure:
    """A line at each experiment's mean, in a band from its lowest seed to its highest."""
    figure = Figure(figsize=(6.4, 4), dpi=150, layout="constrained")
    axes = _styled(figure.subplots())
    for k, (name, curves) in enumerate(experiments.items()):
        (x, y), color = band(curves), tuple(rgb(k)[0])
        label = f"{name} ({len(curves)} seeds)" if len(curves) > 1 else name
        style = {"linestyle": ("-", "--", ":")[k // 7 % 3], "marker": "o" if x[0] == x[-1] else ""}
        axes.plot(x, y.mean(0), color=color, label=label.replace("$", r"\$"), **style)  # type: ignore[arg-type]
        axes.fill_between(x, y.min(0), y.max(0), color=color, alpha=0.2, linewidth=0)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(frameon=False)
    with drafting(out) as draft:
        figure.savefig(draft)
    return figure


def curves(panels: Panels, y_labels: Mapping[str, str], form: str) -> bytes:
    """Lines in bands, against env steps. `y_labels` are by panel, and `form` is svg or pdf."""
    with _drawing(panels, form) as (each_axes, styles, file):
        for title, (axes, series) in zip(panels, each_axes, strict=True):
            for each in series:
                style = styles[each.name]
                axes.plot(each.x, each.y, **style, marker="o" if each.x[0] == each.x[-1] else "")
                axes.fill_between(each.x, each.low, each.high, color=style["color"], alpha=0.15, linewidth=0)
            lowest, highest = min(min(each.y) for each in series), max(max(each.y) for each in series)
            if room := (highest - lowest) / 2:  # The bands of two or three seeds would flatten the lines.
                bottom, top = axes.get_ylim()
                axes.set_ylim(max(bottom, lowest - room), min(top, highest + room))
            axes.set(xlabel="env steps", ylabel=shortened(y_labels[title]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return file.getvalue()


def intervals(panels: Panels, y_labels: Mapping[str, str], form: str) -> bytes:
    """For each series, a bar for its one interval, beside a dot for each of its `x`: the scores of its seeds."""
    with _drawing(panels, form) as (each_axes, styles, file):
        for title, (axes, series) in zip(panels, each_axes, strict=True):
            for i, each in enumerate(series):
                color = styles[each.name]["color"]
                axes.fill_between([i - 0.3, i + 0.3], each.low[0], each.high[0], color=color, alpha=0.25, linewidth=0)
                axes.plot([i - 0.3, i + 0.3], [*each.y] * 2, **styles[each.name])
                axes.plot([i] * len(each.x), each.x, ".", color=color)
            axes.set(xticks=[], xlim=(-0.7, len(series) - 0.3), ylabel=shortened(y_labels[title]))
    return file.getvalue()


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


@contextlib.contextmanager
def _drawing(
    panels: Panels, form: str
) -> Iterator[tuple[list[tuple[Axes, Sequence[Series]]], dict[str, dict[str, Any]], io.BytesIO]]:
    """Each panel's axes; each name's style, which is the same in all; and the file that is written at the end."""
    every = sorted((each for series in panels.values() for each in series), key=lambda each: each.is_reference)
    styles: dict[str, dict[str, Any]] = {}
    for k, (name, each) in enumerate({each.name: each for each in every}.items()):
        dashes = ":" if each.is_reference else _DASHES[k // len(_COLORS) % len(_DASHES)]
        styles[name] = {"color": _COLORS[k % len(_COLORS)], "linestyle": dashes}
    columns = min(len(panels), _COLUMNS)
    rows, width = math.ceil(len(panels) / columns), _PANEL[0] * max(columns, 2)
    across = max(1, min(len(styles), int(width / (0.8 + 0.075 * max(len(shortened(name)) for name in styles)))))
    with plain_text():
        figure = Figure((width, _PANEL[1] * rows + 0.25 * math.ceil(len(styles) / across)), layout="constrained")
        each_axes = [_styled(figure.add_subplot(rows, columns, i + 1)) for i in range(len(panels))]
        for axes, title in zip(each_axes, panels, strict=True):
            axes.set_title(shortened(title, _LONGEST * 2 // 3), fontsize=10)
        yield list(zip(each_axes, panels.values(), strict=True)), styles, (file := io.BytesIO())
        keys = [Line2D([], [], **style) for style in styles.values()]
        legend = figure.legend(keys, ["?"] * len(keys), loc="outside upper center", ncols=across, frameon=False)
        for text, name in zip(legend.get_texts(), styles, strict=True):
            text.set_text(shortened(name))  # A legend would leave out a name that starts with an underscore.
        figure.savefig(file, format=form, metadata={"Creator": None, "Date" if form == "svg" else "CreationDate": None})


@contextlib.contextmanager
def plain_text() -> Iterator[None]:
    """Names are not read as TeX. In an SVG they stay text, so that the viewer's fonts draw any alphabet."""
    settings = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "covey"}
    with matplotlib.rc_context(settings | {"font.size": 9, "pdf.fonttype": 42}), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def shortened(name: str, most: int = _LONGEST) -> str:
    return name if len(name) <= most else f"{name[: most // 3]}...{name[most // 3 + 3 - most :]}"
