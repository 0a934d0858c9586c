"""Playing a fixed number of episodes."""

import functools
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from covey.core import nested
from covey.core.env import Env
from covey.core.nested import Nested, Tensors
from covey.core.step import Step, require_finite
from covey.core.stepping import numbers_in
from covey.training.episodes import Totals, figures_of, stacked, starting_totals, tally, with_room

_MOST_STEPS = 50_000  # without a wanted episode ending
_MOST_REPEATS = 10  # of the average game, before a warning


class Played(NamedTuple):
    totals: list[Totals]
    """In the order in which the episodes ended."""
    places: np.ndarray
    """``[episode]``: a number that depends only on its env, and on how many that has played before."""
    figures: Callable[[list[Totals]], Tensors]
    illegal_actions: int

    def in_order(self) -> Totals:
        """So that two calls with one seed have the same start in each row."""
        return {key: rows[self.places.argsort()] for key, rows in stacked(self.totals, "length").items()}


class Variety:
    """Counts how many of the games that are played differ, by checksums of what was seen and earned in each."""

    def __init__(self) -> None:
        self._games: list[int] = []
        self._running: list[int] = []

    def begin(self, step: Step) -> None:
        self._running = [0] * len(step.done)
        self._take([frame.obs for frame in step.values()])

    def add(self, step: Step, wanted: np.ndarray) -> None:
        """`wanted` is ``[env]``: an episode that ends there counts."""
        self._take([frame.reward for frame in step.values()])
        for i in step.done.nonzero()[:, 0].tolist():
            self._games += [self._running[i]] * bool(wanted[i])
            self._running[i] = 0
        self._take([frame.obs for frame in step.values()])

    def warn(self, among: str = "") -> None:
        if (distinct := len(set(self._games))) * _MOST_REPEATS <= len(self._games):
            warnings.warn(
                f"the {len(self._games):,} episodes{among} were only {distinct} different, since the env and the "
                "players are all but deterministic. For a score that says more, use deterministic=False, or an "
                "opponent that varies",
                stacklevel=1,
            )

    def _take(self, values: Nested) -> None:
        for part in nested.tensors(nested.read(values)):
            self._running = [zlib.crc32(row.tobytes(), crc) for row, crc in zip(part, self._running, strict=True)]


def play_episodes(
    env: Env,
    act: Callable[[Step], Mapping[str, Nested]],
    episodes: int,
    seed: int,
    counted: Tensors | None = None,
    *,
    variety: Variety | None = None,
) -> Played:
    """Each env plays a fixed share of the episodes: taking the first to finish would favour short ones."""
    owed = episodes // env.num_envs + (np.arange(env.num_envs) < episodes % env.num_envs)
    illegal_before = env.illegal_actions
    step = env.reset(seed=seed)
    running, totals, places = starting_totals(step), list[Totals](), list[np.ndarray]()
    if variety is not None:
        variety.begin(step)
    waited, patience = 0, max(_MOST_STEPS, getattr(env, "max_steps", 0))
    while (owed > 0).any():
        if (waited := waited + 1) > patience:
            raise ValueError(f"an episode has not ended after {patience:,} steps: give the env a limit with max_steps")
        for name, frame in step.items():
            if any(part.is_floating_point() and part.isnan().any() for part in nested.tensors(frame.obs)):
                raise ValueError(f"group {name!r}: obs must be finite, but has NaN")
        step = env.step(act(step))
        for name, frame in step.items():
            require_finite(frame.reward.detach(), f"group {name!r}: reward")
        if variety is not None:
            variety.add(step, owed > 0)
        running, so_far = tally(with_room(running, step), step)
        if len(index := step.done.nonzero()[:, 0]):
            done, finished = nested.read((index, {key: total[index] for key, total in so_far.items()}))
            finished |= nested.apply(Tensor.numpy, numbers_in(env, step, index))
            wanted = owed[done] > 0
            waited *= not wanted.any()
            totals.append({key: rows[wanted] for key, rows in finished.items()})
            places.append((done - owed[done] * env.num_envs)[wanted])
            owed[done] -= 1
    figures = functools.partial(figures_of, groups=env.groups, counted=counted)
    return Played(totals, np.concatenate(places), figures, env.illegal_actions - illegal_before)
