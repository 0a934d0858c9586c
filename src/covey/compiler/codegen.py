"""A scheduled graph as C++. The source is made only of numbers, and of names from covey's own tables."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from covey.compiler.graph import NARROW, Affine, Node, Routine, Value, affine, element_bytes, word_offsets
from covey.compiler.schedule import REDUCTIONS, KernelSchedule, RowPass

_VECTOR = {torch.bool: "B", torch.int64: "I", torch.float32: "F", torch.float64: "D"}
_LANE = {torch.bool: "int", torch.int64: "Long", torch.float32: "float", torch.float64: "double"}
_STORED = _LANE | {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
}
_COMBINE = {"sum": "add", "amax": "maximum", "amin": "minimum"}
_PER_TILE = ", const Tile& tile, char* __restrict scratch, char* __restrict sums"
_PRODUCT = "product"
_LONG_ROW = 32  # numbers. From here on, rows enter and leave the lanes a square at a time.
_MOST_LOCAL_BYTES = 2**15  # for a row in a thread. A GPU sets that aside for every thread that it can hold.
_LEAST_SHARED_WORK = 40_000  # elements of 32 rows, or about 20 us: below this, waking threads costs more than it saves


def source_of(schedule: KernelSchedule) -> str:
    """It defines ``run``: for `native.load`; or if a tile is one row, as a function of the call and that row."""
    definitions, calls = [], []
    for number, stage in enumerate(schedule.stages):
        definitions.append(_function(f"Once{number}", "", 1, schedule, stage, stage.once))
        calls.append(f"Once{number}::run(*call, shared);")
        if not stage.per_tile:
            continue
        definitions.append(_function(f"Rows{number}", _PER_TILE, schedule.tile, schedule, stage, stage.per_tile))
        if schedule.tile == 1:
            calls.append(f"Rows{number}::run(*call, shared, Tile{{row}}, scratch, nullptr);")
        else:
            sizes = f"shared + {stage.sums}, {stage.sum_bytes}, {stage.scratch_bytes}"
            worth = f"rows / 32 * {sum(_work(schedule, node) for node in stage.per_tile)} > {_LEAST_SHARED_WORK}"
            calls.append(f"Pass{{call, rows, Rows{number}::run, {sizes}}}.run({worth});")
    if schedule.tile == 1:
        local = f"alignas(8) char shared[{schedule.shared_bytes + 1}], scratch[{schedule.scratch_bytes + 1}];"
        lent = f"char* shared = call->scratch + row * {lent_bytes(schedule)}; "
        lent += f"char* scratch = shared + {schedule.shared_bytes};"
        head = f"INLINE void run(const Call* call, Long row) {{ {lent if lent_bytes(schedule) else local}"
        return "\n".join([*definitions, head, *calls, "}\n"])
    head = 'extern "C" void run(const Call* call) { char* shared = call->shared; if (Long rows = choose_rows(call)) {'
    return "\n".join(
        [*definitions, head, *calls, "} if (call->next && !call->flags[0]) call->next->run(call->next); }\n"]
    )


def lent_bytes(schedule: KernelSchedule) -> int:
    """For each row, at the call's `scratch`, if a tile is one row; or 0, if its thread's own memory is enough."""
    size = schedule.shared_bytes + schedule.scratch_bytes
    return size if size > _MOST_LOCAL_BYTES else 0


def _work(schedule: KernelSchedule, node: Node) -> int:
    if node.op == "call":
        return int(node.data.work)
    if node.op == "pick":
        return 8 * node.size
    if node in schedule.unread or any(value.node in schedule.unread for value in node.inputs):
        return 0
    elements = max([node.size * node.varying, *(value.index.size for value in node.inputs)])
    return schedule.multiply_adds(node) or 2 * elements


def _function(
    name: str, parameters: str, lanes: int, schedule: KernelSchedule, stage: RowPass, nodes: Sequence[Node]
) -> str:
    routines = list(dict.fromkeys(node.data for node in nodes if node.op == "call"))
    members = [_routine(number, routine) for number, routine in enumerate(routines)]
    writer = functools.partial(_Statement, schedule, stage, routines, per_tile=bool(parameters))
    body = "\n".join(writer().of(node) for node in nodes if node.size)
    members.append(f"OUTLINE void run(const Call& call, char* __restrict shared{parameters}) {{\n{body}\n}}")
    return "\n".join([f"namespace {{ struct {name} : Lanes<{lanes}> {{", *members, "}; }"])


def _routine(number: int, routine: Routine) -> str:
    parameters = ", ".join(f"char* __restrict p{i}" for i in range(len(routine.changes)))
    return f"OUTLINE void routine{number}({parameters}) {{\n{routine.body}\n}}"


class _Statement:
    """Writes the code of one node, with those that are fused into it. Loop variables are i0, i1 and so on."""

    def __init__(
        self, schedule: KernelSchedule, stage: RowPass, routines: Sequence[Routine], *, per_tile: bool
    ) -> None:
        self._schedule, self._stage, self._routines, self._per_tile = schedule, stage, routines, per_tile
        self._before: dict[str, str] = {}  # declarations ahead of the loops, with their names

    def of(self, node: Node) -> str:
        writers: dict[str, Callable[[Node], str]] = {
            "input": self._input,
            "output": self._output,
            "spill": self._output,
            "across": self._across,
            "flag": self._flag,
            "call": self._call,
            "pick": self._pick,
            "place": self._place,
            "sort": self._sort,
            "cumsum": self._cumsum,
            "assemble": self._assemble,
            "row_sum": self._row_sum,
            "dense": self._dense,
            "outer": self._outer,
            "lookup": self._lookup,
            "scatter_rows": self._lookup,
        }
        body = writers.get(node.op, self._reduce if node.op in REDUCTIONS else self._map)(node)
        return f"{{ {''.join(text.replace('@', name) for text, name in self._before.items())}{body} }}"

    def _input(self, node: Node) -> str:
        if node in self._schedule.unread:
            return ""
        (buffer, stored), columns = node.data, self._schedule.columns.get(node, range(0))
        kinds, sizes = _moved(node.dtype, stored, len(columns)), f"{columns.start}, {len(columns)}"
        return f"read_rows<{kinds}, {node.size}>({self._address(node)}, buffer(call, {buffer}), tile, {sizes});"

    def _output(self, node: Node) -> str:
        (buffer, dtype, width, first), (value,) = node.data, node.inputs
        lane, stored, source, target = _LANE[value.dtype], _STORED[dtype], self._start(value), f"buffer(call, {buffer})"
        if value.node in self._schedule.unread:
            return f"{self._in_buffer(value.node)}.commit();"
        if value.node.varying:
            kinds = _moved(value.dtype, dtype, value.index.size)
            return f"write_rows<{kinds}, {width}>({target}, {source}, tile, {first}, {value.index.size});"
        if lane == stored:
            return f"__builtin_memcpy({target}.data, {source}, {node.size * element_bytes(node.dtype)});"
        return f"{_loops([node.size])}(({stored}*){target}.data)[i0] = (({lane}*)({source}))[i0];"

    def _across(self, node: Node) -> str:
        routine, columns, results = node.data
        addresses = [f"({_STORED[dtype]}*)buffer(call, {buffer}).data" for buffer, dtype in columns]
        addresses += [f"(float*)({self._start(weight)})" for weight in node.inputs[len(columns) :]]
        addresses += [f"(float*)buffer(call, {buffer}).data" for buffer in results]
        return f"{routine}(call, {', '.join(addresses)});"

    def _flag(self, node: Node) -> str:
        (value,), flag = node.inputs, f"call.flags[{node.data}]"
        raised = f"if (!{flag}) {flag} = 1;" if node.data else f"{{ {flag} = call.mark; return; }}"
        return (
            f"B some = 0; {_loops(value.shape)}some |= {self._read(value.node, value.index)}; if (any(some)) {raised}"
        )

    def _call(self, node: Node) -> str:
        statements, addresses = [], []
        for value, changes, start in zip(
            node.inputs, node.data.changes, word_offsets(node.inputs, node.data), strict=False
        ):
            addresses.append(f"{self._address(node)} + {start} * sizeof(F)" if changes else self._start(value))
            if changes:
                target = f"{addresses[-1]} + i0 * sizeof({_VECTOR[value.dtype]})"
                statements.append(
                    f"{_loops([value.index.size])}store({target}, {self._read(value.node, value.index.ravel())});"
                )
        return f"{' '.join(statements)} routine{self._routines.index(node.data)}({', '.join(addresses)});"

    def _pick(self, node: Node) -> str:
        (starts, index, _), (length, step), lane = node.inputs, node.data, _LANE[node.dtype]
        source, start, place = starts.node, self._offset(starts.index), self._read(index.node, index.index)
        if source in self._schedule.unread:
            found = f"{self._in_buffer(source)}.fetch({start} + convert<B>({place}) * {step})"
        elif source.varying:
            first = f"{self._address(source)} + ({start}) * sizeof({_VECTOR[node.dtype]})"
            found = f"pick{'_alike' * (not index.node.varying)}<{lane}>({first}, {length}, {step}, convert<B>({place}))"
        else:
            table = f"(const {(stored := _stored_as(source))}*)({self._address(source)}) + {start}"
            places = f"{(length - 1) * step + 1}, convert<B>({place}) * {step}"
            found = f"{'-' * (stored == 'bool')}look_up<{lane}>({table}, {places})"
        return self._filled(node, index.shape, found)

    def _place(self, node: Node) -> str:
        (base, index, source), (starts, (length, step), combine, dtype) = node.inputs, node.data
        at, new = f"convert<B>({self._read(index.node, index.index)})", self._read(source.node, source.index)
        if node in self._schedule.unread:
            before = f"auto noted = {self._in_buffer(base.node)}.copy_to({self._address(node)});"
            at, old, write = f"{_linear(starts)} + {at} * {step}", "noted.fetch(at)", "noted.note(at,"
        else:
            kind = f"{'_alike' * (not index.node.varying)}<{_LANE[node.dtype]}>"
            to = f"{self._address(node)} + ({_linear(starts)}) * sizeof({_VECTOR[node.dtype]}), {length}, {step}, at"
            in_place = node.varying and self._stage.scratch[node] == self._stage.scratch.get(base.node)
            before = "" if in_place else self._filled(node, base.shape, self._read(base.node, base.index))
            old, write = f"pick{kind}({to})", f"place{kind}({to},"
        new = f"{combine}({old}, {new})" if combine else new
        new = f"narrow<{_STORED[dtype]}>({new})" if dtype in NARROW else new
        return f"{before} {_loops(index.shape)}{{ B at = {at}; {write} {new}); }}"

    def _in_buffer(self, node: Node) -> str:
        given, writes = self._schedule.unread[node]
        buffer, stored = given.data
        kinds = f"{_converted(node.dtype, stored)}, {given.size}"
        return f"Unread<{kinds}>{{buffer(call, {buffer}), tile, {self._address(node)}, {writes}}}"

    def _filled(self, node: Node, shape: Sequence[int], element: str) -> str:
        return _loops(shape) + self._store(node, self._offset(np.arange(node.size).reshape(shape)), element)

    def _sort(self, node: Node) -> str:
        (keys,), (wanted, descending, ties), kind = node.inputs, node.data, _VECTOR[node.dtype]
        *runs, count = keys.shape
        lane, each = "int" if node.dtype == torch.float32 else "Long", f"i{len(runs)}"
        places = np.arange(math.prod(runs) * wanted).reshape(*runs, wanted)
        head = f"typedef Sorting<{lane}, sizeof(F) / sizeof(float)> S; "
        head += f"char* keys = {self._address(node)} + {places.size} * sizeof(S::K);"
        key = f"{'~' * descending}S::ordinal({self._read(keys.node, keys.index)})"
        fill = f"{_loop(len(runs), count)}store(keys + {each} * sizeof(S::K), {key});"
        sort = f"S::sort<{ties}>(({lane}*)keys, {count}, {wanted});"
        place = f"convert<{kind}>(load<S::K>(keys + ({count} + {each}) * sizeof(S::K)))"
        stored = _loop(len(runs), wanted) + self._store(node, self._offset(places), place)
        return f"{head} {_loops(runs)}{{ {fill} {sort} {stored} }}"

    def _cumsum(self, node: Node) -> str:
        """As on torch's CPU, the running total of floats is a double."""
        (value,), kind = node.inputs, "D" if node.dtype.is_floating_point else "I"
        *runs, count = value.shape
        offset = self._offset(np.arange(node.size).reshape(value.shape))
        step = f"total += convert<{kind}>({self._read(value.node, value.index)}); "
        step += self._store(node, offset, f"convert<{_VECTOR[node.dtype]}>(total)")
        return f"{_loops(runs)}{{ {kind} total = 0; {_loop(len(runs), count)}{{ {step} }} }}"

    def _map(self, node: Node) -> str:
        if node in self._schedule.layers:
            return self._dense(node)
        index = np.arange(node.size).reshape(node.inputs[0].shape)
        return self._filled(node, index.shape, self._computed(node, index))

    def _assemble(self, node: Node) -> str:
        statements = []
        for places, value in zip(node.data, node.inputs, strict=True):
            if isinstance(places, Affine) and value.index.ndim == 1 and (width := _run_length(value.index)):
                value = Value(value.node, value.index.reshape(-1, width))  # A flattened matrix then needs no table.
                places = Affine(places.offset, (places.strides[0] * width, places.strides[0]))
            offset = _linear(places) if isinstance(places, Affine) else self._offset(np.reshape(places, value.shape))
            statements.append(_loops(value.shape) + self._store(node, offset, self._read(value.node, value.index)))
        return " ".join(statements)

    def _reduce(self, node: Node) -> str:
        (value,), kind = node.inputs, _VECTOR[node.dtype]
        kept = value.shape[: len(value.shape) - node.data]
        infinite = "INFINITE" if node.dtype.is_floating_point else f"{2**63 - 1}LL"
        start = {"sum": "0", "amax": f"-{infinite}" + " - 1" * (node.dtype == torch.int64), "amin": infinite}[node.op]
        step = f"total = {_COMBINE[node.op]}(total, {self._read(value.node, value.index)});"
        inner = _loops(value.shape[len(kept) :], first=len(kept))
        stored = self._store(node, self._offset(np.arange(node.size).reshape(kept)), "total")
        return f"{_loops(kept)}{{ {kind} total = {kind}({_LANE[node.dtype]}({start})); {inner}{step} {stored} }}"

    def _row_sum(self, node: Node) -> str:
        (value,) = node.inputs
        total = f"{self._floats(node)}[{self._offset(np.arange(node.size).reshape(value.shape))}]"
        return f"{_loops(value.shape)}{total} += sum_of_rows({self._read(value.node, value.index)}, tile);"

    def _dense(self, node: Node) -> str:
        """A layer's product, with the elementwise `node` that follows it, if any. A few outputs are made at a time."""
        layer, index = self._schedule.layers.get(node) or (node, np.arange(node.size))
        (x, weights), outputs = layer.inputs, layer.inputs[1].shape[-1]
        loops = x.shape[: 2 - len(weights.shape)]
        lines = [x.shape[-2], _strides(x)[-2], _strides(weights)[1]] if len(weights.shape) == 4 else []
        index, unit = index.reshape(*loops, outputs), f"i{len(loops)}"
        sizes = ", ".join(map(str, [x.shape[-1], outputs, _strides(x)[-1], *_strides(weights)[-2:], *lines]))
        product = f"dense<{sizes}>((float*)products, {self._matrix(x, len(loops))}, {self._matrix(weights, 1)}, n)"
        stored = self._store(node, self._offset(index), _PRODUCT if node is layer else self._computed(node, index))
        each = f"for (int {unit} = n; {unit} < end; {unit}++) {{ F {_PRODUCT} = products[{unit} - n]; {stored} }}"
        block = f"F products[TALLEST]; end += {product}; {each}"
        return f"{_loops(loops)}for (int n = 0, end = 0; n < {outputs}; n = end) {{ {block} }}"

    def _outer(self, node: Node) -> str:
        (a, b), loops = node.inputs, node.inputs[0].shape[:-2]
        sizes = ", ".join(map(str, [*a.shape[-2:], b.shape[-1], *_strides(a)[-2:], *_strides(b)[-2:]]))
        sums = f"{self._floats(node)} + {_linear(Affine(0, (node.size // loops[0] * (loops[0] > 1),)))}"
        matrices = ", ".join(self._matrix(each, len(loops)) for each in (a, b))
        return f"{_loops(loops)}outer<{sizes}>({sums}, {matrices}, tile.count);"

    def _matrix(self, value: Value, axes: int) -> str:
        """The address of the part of it that the loops over its first `axes` have reached."""
        place = _linear(Affine(int(value.index.flat[0]), _strides(value)[:axes]))
        return f"{self._floats(value.node)} + {self._schedule.tile if value.node.varying else 1} * ({place})"

    def _lookup(self, node: Node) -> str:
        given, index = node.inputs
        width, places = given.shape[-1], f"(const Long*)({self._address(index.node)})"
        if node.op == "scatter_rows":
            sizes = f"{index.node.size}, {node.size // width}, {width}"
            return f"scatter_rows<{sizes}>({self._floats(node)}, {self._floats(given.node)}, {places}, tile.count);"
        sizes = ", ".join(map(str, [index.node.size, *given.shape, *_strides(given)]))
        return f"lookup<{sizes}>({self._floats(node)}, {self._floats(given.node)} + {given.index.flat[0]}, {places});"

    def _computed(self, node: Node, index: np.ndarray) -> str:
        """Those elements of an elementwise node."""
        inputs = [self._read(value.node, np.asarray(value.index.ravel()[index])) for value in node.inputs]
        if node.op == "narrow":
            return f"narrow<{_STORED[node.data]}>({inputs[0]})"
        if node.op != "cast":
            return f"{'copy' if node.op == 'spread' else node.op}({', '.join(inputs)})"
        source = node.inputs[0].dtype
        if node.dtype == torch.bool:
            return f"ne({inputs[0]}, {_VECTOR[source]}(0))"
        return f"convert<{_VECTOR[node.dtype]}>({'-' * (source == torch.bool)}{inputs[0]})"

    def _read(self, node: Node, index: np.ndarray) -> str:
        if node in self._schedule.fused and node.op != "part":
            return _PRODUCT if node.op == "dense" else self._computed(node, index)
        kind, offset = _VECTOR[node.dtype], self._offset(index)
        if node.op == "rows":
            return "I(call.rows)"
        if node.varying:
            text = f"load<{kind}>({self._address(node)} + ({offset}) * sizeof({kind}))"
        else:
            stored = _stored_as(node)
            pointer = self._declare(f"const {stored}* @ = (const {stored}*)({self._address(node)}); ")
            text = f"{kind}({'-' * (stored == 'bool')}{_LANE[node.dtype]}({pointer}[{offset}]))"
        return self._declare(f"const {kind} @ = {text}; ") if offset.isdigit() else text

    def _store(self, node: Node, offset: str, value: str) -> str:
        return f"store({self._address(node)} + ({offset}) * sizeof({_VECTOR[node.dtype]}), {value});"

    def _offset(self, index: np.ndarray) -> str:
        if (found := affine(index)) is not None:
            return _linear(found)
        table = self._declare(f"static const int @[] = {{{', '.join(map(str, index.ravel().tolist()))}}}; ")
        return f"{table}[{self._offset(np.arange(index.size).reshape(index.shape))}]"

    def _address(self, node: Node) -> str:
        if node.op == "tensor":
            return f"buffer(call, {node.data[0]}).data"
        if node.op == "part":
            return f"{self._address(node.inputs[0].node)} + {node.data} * sizeof(F)"
        if (start := (schedule := self._schedule).kept.get(node)) is not None:
            return f"shared + tile.first / TILE * {schedule.kept_bytes} + {schedule.shared_bytes + start}"
        if node.varying:
            return f"scratch + {self._stage.scratch[node]}"
        if self._per_tile and node in self._stage.per_tile:
            return f"sums + {self._schedule.shared[node] - self._stage.sums}"
        return f"shared + {self._schedule.shared[node]}"

    def _start(self, value: Value) -> str:
        """The address of its first element."""
        element = (_VECTOR if value.node.varying else _LANE)[value.dtype]
        first = value.index.flat[0] if value.index.size else 0
        return f"{self._address(value.node)} + {first} * sizeof({element})"

    def _floats(self, node: Node) -> str:
        return f"((float*)({self._address(node)}))"

    def _declare(self, text: str) -> str:
        return self._before.setdefault(text, f"v{len(self._before)}")


