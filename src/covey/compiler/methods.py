"""What a traced or recorded function may ask of torch, above its operators: no number out, and any in as a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.purity import ESCAPES

# These too hand a tensor's numbers to Python, or change what it is, without any operator.
_ESCAPES = {*ESCAPES, "__array__", "__dlpack__", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__", "__set__"}
_ESCAPES |= {"backward", "grad"}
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


def as_number(tensor: Tensor) -> Tensor:
    """Mark a float64 that stands for a Python number. Like that, it makes no other tensor a float64."""
    vars(tensor)["is_number"] = True
    return tensor


def is_number(thing: Any) -> bool:
    return isinstance(thing, Tensor) and "is_number" in vars(thing)


def call_with_numbers(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    tensors = [each for each in (*arguments, *keywords.values()) if isinstance(each, Tensor)]
    others = [each.dtype for each in tensors if not is_number(each)]
    if others and torch.float64 not in others:
        arguments = [each.float() if is_number(each) else each for each in arguments]
        keywords = {name: each.float() if is_number(each) else each for name, each in keywords.items()}
    result = function(*arguments, **keywords)
    stands_for_one = tensors and not others and isinstance(result, Tensor) and result.dtype == torch.float64
    return as_number(result) if stands_for_one and not result.ndim else result


def _lists_tensors(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and any(isinstance(x, Tensor) or _lists_tensors(x) for x in argument)
