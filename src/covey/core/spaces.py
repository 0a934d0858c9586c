"""Gymnasium spaces: walking them, and checking values against them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from covey.util.nested import Nested, Path, label
from covey.util.resources import require_memory

Space: TypeAlias = gymnasium.Space[Any]
Leaf: TypeAlias = "Box | Discrete[Any] | MultiDiscrete[Any] | MultiBinary"

_LEAVES = (Box, Discrete, MultiDiscrete, MultiBinary)  # Ask for these first: Dict and Tuple are slow to rule out.


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """The parts of `space` that hold one tensor each, with their paths, in the space's own order."""
    if isinstance(space, Dict | Tuple):
        for key, part in parts_of(space):
            yield from leaves(part, (*path, key))
    elif isinstance(space, _LEAVES):
        yield path, space
    else:
        raise ValueError(
            f"{label('space', path)} is a {type(space).__name__}, which is not supported. "
            "Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
        )


def assemble(space: Space, make: Callable[[Path, Any], Any], path: Path = ()) -> Nested:
    """A value nested like `space`, with `make(path, leaf)` for each leaf, called in order."""
    if isinstance(space, Dict):
        return {key: assemble(part, make, (*path, key)) for key, part in parts_of(space)}
    if isinstance(space, Tuple):
        return tuple(assemble(part, make, (*path, key)) for key, part in parts_of(space))
    return make(path, space)


def nest(space: Space, parts: Sequence[Any]) -> Nested:
    """The inverse of `split`."""
    if isinstance(space, _LEAVES):
        return parts[0]
    rest = iter(parts)
    return assemble(space, lambda *_: next(rest))


def split(space: Space, value: Nested, name: str, path: Path = ()) -> list[Any]:
    """The part of `value` for each leaf of `space`. Parts are looked up by key, never by position."""
    if isinstance(space, _LEAVES) or not isinstance(space, Dict | Tuple):
        return [value]
    if isinstance(space, Dict):
        if not isinstance(value, Mapping) or set(value) != set(space.spaces):
            found = f"keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise ValueError(f"{label(name, path)} must be a dict with keys {list(space)}, got {found}")
    elif not isinstance(value, tuple | list) or len(value) != len(space):
        found = f"{len(value)} parts" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
        raise ValueError(f"{label(name, path)} must be a tuple of {len(space)} parts, got {found}")
    return [leaf for key, part in parts_of(space) for leaf in split(part, value[key], name, (*path, key))]


def map_parts(space: Space, value: Nested, name: str, change: Callable[[Any, Any], Any]) -> Nested:
    """`value`, with ``change(leaf, part)`` in place of each part, called in order."""
    parts = iter(split(space, value, name))
    return assemble(space, lambda _, leaf: change(leaf, next(parts)))


def as_tensor(value: Any, shape: tuple[int, ...] | None, device: torch.device, name: str) -> Tensor:
    """`value` as a tensor on `device`. If there is a `shape`, it must match exactly."""
    if not isinstance(value, Tensor):
        try:
            value = torch.from_numpy(np.array(value, order="C"))
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"{name} must be a tensor or array, got a {type(value).__name__}") from None
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    tensor: Tensor = value if value.device == device else value.to(device)
    return tensor


def conform(space: Space, value: Nested, batch: tuple[int, ...], device: torch.device, name: str) -> Nested:
    """`value` as tensors of shape ``[*batch, ...]``, nested like `space`."""
    parts = iter(split(space, value, name))
    return assemble(space, lambda path, leaf: as_tensor(next(parts), (*batch, *leaf.shape), device, label(name, path)))


def require_choices_within(space: Space, value: Nested, name: str) -> None:
    for (path, leaf), part in zip(leaves(space), split(space, value, name), strict=True):
        if isinstance(leaf, Discrete | MultiDiscrete):
            count = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
            index = part.cpu().numpy() - leaf.start
            if (bad := (index < 0) | (index >= count)).any():
                raise ValueError(f"{label(name, path)} must be within {leaf}, got {part.cpu().numpy()[bad][0]}")


def batch_shape(space: Space, value: Nested, name: str) -> tuple[int, int]:
    """The ``[env, agent]`` that `value` leads with."""
    (path, leaf), part = next(leaves(space)), split(space, value, name)[0]
    shape = tuple(part.shape if isinstance(part, Tensor) else np.shape(part))
    if len(shape) != 2 + len(leaf.shape or ()):
        expected = ", ".join(["env", "agent", *map(str, leaf.shape or ())])
        raise ValueError(f"{label(name, path)} must have shape [{expected}], got {list(shape)}")
    return shape[0], shape[1]


