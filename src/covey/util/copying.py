"""Copying and pickling an env, with the user's code that it holds.

`copy.deepcopy` would leave closures pointing at the original, and `pickle` refuses them. Both part some arrays that
share memory. So either is handed a `PickledState`, in which the env is already pickled.
"""

import functools
import io
import pickle
import sys
import uuid
import weakref
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.utils import EzPickle
from torch import Tensor

from covey.util.references import FILE_MODULE_PREFIX
from covey.util.torch_mode import standard_mode

_KEYS: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
_CLASSES: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()


class Copyable:
    """Its copies are made from a `PickledState` of its ``__getstate__()``."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledState.open, (PickledState(self),)


class PickledState:
    def __init__(self, content: Copyable) -> None:
        try:
            try:
                packer = _StatePickler(content, rebuild=False)
            except Exception:
                packer = _StatePickler(content, rebuild=True)
        except Exception as error:
            raise ValueError(
                f"this env cannot be copied or pickled ({error}). Something in it cannot be, such as a window, "
                "a connection, or the workers of processes=. Make each env with a call of its own"
            ) from error
        self._data, self._classes = packer.data, _Classes(packer.classes)
        self.rebuilt = packer.rebuilt
        """The name of another library's env in it that could only be made anew, without its episode; or None."""

    @standard_mode(gradients=True)
    def open(self) -> Any:
        return _StateUnpickler(self._data, self._classes.listed).load()


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, content: Copyable, *, rebuild: bool) -> None:
        super().__init__(file := io.BytesIO())
        self._rebuild = rebuild
        self.classes: list[type] = []
        self.rebuilt: str | None = None
        self.dump(content)
        self.data = file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, type) or _is_importable(value):
            return None
        if value not in self.classes:
            self.classes.append(value)
        return self.classes.index(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Copyable):
            return object.__new__, (type(value),), value.__getstate__()
        if isinstance(value, EzPickle):  # Left to itself, it would keep only its constructor's arguments.
            if not self._rebuild:
                return object.__new__, (type(value),), vars(value), None, None, _fill
            self.rebuilt = type(value).__name__
            plain = {name: part for name, part in vars(value).items() if isinstance(part, int | float | str)}
            return object.__new__, (type(value),), (value.__getstate__(), plain), None, None, _rebuild
        if type(value) is Tensor and value.layout is torch.strided:
            place = value.storage_offset(), tuple(value.shape), value.stride()
            return _tensor, (value.untyped_storage(), value.dtype, place, value.requires_grad and value.is_leaf)
        if type(value) is torch.UntypedStorage:
            flat = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
            return _storage, (flat.numpy(force=True), value.device)
        if type(value) is np.ndarray and (base := _viewed(value)) is not None:
            return np.ndarray, (value.shape, value.dtype, base, value.ctypes.data - base.ctypes.data, value.strides)
        return super().reducer_override(value)


class _StateUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: list[type]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def persistent_load(self, index: int) -> type:
        return self._classes[index]


class _Classes:
    """Those that another process could not import. They travel by value, but a process that has them keeps its own.

    Loading one again would replace its methods with copies, which no longer see their module's variables.
    """

    def __init__(self, listed: list[type]) -> None:
        self.listed = listed

    def __deepcopy__(self, _memo: Any) -> "_Classes":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        keys = [_KEYS.setdefault(kind, uuid.uuid4().hex) for kind in self.listed]
        _CLASSES.update(zip(keys, self.listed, strict=True))
        return _recall, (keys, cloudpickle.dumps(self.listed))


def _recall(keys: list[str], data: bytes) -> _Classes:
    if all(key in _CLASSES for key in keys):
        return _Classes([_CLASSES[key] for key in keys])
    listed = pickle.loads(data)
    _CLASSES.update(zip(keys, listed, strict=True))
    _KEYS.update(zip(listed, keys, strict=True))
    return _Classes(listed)


def _is_importable(kind: type) -> bool:
    module = str(kind.__module__)
    if module == "__main__" or module.startswith(FILE_MODULE_PREFIX):
        return False
    path = kind.__qualname__.split(".")
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(module))
    return module == "builtins" or found is kind  # type: ignore[comparison-overlap]


def _viewed(array: np.ndarray) -> np.ndarray | None:
    """The array whose memory this one can write to, if there is one."""
    base = array.base
    if type(base) is np.ndarray and base.flags.forc and not base.dtype.hasobject and base.dtype.isnative:
        return base if array.flags.writeable and array.size else None
    return None


def _fill(instance: Any, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def _rebuild(env: EzPickle, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    env.__setstate__(state[0])
    _fill(env, state[1])


def _storage(flat: np.ndarray, device: torch.device) -> torch.UntypedStorage:
    return torch.tensor(flat, device=device).untyped_storage()


def _tensor(storage: torch.UntypedStorage, dtype: torch.dtype, place: tuple[Any, ...], learned: bool) -> Tensor:
    tensor: Tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)
    return tensor.requires_grad_(learned)
