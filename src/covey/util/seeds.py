"""Independent random streams from a run's seed, none of which disturbs a global generator."""

import contextlib
import random
import threading
import zlib
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from covey.util import members

GLOBAL_GENERATORS = threading.RLock()
"""Held by whoever has borrowed the global generators, which all threads share."""

Purpose: TypeAlias = Literal[
    "validation",  # the evaluations during training
    "report",
    "tuning",  # the scores of a search's trials
    "summary",  # at the end of `covey train`
    "choosing",  # between greedy and sampled actions; derived from the seed of the score
    "rating",  # a league's matches
    "resuming",  # new episodes for a run whose env could not be saved
    "search",  # the choice of a trial's settings
    "probing",  # for whether the env is a contest
]

# Env i of a batch gets the seed plus i strides, so two batches share no seed if theirs differ modulo the stride. Each
# purpose has its own band of those remainders, which also parts the consecutive seeds of a vector env.
_STRIDE = 1_000_003
_BAND = _STRIDE // 16
_BANDS = {"choosing": 1, "validation": 2, "report": 4, "tuning": 6, "summary": 8}  # Each leaves the next to choose in.
_BANDS |= {"rating": 10, "resuming": 11, "search": 12, "probing": 13}
_INDICES = 15_629  # a prime, so that round numbers of steps differ; a quarter of a band
_UNSEEN, _MARGIN = 14 * _BAND + _BAND // 2, 2048


def of_env(seed: int, index: int) -> int:
    """For that env in a batch of another library's. Env 0 gets the seed itself, and nearby seeds share no env's."""
    return (seed + index * _STRIDE) % (2**31 if seed < 2**31 else 2**32)


def derived(seed: int, purpose: Purpose, index: int = 0) -> int:
    """A seed whose envs get none that they get from `seed`, or for another purpose. It is below 2**20.

    `index` tells apart the seeds of a purpose that needs several.
    """
    return (seed % 2**32 + _BANDS[purpose] * _BAND + index % _INDICES) % _STRIDE


def unseen(run_seed: int = 0) -> int:
    """For an evaluation that is given no seed. It is one number for all runs, but for the few that come near it."""
    near = (_UNSEEN - run_seed % 2**32 + _MARGIN) % _STRIDE % _BAND < 2 * _MARGIN
    return _UNSEEN + 2 * _MARGIN * near


def generator(seed: int, purpose: str, device: torch.device) -> torch.Generator:
    return members.new_generator(device).manual_seed(members.mapped(_derive, seed, purpose))


@contextlib.contextmanager
def initializing(seed: int, purpose: str) -> Iterator[None]:
    """Modules draw their first weights from torch's global generator: lend it, seeded, then put it back."""
    with GLOBAL_GENERATORS:
        before = (lent := members.current().default_generator).get_state()
        lent.manual_seed(members.mapped(_derive, seed, purpose))
        try:
            yield
        finally:
            lent.set_state(before)


class SeparateStreams:
    """States of Python's, numpy's and torch's global generators, for code that runs beside training.

    Whatever it draws or seeds there, training's streams go on as if it had not run. Without a `purpose`, the draws
    are those that seeding the global generators with `seed` itself would give.
    """

    def __init__(self, seed: int, purpose: str | None = None) -> None:
        self._seed = seed if purpose is None else _derive(seed, purpose)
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
