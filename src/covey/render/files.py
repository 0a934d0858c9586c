"""Writing images to a PNG, GIF or MP4 file, in memory that does not grow with their number."""

import contextlib
import functools
import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
from PIL import Image

STILL, MOVING = (".png",), (".gif", ".mp4")
_FASTEST_GIF = 100  # It counts time in hundredths of a second.


def destination(out: Any, suffixes: Sequence[str]) -> Path:
    """`out`, checked before any work is done for it."""
    if not isinstance(out, str | os.PathLike) or Path(out).suffix.lower() not in suffixes:
        raise ValueError(f"out must be a file whose name ends in {' or '.join(suffixes)}, got {out!r}")
    path = Path(out).expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a folder")
    return path


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A file in a scratch folder. Only if all goes well does it take the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".covey-") as folder:
        draft = Path(folder, f"draft{path.suffix.lower()}").absolute()
        yield draft
        draft.replace(path)


def write(path: Path, images: Iterable[np.ndarray], fps: float) -> None:
    """`images` are uint8 ``[row, column, 3]``. A PNG gets the first."""
    if path.suffix.lower() == ".gif" and fps > _FASTEST_GIF:
        raise ValueError(f"a GIF can play at most {_FASTEST_GIF} images a second, not {fps:g}: lower fps, or use .mp4")
    rest = iter(images)
    first = next(rest)
    raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{first.shape[1]}x{first.shape[0]}", "-r", fps, "-i", "-"]
    with drafting(path) as draft:
        if draft.suffix == ".png":
            Image.fromarray(first).save(draft, optimize=True)
        elif draft.suffix == ".mp4":
            playable = ["-vcodec", "libx264", "-pix_fmt", "yuv420p", "-crf", 18, "-movflags", "+faststart"]
            _ffmpeg(draft.parent, *raw, *playable, draft.name, images=itertools.chain([first], rest))
        else:  # A GIF's palette depends on all the images, so they wait on the disk.
            film, palette, run = "film.mkv", "palette.png", functools.partial(_ffmpeg, draft.parent)
            run(*raw, "-vcodec", "ffv1", film, images=itertools.chain([first], rest))
            run("-i", film, "-vf", "palettegen=max_colors=128", palette)
            run("-i", film, "-i", palette, "-lavfi", "paletteuse=dither=none:diff_mode=rectangle", draft.name)


def _ffmpeg(folder: Path, *arguments: Any, images: Iterable[np.ndarray] = ()) -> None:
    """It runs in `folder`, since it would read the likes of %d in a path as a pattern."""
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *map(str, arguments)]
    with tempfile.TemporaryFile() as complaints:
        with (
            contextlib.suppress(BrokenPipeError),  # It has stopped, and will say why.
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=complaints, cwd=folder) as process,
        ):
            assert process.stdin is not None
            for image in images:
                process.stdin.write(image.tobytes())
        if process.returncode:
            complaints.seek(0)
            raise OSError(f"ffmpeg could not write the video: {complaints.read().decode(errors='replace').strip()}")
