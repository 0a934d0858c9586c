"""Moving large tensors between the first worker and the others, a piece at a time, so that none is held twice.

The first worker announces each piece. So it can stop at any point, and all then get its error.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from covey.parallel.process_group import ProcessGroup
from covey.util.files import bytes_of
from covey.util.nested import Tensors
from covey.util.tensor_files import Stream, spans

_END = (-1, 0, 0)


def collect(group: ProcessGroup, tensors: Tensors, job: Callable[[list[dict[str, Stream]]], None]) -> None:
    """The first worker does `job` with each worker's `tensors`."""
    own = {name: Stream.of(tensor) for name, tensor in tensors.items()}
    layouts = group.gather(_layout(own))

    def fetch(rank: int, index: int, size: int) -> Iterator[Tensor]:
        for span in spans(size):
            group.send(torch.tensor([index, span.start, span.stop]), rank)
            yield group.receive(torch.empty(span.stop - span.start, dtype=torch.uint8), rank)

    def lead() -> None:
        others = [
            {
                name: Stream(each.dtype, each.shape, functools.partial(fetch, rank, index, each.size))
                for index, (name, each) in enumerate(layout.items())
            }
            for rank, layout in enumerate(layouts[1:], 1)
        ]
        with _announcing(group):
            job([own, *others])

    for piece in _announced(group, tensors):
        group.send(piece.cpu(), 0)
    group.lead(lead)


def hand_out(
    group: ProcessGroup, shares: Sequence[Mapping[str, Stream]], allocate: Callable[[str, Stream], Tensor]
) -> Tensors:
    """This worker's share. Only the first has the `shares`. `allocate` gives a contiguous tensor to read each into."""
    layout = group.deal(lambda: [_layout(share) for share in shares])
    tensors = {name: allocate(name, each) for name, each in layout.items()}

    def lead() -> None:
        with _announcing(group):
            for name, stream in shares[0].items():
                stream.read(tensors[name])
            for rank, share in enumerate(shares[1:], 1):
                for index, stream in enumerate(share.values()):
                    for span, piece in zip(spans(stream.size), stream.pieces(), strict=True):
                        group.send(torch.tensor([index, span.start, span.stop]), rank)
                        group.send(piece, rank)

    for piece in _announced(group, tensors):
        piece.copy_(group.receive(torch.empty_like(piece, device="cpu"), 0))
    group.lead(lead)
    return tensors


def _layout(streams: Mapping[str, Stream]) -> dict[str, Stream]:
    """Their dtypes and shapes alone, which can be pickled."""
    return {name: Stream(each.dtype, each.shape, functools.partial(iter, ())) for name, each in streams.items()}


@contextlib.contextmanager
def _announcing(group: ProcessGroup) -> Iterator[None]:
    try:
        yield
    except Exception:  # But not Ctrl-C, which may come in the middle of a piece.
        _end(group)
        raise
    _end(group)


def _end(group: ProcessGroup) -> None:
    for rank in range(1, group.size):
        group.send(torch.tensor(_END), rank)


def _announced(group: ProcessGroup, tensors: Tensors) -> Iterator[Tensor]:
    """For any worker but the first: the pieces of its `tensors` that are to move, as views."""
    if not group.leads:
        flat = [bytes_of(tensor) for tensor in tensors.values()]
        while (header := tuple(group.receive(torch.tensor(_END), 0).tolist())) != _END:
            index, start, stop = header
            yield flat[index][start:stop]
