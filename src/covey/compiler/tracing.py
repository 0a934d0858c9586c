"""Running a function on stand-in rows, and writing down each operator that torch carries out, backward ones too."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel

from covey.compiler.call_log import CallLog
from covey.compiler.failures import as_untraceable
from covey.compiler.graph import NARROW, Graph, Untraceable, Value
from covey.compiler.guards import Guard
from covey.compiler.interceptor import Interceptor, Operators
from covey.compiler.methods import READS_A_NUMBER
from covey.compiler.operators import OPERATORS, Call
from covey.compiler.rewrites import REWRITES
from covey.compiler.tensor_map import TensorMap, storage_of
from covey.util import members

_DRAWS = {"rand": Tensor.uniform_, "rand_like": Tensor.uniform_, "randn": Tensor.normal_, "randn_like": Tensor.normal_}
_FILLS = {"uniform_": Tensor.uniform_, "normal_": Tensor.normal_}
_CURRENT = contextvars.ContextVar["Tracer | None"]("tracer", default=None)


class Draw(NamedTuple):
    """An input of random numbers, which torch draws before each call, just as the function would have."""

    buffer: int
    fill: Callable[..., Tensor]
    shape: tuple[int, ...]
    """For one row."""
    generator: torch.Generator | None


class Tracer(Interceptor):
    """The traced function asks this for its inputs."""

    def __init__(self, rows: int, guard: Guard | None = None, device: torch.device | None = None) -> None:
        """`rows` is a prime, so that an axis of rows can be told from the others."""
        super().__init__()
        self.rows, self.graph, self._guard = rows, Graph(device or torch.device("cpu")), guard
        self.log, self.tensors = CallLog(rows), TensorMap(self.graph)
        self.inputs: list[int] = []
        """The buffer of each, in the order in which they were asked for."""
        self.example_rows = 0
        """The most that any of their examples has."""
        self.draws: list[Draw] = []
        self._made: set[int] = set()  # the storages that the function may change
        self._stand_ins: list[Tensor] = []
        self._decomposing: list[Any] = []

    def input(self, example: Tensor, *, writable: bool = False) -> Tensor:
        """A stand-in for a tensor ``[row, ...]`` that each call will be given."""
        with self.paused(), self.working():
            if not example.ndim or not len(example):
                raise Untraceable("it reads a column that has no rows")
            self._bind(stand_in := self._stand_in(example), self.graph.input(example))
            self.inputs.append(len(self.graph.buffers) - 1)
            self.example_rows = max(self.example_rows, len(example))
            if writable:
                self._made.add(storage_of(stand_in))
        return stand_in

    def watching(self, guard: Guard) -> contextlib.AbstractContextManager[None]:
        """For a part of the function that has a guard of its own."""
        self.log.guard = guard
        return guard.watching()

    def run(self, function: Callable[["Tracer"], Any]) -> Any:
        watching = self.watching(self._guard) if self._guard else contextlib.nullcontext()
        token = _CURRENT.set(self)
        try:
            # Attention is then products and a softmax.
            with members.current().paused(), sdpa_kernel(SDPBackend.MATH), self._running(watching):
                result = function(self)
        finally:
            _CURRENT.reset(token)
        self.log.note([leaf for leaf in optree.tree_leaves(result) if isinstance(leaf, Tensor)])
        self.log.end(self._stand_ins)
        return result

    def _stand_in(self, example: Tensor) -> Tensor:
        stand_in = example.detach()[torch.arange(self.rows, device=example.device) % len(example)].contiguous()
        self.log.note(stand_in)
        self._stand_ins.append(stand_in)
        return stand_in

    def require(self, flags: Tensor) -> None:
        """If any is false, the kernel gives no result, and eager code raises its own error."""
        with self.paused(), self.working():
            self.graph.flag(self.graph.map("bit_not", torch.bool, self.value_of(flags)), 0)

    def across_rows(
        self, routine: str, columns: Sequence[Tensor], weights: Sequence[Tensor], shapes: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        """Stand-ins for the results of `Graph.across_rows`."""
        with self.paused(), self.working():
            self.log.note([routine, columns, weights])
            results = [torch.zeros(self.rows, *shape) for shape in shapes]
            self._bind_across(routine, columns, weights, results)
        return results

    def _bind_across(
        self, routine: str, columns: Sequence[Tensor], weights: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        shapes = [result.shape[1:] for result in results]
        values = self.graph.across_rows(routine, self._as_value(columns), self._as_value(weights), shapes)
        for result, value in zip(results, values, strict=True):
            self._bind(result, value)
            self._made.add(storage_of(result))

    def value_of(self, tensor: Tensor) -> Value:
        if tensor not in self.tensors:
            if storage_of(tensor) in self._made:
                raise Untraceable("it views a tensor in a way that cannot be followed")
            self._bind(tensor, self.graph.tensor(tensor))  # It comes from outside, as a weight does.
        return self.tensors.read(tensor)

    def _call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(result := super()._call(function, arguments, keywords), Tensor | list | tuple):
            self._run_paused(self.log.name, result)
        return result

    def _inspect(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[str, bool]:
        name, has_numbers = super()._inspect(function, arguments, keywords)
        if name in (getattr(function, "__name__", ""), "T", "mT", "data"):  # The rest only ask about a tensor.
            self.log.note([name, arguments, keywords])
        if name == "cross" and len(arguments) < 3 and keywords.get("dim") is None:  # It takes the first axis of 3.
            self.log.note([n == 3 for n in (arguments[0] if arguments else keywords["input"]).shape])
        return name, has_numbers

    def _rewritten(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function not in REWRITES:
            return function
        return self.working()(functools.partial(REWRITES[function], as_untraceable()(function)))

    def _bind(self, tensor: Tensor, value: Value, *, in_place: bool = False) -> None:
        shape = tuple(n * self.rows if axis == value.row else n for axis, n in enumerate(value.shape))
        if shape != tensor.shape:
            raise Untraceable(f"the rows of a tensor of shape {list(tensor.shape)} cannot be told from its other axes")
        if in_place and value.row != self.tensors.row_of(tensor):
            raise Untraceable("it writes rows to a tensor that has none")
        (self.tensors.write if in_place else self.tensors.bind)(tensor, value)

    def _record(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.log.note_operator(operator, [*arguments, *keywords.values()], decomposing=bool(self._decomposing))
        name, schema = operator.overloadpacket.__name__, operator._schema
        in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if in_place else name
        reshapes = torch.Tag.inplace_view in operator.tags
        if in_place and storage_of(arguments[0]) not in self._made:
            raise Untraceable("it changes an input or a weight in place")
        if name in _DRAWS:
            return self._draw(_DRAWS[name], arguments[0], keywords)
        if f"{name}_" in _FILLS and in_place and list(arguments[1:]) in ([], [0], [0, 1]):
            return self._draw(_FILLS[f"{name}_"], arguments[0], keywords, in_place=True)
        if name not in OPERATORS or any(each.is_out for each in schema.arguments):
            return self._decompose(operator, name, arguments, keywords)
        values, options = [*map(self._as_value, arguments)], {k: self._as_value(v) for k, v in keywords.items()}
        if in_place and any(isinstance(x, Tensor) and self.tensors.overlap(arguments[0], x) for x in arguments[1:]):
            raise Untraceable("it writes to a tensor that overlaps its source, whose result depends on the order")
        if name in ("index", "index_put"):
            values[1] = [part for pair in zip(arguments[1], values[1], strict=True) for part in self._as_places(*pair)]
        before = [torch.empty_like(arguments[0]) if reshapes else arguments[0], *arguments[1:]] if arguments else []
        with as_untraceable():
            result = operator(*arguments, **keywords)
        call = Call(self.graph, self.rows, before, result)
        try:
            found = OPERATORS[name](call, *values, **options)
        except TypeError:
            if _takes(OPERATORS[name], call, *values, **options):
                raise
            raise Untraceable(f"it uses {operator} in a way that the compiler does not know") from None
        numbers = [*arguments[:3], *arguments[4:]] if name == "slice" else [*arguments, *keywords.values()]
        if not call.counts_rows and any(map(call.is_multiple_of_rows, numbers)):  # A slice's end shows in its shape.
            raise Untraceable("what it does depends on the number of rows")
        is_view = reshapes or name == "_unsafe_view" or (not in_place and any(r.alias_info for r in schema.returns))
        for tensor, value in [(result, found)] if isinstance(result, Tensor) else zip(result, found, strict=True):
            if tensor is None:  # A gradient that is not needed.
                continue
            if tensor.dtype in NARROW and not is_view:
                value = self.graph.narrow(value, tensor.dtype)
            self._bind(tensor, value, in_place=in_place and not reshapes)
            if not is_view:
                self._made.add(storage_of(tensor))
        return result

    def _as_value(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [*map(self._as_value, argument)]
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def _as_places(self, index: Any, value: Value | None) -> list[Value | None]:
        """An index; or for a mask that is a constant, the places along each of its axes where it is true."""
        if value is not None and index.dtype == torch.uint8:  # Bytes are an old kind of mask.
            raise Untraceable("it makes a tensor whose shape depends on values")
        is_constant = value is not None and value.row is None and value.node.constant and value.shape
        if not is_constant or index.dtype != torch.bool:
            return [value]
        return [self.graph.table(places) for places in index.numpy(force=True).nonzero()]

    def _decompose(self, operator: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise Untraceable(READS_A_NUMBER)
        if name == "nonzero":
            raise Untraceable("it makes a tensor whose shape depends on values")
        unknown = Untraceable(f"the compiler does not know the operator {name}")
        if operator in self._decomposing:
            raise unknown
        if operator in decomposition_table and torch.__version__ < "2.13":
            # A decomposition may import torch's own compiler. In 2.7 that runs operators, so it is done here.
            torch.compiler.disable(abs)
        self._decomposing.append(operator)
        self.is_paused = False
        try:
            with as_untraceable(), Operators(self):
                result = operator.decompose(*arguments, **keywords)  # Those that autograd would have decomposed.
                if result is NotImplemented and operator in decomposition_table:
                    result = decomposition_table[operator](*arguments, **keywords)
        except Untraceable as error:
            raise unknown from error
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise unknown
        return result

    def _draw(self, fill: Callable[..., Tensor], like: Any, keywords: dict[str, Any], in_place: bool = False) -> Tensor:
        shape = tuple(like.shape if isinstance(like, Tensor) else like)
        dtype = keywords.get("dtype") or getattr(like, "dtype", torch.float32)
        if self._decomposing:  # A decomposition does not draw the numbers that the operator itself would.
            raise Untraceable("it draws random numbers within another operator")
        in_order = not isinstance(like, Tensor) or like.is_contiguous()  # They are drawn in the order of memory.
        if not shape or shape[0] % self.rows or dtype != torch.float32 or not in_order:
            raise Untraceable("it draws random numbers that are not float32, for one row after another")
        stand_in, each = like.fill_(0.5) if in_place else torch.full(shape, 0.5), (shape[0] // self.rows, *shape[1:])
        value = self.graph.input(stand_in.view(self.rows, *each))
        self._bind(stand_in, Value(value.node, value.index[0], 0), in_place=in_place)
        self._made.add(storage_of(stand_in))
        self.draws.append(Draw(len(self.graph.buffers) - 1, fill, each, keywords.get("generator")))
        return stand_in


class Rehearsal(Tracer):
    """Runs a function that has been traced, with any number of `rows`, to see that it makes the `expected` calls."""

    def __init__(self, rows: int, expected: CallLog, generators: Sequence[torch.Generator | None]) -> None:
        super().__init__(rows)
        self.log, self._generators = CallLog(rows, expected), {g or torch.default_generator for g in generators}

    def input(self, example: Tensor, *, writable: bool = False) -> Tensor:
        with self.paused():
            return self._stand_in(example)

    def run(self, function: Callable[[Tracer], Any]) -> Any:
        with contextlib.ExitStack() as undo:
            for generator in self._generators:
                undo.callback(generator.set_state, generator.get_state())
            return super().run(function)

    def require(self, flags: Tensor) -> None:
        pass

    def _bind_across(self, *_: Any) -> None:
        pass

    def _record(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.log.note_operator(operator, [*arguments, *keywords.values()])
        with as_untraceable():
            return operator(*arguments, **keywords)


def current() -> Tracer | None:
    tracer = _CURRENT.get()
    return None if tracer is None or tracer.is_paused else tracer


def _takes(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
