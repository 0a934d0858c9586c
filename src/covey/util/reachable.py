"""What an object leads to: its items, what it wraps, and the names in its code.

Guards, prepared episodes and digests all follow these. They differ in where they stop, and in what they note.
"""

import collections
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

CACHED_FUNCTION = type(functools.cache(abs))
LEAVES = {bool, int, float, str, bytes, type(None)}
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_METHODS = (MethodType, staticmethod, classmethod)
HOLDERS = (dict, *_COLLECTIONS, CellType, *_METHODS, functools.partial, property)
"""The classes whose objects have `parts_of`."""


def walk(roots: Iterable[Any], visit: Callable[[Any], Sequence[Any]], skip: Mapping[int, Any] = {}) -> None:
    """`visit` each object once, depth first, but for `LEAVES` and the ids to `skip`. It returns the next ones."""
    pending, seen = [*roots], {**skip}
    while pending:
        if type(thing := pending.pop()) not in LEAVES and id(thing) not in seen:
            seen[id(thing)] = thing  # So that no other takes its id.
            pending += visit(thing)


def parts_of(thing: Any) -> list[Any]:
    """What one of Python's containers or wrappers holds, besides any attributes. Saved digests rest on the order."""
    if isinstance(thing, dict):
        return [*thing, *thing.values()]
    if isinstance(thing, _COLLECTIONS):
        return [*thing]
    if isinstance(thing, CellType):
        return [cell_contents(thing)]
    if isinstance(thing, _METHODS):
        return [thing.__func__, getattr(thing, "__self__", None)]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    return [thing.fget] if isinstance(thing, property) else []


def held_by(function: FunctionType) -> list[Any]:
    """The cells of its closure, and its defaults."""
    return [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It has no value yet.
        return None


def cache_of(function: Any) -> tuple[dict[Any, Any], list[Any]]:
    """The table of a function behind `functools.cache` or `lru_cache`, and the results in it.

    It shows them only to the garbage collector: after its class come, if it has a limit, a key, a result and a class
    for each entry; and then its table.
    """
    held = gc.get_referents(function)
    table = [each for each in held if type(each) is dict and each is not vars(function)][-1]
    return table, [*table.values()] if function.cache_info().maxsize is None else held[2 : 3 * len(table) : 3]


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """Itself, and that of each function that is defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that its `nested_codes` mention."""
    return {name for each in nested_codes(code) for name in each.co_names}


def texts_in(code: CodeType) -> set[str]:
    return {text for each in nested_codes(code) for text in each.co_consts if isinstance(text, str)}
