"""A recording as an env that plays it back, whatever it is told to do."""

from collections.abc import Mapping

import torch
from torch import Tensor

from covey.adapters.recordings import RecordedEpisodes
from covey.core.env import Env
from covey.core.step import Frame, Step
from covey.util import nested, seeds
from covey.util.nested import Nested


class Playback(Env):
    """Its envs go through all the recorded steps, again and again. `actions` gives what was done.

    They begin all over the recording, and play on from one episode to the next. If it is `shuffled`, each
    step is an episode of its own, and they come in a new random order in each pass.
    """

    _row: Tensor
    """``[env]``: the step that each is at."""
    _unplayed: Tensor
    """The steps that are left of a shuffled pass."""

    def __init__(self, like: Env, recording: RecordedEpisodes, num_envs: int, seed: int, *, shuffled: bool) -> None:
        super().__init__(like.groups, num_envs=num_envs, seed=seed, device=like.device)
        self._restarts_singly, self._shuffled = False, shuffled
        (self._rows, self._is_last), self._steps = recording, len(recording.is_last)
        self._reseed(seed)

    def actions(self) -> dict[str, Nested]:
        return {name: nested.apply(lambda x: x[self._row], rows["action"]) for name, rows in self._rows.items()}

    def _advance(self, actions: Mapping[str, Nested]) -> tuple[Step, bool]:
        before, done = self._row, self._is_last[self._row] | self._shuffled
        self._row = before + ~done
        step = self._look()
        for name, frame in step.items():
            frame.reward = self._rows[name]["reward"][before]
            frame.terminated = self._rows[name]["alive"][before] & (done[:, None] | ~frame.alive)
        step.done = done
        return step, bool(done.any())

    def _restart(self, where: Tensor, *, asked: bool) -> Step:
        if self._shuffled:  # All the envs restart in every step.
            while len(self._unplayed) < self.num_envs:
                order = torch.randperm(self._steps, generator=self._generator, device=self.device)
                self._unplayed = torch.cat([self._unplayed, order])
            self._row, self._unplayed = self._unplayed[: self.num_envs], self._unplayed[self.num_envs :]
        elif not asked:
            self._row = (self._row + where) % self._steps
        return self._look()

    def _look(self) -> Step:
        frames = {}
        for name, rows in self._rows.items():
            now = nested.apply(lambda x: x[self._row], rows)
            frames[name] = Frame.start(now["obs"], now["mask"], now["alive"], now["acting"])
            frames[name].position = now["position"]
        return Step(frames, torch.zeros(self.num_envs, dtype=torch.bool, device=self.device))

    def _reseed(self, seed: int) -> None:
        self._generator = seeds.generator(seed, "playback", self.device)
        # One in each equal share of the rows. Even spacing could put them all at the same time of like episodes.
        starts = torch.arange(self.num_envs, device=self.device) * self._steps
        starts += torch.randint(self._steps, starts.shape, generator=self._generator, device=self.device)
        self._row, self._unplayed = starts // self.num_envs, starts[:0]
