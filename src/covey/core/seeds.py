"""Independent random streams from a run's seed, none of which disturbs a global generator."""

import contextlib
import random
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

GLOBAL_GENERATORS = threading.RLock()
"""Held by whoever has borrowed the global generators, which all threads share."""


def generator(seed: int, purpose: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(_derive(seed, purpose))


@contextlib.contextmanager
def initializing(seed: int, purpose: str) -> Iterator[None]:
    """Modules draw their first weights from torch's global generator: lend it, seeded, then put it back."""
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_derive(seed, purpose))
        yield


class Aside:
    """States of Python's, numpy's and torch's global generators, for code that runs beside training.

    Whatever it draws or seeds there, training's streams go on as if it had not run.
    """

    def __init__(self, seed: int, purpose: str) -> None:
        self._seed = _derive(seed, purpose)
        self._states: list[Any] | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with GLOBAL_GENERATORS:  # Not throughout, as a callback may wait for another thread.
            callers = _global_states()
            if self._states is None:
                random.seed(self._seed)
                np.random.seed(self._seed % 2**32)
                for each in _torch_generators():
                    each.manual_seed(self._seed)
            else:
                _set_global_states(self._states)
        try:
            yield
        finally:
            with GLOBAL_GENERATORS:
                self._states = _global_states()
                _set_global_states(callers)


def _torch_generators() -> list[torch.Generator]:
    """A GPU has one once CUDA has started."""
    return [torch.default_generator, *torch.cuda.default_generators]


def _global_states() -> list[Any]:
    return [random.getstate(), np.random.get_state(legacy=False), *(each.get_state() for each in _torch_generators())]


def _set_global_states(states: list[Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    for each, state in zip(_torch_generators(), states[2:], strict=False):
        each.set_state(state)


def _derive(seed: int, purpose: str) -> int:
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(1, np.uint64)[0])
