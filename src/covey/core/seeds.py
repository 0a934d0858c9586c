"""Independent random streams from a run's seed, none of which touches a global generator."""

import contextlib
import threading
import zlib
from collections.abc import Iterator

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


def _derive(seed: int, purpose: str) -> int:
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(1, np.uint64)[0])
