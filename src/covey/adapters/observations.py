"""From another library's observation space, to covey's and the way there."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces as gym

from covey.adapters import masks
from covey.adapters.foreign_spaces import convert, kind_of, parts_of
from covey.adapters.masks import MaskOptions
from covey.core.padding import Padding, read_count
from covey.core.raw import RawForm
from covey.core.spaces import Space
from covey.util.nested import Path, label

_USUAL_INNER_KEYS = ({"observation"}, {"observations"})
_USUAL_MAX_ITEMS = 64
_NAME = "the observation space"


def read_space(space: Any, example: Any, mask: MaskOptions, max_items: Any) -> tuple[Space, RawForm]:
    """The space of the observation proper, and how to get at it. An `example` may have a mask that `space` lacks."""
    declared = dict(masks.keys_of(space))
    shown = example if isinstance(example, Mapping) else {}
    keys = [key for holder, key in mask.candidates() if holder == "obs"] + [masks.USUAL_KEY] * (mask.where is not False)
    mask_key, inner_key = next((key for key in keys if key in declared or key in shown), None), None
    if mask_key:
        rest = [key for key in (declared if mask_key in declared else shown) if key != mask_key]
        declared.pop(mask_key, None)
        if len(rest) == 1 and rest[0] not in declared:  # The space is that of the observation beside the mask.
            inner_key = rest[0]
        elif set(declared) in _USUAL_INNER_KEYS:
            ((inner_key, space),) = declared.items()
        elif masks.keys_of(space):
            space = type(space)(list(declared.items()))
    dropped: list[Path] = []
    space, paddings = _with_sets(space, (), max_items)
    converted = convert(space, _NAME, dropped)
    return converted, RawForm(
        mask_key=mask_key,
        mask_is_used=mask_key is None or ("obs", mask_key) in mask.candidates(),
        inner_key=inner_key,
        dropped=tuple(dropped),
        inverted=mask.inverted,
        paddings=paddings,
    )


def _with_sets(space: Any, path: Path, max_items: Any) -> tuple[Any, tuple[Padding, ...]]:
    """`space`, with a set in the place of each part that varies in length."""
    kinds = kind_of(space)
    if not kinds & {"Dict", "Tuple"}:  # A Tuple is one of Python's Sequences.
        if not kinds & {"Sequence", "Graph", "Repeated"}:
            return space, ()
        padding = _padding(space, path, max_items)
        return padding.space(), (padding,)
    found = {key: _with_sets(part, (*path, key), max_items) for key, part in parts_of(space).items()}
    if not (paddings := tuple(padding for _, own in found.values() for padding in own)):
        return space, ()
    pairs: list[tuple[Any, Any]] = [(key, part) for key, (part, _) in found.items()]
    return gym.Dict(pairs) if "Dict" in kinds else gym.Tuple([part for _, part in pairs]), paddings


def _padding(space: Any, path: Path, max_items: Any) -> Padding:
    def whole(item: Any) -> Space:
        text: list[Path] = []
        converted = convert(item, f"an item of {label(_NAME, path)}", text)
        if text:
            raise ValueError(f"the items of {label(_NAME, path)} hold text, which covey cannot use")
        return converted

    count = read_count(getattr(space, "max_len", _USUAL_MAX_ITEMS) if max_items is None else max_items)
    if "Graph" in kind_of(space):
        edge = None if space.edge_space is None else whole(space.edge_space)
        return Padding(path=path, kind="graph", count=count, item=whole(space.node_space), edge=edge)
    item, inner = _with_sets(space.child_space if "Repeated" in kind_of(space) else space.feature_space, (), max_items)
    stacked = getattr(space, "stack", False)
    return Padding(path=path, kind="stacked" if stacked else "list", count=count, item=whole(item), inner=inner)
