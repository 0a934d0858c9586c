"""Running a function on real tensors, and writing down all that it launches, so that it can be undone and replayed."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from covey.compiler.executable import NativeCall
from covey.compiler.failures import as_untraceable
from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard, unwatched
from covey.compiler.interceptor import Interceptor
from covey.compiler.methods import READS_A_NUMBER
from covey.compiler.reads import Reads
from covey.compiler.tensor_map import require_dense
from covey.util import members, nested

Launch: TypeAlias = NativeCall | Callable[[], object]

UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {"zeros", "ones", "full", "arange", "eye", "scalar_tensor"}
_FILLED |= {form.format(name) for name in ("zeros", "ones", "full") for form in ("{}_like", "new_{}")}
_BY_ROWS = ("index_copy_", "index_add_", "index_fill_")  # Of a replay buffer, only the rows that they write are kept.
_CURRENT = contextvars.ContextVar["Recorder | None"]("recorder", default=None)


@dataclass(eq=False)
class Allocation:
    """The memory of one storage."""

    alive: "weakref.ref[torch.UntypedStorage]"
    size: int
    """Bytes."""
    storage: torch.UntypedStorage | None = None
    """None for a temporary, which may lie anywhere."""
    made: bool = False
    """By the function, so it needs no undoing."""
    constant: bool = False
    """It was filled as it was made, and nothing has written to it."""
    last: int = 0
    """The place of the last entry that uses it."""


class Strided(NamedTuple):
    block: Allocation
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]


class Operator(NamedTuple):
    """A call of one of torch's, with a `Strided` for each tensor."""

    function: Any
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[Strided | None]
    """Those that it makes."""
    fills: bool = False
    """It is needed only if its result does not stay `constant`."""


class Native(NamedTuple):
    launch: Launch
    by_slot: dict[int, Strided]
    """For a `NativeCall`: the slots that are still to get their addresses."""


class Foreign(NamedTuple):
    """A call that torch does not see, such as a Triton kernel's, with a `Strided` for each tensor."""

    function: Callable[..., object]
    arguments: list[Any]


class SavedWrite(NamedTuple):
    """A tensor from outside, or some rows of it, and what was there before."""

    tensor: Tensor
    rows: Tensor | None
    before: Tensor

    def now(self) -> Tensor:
        return self.tensor.clone() if self.rows is None else self.tensor.index_select(0, self.rows)

    def undo(self) -> None:
        self.tensor.copy_(self.before) if self.rows is None else self.tensor.index_copy_(0, self.rows, self.before)


