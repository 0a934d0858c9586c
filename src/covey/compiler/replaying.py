"""A recording as a flat list of launches on fixed memory. A CPU links the native ones, and a GPU captures a graph."""

import collections
import contextlib
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.compiler import recording, updates
from covey.compiler.executable import NativeCall
from covey.compiler.graph import Untraceable
from covey.compiler.reads import Reads
from covey.compiler.recording import Allocation, Foreign, Launch, Native, Operator, Recorder, Strided
from covey.compiler.threads import Threaded
from covey.util import members

_LONGEST_CHAIN = 256  # Each native call in it may take a frame of the stack.
_OPTIONS = ("dtype", "layout", "device", "pin_memory")  # A tensor that is given as `out` has settled these.


class LaunchList(Threaded):
    def __init__(self, recorder: Recorder) -> None:
        """What the recorded function made, and is still alive, stays where it is. All else shares memory."""
        self._flags, self.reads, self._kept = recorder.flags, Reads(recorder.reads), recorder.kept
        self._written, self._generators = [each.tensor for each in recorder.written], list(recorder.generators)
        self._tensors: dict[Strided, Tensor] = {}
        self._free: dict[int, list[torch.UntypedStorage]] = collections.defaultdict(list)  # by size
        self.launches: list[Launch] = []
        ending: dict[int, list[Allocation]] = collections.defaultdict(list)  # the temporaries, by their last use
        for block in recorder.blocks:
            if block.storage is None and (storage := block.alive()) is not None:
                block.storage = storage
            elif block.storage is None:
                ending[block.last].append(block)
        for place, entry in enumerate(recorder.entries):
            if isinstance(entry, Foreign):
                self.launches.append(functools.partial(entry.function, *self._placed(entry.arguments)))
            else:
                self.launches += self._native(entry) if isinstance(entry, Native) else self._operator(entry)
            for block in ending[place]:
                if block.storage is not None:
                    self._free[block.storage.nbytes()].append(block.storage)
        self._heads, self._steps = _linked(self.launches)
        self._times = 1

    def __call__(self, times: int = 1) -> None:
        if (batch := members.current()).is_active:  # It was recorded for them all.
            with batch.paused():
                return self(times)
        if (recorder := recording.current()) is not None:
            with recorder.paused():
                copies = (each.alone() if isinstance(each, NativeCall) else each for each in self.launches * times)
                recorder.add(copies, {}, self._written)
                recorder.kept.append(self)
                recorder.reads.append(self.reads)
                for generator in self._generators:
                    recorder.note_draw(generator)
                return self(times)
        if times != self._times:
            self._times, self._quickest = times, Threaded._quickest
        return self.run()

    def capture(self, undo: Callable[[], None]) -> None:
        """As one CUDA graph. A capture that fails can spoil torch's generators, so it is first tried without one."""
        with torch.cuda.device(self._flags.device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream), _refusing_to_wait():
                    self._start()
            except RuntimeError as error:
                raise Untraceable(f"one of its operators waits for the GPU ({error})") from None
            finally:
                torch.cuda.current_stream().wait_stream(stream)
                undo()
            with warnings.catch_warnings(action="ignore"):  # Later releases of torch do it unasked, and say so.
                for generator in self._generators:
                    graph.register_generator_state(generator)
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._start()
            except RuntimeError as error:
                raise Untraceable(f"CUDA refused to capture it ({error})") from None
        self._steps = [graph.replay]

    def make_room(self, threads: int) -> None:
        super().make_room(threads)
        for call in self._heads:
            call.make_room(threads)

    def _start(self) -> None:
        collections.deque(map(operator.call, self._steps * self._times), 0)  # This loop runs no Python.

    def _native(self, entry: Native) -> list[Launch]:
        for at, view in entry.by_slot.items():
            assert isinstance(entry.launch, NativeCall)
            entry.launch.slots[at] = self._tensor(view).data_ptr()
        return [entry.launch]

    def _operator(self, entry: Operator) -> list[Launch]:
        if entry.fills and entry.arguments[0].block.constant:
            return []
        function, name = entry.function, entry.function.overloadpacket.__name__
        arguments, results = self._placed(entry.arguments), self._placed(entry.results)
        keywords = {key: self._placed(each) for key, each in entry.keywords.items()}
        if name in ("clone", "_to_copy", "copy_"):
            return [self._copy(*[*results, *arguments][:2])]
        if name == "_foreach_copy_":
            return [*map(self._copy, *arguments[:2])] if self._flags.is_cpu else _copies_by_kind(*arguments[:2])
        if name in ("index_select", "index_copy_") and arguments[1] == 0 and arguments[2].ndim == 1:
            gathers = name == "index_select"
            to, source = (keywords.get("out", *results), arguments[0]) if gathers else (arguments[0], arguments[3])
            if _are_plain(to, source) and _are_plain(index := arguments[2]) and index.dtype == torch.int64:
                return [updates.moving("gather" if gathers else "scatter", to, source, index, self._flags)]
        if name == "add_" and _is_count(*arguments) and not keywords:
            return [updates.call_of("count", arguments[:1], arguments[1], self._flags)]
        if not results:
            return [functools.partial(function._op, *arguments, **keywords)]
        writer, taken, outs = _writer(function)
        if len(outs) != len(results) or any(each is None for each in results):
            return [functools.partial(_copy_results, function, arguments, keywords, results)]
        keywords = {key: each for key, each in keywords.items() if key in taken} | dict(zip(outs, results, strict=True))
        return [functools.partial(writer._op, *arguments, **keywords)]

    def _copy(self, to: Tensor, source: Any) -> Launch:
        if isinstance(source, Tensor) and to.shape == source.shape and _are_plain(to, source):
            return updates.moving("copy", to, source, None, self._flags)
        return functools.partial(to.copy_, source)

    def _placed(self, argument: Any) -> Any:
        if isinstance(argument, Strided):
            return self._tensor(argument)
        return [*map(self._placed, argument)] if isinstance(argument, list) else argument

    def _tensor(self, view: Strided) -> Tensor:
        if view not in self._tensors:
            if (block := view.block).storage is None:
                free = self._free[size := 1 << (block.size - 1).bit_length() if block.size < 2**16 else block.size]
                block.storage = free.pop() if free else self._flags.new_empty(size, dtype=torch.uint8).untyped_storage()
            tensor = torch.empty(0, dtype=view.dtype, device=block.storage.device)
            self._tensors[view] = tensor.set_(block.storage, view.offset, view.shape, view.stride)
        return self._tensors[view]


