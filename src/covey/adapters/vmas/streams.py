"""Random streams for code that draws from the global generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from covey.util.seeds import GLOBAL_GENERATORS


class Streams:
    """One env's own states of torch's, numpy's and Python's global generators."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._gpus = [device] if device.type == "cuda" else []
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """As seeding the global generators would, so the draws are those that VMAS makes for this seed."""
        torches = [torch.Generator(each).manual_seed(seed).get_state() for each in (torch.device("cpu"), *self._gpus)]
        self._states = [random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state(), *torches]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with GLOBAL_GENERATORS:
            callers = self._exchange(self._states)
            try:
                yield
            finally:
                self._states = self._exchange(callers)

    def _exchange(self, states: list[Any]) -> list[Any]:
        before = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
        before += [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        for gpu, state in zip(self._gpus, states[3:], strict=True):
            torch.cuda.set_rng_state(state, gpu)
        return before
