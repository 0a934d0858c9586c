"""A compiled step for a program that is replayed: one launch, on fixed tensors, with no flag read back."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.compiler import recording
from covey.core.actions import ActionRules
from covey.core.infos import numbers_among
from covey.core.step import Step
from covey.core.stepping import Stepper, outcome_of, seen_in
from covey.sim.chain import Chain, with_limits
from covey.sim.engine import Engine
from covey.sim.kernels import episode
from covey.sim.rewards import earned
from covey.sim.segment import bound
from covey.sim.stages import Values, frames_in
from covey.util import nested
from covey.util.nested import Nested


class ChainStepper(Stepper):
    """The kernels of a `Chain`, with one before the step that checks its input, and one after that cuts episodes short.

    Whatever the public step would refuse, or give that is not finite, only raises the engine's flag.
    """

    is_static = True

    def __init__(
        self, previous: Stepper, chain: Chain, engine: Engine, rules: Mapping[str, ActionRules], actions: Nested
    ) -> None:
        """`actions` are checked ones, as an example. It raises `Refusal` or `BuildError`."""
        super().__init__(previous.env, previous.latest, previous.on_allocation)
        self.chain, self._engine, self._rules = chain, engine, rules
        step, restart = chain.step.bind(), chain.restart.bind(some_envs=True)
        stepped, seen = step.new_results(), restart.new_results()
        chain.write_twice(step, restart)
        self.actions.assign(actions)
        self._given, now = self.actions.value, frames_in(seen, rules)
        limits = {name: (with_limits(self._given[name], frame), frame.obs, frame.alive) for name, frame in now.items()}
        gate = bound("checking actions", self._screen, engine, limits)
        screened = gate.new_results()
        step.point(nested.tensors(screened["actions"]))

        self._rewards = stepped["rewards"]
        given = {key: stepped[key] for key in ("obs", "done", "alive", "joined", "terminated", "truncated")}
        given["rewards"] = {
            name: (total, {k: x for k, (_, x) in terms.items()}) for name, (total, terms, _) in self._rewards.items()
        }
        ending = bound("ending", self._end, engine, given | {"cut": self.cut, "acted": screened["acted"]})
        ended = ending.new_results()
        restart.call.header.where = ended["done"].data_ptr()
        for first, following in itertools.pairwise((gate, step, ending, restart)):
            first.call.lead(following.call, row_by_row=True)
        gate.call.build()
        self._call = gate.call

        for name, frame in now.items():
            frame.reward, frame.reward_terms = ended["rewards"][name]
            frame.terminated, frame.truncated = stepped["terminated"][name], ended["truncated"][name]
        final = Step(frames_in(stepped, rules), ended["done"], state=stepped.get("state"))
        self.latest = self._fixed = Step(now, ended["done"], state=seen.get("state"), final=final, first=ended["done"])
        sizes = [frame.alive.shape[1] for frame in now.values()]
        info = numbers_among(
            {k: v for k, v in stepped.get("info", {}).items() if k != "success"}, engine.num_envs, (*sizes, sum(sizes))
        )
        success = stepped.get("success", stepped.get("info", {}).get("success"))
        numbers = ({} if success is None else {"success": success}) | {f"info/{key}": x for key, x in info.items()}
        self.now.value, self.outcome.value = seen_in(self._fixed), outcome_of(self._fixed, ended["cut"], numbers)
        results = nested.tensors([stepped, seen, screened, ended])
        self._written = [engine.buffer, *(each for each in results if isinstance(each, Tensor))]
        self._restored = [engine.buffer, *nested.tensors(self.now.value)]
        self._start = [*map(torch.empty_like, self._restored)]

    def step(self, *, cutting: bool) -> None:
        if self.actions.value is not self._given:
            nested.assign(self._given, self.actions.value)
        recording.launch(self._call, {}, self._written)

    def begin(self) -> None:
        env: Any = self.env
        if (last := env._current("step")) is not self._fixed:
            for tensor in nested.tensors(self.outcome.value):  # No action has led here.
                tensor.zero_()
            nested.assign(self.now.value, seen_in(last))
        env._hand_out(self._fixed)
        nested.assign(self._start, self._restored)

    def status(self) -> Nested:
        seen = [
            part.sum()
            for frame in self._fixed.values()
            for part in nested.tensors(frame.obs)
            if part.is_floating_point()
        ]
        return self._engine.flags, self._engine.fields["mass"].amin(0), seen

    def is_sound(self, status: Any) -> bool:
        flags, lightest, seen = status
        env: Any = self.env
        if flags[episode.FAULT] or flags[episode.UNSOUND] or not np.isfinite(seen).all():
            return False
        if env._stability is not None:
            env._stability.check(lightest)
        return True

    def accept(self, steps: int) -> None:
        env: Any = self.env
        self._engine.flags.zero_()
        env._compilation.steps += steps
        env._stepped_at = self._engine._inspected = self._engine.buffer._version  # Only a recording has written since.

    def undo(self) -> None:
        self._engine.flags.zero_()
        nested.assign(self._restored, self._start)

    def _screen(self, engine: Engine, given: Mapping[str, Any]) -> Values:
        for _, obs, _ in given.values():
            _require_finite(engine, obs)
        actions = {name: rules.checked(*given[name][0]) for name, rules in self._rules.items()}
        return {"actions": actions, "acted": {name: alive.clone() for name, (*_, alive) in given.items()}}

    def _end(self, engine: Engine, given: Mapping[str, Any]) -> Values:
        cut = given["cut"] & ~given["done"]
        ended: Values = {"cut": cut, "done": given["done"] | cut, "rewards": {}, "truncated": {}}
        for name, (total, terms) in given["rewards"].items():
            _, weighted, all_shared = self._rewards[name]
            reward = total, {key: (weight, terms[key]) for key, (weight, _) in weighted.items()}, all_shared
            rewards = earned(reward, given["acted"][name], given["joined"][name])
            truncated = given["truncated"][name] | (cut[:, None] & given["alive"][name] & ~given["terminated"][name])
            _require_finite(engine, rewards[0])
            for part in nested.tensors(given["obs"][name]):
                _require_finite(engine, nested.select(truncated, part, torch.zeros_like(part)))
            ended["rewards"][name], ended["truncated"][name] = rewards, truncated
        return ended


def _require_finite(engine: Engine, value: Nested) -> None:
    for part in nested.tensors(value):
        if part.is_floating_point():
            engine.finds((0 * part).isnan())
