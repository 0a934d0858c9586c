"""Which parts of a run are compiled. Each is traced when it is first called, and stays eager if it cannot be."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from covey.algos import settings
from covey.algos.base import Algorithm, Networks
from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.purity import same
from covey.compiler.tracing import as_number
from covey.core.nested import Tensors
from covey.data.batch import Batch
from covey.data.traced import BatchKernel

T = TypeVar("T")

_MOST_VARIANTS = 4  # of one part. A function that is new for each batch would be traced for ever.


class _Variant(NamedTuple):
    function: Callable[[Batch], Any]
    compiled: BatchKernel
    guard: Guard
    rehearsed: set[int]
    """The numbers of rows for which it is known to be right."""


class Compilation:
    def __init__(
        self,
        algorithm: Algorithm,
        networks: Sequence[Networks],
        *,
        enabled: bool,
        strict: bool = False,
        own_code: bool = True,
    ) -> None:
        """If it is `strict`, what cannot be compiled is an error. Without `own_code`, only covey changes `networks`."""
        self.enabled, self._strict, self._own_code = enabled, strict, own_code
        self._given, self._networks = algorithm, networks
        self.algorithm = settings.after(algorithm, 0, 1)
        """Its settings as they are now. It is always this object, since traces refer to it."""
        self.say: Callable[[str], None] = lambda _: None
        """Is told of compiling that takes time, and of what stays eager."""
        self.eager: set[str] = set()
        """The labels of the parts that are not compiled."""
        self.variants: dict[str, list[_Variant]] = {}
        # A number that changes as the run goes is traced as a tensor, which the kernels read anew at each call.
        self._changing = [*settings.values_after(algorithm, 0, 1), "progress"]
        self._numbers = torch.zeros(len(self._changing), dtype=torch.float64)
        self._tensors, self._array = [*map(as_number, self._numbers.unbind())], self._numbers.numpy()
        self.advance(0, 1)

    def advance(self, steps: int, total: int) -> None:
        """A round begins, after that many of the run's `total` steps."""
        now = vars(self._given) | settings.values_after(self._given, steps, total)
        vars(self.algorithm).update(now)
        for nets in self._networks:
            vars(nets)["progress"] = steps / total
        self._array[:] = [*(now[name] for name in self._changing[:-1]), steps / total]

    def call(self, label: str, function: Callable[[Batch], T], batch: Batch) -> T:
        """``function(batch)``, for a batch of rows. `label` names that part of the run, such as ``agents/explore``."""
        if not self.enabled or label in self.eager:
            return function(batch)
        try:
            compiled, arguments = self._compiled(label, function, batch)
        except Untraceable as error:
            reason = str(error)
        else:
            result: T | None = compiled.run(batch, arguments)
            return function(batch) if result is None else result  # Then torch raises its own error.
        result = function(batch)  # If the fault is the function's own, it is raised here.
        self._give_up(label, reason)
        return result

    def state(self) -> Tensors:
        """What is eager stays so on resuming, since compiled code rounds differently."""
        stale = [label for label, each in self.variants.items() if any(v.guard.change() for v in each)]
        return {label: torch.tensor(True) for label in sorted(self.eager.union(stale))}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self.eager = set() if self._strict else set(saved)

    def _compiled(self, label: str, function: Callable[[Batch], Any], batch: Batch) -> tuple[BatchKernel, Any]:
        """The kernel for this call, and its arguments."""
        variants = self.variants.setdefault(label, [])
        for known, compiled, guard, rehearsed in variants:
            if _alike(known, function) and (arguments := compiled.inputs(batch)) is not None:
                if change := guard.change():
                    raise Untraceable(f"it reads {change}, which has changed")
                if guard.runs_users_code and (rows := arguments[1]) not in rehearsed:
                    with self._tracing():
                        compiled.rehearse(function, batch, guard, rows)
                    rehearsed.add(rows)
                return compiled, arguments
        if len(variants) == _MOST_VARIANTS:
            raise Untraceable("it is another function, or reads other kinds of column, from batch to batch")
        variants.append(self._trace(function, batch))
        variants[-1].compiled.kernel.load(functools.partial(self.say, f"Compiling {label}, for the cache"))
        return self._compiled(label, function, batch)

    def _trace(self, function: Callable[[Batch], Any], batch: Batch) -> _Variant:
        guard = Guard([self.algorithm, *self._networks], self._changing, suspect=self._own_code, through=[function])
        sizes = {n for nets in self._networks for weight in nets.parameters() for n in weight.shape}
        sizes |= {task.agents for nets in self._networks for task in nets.tasks}
        with self._tracing():
            return _Variant(function, BatchKernel(function, batch, guard, sizes), guard, set())

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """The numbers that change are tensors meanwhile, and any error is `Untraceable`."""
        *options, progress = zip(self._changing, self._tensors, strict=True)
        swaps = [(vars(self.algorithm), *each) for each in options] + [
            (vars(nets), *progress) for nets in self._networks
        ]
        with contextlib.ExitStack() as undo:
            for attributes, name, tensor in swaps:
                undo.callback(attributes.update, {name: attributes[name]})
                attributes[name] = tensor
            try:
                yield
            except Untraceable:
                raise
            except Exception as error:
                raise Untraceable(f"tracing it raised {type(error).__name__}: {error}") from error

    def _give_up(self, label: str, reason: str) -> None:
        if self._strict:
            raise ValueError(f"compile=True, but {label} cannot be compiled, because {reason}. Use compile='auto'")
        self.eager.add(label)
        del self.variants[label]
        self.say(f"Not compiled: {label}, because {reason}")


def _alike(a: Any, b: Any) -> bool:
    """Whether two functions must do the same, though each may have been made anew, as a lambda is."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is types.MethodType:
        return bool(a == b)
    if type(a) is functools.partial:
        return _alike(a.func, b.func) and _alike(a.args, b.args) and _alike(a.keywords, b.keywords)
    if type(a) is types.FunctionType:
        return a.__code__ is b.__code__ and a.__globals__ is b.__globals__ and _alike(_captured(a), _captured(b))
    if type(a) is dict:
        return a.keys() == b.keys() and all(_alike(value, b[key]) for key, value in a.items())
    return len(a) == len(b) and all(map(_alike, a, b)) if type(a) in (tuple, list) else same(a, b)


def _captured(function: types.FunctionType) -> tuple[Any, ...]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__defaults__, function.__kwdefaults__, [each for each in cells if each is not function]
