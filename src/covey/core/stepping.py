"""An env's step for a program that is replayed: it reads and writes tensors that stay where they are."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.core.env import Env, cut_short
from covey.core.step import Frame, Step, require_finite
from covey.util import nested
from covey.util.nested import Nested, Tensors

_SEEN = ("obs", "mask", "alive", "acting", "position")
_seen = operator.attrgetter(*_SEEN)


class Buffers:
    """Nested tensors that keep their memory for as long as they keep their form."""

    def __init__(self, on_allocation: Callable[[], None], value: Nested = None) -> None:
        self.value: Nested = None
        self._form: Any = None
        self._on_allocation, self._leaves = on_allocation, list[Tensor]()
        self.assign(value)

    def assign(self, value: Nested) -> None:
        leaves, structure = nested.leaves_and_structure(value)
        if (form := (structure, [(leaf.dtype, leaf.shape) for leaf in leaves])) == self._form:
            nested.copy_leaves(self._leaves, leaves)
        else:
            self._leaves = [leaf.detach().clone(memory_format=torch.contiguous_format) for leaf in leaves]
            self.value, self._form = structure.unflatten(self._leaves), form
            self._on_allocation()


class Stepper:
    """For any env, through its public step, which raises its errors at once. `require_finite_step` is left to do."""

    is_static = False
    reason: str | None = None
    """Why it is not static."""

    def __init__(self, env: Env, latest: Step, on_allocation: Callable[[], None]) -> None:
        """`latest` is the env's latest step. `on_allocation` is called whenever any of its tensors is new."""
        self.env, self.latest, self.on_allocation = env, latest, on_allocation
        self.cut = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
        """``[env]``: the next step ends these episodes as a time limit would, unless they end by themselves."""
        self.actions, self.now, self.outcome = (Buffers(on_allocation, x) for x in (None, seen_in(latest), None))
        """By group; what the agents see; and the rest of the latest step, with what they saw before any restart."""
        self.numbers: list[tuple[int, dict[str, np.ndarray]]] = []
        """For each step at which episodes ended by themselves: how many, and the numbers in their info."""
        self._form: Any = None
        self._targets, self._uncut = list[Tensor](), torch.zeros_like(self.cut)
        _require_finite_obs(latest)

    def step(self, *, cutting: bool) -> None:
        """Unless it is `cutting`, `cut` is all false."""
        step, cut = self.env.step(self.actions.value), self._uncut
        if step.final is not None and len(index := step.done.nonzero()[:, 0]):
            self.numbers.append((len(index), numbers_in(self.env, step, index)))
        if cutting and (cut := self.cut & ~step.done).any():
            step = cut_short(self.env, step, cut)
        self.latest, leaves = step, _leaves_of(step, cut)
        if (form := (len(leaves), [[*frame.reward_terms] for frame in step.frames.values()])) == self._form:
            nested.copy_leaves(self._targets, leaves)
        else:
            self.now.assign(seen_in(step))
            self.outcome.assign(outcome_of(step, cut, {}))
            self._form, self._targets = (
                form,
                _leaves_of(as_step(self.now.value, self.outcome.value), self.outcome.value["cut"]),
            )

    def begin(self) -> None:
        """Some steps are about to be taken."""
        self.numbers = []

    def status(self) -> Nested:
        """Tensors to read once they have been, for `is_sound`."""

    def is_sound(self, status: Any) -> bool:
        """False if one of those steps would have raised an error."""
        return True

    def accept(self, steps: int) -> None:
        """That many steps were sound."""

    def undo(self) -> None:
        """Of a static one: put the env back as it was at `begin`."""


def stepper_for(previous: Stepper, *, static: bool) -> Stepper:
    """For the next steps: a `static` one if that can be had, and the `previous` if it will do."""
    if isinstance(found := previous.env.static_stepper(previous) if static else None, Stepper):
        return found
    stepper = Stepper(previous.env, previous.latest, previous.on_allocation) if previous.is_static else previous
    stepper.reason = found
    return stepper


def seen_in(step: Step) -> Nested:
    frames = {name: dict(zip(_SEEN, _seen(frame), strict=True)) for name, frame in step.frames.items()}
    return {"frames": frames, "state": step.state}


def outcome_of(step: Step, cut: Tensor, numbers: Tensors) -> Nested:
    """`cut` says where it was cut short. `numbers` are of its info, each ``[env]`` or ``[env, agent]``."""
    frames = {
        name: {"reward": f.reward, "terminated": f.terminated, "truncated": f.truncated, "terms": dict(f.reward_terms)}
        for name, f in step.frames.items()
    }
    return {"frames": frames, "done": step.done, "cut": cut, "numbers": numbers, "final": seen_in(step.final or step)}


def as_step(seen: Nested, outcome: Nested = None) -> Step:
    """The inverse of `seen_in` and `outcome_of`. Without an `outcome`, None stands for the rewards and endings."""
    frames = {}
    for name, fields in seen["frames"].items():
        rest: Mapping[str, Any] = outcome["frames"][name] if outcome else {"terms": {}}
        earned: dict[str, Any] = {field: rest.get(field) for field in ("reward", "terminated", "truncated")}
        frames[name] = Frame(**fields, **earned, reward_terms=rest["terms"])
    final = as_step(outcome["final"]) if outcome else None
    return Step(frames, outcome and outcome["done"], state=seen["state"], final=final)


def mean_numbers(outcome: Nested) -> Tensors:
    """Those of its info, each ``[env]``."""
    return {key: value.float().reshape(len(value), -1).mean(1) for key, value in outcome["numbers"].items()}


def numbers_in(env: Env, step: Step, index: Tensor) -> dict[str, np.ndarray]:
    """``success`` and ``info/<key>``, for the envs `index` whose episodes have ended."""
    numbers = env.episode_info(step.info, index) if step.info else {}
    success = {"success": step.info["success"][index].cpu().numpy()} if "success" in step.info else {}
    return success | {f"info/{key}": rows.numpy() for key, rows in numbers.items()}


def require_finite_step(step: Step) -> None:
    """Of what is learned from."""
    for name, frame in step.frames.items():
        require_finite(frame.reward, f"group {name!r}: reward")
    for name, last in (step.final or step).frames.items():
        require_finite(last.obs, f"group {name!r}: the last obs of a truncated life", step[name].truncated)
    _require_finite_obs(step)


def _require_finite_obs(step: Step) -> None:
    for name, frame in step.frames.items():
        require_finite(frame.obs, f"group {name!r}: obs")


def _leaves_of(step: Step, cut: Tensor) -> list[Tensor]:
    """Those of `seen_in` and `outcome_of`, in an order that is quicker to find."""
    final = step.final or step
    parts: list[Nested] = [step.done, cut, step.state, final.state]
    for frame in step.frames.values():
        parts += frame.reward, frame.terminated, frame.truncated, *frame.reward_terms.values()
    for frame in (*step.frames.values(), *final.frames.values()):
        parts += _seen(frame)
    return [leaf for part in parts if part is not None for leaf in nested.tensors(part)]