class Recorder(Interceptor):
    def __init__(self, flags: Tensor) -> None:
        """`flags` are as for `Program.call`, on the device of all that is recorded."""
        super().__init__()
        self.flags, self.entries = flags, list[Operator | Native | Foreign]()
        self.written: list[SavedWrite] = []
        self.generators: dict[torch.Generator, Tensor] = {}
        """With the state that each had."""
        self.reads: list[Reads] = []
        """The Python state on which the entries depend."""
        self.kept: list[object] = []
        """What owns the memory that its native launches use."""
        self.blocks: list[Allocation] = []
        self._by_storage: dict[int, Allocation] = {}
        self._noted: set[Strided] = set()

    def run(self, function: Callable[[], Any], guard: Guard) -> Any:
        """It may raise `Untraceable`. Either way, call `undo`."""
        token = _CURRENT.set(self)
        try:
            # A GPU's backward pass would otherwise run in a thread that the guard does not watch.
            with torch.autograd.set_multithreading_enabled(False), self._running(guard.watching()):
                result = function()
        finally:
            _CURRENT.reset(token)
        self.reads.append(guard.reads)
        return result

    def require(self, flags: Tensor) -> None:
        self.flags.masked_fill_(~flags.all(), 1)

    def undo(self) -> None:
        """Put back the tensors and the generators."""
        for each in reversed(self.written):
            each.undo()
        for generator, state in self.generators.items():
            generator.set_state(state)

    def add(self, launches: Iterable[Launch], by_slot: Mapping[int, Tensor], written: Iterable[Tensor]) -> None:
        """Native code that is about to run. `by_slot` is for the first, and it changes no more than the `written`."""
        with self.working():
            for tensor in written:
                self._note_write(tensor)
            for launch in launches:
                self.entries.append(Native(launch, {at: self._view(tensor) for at, tensor in by_slot.items()}))
                by_slot = {}

    def add_call(self, function: Callable[..., object], arguments: Sequence[Any], written: Iterable[Tensor]) -> None:
        """As for `call`, which is about to make it."""
        self.add((), {}, written)
        with self.working():
            self.entries.append(Foreign(function, self._viewed(arguments)))

    def note_scratch(self, tensors: Iterable[Tensor]) -> None:
        """What is written to those is no effect of the function."""
        for tensor in tensors:
            self._view(tensor).block.made = True

    def note_draw(self, generator: torch.Generator | None) -> None:
        device = self.flags.device
        default = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        if (generator := generator or default) not in self.generators:
            self.generators[generator] = generator.get_state()

    def _view(self, tensor: Tensor, *, made: bool = False, constant: bool = False) -> Strided:
        require_dense(tensor)
        storage = tensor.untyped_storage()
        if (block := self._by_storage.get(id(storage))) is None or block.alive() is not storage:
            kept = storage if constant or not made else None
            block = Allocation(weakref.ref(storage), storage.nbytes(), kept, made, constant)
            self._by_storage[id(storage)] = block
            self.blocks.append(block)
        if tensor.device != self.flags.device and (tensor.ndim or not block.constant):
            raise Untraceable(f"it uses a tensor on {tensor.device}")
        block.last = len(self.entries)
        return Strided(block, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def _viewed(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [*map(self._viewed, argument)]
        return self._view(argument) if isinstance(argument, Tensor) else argument

    def _note_write(self, tensor: Tensor, rows: Tensor | None = None) -> None:
        block = (view := self._view(tensor)).block
        if block.constant:
            block.constant, block.storage = False, None
        if not block.made and view not in self._noted:
            self._noted.update([view] if rows is None else [])
            written = SavedWrite(tensor := tensor.detach(), None if rows is None else rows.clone(), tensor)
            with as_untraceable():  # The rows may not exist.
                self.written.append(written._replace(before=written.now()))

    def _note_constant(self, tensor: Tensor) -> Tensor:
        """A new one. If anything goes on to write to it, each replay first refills it from a copy."""
        views = [self._view(each, made=True, constant=True) for each in (tensor, tensor.clone())]
        self.entries.append(Operator(torch.ops.aten.copy_.default, views, {}, [], fills=True))
        return tensor

    def _record(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        name, schema, tags = operator.overloadpacket.__name__, operator._schema, operator.tags
        require_static(operator, name, arguments)
        if name == "lift_fresh":  # As from torch.tensor. Only a copy of it is ours to keep.
            return self._note_constant(arguments[0].clone())
        if torch.Tag.inplace_view in tags and not self._view(arguments[0]).block.made:
            raise Untraceable("it changes the shape of an input or a weight")
        if operator.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view":
            with as_untraceable():
                result = operator(*arguments, **keywords)
            # Below autograd, `reshape`, `to` and their like arrive whole, and count as views though they may copy.
            if not isinstance(result, Tensor):
                return result
            for each in (result, arguments[0]):
                require_dense(each)
            if result.untyped_storage() is arguments[0].untyped_storage():
                return result
        if torch.Tag.nondeterministic_seeded in tags:
            self.note_draw(keywords.get("generator"))
        if schema.is_mutable or "batch_norm" in name:  # That changes its running statistics, and does not say so.
            given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | keywords
            rows = arguments[2] if name in _BY_ROWS and arguments[1] == 0 else None
            for each in schema.arguments:
                if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_"):
                    for tensor in nested.tensors(given.get(each.name)):
                        self._note_write(tensor, rows)
        with as_untraceable():
            result = operator(*arguments, **keywords)
        if name in UNFILLED:
            self._view(result, made=True)
        elif name in _FILLED and not schema.is_mutable:
            self._note_constant(result)
        else:
            viewed = self._viewed(arguments), {key: self._viewed(each) for key, each in keywords.items()}
            made = [] if schema.is_mutable and all(each.alias_info for each in schema.returns) else leaves_of(result)
            results = [self._view(each, made=True) if isinstance(each, Tensor) else None for each in made]
            self.entries.append(Operator(operator, *viewed, results))
        return result


def current() -> Recorder | None:
    recorder = _CURRENT.get()
    return None if recorder is None or recorder.is_paused else recorder


def unrecorded() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if (recorder := current()) is None else recorder.paused()


def launch(call: NativeCall, by_slot: Mapping[int, Tensor], written: Iterable[Tensor] = ()) -> None:
    """Run `call`, with the addresses of those tensors in those slots. `written` are those that it changes in place."""
    if (batch := members.current()).is_active:
        with batch.paused(), unwatched():
            wholes, written = {at: batch.whole(x) for at, x in by_slot.items()}, [*map(batch.whole, written)]
            for member, each in enumerate(call.for_members()):
                launch(each, {at: whole[member] for at, whole in wholes.items()}, () if member else written)
        return
    if (recorder := current()) is None:
        for at, tensor in by_slot.items():
            call.slots[at] = tensor.data_ptr()
        call.run()
        return
    with recorder.paused():
        recorder.add(call.launches(), by_slot, written)
        launch(call, by_slot)


def call(function: Callable[..., object], arguments: Sequence[Any], written: Iterable[Tensor]) -> None:
    """``function(*arguments)``, which uses no other tensors, and changes only the `written`.

    A replay calls it with tensors that may lie elsewhere, and with lists for tuples.
    """
    if (batch := members.current()).is_active:
        with batch.paused(), unwatched():
            for member in range(batch.count):
                own = nested.apply(
                    lambda x, at=member: batch.whole(x)[at] if isinstance(x, Tensor) else x, [arguments, written]
                )
                call(function, *own)
        return
    if (recorder := current()) is None:
        function(*arguments)
        return
    with recorder.paused():
        recorder.add_call(function, arguments, written)
        function(*arguments)


def leaves_of(result: Any) -> list[Any]:
    """Of what an operator returns."""
    return [leaf for each in result for leaf in leaves_of(each)] if isinstance(result, list | tuple) else [result]


def require_static(operator: Any, name: str, arguments: Sequence[Any]) -> None:
    """It raises `Untraceable` for an operator whose result Python would have to wait for."""
    if operator.namespace != "aten":
        raise Untraceable(f"it calls {operator}, which is not one of torch's own operators")
    if torch.Tag.data_dependent_output in operator.tags or name == "is_nonzero":
        raise Untraceable(READS_A_NUMBER)
    if name in ("index", "index_put", "index_put_"):
        masked = any(each.dtype in (torch.bool, torch.uint8) for each in nested.tensors(arguments[1]))
        dynamic = masked and (name == "index" or arguments[2].ndim > 0)
    else:
        dynamic = torch.Tag.dynamic_output_shape in operator.tags or name in ("resize_", "set_")
    if dynamic:
        raise Untraceable("it makes a tensor whose shape depends on values")