def _linked(launches: Sequence[Launch]) -> tuple[list[NativeCall], list[Callable[[], object]]]:
    """The first of each chain of native calls, and what to call in order."""
    heads, steps = list[NativeCall](), list[Any]()
    for native, group in itertools.groupby(launches, lambda each: isinstance(each, NativeCall)):
        run: list[Any] = list(group)
        steps += [] if native else run
        for start in range(0, len(run) * native, _LONGEST_CHAIN):
            for call, following in itertools.pairwise(run[start : start + _LONGEST_CHAIN]):
                call.lead(following)
            heads.append(head := run[start])
            steps.append(functools.partial(head.program.function, head.address))
    return heads, steps


def _copies_by_kind(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Launch]:
    """A GPU copies many tensors in one launch, but only if all have one dtype, and lie as their sources do."""
    kinds = collections.defaultdict(list)
    for to, source in zip(targets, sources, strict=True):
        kinds[to.dtype, source.dtype, to.stride() == source.stride()].append((to, source))
    copy: Callable[..., Any] = torch._foreach_copy_
    return [functools.partial(copy, *zip(*pairs, strict=True)) for pairs in kinds.values()]


def _are_plain(*tensors: Tensor) -> bool:
    """Whether they can be moved as bytes."""
    plain = all(x.is_cpu and x.is_contiguous() and x.dtype == tensors[0].dtype and x.ndim * x.numel() for x in tensors)
    return plain and not updates.why_unbuilt()


def _is_count(counter: Tensor, step: Any, *rest: Any) -> bool:
    """Whether a whole number is added to a single one, as to a cursor."""
    return (
        counter.dtype == torch.int64 and counter.numel() == 1 and type(step) is int and not rest and _are_plain(counter)
    )


@functools.cache
def _writer(function: Any) -> tuple[Any, list[str], list[str]]:
    """The form of an operator that writes to given tensors: with the names of its inputs, and of those, if any."""
    own = [(each.name, str(each.type)) for each in function._schema.arguments]
    for overload in function.overloadpacket.overloads():
        arguments = (writer := getattr(function.overloadpacket, overload))._schema.arguments
        inputs = [(each.name, str(each.type)) for each in arguments if not each.is_out]
        outs = [each for each in arguments if each.is_out]
        fits = inputs in (own, [each for each in own if each[0] not in _OPTIONS])
        resizes = "reduction" in dict(own)  # A loss first writes all its terms to `out`.
        if fits and outs and not resizes and all(str(each.type) == "Tensor" for each in outs):
            return writer, [name for name, _ in inputs], [each.name for each in outs]
    return function, [], []


def _copy_results(function: Any, arguments: list[Any], keywords: dict[str, Any], results: list[Tensor | None]) -> None:
    for to, result in zip(results, recording.leaves_of(function(*arguments, **keywords)), strict=True):
        if to is not None:
            to.copy_(result)


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch calls it a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
