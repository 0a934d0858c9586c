"""Copying another library's env, with all that has been set on it."""

import contextlib
import copy
import copyreg
import inspect
import io
import pickle
import warnings
from collections.abc import Sequence
from typing import Any

import cloudpickle

from covey.adapters.games import layers
from covey.adapters.vectors import is_vector


class Original:
    """An env to make copies of. It can be sent to another process.

    Gymnasium's `EzPickle` copies an env by calling its constructor again. So the attributes in which the env differs
    from such a copy are saved, and set on each one.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self._changes: list[dict[str, bytes]] | None = None  # for each layer

    def __getstate__(self) -> tuple[Any, list[dict[str, bytes]]]:
        for layer in layers(self.env):
            _allow_copies(type(layer))
        if self._changes is None:
            self._changes = _changes(self.env)
        return self.env, self._changes

    def __setstate__(self, state: tuple[Any, list[dict[str, bytes]]]) -> None:
        self.env, self._changes = state
        own = layers(self.env)
        for layer, changes in zip(own, self._changes, strict=False):
            vars(layer).update({name: _WrapperUnpickler(data, own).load() for name, data in changes.items()})

    def copy(self) -> Any:
        own = layers(self.env)
        for function in (v for layer in own for v in _attributes(layer).values() if inspect.isfunction(v)):
            held = inspect.getclosurevars(function)
            if any(value is layer for value in (*held.nonlocals.values(), *held.globals.values()) for layer in own):
                raise ValueError(
                    f"this env cannot be copied, because {function.__name__} would still refer to the original: "
                    "pass a function that makes it, or num_envs=1"
                )
        try:
            return copy.deepcopy(self).env
        except Exception as error:
            raise ValueError(
                f"this env cannot be copied ({error}): pass a function that makes it, or num_envs=1"
            ) from None


def duplicate(env: Any) -> Any:
    if is_vector(env):
        raise ValueError("a vector env cannot be copied: pass a function that makes a single env")
    return Original(env).copy()


def can_duplicate(env: Any) -> bool:
    try:
        duplicate(env)
    except ValueError as error:
        if not is_vector(env):
            warnings.warn(f"playing one env at a time, which is slow: {error}", stacklevel=1)
        return False
    return True


def _allow_copies(kind: type) -> None:
    """Python asks a copy for `__setstate__` while it is empty, and SMACv2's `__getattr__` then calls itself forever."""
    if hasattr(kind, "__getattr__") and kind not in copyreg.dispatch_table:
        with contextlib.suppress(TypeError, LookupError):
            try:
                hasattr(object.__new__(kind), "__setstate__")
            except RecursionError:
                copyreg.pickle(kind, lambda wrapper: (_filled, (kind, vars(wrapper))))


def _filled(kind: type, attributes: dict[str, Any]) -> Any:
    wrapper: Any = object.__new__(kind)
    vars(wrapper).update(attributes)
    return wrapper


class _WrapperPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A reference to one of the env's `layers` is written as its index among them."""

    def __init__(self, file: io.BytesIO, layers: Sequence[Any]) -> None:
        super().__init__(file)
        self._depths = {id(layer): depth for depth, layer in enumerate(layers)}

    def persistent_id(self, thing: Any) -> int | None:
        return self._depths.get(id(thing))


class _WrapperUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, layers: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._layers = layers

    def persistent_load(self, depth: int) -> Any:
        return self._layers[depth]


def _changes(env: Any) -> list[dict[str, bytes]]:
    ours = layers(env)
    first = next((i for i, layer in enumerate(ours) if "_ezpickle_args" in _attributes(layer)), None)
    if first is None:
        return []
    theirs, changes = layers(copy.deepcopy(env)), [dict[str, bytes]() for _ in ours]
    if [*map(type, ours)] != [*map(type, theirs)]:
        raise ValueError("a wrapper was added inside it, which its constructor does not add")
    for i in range(first, len(ours)):
        fresh = _pickled(theirs[i], theirs)
        changes[i] = {name: data for name, data in _pickled(ours[i], ours).items() if data != fresh.get(name)}
    return changes


def _pickled(layer: Any, layers: Sequence[Any]) -> dict[str, bytes]:
    """What cannot be pickled, such as a physics engine's world, is left as the constructor makes it."""
    found = {}
    for name, value in _attributes(layer).items():
        try:
            _WrapperPickler(file := io.BytesIO(), layers).dump(value)
        except Exception:
            continue
        found[name] = file.getvalue()
    return found


def _attributes(layer: Any) -> dict[str, Any]:
    return getattr(layer, "__dict__", {})
