"""A hidden leading axis on every tensor, so that the code of one run trains a batch of them.

Each new storage has room for all the members, and the tensor that the code sees lies in the first one's part. So views
need no help, autograd works as it is, and a tracer sees one run. Every other operator is carried out for all members:
at once, by `torch.vmap`, or else one by one. A recording sees those operators. Native code gets each one's addresses.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from covey.compiler import recording
from covey.compiler.member_rules import BY_ROWS, RULES, by_rule
from covey.compiler.numbers import call_with_numbers, is_number
from covey.util import members, nested
from covey.util.members import Generators, Members

Noise: TypeAlias = Callable[[str, dict[str, Any], Generators], Tensor | None]
"""From an operator's name and its arguments by name: its draw for all the members at once, if that can be had."""

_CONSTANTS = {"lift_fresh", "arange", "eye", "scalar_tensor"}
_FILLINGS = {form.format(name): x for name, x in (("zeros", 0), ("ones", 1)) for form in ("{}", "{}_like", "new_{}")}
# However a CPU lays these out in vectors, they round alike.
_EXACT = {"add", "sub", "rsub", "mul", "div", "neg", "abs", "sqrt", "where", "clamp", "clamp_min", "clamp_max", "full"}
_EXACT |= {"clone", "_to_copy", "cat", "stack", "index", "gather", "masked_fill", "fill", "zero", "amin", "amax"}
_functorch: Any = torch._C._functorch
_READS = {"tolist", "numpy", "__array__"}


