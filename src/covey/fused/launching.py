"""Whether a Triton kernel may be used, and launching one so that a recording sees it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from covey.compiler import recording
from covey.compiler.guards import unwatched
from covey.util import members, nested
from covey.util.tracing import is_tracing

_ALLOWED = contextvars.ContextVar("fused", default=False)
is_allowed: Callable[[], bool] = _ALLOWED.get  # A CPU asks in every network's call, so it is no Python function.
_OLDEST, _LEAST_SHARED_MEMORY = (7, 5), 64 * 1024
_TENSOR_CORES = (8, 0)  # From here on they take TF32.
verdicts: dict[Hashable, Exception | None] = {}
"""For each specialisation that has been tried: why it is not used, or None if it is."""


class Gpu(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_memory: int
    """Bytes, for one program."""


class DisagreementError(Exception):
    """A kernel's results are not those of plain torch."""


@contextlib.contextmanager
def allowed(allow: bool = True) -> Iterator[None]:
    """Outside this, all is plain torch."""
    token = _ALLOWED.set(allow)
    try:
        yield
    finally:
        _ALLOWED.reset(token)


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None unless Triton is there, and can build for it."""
    if device.type != "cuda" or torch.version.hip:
        return None
    try:
        import triton.language  # noqa: F401
    except Exception:  # A broken install may raise anything.
        return None
    card = torch.cuda.get_device_properties(device)
    shared_memory = getattr(card, "shared_memory_per_block_optin", _LEAST_SHARED_MEMORY)
    gpu = Gpu((card.major, card.minor), card.multi_processor_count, shared_memory)
    return gpu if gpu.capability >= _OLDEST else None


def usable(*tensors: Tensor) -> bool:
    """Whether a kernel may be tried on those, here and now. If so, Triton can be imported."""
    if not is_allowed() or gpu_of(device := tensors[0].device) is None:
        return False
    if (is_tracing() and recording.current() is None) or torch.compiler.is_compiling():
        return False
    if torch.is_autocast_enabled(device.type) or torch.autograd.forward_ad._current_level >= 0:
        return False
    return all(_is_ordinary(each, device) for each in tensors)


def _is_ordinary(tensor: Tensor, device: torch.device) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.device != device or tensor.layout != torch.strided:
        return False
    if tensor.dtype != torch.float32 and (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return tensor.numel() > 0


def precision(device: torch.device) -> str:
    """The `input_precision` of a product. It is TF32 only if torch's own products may be.

    Otherwise it is a sum of three TF32 products, which is about as exact as float32 and still runs on tensor cores.
    """
    if (gpu := gpu_of(device)) is None or gpu.capability < _TENSOR_CORES:
        return "ieee"
    matmul = torch.backends.cuda.matmul
    rough = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    return "tf32" if rough else "tf32x3"


def layout(tensor: Tensor) -> Hashable:
    """All that Triton may specialise a kernel on."""
    return tensor.dtype, tensor.shape, tensor.stride(), is_aligned(tensor)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.storage_offset() * tensor.element_size() % 16 == 0


def trusted(key: Hashable, device: torch.device, check: Callable[[], object]) -> bool:
    """Whether the specialisation that `key` names builds, launches and agrees with plain torch.

    `check` finds out, once, and raises if not. It must change no tensor and no generator but its own.
    """
    key = key, device, precision(device)
    if key not in verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        try:
            with recording.unrecorded(), members.current().paused(), allowed(False):
                check()
            verdicts[key] = None
        except Exception as error:  # Triton's errors have no common class, and its launcher needs a C compiler.
            members.require_room(error)
            verdicts[key] = error.with_traceback(None)
    return verdicts[key] is None


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """For a `check`. The `tolerance` is a share of each tensor's length."""
    for place, (a, b) in enumerate(zip(found, expected, strict=True)):
        if a.shape != b.shape or not (a.double() - b.double()).norm() <= tolerance * b.double().norm():
            raise DisagreementError(f"result {place} differs from torch's")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, written: Sequence[Tensor], **constants: Any) -> None:
    """``kernel[grid](*arguments, **constants)``, which changes no tensor but the `written`.

    Every tensor that it touches must be among the `arguments`, or in a tuple there: a replay may move them, so none
    may be reached by a stored address. Numbers are replayed as they are now. The `grid` has at most two axes, since
    the members of a batch of runs take the third.
    """
    start = functools.partial(_start, kernel, grid, constants, written[0].device)
    if (batch := members.current()).is_active:
        with batch.paused(), unwatched():
            from covey.fused.member_launches import for_members

            wholes, changed = _on_tensors(batch.whole, [arguments, written])
            wrapper, given = for_members(kernel, wholes)
            start_all = functools.partial(_start, wrapper, (*(*grid, 1)[:2], batch.count), *start.args[2:])
            key = wrapper, *constants.items(), *nested.tensors(_on_tensors(layout, given))
            check = functools.partial(_check_members, start, start_all, given, changed)
            if trusted(key, written[0].device, check):
                recording.call(start_all, given, changed)
                return
    recording.call(start, arguments, written)


def _check_members(start: Any, start_all: Any, given: Sequence[Any], written: Sequence[Tensor]) -> None:
    """The last member must get what the kernel gives it alone, which has been checked against plain torch."""
    before = [each.clone() for each in written]

    def outcome(function: Any, arguments: Sequence[Any]) -> list[Tensor]:
        try:
            function(*arguments)
            return [each[-1].double().nan_to_num(0, 0, 0) for each in written]
        finally:
            for each, old in zip(written, before, strict=True):
                each.data.copy_(old)

    require_close(outcome(start_all, given), outcome(start, _on_tensors(lambda x: x[-1], given[:-1])), 1e-4)


def _on_tensors(function: Callable[[Tensor], Any], arguments: Any) -> Any:
    return nested.apply(lambda x: function(x) if isinstance(x, Tensor) else x, arguments)


def _start(kernel: Any, grid: Any, constants: dict[str, Any], device: torch.device, *arguments: Any) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton takes the current device and stream.
        kernel[grid](*map(_as_tuples, arguments), enable_fp_fusion=True, **constants)


def _as_tuples(argument: Any) -> Any:
    return tuple(map(_as_tuples, argument)) if isinstance(argument, list | tuple) else argument
