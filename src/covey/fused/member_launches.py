"""Any kernel as one launch for a batch of runs. Its grid gains a third axis, along which its tensors move."""

import functools
import itertools
import linecache
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from covey.util import nested

_SOURCE = """def {name}({parameters}):
    member_number = tl.program_id(2).to(tl.int64)
    kernel({arguments})
"""


def for_members(kernel: Any, wholes: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A kernel and its arguments, from those of one run with ``[member, ...]`` in place of each tensor."""
    places = itertools.count()

    def moved(name: str, value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{name} + member_number * member_strides[{next(places)}]"
        if any(isinstance(each, Tensor) for each in nested.tensors(value)):
            return f"({''.join(moved(f'{name}[{at}]', each) + ', ' for at, each in enumerate(value))})"
        return name

    wrapper = _wrapper(kernel, tuple(map(moved, kernel.arg_names, wholes)))
    return wrapper, [*wholes, tuple(each.stride(0) for each in nested.tensors(wholes) if isinstance(each, Tensor))]


@functools.cache
def _wrapper(kernel: Any, arguments: tuple[str, ...]) -> Any:
    """The kernel's parameters after those `arguments` are constants."""
    names, constants = kernel.arg_names[: len(arguments)], kernel.arg_names[len(arguments) :]
    parameters = *names, "member_strides", *(f"{name}: tl.constexpr" for name in constants)
    name, passed = f"{kernel.__name__}_for_members", ", ".join([*arguments, *constants])
    source = _SOURCE.format(name=name, parameters=", ".join(parameters), arguments=passed)
    path, scope = f"{name}_{_wrapper.cache_info().currsize}", {"__name__": __name__, "tl": tl, "kernel": kernel}
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path  # Triton reads the source.
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name], do_not_specialize=kernel.do_not_specialize)
