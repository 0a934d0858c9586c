"""Running a function on stand-in rows, and writing down each operator that torch carries out, backward ones too."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from covey.compiler.graph import Graph, Untraceable, Value
from covey.compiler.guards import Guard
from covey.compiler.operators import OPERATORS, Call
from covey.core import tracing

_DRAWS = {"rand": Tensor.uniform_, "rand_like": Tensor.uniform_, "randn": Tensor.normal_, "randn_like": Tensor.normal_}
# These hand a tensor's numbers to Python, or change what it is, without any operator.
_ESCAPES = {"tolist", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__repr__", "__format__"}
_ESCAPES |= {"item", "__set__", "backward", "apply_", "map_", "__deepcopy__", "__reduce_ex__", "register_hook"}


class Draw(NamedTuple):
    """An input of random numbers, which torch draws before each call, just as the function would have."""

    buffer: int
    fill: Callable[..., Tensor]
    shape: tuple[int, ...]
    """For one row."""
    generator: torch.Generator | None


class Tracer:
    """The traced function asks this for its inputs."""

    def __init__(self, rows: int, guard: Guard | None = None) -> None:
        """`rows` is a prime, so that an axis of rows can be told from the others."""
        self.rows, self.graph, self._guard = rows, Graph(), guard
        self.inputs: list[int] = []
        """The buffer of each, in the order in which they were asked for."""
        self.draws: list[Draw] = []
        self.checks: list[Value] = []
        self.failure: Untraceable | None = None
        """Kept, in case the function catches it."""
        self._values: dict[int, dict[Any, Value]] = {}  # by a tensor's storage, and then by its layout
        self._made: set[int] = set()  # the storages that the function itself has filled
        self._kept: list[Any] = []  # so that no storage is used again
        self._mode, self._busy = _Operators(self), False

    def input(self, example: Tensor) -> Tensor:
        """A stand-in for a tensor ``[row, ...]`` that each call will be given."""
        with self.paused():
            if not example.ndim or not len(example):
                raise Untraceable("it reads a column that has no rows")
            stand_in = example.detach()[torch.arange(self.rows) % len(example)].contiguous()
            self._bind(stand_in, self.graph.input(example))
            self.inputs.append(len(self.graph.buffers) - 1)
        return stand_in

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Operators run as usual meanwhile, and are not recorded."""
        before, self._busy = self._busy, True
        try:
            with self._guard.paused() if self._guard else contextlib.nullcontext():
                yield
        finally:
            self._busy = before

    def run(self, function: Callable[["Tracer"], Any]) -> Any:
        with (
            self._guard.watching() if self._guard else contextlib.nullcontext(),
            tracing.underway(),
            _Methods(self),
            self._mode,
        ):
            result = function(self)
        if self.failure is not None:
            raise self.failure
        return result

    def value_of(self, tensor: Tensor) -> Value:
        storage, layout = _identity(tensor)
        if layout not in self._values.get(storage, ()):
            if storage in self._made:
                raise Untraceable("it changes part of a tensor in place")
            self._bind(tensor, self.graph.tensor(tensor))  # It comes from outside, as a weight does.
        return self._values[storage][layout]

    def _bind(self, tensor: Tensor, value: Value) -> None:
        shape = tuple(n * self.rows if axis == value.row else n for axis, n in enumerate(value.shape))
        if shape != tensor.shape:
            raise Untraceable(f"the rows of a tensor of shape {list(tensor.shape)} cannot be told from its other axes")
        storage, layout = _identity(tensor)
        self._values.setdefault(storage, {})[layout] = value
        self._kept.append(tensor)

    def _record(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        name, schema = operator.overloadpacket.__name__, operator._schema
        in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if in_place else name
        reshapes = torch.Tag.inplace_view in operator.tags
        if name in _DRAWS:
            return self._draw(name, arguments[0], keywords)
        if name not in OPERATORS or any(each.is_out for each in schema.arguments):
            return self._decompose(operator, name, arguments, keywords)
        if in_place and not reshapes and _identity(arguments[0])[0] not in self._made:
            raise Untraceable("it changes an input or a weight in place")
        values, options = [*map(self._as_value, arguments)], {k: self._as_value(v) for k, v in keywords.items()}
        before = [torch.empty_like(arguments[0]) if reshapes else arguments[0], *arguments[1:]] if arguments else []
        result = operator(*arguments, **keywords)
        try:
            found = OPERATORS[name](Call(self.graph, self.rows, before, result, self.checks), *values, **options)
        except TypeError:
            raise Untraceable(f"it uses {operator} in a way that the compiler does not know") from None
        if in_place and not reshapes:  # Other views of that memory are now out of date.
            self._values[_identity(result)[0]] = {}
        is_view = any(each.alias_info for each in schema.returns) or name == "_unsafe_view"
        for tensor, value in [(result, found)] if isinstance(result, Tensor) else zip(result, found, strict=True):
            self._bind(tensor, value)
            if not is_view:
                self._made.add(_identity(tensor)[0])
        return result

    def _as_value(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [*map(self._as_value, argument)]
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def _decompose(self, operator: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise Untraceable("it branches on a tensor's value, or takes a number out of one")
        if name == "nonzero" or (
            name == "index" and any(i is not None and i.dtype == torch.bool for i in arguments[1])
        ):
            raise Untraceable("it makes a tensor whose shape depends on values")
        if operator in self._mode.decomposing:
            raise Untraceable(f"the compiler does not know the operator {name}")
        self._mode.decomposing.append(operator)
        self._busy = False
        try:
            with self._mode:
                result = operator.decompose(*arguments, **keywords)  # Those that autograd would have decomposed.
                if result is NotImplemented and operator in decomposition_table:
                    result = decomposition_table[operator](*arguments, **keywords)
        except Untraceable as error:
            raise Untraceable(f"the compiler does not know the operator {name}") from error
        finally:
            self._mode.decomposing.pop()
        if result is NotImplemented:
            raise Untraceable(f"the compiler does not know the operator {name}")
        return result

    def _draw(self, name: str, like: Any, keywords: dict[str, Any]) -> Tensor:
        shape = tuple(like.shape if isinstance(like, Tensor) else like)
        dtype = keywords.get("dtype") or getattr(like, "dtype", torch.float32)
        if not shape or shape[0] % self.rows or dtype != torch.float32:
            raise Untraceable("it draws random numbers that are not float32 for each row")
        stand_in, each = torch.full(shape, 0.5), (shape[0] // self.rows, *shape[1:])
        value = self.graph.input(stand_in.view(self.rows, *each))
        self._bind(stand_in, Value(value.node, value.index[0], 0))
        self._made.add(_identity(stand_in)[0])
        self.draws.append(Draw(len(self.graph.buffers) - 1, _DRAWS[name], each, keywords.get("generator")))
        return stand_in


class _Operators(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer, self.decomposing = tracer, list[Any]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its own compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = self._tracer
        if tracer._busy:
            return func(*args, **kwargs or {})
        try:
            with tracer.paused():
                return tracer._record(func, args, kwargs or {})
        except Untraceable as error:
            tracer.failure = error
            raise


class _Methods(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tracer = getattr(func, "__name__", ""), self._tracer
        # torch.tensor([a, b]) reads the numbers of those tensors unseen.
        copies = name in ("tensor", "as_tensor", "new_tensor", "asarray") and any(map(_lists_tensors, args))
        if not tracer._busy and (name in _ESCAPES or copies):
            tracer.failure = Untraceable(f"it takes the numbers out of a tensor, with {name}")
            raise tracer.failure
        return func(*args, **kwargs or {})


def _lists_tensors(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and any(isinstance(x, Tensor) or _lists_tensors(x) for x in argument)


def _identity(tensor: Tensor) -> tuple[int, Any]:
    """Autograd makes new objects for the tensors that it has saved, so they are known by their memory."""
    return tensor.untyped_storage()._cdata, (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
