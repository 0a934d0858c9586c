"""Random numbers for a batch of runs in one launch, where torch's generators would take one for each member.

Each is Philox's hash (Salmon and others 2011) of the member's seed, the run's steps, the count of the round's draws and
its place in the draw. So it depends on no other member, and a checkpoint need not hold any of it.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.compiler import recording
from covey.fused import launching
from covey.util.members import Generators

_BLOCK, _COUNTERS = 512, 64
_DRAWS_PER_STEP = 2**20  # of an env, at most
_SALT = 0x6A09E667F3BCC908  # With the bare seed, it would repeat what torch's own Philox gives a lone run.
_MOST_NUMBERS = 2**30  # for a member in one draw
_KINDS = dict.fromkeys(["rand", "rand_like", "uniform_"], "uniform")
_KINDS |= dict.fromkeys(["randn", "randn_like", "normal_"], "normal") | dict.fromkeys(
    ["randint", "randperm"], "integer"
)


class MemberNoise:
    def __init__(self) -> None:
        self._streams: dict[Generators, tuple[Tensor, Tensor]] = {}
        """The keys ``[member]``, and the counters ``[member, program]``."""
        self._first_count = 0

    def begin_round(self, steps: int) -> None:
        self._first_count = steps * _DRAWS_PER_STEP
        for _, counters in self._streams.values():
            counters.fill_(self._first_count)

    def __call__(self, name: str, given: Mapping[str, Any], generator: Generators) -> Tensor | None:
        """``[member, ...]``: what torch's operator of that `name` draws, `given` its arguments by name; or None."""
        if (kind := _KINDS.get(name)) is None or "out" in given:
            return None
        if (like := given.get("self")) is None:
            shape = given["size"] if "size" in given else [given["n"]]
            dtype, device = torch.int64 if kind == "integer" else torch.get_default_dtype(), torch.device("cpu")
        else:
            shape, dtype, device = like.shape, like.dtype, like.device
        dtype, device = given.get("dtype") or dtype, given.get("device") or device
        out = torch.empty(len(generator.each), *shape, dtype=dtype, device=device)
        start = given.get("low", given.get("from", given.get("mean", 0 if kind == "integer" else 0.0)))
        stop = given.get("high", given.get("to", 2**62 if kind == "integer" else 1.0))
        width = given.get("std", 1.0) if kind == "normal" else stop - start
        fits = out.dtype == (torch.int64 if kind == "integer" else torch.float32) and 0 < width < 2**63
        if not (fits and out[0].numel() <= _MOST_NUMBERS and out.device == generator.device and launching.usable(out)):
            return None
        key = MemberNoise, kind, abs(start) < 2**31, width < 2**31
        if not launching.trusted(key, out.device, functools.partial(_check, kind, start, width, out.device)):
            return None
        draw(kind, *self._stream(generator), out, start, width)
        return out.argsort() if name == "randperm" else out

    def _stream(self, generator: Generators) -> tuple[Tensor, Tensor]:
        if generator not in self._streams:
            with recording.unrecorded():
                room = functools.partial(torch.empty, len(generator.each), dtype=torch.int64, device=generator.device)
                self._streams[generator] = room(), room(_COUNTERS)
                generator.on_seeding = functools.partial(self._seed, generator)
                self._seed(generator)
        return self._streams[generator]

    def _seed(self, generator: Generators) -> None:
        keys, counters = self._streams[generator]
        seeds = np.array([each.initial_seed() ^ _SALT for each in generator.each], np.uint64)
        keys.copy_(torch.from_numpy(seeds.view(np.int64)))
        counters.fill_(self._first_count)


def draw(kind: str, keys: Tensor, counters: Tensor, out: Tensor, start: float, width: float) -> None:
    """Fill `out`, which is contiguous. For normal numbers, `start` is the mean and `width` the standard deviation."""
    from covey.fused import noise_kernels

    size, constants = out[0].numel(), {"KIND": kind, "COUNTERS": _COUNTERS, "BLOCK": _BLOCK}
    grid = min(math.ceil(size / _BLOCK), _COUNTERS), len(out)
    arguments = keys, counters, out, size, start, width
    launching.launch(noise_kernels.draw, grid, *arguments, written=[counters, out], **constants)


def philox(key: int, words: list[np.ndarray]) -> list[np.ndarray]:
    """Philox4x32-10. Each of the four `words` has 32 bits, as uint64."""
    for turn in range(10):
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        low, high = (key + turn * 0x9E3779B9) % 2**32, ((key >> 32) + turn * 0xBB67AE85) % 2**32
        words = [b >> 32 ^ words[1] ^ low, b % 2**32, a >> 32 ^ words[3] ^ high, a % 2**32]
    return words


def _check(kind: str, start: float, width: float, device: torch.device) -> None:
    keys, count, size = [3, -(2**40) - 5], 2**33 + 7, _BLOCK + 3
    counters = torch.full((len(keys), _COUNTERS), count, device=device)
    out = torch.empty(len(keys), size, dtype=torch.int64 if kind == "integer" else torch.float32, device=device)
    for _ in range(2):
        draw(kind, torch.tensor(keys, device=device), counters, out, start, width)
    at = np.arange(size, dtype=np.uint64)
    words = [at, 0 * at, 0 * at + (count + 1) % 2**32, 0 * at + (count >> 32)]
    a, b, *_ = np.stack([philox(key, words) for key in keys], 1)
    if kind == "integer":
        expected = ((a << 32 | b) % int(width)).astype(np.int64)
    else:
        uniform, radius = (a >> 8) / 2**24, np.sqrt(-2 * np.log((b + 1) / 2**32))
        expected = width * (radius * np.cos(2 * np.pi * uniform) if kind == "normal" else uniform)
    launching.require_close([out.cpu()], [torch.from_numpy(start + expected)], 1e-4 * (kind != "integer"))
