"""Reading floor plans: ROS maps, images, MovingAI's files and arrays."""

import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps

from covey.sim.shapes import FloorPlan, Map
from covey.util import options, yaml_files

MOST_CELLS = 4096 * 4096
"""Of all the floor plans of one `Map` together."""
_LONGEST_SIDE = 16_384  # cells. Distances in cells are kept as int16.
_FARTHEST = 8192.0  # m from the origin, where float32's spacing reaches a millimetre
_MOVING_AI_FREE, _MOVING_AI_BLOCKED = ".GS", "@OTW"

Origin = tuple[float, float] | tuple[float, float, float]


@dataclass(frozen=True, kw_only=True)
class _RosMap(options.Checked):
    """The keys of the YAML file. Like nav2's map_server, it does not check the thresholds."""

    image: str
    resolution: float
    origin: Origin
    negate: int | bool | Literal["y", "Y", "n", "N"] = False
    occupied_thresh: float = 0.65
    free_thresh: float = 0.196
    mode: Literal["trinary", "scale", "raw"] = "trinary"

    def free(self, grey: np.ndarray, opaque: Any) -> np.ndarray:
        """Where map_server gives an occupancy of 0, for shades from 0 to 255. It works in float32."""
        if self.mode == "raw":  # A shade is a percentage, or unknown. ROS leaves it to the reader which are free.
            return np.asarray(grey <= np.clip(round(100 * self.free_thresh, 6), 0, 100))
        shade, low, high = grey.astype(np.float32) / 255, np.float32(self.free_thresh), np.float32(self.occupied_thresh)
        occupancy = 1 - shade if self.negate in (0, "n", "N") else shade
        free = occupancy <= low
        if self.mode == "scale" and low < high:
            free |= (occupancy - low) / (high - low) * 100 < 0.5
        return np.asarray(free & opaque)


def read(source: Any, cell: Any, origin: Any, enclosed: Any) -> Map:
    """See `Blueprint.add_map`."""
    given = {
        "cell": options.read("cell", cell, float | None, above=0),
        "origin": options.read("origin", origin, Origin | None),
        "enclosed": options.read("enclosed", enclosed, bool | None),
    }
    plans, cells = [], 0
    for each in source if _is_several(source) else [source]:
        try:
            blocked, known = _read_one(each, MOST_CELLS - cells)
            plans.append(_placed(blocked, **known | {key: value for key, value in given.items() if value is not None}))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            named = f" {os.fspath(each)!r}" if isinstance(each, str | os.PathLike) else ""
            raise ValueError(f"cannot read the map{named}: {options.printable(str(error))}") from None
        cells += blocked.size
    return Map(tuple(plans))


def _is_several(source: Any) -> bool:
    if isinstance(source, list | tuple) and source:
        return isinstance(source[0], str | os.PathLike | Image.Image) or np.ndim(source[0]) == 2
    return getattr(source, "ndim", 0) == 3 and len(source) > 0 and source.shape[-1] > 4  # Not a colour image.


def _read_one(source: Any, room: int) -> tuple[np.ndarray, dict[str, Any]]:
    """Bool ``[row, column]``, with the top row first; and what the source itself says of its placement."""
    if isinstance(source, Image.Image):
        return _from_picture(source, room), {}
    if not isinstance(source, str | os.PathLike):
        return _from_array(source, room), {"cell": 1.0}
    path = Path(source).expanduser()
    if path.stat().st_size > 16 * MOST_CELLS:
        raise ValueError(f"the file is too large for a map, which has at most {MOST_CELLS:,} cells")
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_ros(path, room)
    if path.suffix.lower() == ".map":
        return _from_moving_ai(path, room), {"cell": 1.0, "enclosed": True}
    with Image.open(path) as image:
        return _from_picture(image, room), {}


def _check_size(rows: int, columns: int, room: int) -> None:
    if rows * columns > room or max(rows, columns) > _LONGEST_SIDE:
        raise ValueError(
            f"it has {columns:,} x {rows:,} cells. The limit is {MOST_CELLS:,} (4,096 x 4,096) for all of a team's "
            f"maps together, and {_LONGEST_SIDE:,} along a side. Crop it, or use larger cells"
        )


