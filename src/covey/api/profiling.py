"""Where the time of a round of training goes, and how often it reads from the device and launches work there."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from covey.algos.compilation import Compilation
from covey.api.timing import timing_calls
from covey.api.training import train
from covey.compiler import recording
from covey.compiler.executable import NativeCall
from covey.compiler.graph import Untraceable
from covey.compiler.replaying import LaunchList
from covey.core.env import Env
from covey.sim.engine import Engine
from covey.sim.kernels.launch import Launch
from covey.training.trainer import Trainer

_ENDLESS = 10**12  # steps
_SETTLING_ROUNDS = 4  # that learn. By then, their sections have been recorded.
_PYTHON = "Python between those"
_SECTIONS = ((Compilation, "run", "{1}".format), (Compilation, "call", "{1}".format), (Env, "step", "env.step"))


@dataclass
class Counts:
    reads: int = 0
    """Of a tensor's numbers or an engine's flags, by Python."""
    launches: int = 0
    """Torch's operators but for views, and kernels."""
    replayed: int = 0
    """Those of the `launches` that were replayed, with no Python."""


@dataclass
class Profile:
    """Of one round that reports no metrics."""

    steps: int = 0
    """Env steps."""
    seconds: dict[str, float] = field(default_factory=dict)
    """By section, in their order."""
    counts: Counts = field(default_factory=Counts)
    fallbacks: list[str] = field(default_factory=list)
    """A line for each part that is not compiled or not captured."""


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts, self.is_paused = Counts(), False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_paused and func.namespace == "aten":
            name = func.overloadpacket.__name__
            try:
                recording.require_static(func, name, args)
                self.counts.launches += not (func.is_view or name in recording.UNFILLED)
            except Untraceable:
                self.counts.reads += 1
        return func(*args, **kwargs or {})

    def watch(self, owner: type, name: str, count: Callable[..., Counts]) -> contextlib.AbstractContextManager[Any]:
        """What runs within that method is not counted again."""
        real = getattr(owner, name)

        def counted(*arguments: Any, **keywords: Any) -> Any:
            was_paused, self.is_paused = self.is_paused, True
            for key, number in () if was_paused else vars(count(*arguments)).items():
                vars(self.counts)[key] += number
            try:
                return real(*arguments, **keywords)
            finally:
                self.is_paused = was_paused

        return mock.patch.object(owner, name, counted)


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """What is done meanwhile, in this thread."""

    def replay(launches: LaunchList, times: int = 1) -> Counts:
        return Counts(0, len(launches.launches) * times, len(launches.launches) * times)

    with contextlib.ExitStack() as stack:
        counter = _Counter()
        for owner, names, count in (
            (Tensor, ("numpy", "tolist", "__array__"), lambda *_: Counts(reads=1)),
            (Engine, ("take_fault", "take_events", "some_done"), lambda *_: Counts(reads=1)),
            (NativeCall, ("run",), lambda call: Counts(launches=len([*call.chain()]))),
            (Launch, ("__call__",), lambda *_: Counts(launches=1)),
            (LaunchList, ("__call__",), replay),
        ):
            for name in names:
                stack.enter_context(counter.watch(owner, name, count))
        with counter:
            yield counter.counts


def profile_training(env: Any, algo: Any, seconds: float, **keywords: Any) -> Profile:
    """Train as `covey.train` would with those `keywords`, and time its rounds for about that many `seconds`."""
    profile, advance = Profile(), Trainer.advance

    def measure(trainer: Trainer, _: Any) -> None:
        while trainer.collector.storage.random_steps:
            advance(trainer)
        for _ in range(_SETTLING_ROUNDS):
            advance(trainer)
        before, rounds, start = trainer.steps, 0, time.perf_counter()
        with timing_calls(_SECTIONS, trainer.compilation.flags.device) as spent:
            while not rounds or time.perf_counter() < start + seconds:
                advance(trainer)
                rounds += 1
        spent[_PYTHON] = time.perf_counter() - start - sum(spent.values())
        profile.steps, profile.seconds = (trainer.steps - before) // rounds, {k: s / rounds for k, s in spent.items()}
        with counting() as profile.counts:
            advance(trainer)
        for words, fallbacks in (
            ("compiled", trainer.compilation.uncompiled),
            ("captured", trainer.compilation.uncaptured),
        ):
            profile.fallbacks += [f"Not {words}: {label}, because {why}" for label, why in fallbacks.reasons.items()]
        trainer.steps = _ENDLESS

    with mock.patch.object(Trainer, "advance", measure):
        train(env, algo, steps=_ENDLESS, verbose=False, **keywords)
    return profile
