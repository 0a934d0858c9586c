"""Learning curves, with a band over the seeds of each experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from covey.render.comparisons import styled
from covey.render.files import drafting
from covey.util.colors import rgb

SUFFIXES = (".png", ".pdf", ".svg")
_POINTS = 200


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
    axes = styled(figure.subplots())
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