def space_of(value: Nested, batch_axes: int) -> Space:
    """The widest space that holds `value`, without its leading `batch_axes` axes."""
    if isinstance(value, Mapping):
        return Dict([(key, space_of(part, batch_axes)) for key, part in value.items()])
    if isinstance(value, tuple):
        return Tuple([space_of(part, batch_axes) for part in value])
    shape, dtype = tuple(value.shape[batch_axes:]), torch.empty(0, dtype=value.dtype).numpy().dtype
    if dtype.kind == "f":
        return Box(-np.inf, np.inf, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Box(low, high, shape, dtype.type)


def features(space: Space, value: Nested) -> Tensor:
    """`value` as float32 ``[..., feature]``: choices become one-hot, and everything is flattened and joined."""
    if isinstance(space, Box) and len(space.shape) == 1:
        flat: Tensor = value.float()
        return flat
    columns = []
    for (_, leaf), part in zip(leaves(space), split(space, value, "obs"), strict=True):
        part = part.reshape(*part.shape[: part.ndim - len(leaf.shape or ())], math.prod(leaf.shape or ()))
        if isinstance(leaf, Discrete | MultiDiscrete):
            sizes = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec).astype(np.int64)
            index = part.long() - torch.as_tensor(np.ravel(leaf.start).astype(np.int64), device=part.device)
            part = one_hot(index, sizes)
        columns.append(part.float())
    return columns[0] if len(columns) == 1 else torch.cat(columns, -1)


def one_hot(index: Tensor, sizes: np.ndarray[Any, Any]) -> Tensor:
    """``[..., sum(sizes)]``: each choice of `index` ``[..., len(sizes)]`` one-hot, side by side."""
    hot = torch.zeros(*index.shape[:-1], int(sizes.sum()), device=index.device)
    return hot.scatter_(-1, index + torch.as_tensor(sizes.cumsum() - sizes, device=index.device), 1.0)


def flat_space(space: Space) -> Space:
    """The space of `features`. It is MultiBinary if they are all 0 or 1."""
    require_memory(16 * feature_count(space), f"a vector of {feature_count(space):,} features")
    continuous = any(isinstance(leaf, Box) for _, leaf in leaves(space))
    return Box(-np.inf, np.inf, (feature_count(space),)) if continuous else MultiBinary(feature_count(space))


def rebuild(space: Space, parts: Sequence[Space]) -> Space:
    """`space`, with `parts` in place of its leaves."""
    rest = iter(parts)

    def visit(node: Space) -> Space:
        if isinstance(node, Dict):
            return Dict([(key, visit(part)) for key, part in parts_of(node)])
        return Tuple([visit(part) for part in node.spaces]) if isinstance(node, Tuple) else next(rest)

    return visit(space)


def with_wide_choices(space: Space) -> Space:
    """`space`, in which every choice is int64, as it is in tensors."""

    def widened(leaf: Leaf) -> Space:
        if isinstance(leaf, Discrete) and leaf.dtype != np.int64:
            return Discrete(int(leaf.n), start=int(leaf.start))
        return MultiDiscrete(leaf.nvec, start=leaf.start) if isinstance(leaf, MultiDiscrete) else leaf

    return rebuild(space, [widened(leaf) for _, leaf in leaves(space)])


def with_narrow_floats(space: Space) -> Space:
    """`space`, in which every float64 Box is float32."""

    def narrowed(leaf: Leaf) -> Space:
        if not isinstance(leaf, Box) or leaf.dtype != np.float64:
            return leaf
        with np.errstate(over="ignore"):
            return Box(leaf.low.astype(np.float32), leaf.high.astype(np.float32), leaf.shape)

    return rebuild(space, [narrowed(leaf) for _, leaf in leaves(space)])


def bounded_like(space: Space, other: Space) -> Space:
    """`space`, with the bounds of `other` for each float Box that has none in one of the two, as a scenario's."""
    theirs = dict(leaves(other))

    def bounded(path: Path, leaf: Leaf) -> Space:
        twin = theirs.get(path)
        if (
            not isinstance(leaf, Box)
            or not isinstance(twin, Box)
            or (leaf.shape, leaf.dtype) != (twin.shape, twin.dtype)
        ):
            return leaf
        return twin if any(np.isinf([box.low, box.high]).all() for box in (leaf, twin)) else leaf

    return rebuild(space, [bounded(path, leaf) for path, leaf in leaves(space)])


def rounded(space: Space, obs: Nested) -> Nested:
    """`obs`, with its floats as float32; but as float64 where `space` is."""

    def cast(leaf: Leaf, part: Tensor) -> Tensor:
        return part.double() if leaf.dtype == np.float64 else part.float() if part.is_floating_point() else part

    return map_parts(space, obs, "obs", cast)


def example(space: Space, count: int) -> Nested:
    """``[count, ...]`` values that are valid indices, in the dtypes that a policy would see."""

    def make(_: Path, leaf: Any) -> Tensor:
        dtype = np.float32 if isinstance(leaf, MultiBinary) else leaf.dtype
        return torch.from_numpy((np.zeros((count, *leaf.shape)) + getattr(leaf, "start", 0)).astype(dtype))

    return assemble(space, make)


def feature_count(space: Space) -> int:
    return int(gymnasium.spaces.flatdim(space))


def parts_of(space: "Dict | Tuple[Any]") -> Iterator[tuple[Any, Space]]:
    return iter(space.spaces.items()) if isinstance(space, Dict) else enumerate(space.spaces)