def _from_array(source: Any, room: int) -> np.ndarray:
    cells = source.numpy(force=True) if isinstance(source, torch.Tensor) else np.asarray(source)
    if cells.ndim != 2 or not cells.size or cells.dtype.kind not in "biuf":
        raise ValueError(
            f"it must be a path, an image, a bool array [row, column], or a list of those; got {cells.dtype} "
            f"{list(cells.shape)}"
        )
    _check_size(len(cells), cells.shape[1], room)
    if len(odd := cells[(cells != 0) & (cells != 1)]):
        raise ValueError(f"an array must be true or 1 where blocked, and false or 0 where free, but it has {odd[0]}")
    return cells.astype(bool)


def _shades(image: Image.Image, room: int) -> tuple[np.ndarray, Any]:
    """Brightness and opacity, ``[row, column]``, from 0 to 1."""
    _check_size(image.height, image.width, room)
    if image.mode.startswith("I"):
        return np.asarray(image) / 65535, 1.0
    if image.mode == "F":
        raise ValueError("an image of floats has no scale of grey: pass a bool array")
    pixels = np.asarray(image.convert("RGBA"))
    return pixels[..., :3].sum(-1, dtype=np.uint16) / 765, pixels[..., 3] / np.float32(255)


def _from_picture(image: Image.Image, room: int) -> np.ndarray:
    """What is darker than mid-grey, on white paper."""
    _check_size(image.height, image.width, room)
    brightness, opacity = _shades(ImageOps.exif_transpose(image), room)
    return np.asarray((1 - brightness) * opacity > 0.5)


def _from_ros(path: Path, room: int) -> tuple[np.ndarray, dict[str, Any]]:
    keys = yaml_files.read(path, lenient=True)
    if not isinstance(keys, dict):
        raise ValueError("it must have lines such as 'image: office.pgm', 'resolution: 0.05' and 'origin: [0, 0, 0]'")
    known = options.fields(_RosMap)
    others = [str(key) for key in keys if key not in known]  # Other tools add their own.
    for name in sorted(known.keys() - {*keys, "mode"}):
        if misspelt := [key for key in others if difflib.get_close_matches(key.lower(), [name], 1, 0.8)]:
            raise ValueError(f"it has {misspelt[0]}, but no {name}")
    given = {key: keys[key] for key in known if key in keys}
    ros = options.build(_RosMap, given | {"mode": str(given.get("mode", "trinary")).lower()})
    with Image.open(path.parent / ros.image) as image:
        brightness, opacity = _shades(image, room)
        grey = np.asarray(image.convert("RGBA").convert("L")) if image.mode[0] != "I" else (255 * brightness).round()
    cell = options.read("resolution", ros.resolution, float, above=0)
    return ~ros.free(grey, opacity == 1), {"cell": cell, "origin": ros.origin, "enclosed": True}


def _from_moving_ai(path: Path, room: int) -> np.ndarray:
    words = path.read_text("utf-8-sig").split()
    header, rows = dict(zip(map(str.lower, words[:6:2]), words[1:6:2], strict=False)), words[7:]
    if header.keys() != {"type", "height", "width"} or [word.lower() for word in words[6:7]] != ["map"]:
        raise ValueError("a MovingAI map must start with the lines 'type octile', 'height N', 'width N' and 'map'")
    height, width = (options.read(key, header[key], int, least=1) for key in ("height", "width"))
    _check_size(height, width, room)
    for number, row in enumerate(rows, 1):
        if len(row) != width:
            raise ValueError(f"its width is {width}, but row {number} has {len(row)} cells")
        if odd := sorted(set(row) - {*_MOVING_AI_FREE, *_MOVING_AI_BLOCKED}):
            raise ValueError(f"row {number} has {odd[0]!r}, which is none of {_MOVING_AI_FREE}{_MOVING_AI_BLOCKED}")
    if len(rows) != height:
        raise ValueError(f"its height is {height}, but it has {len(rows)} rows")
    return np.isin(np.frombuffer("".join(rows).encode(), np.uint8), [*_MOVING_AI_BLOCKED.encode()]).reshape(-1, width)


def _placed(
    blocked: np.ndarray, cell: float | None = None, origin: Origin = (0.0, 0.0), enclosed: bool = False
) -> FloorPlan:
    if cell is None:
        raise ValueError("an image does not say its scale: pass cell=, the metres along a pixel")
    if enclosed and blocked.all():
        raise ValueError("every cell is blocked or unknown")
    plan = FloorPlan(np.pad(blocked[::-1], 1, constant_values=enclosed), cell, (*origin, 0.0)[:3])
    if (farthest := np.abs(plan.corners).max()) > _FARTHEST:
        raise ValueError(
            f"it reaches {farthest:,.0f} m from the origin, where float32 is too coarse. Pass an origin= near (0, 0)"
        )
    return plan
