"""Files that survive a crash: atomic writes, and checkpoints that can tell when they are damaged."""

import contextlib
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from covey.core.nested import Tensors

PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. If all goes well it is synced, and then takes the place of `path` in one step."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # The rename is durable only once its folder is synced.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> None:
    plain = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    data = safetensors.torch.save(plain, {**notes, "crc32": checksum(plain, notes)})
    with replacing(path) as partial:
        partial.write_bytes(data)


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The tensors and notes of `write_tensors`, or a ValueError if they are not what was written."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = dict(file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from None
    if notes.pop("crc32", None) != checksum(tensors, notes):
        raise ValueError("its checksum does not match")
    return tensors, notes


def checksum(tensors: Mapping[str, Tensor], notes: Mapping[str, str] | None = None) -> str:
    notes = notes or {}
    crc = zlib.crc32("".join(f"{key}={notes[key]};" for key in sorted(notes)).encode())
    for name in sorted(tensors):
        tensor = tensors[name].cpu()
        crc = zlib.crc32(f"{name}{list(tensor.shape)}{tensor.dtype}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