class MemberAxis(Members):
    def __init__(self, count: int, *, exact: bool, noise: Noise = lambda *_: None) -> None:
        """If it is `exact`, each member rounds as it would alone. That suits a CPU, on which a launch costs little."""
        self.count, self.exact, self._noise = count, exact, noise
        self.default_generator = Generators(torch.device("cpu"), count)
        self._stacked = weakref.WeakSet[torch.UntypedStorage]()
        """Any other storage is shared by the members."""
        self._modes: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        before, self.is_active = self.is_active, True
        self._modes.append(modes := (_StackedOperators(self), _StackedMethods(self)))
        try:
            # A GPU's backward pass would otherwise run in a thread that knows nothing of the members.
            with modes[0], modes[1], torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self.is_active = before
            self._modes.pop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_active = self.is_active, False
        tops: Any = _get_current_dispatch_mode(), torch.overrides._get_current_function_mode()
        left = [mode for mode, top in zip(self._modes[-1], tops, strict=True) if mode is top] if self._modes else []
        for mode in left:  # Passing through them would slow a replay.
            mode.__exit__(None, None, None)
        try:
            yield
        finally:
            for mode in left:
                mode.__enter__()
            self.is_active = before

    def whole(self, tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            return self._whole(tensor.detach())

    def stacked(self, whole: Tensor) -> Tensor:
        with self.paused(), torch._C.DisableTorchFunction():
            return self._adopted(whole.clone(memory_format=torch.contiguous_format))

    def addresses(self, first: np.ndarray) -> np.ndarray:
        real = (each for each in self._stacked if each.nbytes() and each.device.type != "meta")
        spans = sorted((each.data_ptr(), each.nbytes() // self.count) for each in real)
        starts, sizes = np.array([(0, 0), *spans]).T
        found = np.searchsorted(starts, first.clip(0), "right") - 1
        strides = sizes[found] * (first < starts[found] + sizes[found])
        return np.asarray(first + np.multiply.outer(np.arange(self.count), strides))

    def is_stacked(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage() in self._stacked

    def carry_out(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """For all the members, while it is paused."""
        name, tags = operator.overloadpacket.__name__, operator.tags
        if name in _CONSTANTS and "out" not in keywords:  # A recording keeps a constant, unless it is written to.
            result = operator(*arguments, **keywords)
            return result if recording.current() else self._repeated(result)
        if operator.is_view or name == "_unsafe_view" or (torch.Tag.inplace_view in tags and name != "resize_"):
            return operator(*arguments, **keywords)
        if name in recording.UNFILLED or (name in _FILLINGS and "out" not in keywords):
            return self._allocated(operator(*arguments, **keywords), _FILLINGS.get(name))
        call, generator = _OperatorCall(self, operator, arguments, keywords), keywords.get("generator")
        draws = torch.Tag.nondeterministic_seeded in tags and "attention" not in name
        generator = (
            Generators.of(generator)
            if generator
            else (self.default_generator if draws and call.device.type == "cpu" else None)
        )
        differs = any(call.is_stacked) or (draws and (generator is None or isinstance(generator, Generators)))
        if not all(map(self.is_stacked, call.written)):
            if differs:
                raise RuntimeError(f"{name} writes to a tensor that was made before the runs, and that they share")
            return operator(*arguments, **keywords)
        if not differs and not call.written:
            return optree.tree_map(self._repeated, operator(*arguments, **keywords))
        if draws and generator is not None and not isinstance(generator, Generators):
            raise RuntimeError(f"{name} draws from a generator that was not made for the runs")
        own = generator if isinstance(generator, Generators) and generator is not self.default_generator else None
        if own is not None and (drawn := self._noise(name, call.named, own)) is not None:
            return call.deliver(drawn)
        if name in ("copy_", "_foreach_copy_"):
            self._copy(*(each if isinstance(each, list) else [each] for each in arguments[:2]))
            return arguments[0] if name == "copy_" else None
        if name in RULES and (not self.exact or name == "searchsorted"):  # `vmap` would warn of that.
            with _from_the_top():
                found = by_rule(operator, arguments, keywords, self._whole)
            if found is not None:
                return self._adopted(*found) if found else arguments[0] if operator._schema.returns else None
        if not draws and not (self.exact and _may_round(call, name)) and (found := call.at_once()):
            return found[0]
        return call.one_by_one(generator)

    def _whole(self, tensor: Tensor) -> Tensor:
        step, rest = divmod(tensor.untyped_storage().nbytes() // self.count * self.is_stacked(tensor), tensor.itemsize)
        if rest:
            raise RuntimeError("a tensor is viewed as a wider type, of which its size is no multiple")
        return tensor.as_strided((self.count, *tensor.shape), (step, *tensor.stride()))

    def _adopted(self, whole: Tensor) -> Tensor:
        """The first member's part of a new tensor ``[member, ...]``."""
        step = whole.numel() // self.count
        fits = whole.stride(0) == step and whole.untyped_storage().nbytes() == whole.nbytes
        if not (fits and not whole.storage_offset() and 0 not in whole.stride()) or self.is_stacked(whole):
            whole = whole.clone(memory_format=torch.contiguous_format)
        self._stacked.add(whole.untyped_storage())
        return whole[0]

    def _allocated(self, like: Tensor, filling: int | None = None) -> Tensor:
        """With its strides."""
        size = self.count * like.untyped_storage().nbytes() // like.itemsize
        flat = like.new_empty(size) if filling is None else like.new_full((size,), filling)
        self._stacked.add(flat.untyped_storage())
        return flat.as_strided(like.shape, like.stride())

    def _repeated(self, result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        self._whole(stacked := self._allocated(result)).copy_(result)
        return stacked

    def gathered(self, *results: Any) -> Any:
        """From what an operator gave each member."""
        if not isinstance(first := results[0], Tensor):
            return members.agreed(results, "a number that Python takes from a tensor")
        members.agreed((each.shape for each in results), "a shape that depends on values")
        if first.is_contiguous():
            return self._adopted(torch.stack(results))
        for part, result in zip(self._whole(stacked := self._allocated(first)), results, strict=True):
            part.copy_(result)
        return stacked

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor | float]) -> None:
        """A CPU's replay moves contiguous bytes in native code."""
        pairs: list[tuple[Tensor, Tensor]] = []
        for target, source in zip(targets, sources, strict=True):
            source = source if isinstance(source, Tensor) else target.new_full((), source)
            to, origin = self._whole(target), self._whole(source.expand(target.shape))
            apart = self.exact and target.is_contiguous() and source.is_contiguous() and target.ndim > 0
            apart = apart and source.dtype == target.dtype and not (to.is_contiguous() and origin.is_contiguous())
            pairs += zip(to, origin, strict=True) if apart else [(to, origin)]
        nested.copy_leaves([to for to, _ in pairs], [origin for _, origin in pairs])


class _OperatorCall:
    def __init__(self, axis: MemberAxis, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self._axis, self.operator, self._arguments, self.keywords = axis, operator, arguments, keywords
        given: Any = [*arguments], keywords
        self.leaves, self._structure = optree.tree_flatten(given)
        self.is_stacked = [*map(axis.is_stacked, self.leaves)]
        self.named = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | keywords
        writes = (each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)
        self.written = nested.tensors([self.named.get(name) for name in writes])
        devices = (each.device for each in self.leaves if isinstance(each, Tensor))
        self.device = torch.device(keywords.get("device") or next(devices, "cpu"))

    def deliver(self, whole: Tensor) -> Tensor:
        """As its one result."""
        if not self.written:
            return self._axis._adopted(whole)
        self._axis._whole(self.written[0]).copy_(whole)
        return self.written[0]

    def at_once(self) -> list[Any] | None:
        """The result in a list; or None, if `vmap` cannot do it."""
        if len(self.written) == 1 and self.written[0] is self.keywords.get("out"):
            return self._into_out()
        if self.written and (len(self.written) > 1 or self.written[0] is not self.leaves[0]):
            return None
        wholes = [self._axis._whole(x) if own else x for x, own in zip(self.leaves, self.is_stacked, strict=True)]
        axes = tuple(0 if own else None for own in self.is_stacked)
        if found := self._mapped(self.operator, wholes, axes):
            return self.written or [optree.tree_map(self._axis._adopted, found[0])]
        name, form = self.operator.__name__.split(".")
        pure = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), form, None)
        if self.written and name.endswith("_") and pure and (found := self._mapped(pure, wholes, axes)):
            wholes[0].copy_(found[0])
            return self.written
        return None

    def _into_out(self) -> list[Any] | None:
        rest = {key: each for key, each in self.keywords.items() if key != "out"}
        pure = _OperatorCall(self._axis, self.operator, self._arguments, rest)
        pure.operator = self.operator.overloadpacket
        if not any(pure.is_stacked) or not (found := pure.at_once()) or found[0].shape != self.written[0].shape:
            return None
        return [self.deliver(self._axis._whole(found[0]))]

    def _mapped(self, operator: Any, wholes: Sequence[Any], axes: tuple[int | None, ...]) -> list[Any] | None:
        loops = _functorch._is_vmap_fallback_enabled()
        _functorch._set_vmap_fallback_enabled(False)  # It would warn.
        try:
            with _from_the_top():
                return [torch.vmap(functools.partial(self._with, operator), axes)(*wholes)]
        except (RuntimeError, ValueError) as error:
            members.require_room(error)
            return None
        finally:
            _functorch._set_vmap_fallback_enabled(loops)

    def one_by_one(self, generator: Any) -> Any:
        axis, results = self._axis, []
        parts = [
            axis._whole(x).unbind() if own else [x] * axis.count
            for x, own in zip(self.leaves, self.is_stacked, strict=True)
        ]
        for member in range(axis.count):
            own = {"generator": generator.each[member]} if isinstance(generator, Generators) else {}
            operator = self.operator.overloadpacket if own and "generator" not in self.keywords else self.operator
            results.append(self._with(operator, *(each[member] for each in parts), **own))
        given = {id(each[0]): leaf for each, leaf in zip(parts, self.leaves, strict=True) if isinstance(leaf, Tensor)}
        if any(each[0].shape != given[id(each[0])].shape for each in parts if id(each[0]) in given):
            raise RuntimeError(f"{self.operator} changes the size of a tensor")
        return optree.tree_map(
            lambda *each: given[id(each[0])] if id(each[0]) in given else axis.gathered(*each), *results
        )

    def _with(self, operator: Any, *leaves: Any, **more: Any) -> Any:
        given: Any = self._structure.unflatten(leaves)
        arguments, keywords = given
        return operator(*arguments, **keywords | more)


@contextlib.contextmanager
def _from_the_top() -> Iterator[None]:
    """Within a mode, operators again pass through all of torch's dispatcher, which vmap needs."""
    # That includes the key of Python's modes. With none left, an operator that vmap splits into others would fail.
    unseen = contextlib.nullcontext if _get_current_dispatch_mode() else torch._C._DisableTorchDispatch
    with torch.overrides.enable_reentrant_dispatch(), unseen(), torch.no_grad():
        yield


def _may_round(call: _OperatorCall, name: str) -> bool:
    """Differently, if it is done for all the members at once. One that moves rows is quicker for each alone."""
    has_floats = any(each.is_floating_point() for each in call.leaves if isinstance(each, Tensor))
    is_exact = name.removesuffix("_") in _EXACT and "alpha" not in call.keywords
    return name in BY_ROWS or (has_floats and not is_exact)


class _StackedOperators(TorchDispatchMode):
    def __init__(self, axis: MemberAxis) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._axis = axis

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (axis := self._axis).is_active:
            return func(*args, **kwargs or {})
        watcher, axis.is_active = sys.getprofile(), False
        sys.setprofile(None)  # A guard need not look into this.
        try:
            with torch._C.DisableTorchFunction():
                return axis.carry_out(func, args, kwargs or {})
        finally:
            axis.is_active = True
            sys.setprofile(watcher)


class _StackedMethods(TorchFunctionMode):
    """For what reaches no operator: numbers that differ between the members, and reads and copies of memory."""

    def __init__(self, axis: MemberAxis) -> None:
        self._axis = axis

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        axis, kwargs, name = self._axis, kwargs or {}, getattr(func, "__name__", "")
        if not axis.is_active or recording.current() is not None:  # A recorder sees to them.
            return func(*args, **kwargs)
        if any(map(is_number, nested.tensors([args, kwargs]))):
            return call_with_numbers(func, args, kwargs, contextlib.nullcontext)
        if name == "__deepcopy__":
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if name not in _READS:
            return func(*args, **kwargs)
        members.agreed((each.tobytes() for each in axis.read(args[0])), "numbers that Python takes from a tensor")
        with axis.paused():
            return func(*args, **kwargs)
