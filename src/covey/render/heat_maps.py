"""A square matrix of scores, as a picture."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from covey.render.plots import plain_text, shortened

_LONGEST = 28  # characters of a name
_CELL, _SIDES = 0.55, (2.8, 9.0)  # inches: a cell's side, and the least and the most for the matrix's
_LETTER = 0.075  # inches, at 9 points
_SMALLEST_FONT = 5  # points


def heat_map(
    values: np.ndarray,
    names: Sequence[str],
    *,
    rows: str,
    columns: str,
    unit: str,
    title: str,
    decimals: int,
    form: str,
) -> bytes:
    """`values` is ``[row, column]``, and both axes have the `names`. `form` is png or pdf.

    Each cell shows its number if there is room.
    """
    count, labels = len(names), [shortened(name, _LONGEST) for name in names]
    side, margin = float(np.clip(_CELL * count, *_SIDES)), _LETTER * max(map(len, labels))
    texts = [[f"{value:z.{decimals}f}" for value in row] for row in values]
    font = min(9.0, 9 * side / count / (_LETTER * (1 + max(len(text) for row in texts for text in row))))
    is_crowded = margin > side / count
    with plain_text():
        figure = Figure((side + margin + 1.5, side + 0.9 + 0.7 * margin * is_crowded), dpi=200, layout="constrained")
        axes = figure.subplots()
        cells = axes.pcolormesh(*[np.arange(count + 1) - 0.5] * 2, values, cmap="viridis")
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        axes.set_xticks(range(count), labels, **slant)  # type: ignore[arg-type]
        axes.set_yticks(range(count), labels)
        axes.tick_params(length=0, labelsize=min(9.0, 60 * side / count))
        axes.set(xlabel=shortened(columns), ylabel=shortened(rows), aspect="equal", ylim=(count - 0.5, -0.5))
        figure.colorbar(cells, cax=axes.inset_axes((1.04, 0, 0.15 / side, 1)), label=unit)
        figure.suptitle(title, fontsize=9)
        for (i, j), value in np.ndenumerate(values) if font >= _SMALLEST_FONT else ():
            color = "black" if np.asarray(cells.norm(value)) > 0.5 else "white"
            axes.text(j, i, texts[i][j], ha="center", va="center", color=color, fontsize=font)
        metadata = {"Creator": None, "CreationDate": None} if form == "pdf" else None
        figure.savefig(file := io.BytesIO(), format=form, metadata=metadata, bbox_inches="tight")
    return file.getvalue()