def _stored_as(node: Node) -> str:
    """For one that is the same for all rows."""
    return _STORED[node.data[1]] if node.op == "tensor" else _LANE[node.dtype]


def _converted(dtype: torch.dtype, stored: torch.dtype) -> str:
    """The type in the lanes, that in the buffer, and the sign between them."""
    return f"{_LANE[dtype]}, unsigned char, -1" if stored == torch.bool else f"{_LANE[dtype]}, {_STORED[stored]}, 1"


def _moved(dtype: torch.dtype, stored: torch.dtype, count: int) -> str:
    """The parameters of read_rows and write_rows, for that many columns."""
    return f"{_converted(dtype, stored)}, {max(least for least in (1, 2, 4, _LONG_ROW) if least <= max(count, 1))}"


def _run_length(index: np.ndarray) -> int:
    """How far its first stride holds, if that is not to the end, and divides its length."""
    breaks = np.diff(index, 2).nonzero()[0]
    return int(breaks[0]) + 2 if len(breaks) and len(index) % (breaks[0] + 2) == 0 else 0


def _loops(shape: Sequence[int], first: int = 0) -> str:
    if math.prod(shape) == 1 and len(shape) != 1:
        return ""
    return "".join(_loop(i, n) for i, n in enumerate(shape, first) if n != 1 or len(shape) == 1)


def _loop(axis: int, length: int) -> str:
    return f"for (int i{axis} = 0; i{axis} < {length}; i{axis}++) "


def _linear(places: Affine) -> str:
    return " + ".join([str(places.offset), *(f"i{i} * {step}" for i, step in enumerate(places.strides) if step)])


def _strides(value: Value) -> tuple[int, ...]:
    found = affine(value.index)
    assert found is not None
    return found.strides
