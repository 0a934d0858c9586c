"""Safetensors files, written and read a piece at a time. They can tell when they are damaged.

The safetensors library wants every tensor in this process's main memory to write it, and maps a file to read it.
"""

import contextlib
import functools
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from covey.util import files
from covey.util.resources import require_memory

_PIECE_BYTES = 2**22
_MOST_HEADER_BYTES = 10**8  # the format's own limit
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class DamageError(ValueError):
    """A file is not what was written."""


@dataclass(frozen=True)
class Stream:
    """A tensor that may lie elsewhere: in a file, on a GPU, or in another process."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Tensor]]
    """Its bytes on the CPU, one for each of its `spans`."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Stream":
        def pieces() -> Iterator[Tensor]:
            data = files.bytes_of(tensor)
            return (data[span].cpu() for span in spans(len(data)))

        return cls(tensor.dtype, tuple(tensor.shape), pieces)

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self) -> Tensor:
        require_memory(self.size, f"a saved tensor of shape {list(self.shape)}")
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")

    def read(self, into: Tensor | None = None) -> Tensor:
        """`into` is contiguous, and of this shape and dtype."""
        data = files.bytes_of(tensor := self.empty() if into is None else into)
        for span, piece in zip(spans(self.size), self.pieces(), strict=True):
            data[span] = piece
        return tensor

    def check(self) -> None:
        """Notice any damage, but keep nothing."""
        for _ in self.pieces():
            pass


def spans(size: int) -> Iterator[slice]:
    """How that many bytes are cut into pieces."""
    return (slice(start, min(start + _PIECE_BYTES, size)) for start in range(0, size, _PIECE_BYTES))


def write(path: Path, streams: Mapping[str, Stream], notes: Mapping[str, str]) -> None:
    """The notes gain ``crc32s``, which has each tensor's checksum by order of name, and their own ``crc32``."""
    layout, end = dict[str, Any](), 0
    for name in sorted(streams, key=lambda name: (-streams[name].dtype.itemsize, name)):  # So each is aligned.
        each = streams[name]
        if each.dtype not in _DTYPE_NAMES:
            raise ValueError(f"{name} cannot be saved, as safetensors has no {each.dtype}")
        layout[name] = {"dtype": _DTYPE_NAMES[each.dtype], "shape": each.shape, "data_offsets": [end, end + each.size]}
        end += each.size
    crcs = {name: files.label_crc(name, each.shape, each.dtype) for name, each in streams.items()}

    def header() -> bytes:
        signed = {**notes, "crc32s": "".join(f"{crcs[name]:08x}" for name in sorted(crcs))}
        text = json.dumps({"__metadata__": signed | {"crc32": f"{_notes_crc(signed):08x}"}, **layout}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with files.replacing(path) as partial, partial.open("wb") as file:
        file.seek(len(header()))
        for name in layout:
            for piece in streams[name].pieces():
                crcs[name] = zlib.crc32(data := piece.numpy().data, crcs[name])
                file.write(data)
        file.seek(0)
        file.write(header())


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[dict[str, Stream], dict[str, str]]]:
    """Its tensors and notes. Damage to a tensor is a `DamageError` as its stream ends.

    A file without ``crc32s`` has one checksum for all, so it is read through first.
    """
    with path.open("rb") as file:
        try:
            streams, notes = _read_header(file)
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise DamageError(f"its header cannot be read: {error}") from None
        expected, names = notes.pop("crc32", None), sorted(streams)
        crc, crcs = _notes_crc(notes), notes.pop("crc32s", None)
        for name in names if crcs is None else ():
            crc = files.label_crc(name, streams[name].shape, streams[name].dtype, crc)
            for piece in streams[name].pieces():
                crc = zlib.crc32(piece.numpy().data, crc)
        if expected != f"{crc:08x}" or (crcs is not None and len(crcs) != 8 * len(names)):
            raise DamageError("its checksum does not match")
        if crcs is not None:
            streams = {name: _checked(name, streams[name], crcs[8 * i : 8 * i + 8]) for i, name in enumerate(names)}
        yield streams, notes


def _read_header(file: BinaryIO) -> tuple[dict[str, Stream], dict[str, str]]:
    length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
    if length > min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("it is longer than the file")
    layout = json.loads(file.read(length))
    notes = {key: str(value) for key, value in layout.pop("__metadata__", {}).items()}
    streams, end = {}, 0
    for name, entry in sorted(layout.items(), key=lambda item: item[1]["data_offsets"]):
        like = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
        if entry["data_offsets"] != [end, end + like.nbytes]:
            raise ValueError(f"{name} is out of place")
        pieces = functools.partial(_pieces, file, 8 + length + end, like.nbytes)
        streams[name], end = Stream(like.dtype, tuple(like.shape), pieces), end + like.nbytes
    if 8 + length + end != size:
        raise ValueError(f"it describes {8 + length + end:,} bytes, but the file has {size:,}")
    return streams, notes


def _pieces(file: Any, start: int, size: int) -> Iterator[Tensor]:
    for span in spans(size):
        piece = torch.empty(span.stop - span.start, dtype=torch.uint8, device="cpu")
        file.seek(start + span.start)
        if file.readinto(piece.numpy()) != len(piece):
            raise DamageError("it ends early")
        yield piece


def _checked(name: str, stream: Stream, expected: str) -> Stream:
    def pieces() -> Iterator[Tensor]:
        crc = files.label_crc(name, stream.shape, stream.dtype)
        for piece in stream.pieces():
            crc = zlib.crc32(piece.numpy().data, crc)
            yield piece
        if f"{crc:08x}" != expected:
            raise DamageError(f"the checksum of {name} does not match")

    return Stream(stream.dtype, stream.shape, pieces)


def _notes_crc(notes: Mapping[str, str]) -> int:
    return zlib.crc32("".join(f"{key}={notes[key]};" for key in sorted(notes)).encode())
