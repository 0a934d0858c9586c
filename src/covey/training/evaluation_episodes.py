"""Playing a fixed number of episodes, to score a policy. Training plays its rounds in `round.py`."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from covey.algos.compilation import Compilation
from covey.core.env import Env
from covey.core.step import Step, require_finite
from covey.core.stepping import Buffers, Stepper, mean_numbers, numbers_in, stepper_for
from covey.data.rollout import Rollout
from covey.policy.mapping import PolicyMapping
from covey.policy.module import PolicyModule
from covey.policy.runner import locate_for
from covey.training.episode_totals import Totals, stacked, starting_totals, tally, with_room
from covey.util import nested
from covey.util.nested import Nested

_MOST_STEPS = 50_000  # without a wanted episode ending
_MOST_REPEATS = 10  # of the average game, before a warning
_STEPS_PER_READ = 32

_Ending: TypeAlias = tuple[np.ndarray, Totals] | None
"""The envs whose episodes ended at a step, if any did, and their totals."""


class EndlessError(ValueError):
    """An episode has not ended."""


class Played(NamedTuple):
    totals: list[Totals]
    """In the order in which the episodes ended."""
    ranks: np.ndarray
    """``[episode]``: a number that depends only on its env, and on how many that has played before."""
    illegal_actions: int

    def in_order(self) -> Totals:
        """So that two calls with one seed have the same start in each row."""
        return {key: rows[self.ranks.argsort()] for key, rows in stacked(self.totals, "length").items()}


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
    *,
    variety: Variety | None = None,
    patience: int | None = None,
) -> Played:
    """Each env plays a fixed share of the episodes: taking the first to finish would favour short ones.

    In an env with no time limit, `patience` is how many steps to wait for an episode to end.
    """

    def endings(owed: np.ndarray) -> Iterator[_Ending]:
        running = starting_totals(step := env.reset(seed=seed))
        if variety is not None:
            variety.begin(step)
        while True:
            for name, frame in step.items():
                if any(part.sum().isnan() and part.isnan().any() for part in nested.tensors(frame.obs)):
                    raise ValueError(f"group {name!r}: obs must be finite, but has NaN")
            step = env.step(act(step))
            for name, frame in step.items():
                require_finite(frame.reward.detach(), f"group {name!r}: reward")
                frame.reward_terms = dict(frame.reward_terms)  # A scenario works out a term each time it is read.
            if variety is not None:
                variety.add(step, owed > 0)
            running, so_far = tally(with_room(running, step), step)
            if not len(index := step.done.nonzero()[:, 0]):
                yield None
                continue
            done, finished = nested.read((index, {key: total[index] for key, total in so_far.items()}))
            yield done, finished | numbers_in(env, step, index)

    played = _gathered(env, endings, episodes, patience)
    assert played is not None
    return played


@torch.no_grad()
def replay_episodes(env: Env, policy: PolicyMapping, episodes: int, seed: int, *, deterministic: bool) -> Played | None:
    """The same, as a graph: one step is captured, and several are taken for each read.

    It gives None if that cannot be done, or if a check has failed. Then `play_episodes` raises the error.
    """

    def step() -> None:
        for runner, memory in zip(runners, memories.value, strict=True):
            runner.memory = dict(memory)
        actions = policy(stepper.latest, deterministic=deterministic)
        memories.assign([runner.memory for runner in runners])
        stepper.actions.assign(
            {g: policy.runners[g][0].rules.canonical(actions[g], first[g].alive.shape) for g in first}
        )
        stepper.step(cutting=False)
        totals, so_far = tally(running.value, stepper.latest)
        running.assign(totals)
        rollout.write("totals", (stepper.latest.done, so_far | mean_numbers(stepper.outcome.value)))
        rollout.cursor += 1

    def endings(_: np.ndarray) -> Iterator[_Ending]:
        while True:
            stepper.begin()
            rollout.cursor.zero_()
            compilation.run("evaluating", step, [policy.all_modules], times=_STEPS_PER_READ)
            (done, totals), status, flags = nested.read(
                [rollout.read("totals", slice(None)), stepper.status(), compilation.flags]
            )
            if flags[0] or not stepper.is_sound(status):
                stepper.undo()
                return
            stepper.accept(_STEPS_PER_READ)
            for t, index in enumerate(map(np.flatnonzero, done)):
                yield (index, {key: total[t, index] for key, total in totals.items()}) if len(index) else None

    runners = policy.all_runners
    compilation = Compilation(policy.config.algo, [], enabled=True, device=env.device)
    if policy.device != env.device or not all(isinstance(r.player, PolicyModule) for r in runners):
        return None
    locate_for(runners, first := env.reset(seed=seed))
    if not (stepper := stepper_for(Stepper(env, first, compilation.forget), static=True)).is_static:
        return None
    memories = Buffers(compilation.forget, [r.blank(r.share(first[r.group.name].alive).shape) for r in runners])
    running = Buffers(compilation.forget, with_room(starting_totals(first), stepper.latest))
    rollout = Rollout(_STEPS_PER_READ, env.device, compilation.forget)
    return _gathered(env, endings, episodes)


def _gathered(
    env: Env, endings: Callable[[np.ndarray], Iterator[_Ending]], episodes: int, patience: int | None = None
) -> Played | None:
    """`endings` has an item for each step, given the episodes that each env owes. If they run out, this is None."""
    owed = episodes // env.num_envs + (np.arange(env.num_envs) < episodes % env.num_envs)
    illegal_before, totals, ranks = env.illegal_actions, list[Totals](), list[np.ndarray]()
    waited, limit = 0, env.step_limit() or 0
    patience = max(_MOST_STEPS, limit) if limit else patience or _MOST_STEPS
    for ending in endings(owed):
        waited += 1
        if ending is not None:
            done, finished = ending
            wanted = owed[done] > 0
            waited *= not wanted.any()
            totals.append({key: rows[wanted] for key, rows in finished.items()})
            ranks.append((done - owed[done] * env.num_envs)[wanted])
            owed[done] -= 1
        if not (owed > 0).any():
            return Played(totals, np.concatenate(ranks), env.illegal_actions - illegal_before)
        if waited >= patience:
            raise EndlessError(
                f"an episode has not ended after {patience:,} steps: give the env a limit with max_steps"
            )
    return None
