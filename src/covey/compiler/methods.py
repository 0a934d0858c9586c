"""What a traced or recorded function may ask of torch, above its operators: it may take no number out of a tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey.compiler.graph import Untraceable

# These hand a tensor's numbers to Python without any operator.
_NATIVE_ESCAPES = {"tolist", "numpy", "data_ptr", "untyped_storage", "item", "apply_", "map_"}
# So do these, or they change what it is.
_ESCAPES = {"__array__", "__dlpack__", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__", "__set__"}
_ESCAPES |= {"backward", "grad", *_NATIVE_ESCAPES}
READS_A_NUMBER = "it branches on a tensor's value, or takes a number out of one"


def checked_name(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> str:
    """Of a function of torch's, or of the attribute that it gets. One that is not allowed is `Untraceable`."""
    if (name := getattr(function, "__name__", "")) == "__get__":
        name = getattr(function.__self__, "__name__", "")
    # torch.tensor([a, b]) reads the numbers of those tensors unseen.
    copies = name in ("tensor", "as_tensor", "new_tensor", "new", "asarray") and any(
        map(_lists_tensors, [*arguments, *keywords.values()])
    )
    if name in ("__getitem__", "__setitem__"):
        parts = [*(arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]), *arguments[2:]]
        copies = any(map(_lists_tensors, parts))
    if (name in _ESCAPES and function is not torch.autograd.grad) or copies:
        raise Untraceable(f"it takes the numbers out of a tensor, with {name}")
    if name in ("__float__", "__int__", "__index__", "__complex__"):  # As torch.Tensor([a, b]) asks.
        raise Untraceable(READS_A_NUMBER)
    if name == "register_hook" and arguments[0].is_leaf:
        raise Untraceable("it adds a hook to a weight or an input")
    return name


def check_native_call(function: Any) -> None:
    """For what torch does not report: calls within a backward pass, and those that read or set a generator's state."""
    owner, name = getattr(function, "__self__", None), function.__name__
    if name in _NATIVE_ESCAPES and isinstance(owner, Tensor):
        raise Untraceable(f"it takes the numbers out of a tensor, with {name}")
    if type(owner) is torch.Generator:
        raise Untraceable(f"it uses a generator's {name}")


def _lists_tensors(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and any(isinstance(x, Tensor) or _lists_tensors(x) for x in argument)
