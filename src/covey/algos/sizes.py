"""Sizes that limit each other: of a run, a rollout, a minibatch, a sequence and a warm-up.

A size that the user gave is never capped. A default makes room for it, and two given sizes that conflict are refused.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from covey.algos.base import Algorithm
from covey.algos.ddpg import DDPG
from covey.algos.off_policy import OffPolicy, Replaying
from covey.algos.policy_gradient import PG, PPO
from covey.algos.pqn import PQN
from covey.algos.settings import rollout_turns
from covey.util import options
from covey.util.options import PairingError

_TOLERANCE = 1.25  # The factor by which a minibatch may be rounded, to divide a rollout or to hold whole sequences.
_TRIAL_STEPS = 16  # of each env. A shorter run only tries a program out, and may end within its first rollout.
_DECAYS = ("epsilon_decay_share", "target_entropy_decay_share")


@dataclass
class Sizes:
    algorithm: Algorithm
    given: Container[str]
    """The options that the user set."""
    steps: int
    num_envs: int
    """Over all the workers."""
    steps_per_turn: int = 1
    """How many steps of an env give each agent a turn."""
    workers: int = 1
    changes: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each default that has made room: its new value, and the setting that needed that."""

    def fit(self) -> dict[str, tuple[int, str]]:
        """Works out the `changes`."""
        if self._whole_steps >= _TRIAL_STEPS * self.num_envs:
            self._require_within_run("rollout_steps", self.steps_per_turn * self.num_envs)
        if isinstance(self.algorithm, PG | PQN):
            if self.algorithm.memory:
                self._fit_rollout_to_sequences()
            if isinstance(self.algorithm, PPO | PQN):
                self._fit_rollout_to_minibatches()
        elif isinstance(self.algorithm, Replaying):
            if not isinstance(self.algorithm, OffPolicy) or self.algorithm.replayed_turns > 1:
                self._fit_replayed_sequences()
            else:
                self._require_within_run("n_step", self.steps_per_turn * self.num_envs)
            self._fit_warm_up()
        return self.changes

    def _fit_rollout_to_sequences(self) -> None:
        self._require_within_run("sequence_length", self.num_envs)
        if isinstance(self.algorithm, PPO | PQN):
            self._fit_minibatch_to_sequences(shortest=1)
        turns = math.ceil(self["sequence_length"] / self.steps_per_turn)
        if turns <= self._turns:
            return
        if "sequence_length" in self.given or self["rollout_steps"] is None:
            self._make_room("rollout_steps", turns, "sequence_length", self._turns * self.steps_per_turn)
        else:
            self.changes["sequence_length"] = self._turns * self.steps_per_turn, "rollout_steps"

    def _fit_rollout_to_minibatches(self) -> None:
        """A rollout is cut into the whole number of minibatches that comes nearest to their size."""
        if "minibatch_size" not in self.given:
            return
        self._require_within_run("minibatch_size", 1)
        per_turn, size = self.steps_per_turn * self.num_envs, self["minibatch_size"]
        rows = self._turns * per_turn
        count = max(1, round(rows / size))
        if size > rows * (_TOLERANCE if self._is_given("rollout_steps") else 1):
            self._make_room("rollout_steps", math.ceil(size / per_turn), "minibatch_size", rows)
        elif rows > size * count * _TOLERANCE:
            self._make_room("rollout_steps", math.ceil(2 * size / per_turn), "minibatch_size", rows)

    def _fit_replayed_sequences(self) -> None:
        if "sequence_length" not in options.fields(self.algorithm):
            return
        self._require_within_run("sequence_length", self.steps_per_turn * self.num_envs)
        self._fit_minibatch_to_sequences(shortest=2)
        length, size = self["sequence_length"], math.ceil(self["minibatch_size"] / self.workers)
        if "minibatch_size" in self.given and size > size // length * length * _TOLERANCE:
            count = math.ceil(size / length)
            self._make_room("sequence_length", max(2, size // count), "minibatch_size", count * length * self.workers)

    def _fit_minibatch_to_sequences(self, shortest: int) -> None:
        """Each worker's part of a minibatch holds at least one sequence."""
        length, size = self["sequence_length"], math.ceil(self["minibatch_size"] / self.workers)
        if length > size and "sequence_length" not in self.given and size >= shortest:
            self.changes["sequence_length"] = size, "minibatch_size"
        elif length > size:
            self._make_room("minibatch_size", length * self.workers, "sequence_length", size)

    def _fit_warm_up(self) -> None:
        """It takes at most half of the run, or of a decay that was asked for, unless it was given."""
        if "warmup_steps" not in self.given and self["warmup_steps"] > self.steps // 2:
            self.changes["warmup_steps"] = self.steps // 2, "steps"
        for name in (name for name in _DECAYS if name in self.given):
            if 0 < (end := self[name] * self.steps) <= self["warmup_steps"]:
                self._make_room("warmup_steps", int(end / 2), name, min(1, 2 * self["warmup_steps"] / self.steps))
        period = self.algorithm.policy_delay if isinstance(self.algorithm, DDPG) else 1
        needed = self["warmup_steps"] // self.num_envs + math.ceil(period / self["updates_per_step"])
        if needed * self.num_envs > self._whole_steps:
            names = ["warmup_steps", "updates_per_step", *["policy_delay"] * (period > 1)]
            raise PairingError(
                f"nothing would be learned in steps={self.steps} over {self.num_envs} envs, with "
                f"{', '.join(f'{name}={self[name]}' for name in names)}. Give steps={needed * self.num_envs} or more, "
                "or a lower warmup_steps or num_envs"
            )

    def _require_within_run(self, name: str, steps_for_each: int) -> None:
        if self._is_given(name) and (needed := self[name] * steps_for_each) > self._whole_steps:
            raise PairingError(
                f"{name}={self[name]} does not fit in a run of steps={self.steps} over {self.num_envs} envs. "
                f"Give steps={needed} or more, or {name}={max(1, self._whole_steps // steps_for_each)} or less"
            )

    def _make_room(self, name: str, value: int, wanted: str, fitting: float) -> None:
        """Set `name` to `value`, for the sake of `wanted`. If both were given, `wanted` could be `fitting` instead."""
        if self._is_given(name):
            raise PairingError(
                f"{wanted}={self[wanted]} cannot take effect with {name}={self[name]}, over {self.num_envs} envs. "
                f"Give {name}={value} or {wanted}={round(fitting, 6)}, or leave {name} out"
            )
        self.changes[name] = value, wanted

    def __getitem__(self, name: str) -> Any:
        return self.changes[name][0] if name in self.changes else getattr(self.algorithm, name)

    def _is_given(self, name: str) -> bool:
        return name in self.given and self[name] is not None

    @property
    def _turns(self) -> int:
        """Of a rollout."""
        return self["rollout_steps"] or rollout_turns(self.algorithm, self.num_envs)

    @property
    def _whole_steps(self) -> int:
        return math.ceil(self.steps / self.num_envs) * self.num_envs
