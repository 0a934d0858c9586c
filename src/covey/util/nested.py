"""Nested values: a tensor, or dicts and tuples of them. `None` stands for a part that is absent."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor

from covey.util import members

Nested: TypeAlias = Any
Path: TypeAlias = tuple[str | int, ...]
Tensors: TypeAlias = dict[str, Tensor]
"""Saved state. Names are paths joined by slashes, so it can go straight into a safetensors file."""


def apply(function: Callable[..., Any], value: Nested, *others: Nested) -> Nested:
    """`function` of each tensor in `value` and its counterparts in `others`. Dicts are matched by key."""
    if not isinstance(value, (dict, list, tuple)):  # The common cases skip optree's overhead.
        return None if value is None else function(value, *others)
    if type(value) is list and not others:
        return [apply(function, each) for each in value]
    return optree.tree_map(function, value, *others)  # type: ignore[arg-type]


def tensors(value: Nested) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else optree.tree_leaves(value)


def leaves_and_structure(value: Nested) -> tuple[list[Any], Any]:
    """The structure's `unflatten` puts other leaves in their places."""
    return optree.tree_flatten(value)


def assign(targets: Nested, sources: Nested) -> None:
    """Copy into tensors that are nested alike, in one call."""
    copy_leaves(tensors(targets), tensors(sources))


def copy_leaves(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def pack(value: Nested) -> tuple[Tensor, Nested]:
    """The bytes of its tensors as one, and for `unpack`, a numpy type in place of each."""
    leaves, structure = optree.tree_flatten(value)
    flat = (leaf.contiguous().as_strided((leaf.numel(),), (1,)) for leaf in leaves)  # One entry has any stride.
    kinds = [np.dtype((str(leaf.dtype).removeprefix("torch."), tuple(leaf.shape))) for leaf in leaves]
    return torch.cat([each.view(torch.uint8) for each in flat]), structure.unflatten(kinds)


def unpack(data: Tensor, kinds: Nested) -> list[Nested]:
    """For each member of a batch of runs, with numpy arrays in place of the tensors. It waits for their device once."""
    leaves, structure = optree.tree_flatten(kinds)
    places = [*zip(leaves, itertools.accumulate((kind.itemsize for kind in leaves), initial=0), strict=False)]
    rows = members.current().read(data).copy()
    columns = [
        rows[:, start : start + kind.itemsize].view(kind.base).reshape(len(rows), *kind.shape) for kind, start in places
    ]
    return [structure.unflatten([column[member, ...] for column in columns]) for member in range(len(rows))]


def read(value: Nested) -> Nested:
    return unpack(*pack(value))[0]


def size_in_bytes(value: Nested) -> int:
    return sum(tensor.nbytes for tensor in tensors(value))


def label(root: str, path: Path) -> str:
    """How a user would index a part, such as ``action['move'][0]``."""
    return root + "".join(f"[{key!r}]" for key in path)


def flatten(value: Nested) -> Tensors:
    """Every tensor in `value`, named by its path."""
    paths, leaves, _ = optree.tree_flatten_with_path(value)
    return {"/".join(map(str, path)): leaf for path, leaf in zip(paths, leaves, strict=True)}


def unflatten(saved: Mapping[str, Tensor], like: Nested) -> Nested:
    """The inverse of `flatten`: copies of the saved tensors, nested, shaped and placed as in `like`."""
    expected = flatten(like)
    if odd := sorted(set(saved) ^ set(expected)):
        raise ValueError(f"the saved state {'lacks' if odd[0] in expected else 'has an unknown'} {odd[0]!r}")
    for name, tensor in expected.items():
        found = saved[name]
        if (found.shape, found.dtype) != (tensor.shape, tensor.dtype):
            raise ValueError(
                f"the saved {name!r} must be {tensor.dtype} {list(tensor.shape)}, got {found.dtype} {list(found.shape)}"
            )
    copies = [saved[name].to(tensor.device, copy=True) for name, tensor in expected.items()]
    return optree.tree_unflatten(optree.tree_structure(like), copies)


def under(prefix: str, saved: Mapping[str, Tensor], separator: str = "/") -> Tensors:
    """The tensors whose names start with `prefix`, by the rest of their names."""
    start = prefix + separator
    return {name.removeprefix(start): tensor for name, tensor in saved.items() if name.startswith(start)}


def select(where: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`new` where the flags are true, and elsewhere `old`. The flags have only the leading axes of `old`."""
    missing = old.ndim - where.ndim
    return new.where(where.reshape(*where.shape, *[1] * missing) if missing else where, old)
