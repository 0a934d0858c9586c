"""The environment contract: input checks, the one auto-reset rule, partial resets and snapshots."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from covey.core.actions import ActionRules
from covey.core.infos import numbers_among
from covey.core.picture import Picture, View
from covey.core.sides import Sides
from covey.core.spaces import Space
from covey.core.step import EnvRef, Frame, Group, Step, seeing
from covey.util import nested, options
from covey.util.nested import Nested, Tensors
from covey.util.resources import keep_freed_memory
from covey.util.torch_mode import standard_mode

Phase: TypeAlias = tuple[Any, str, str | None]
"""A part of a step: an object, its method, and what to call it; or None if the method's first argument names a hook."""

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}  # `index_copy` lacks these


class EnvInternals:
    """What the rest of covey asks of an env, with the answers of a plain one. None of it is promised to users."""

    dt: float | None
    groups: dict[str, Group]
    num_envs: int
    steps_per_round = 1
    """How many steps give every agent a turn. It does not depend on the seed."""
    mask_sources: Mapping[str, str] = {}
    """For each group whose masks were found in another library's env, where."""
    index_offset = 0
    """Env i plays the episodes of env ``index_offset + i`` of a larger batch, from the next ``reset(seed=...)`` on."""
    camera: Callable[..., np.ndarray] | None = None
    """What `Env.render` calls, with the env, the index and the keywords."""

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name[0] == "_" or name not in vars(EnvInternals)]

    def step_limit(self) -> int | None:
        """The most steps that an episode can have, if that is known."""
        return None

    def episode_info(self, info: Mapping[str, Any], index: Tensor) -> dict[str, Tensor]:
        """The numbers in a step's `info`, for the envs `index` whose episodes ended: each float64 ``[len(index)]``.

        They are on the CPU, and NaN where an episode lacks one. Nested keys are joined by slashes, and a number that
        several agents give is their mean.
        """
        return {}

    def step_numbers(self, info: Mapping[str, Any]) -> dict[str, Tensor]:
        """The numbers in a step's `info`, for every env: each is ``[env]`` or ``[env, agent]``.

        The agents are one group's, or those of all the groups in their order.
        """
        sizes = [group.size for group in self.groups.values()]
        return numbers_among(info, self.num_envs, (*sizes, sum(sizes)))

    def labels(self) -> dict[str, dict[str, Any]]:
        """By group, the names and units of the entries of its observations and actions that are known."""
        return {}

    def export_metadata(self) -> dict[str, Any]:
        """What a run keeps of its env for an exported policy."""
        return {"dt": self.dt, "labels": self.labels()}

    def timed_phases(self) -> list[Phase]:
        """The parts of `Env.step` that are worth timing."""
        return [(self, "_read_actions", "checking actions"), (self, "_restarted", "restarting envs")]

    def compiled_parts(self) -> dict[str, str | None]:
        """For each stage of a scenario's step and restart: None if it is compiled, or else why it is not."""
        return {}

    def prefer_eager(self) -> None:
        """Before its first step: do not compile it, unless it was made with ``compile=True``."""

    def static_stepper(self, previous: Any) -> Any:
        """A `Stepper` whose step can be recorded, which may be the `previous`; or else why there is none."""
        return "another library's env steps in Python"

    def picture(self, index: int) -> Picture | np.ndarray:
        """What that env looks like: a description, or a finished image."""
        raise ValueError("this env cannot be drawn")

    def heuristic(self) -> Callable[[], Mapping[str, Nested]]:
        """A function that gives the actions of the env's own hand-written policy."""
        raise ValueError("only a scenario can have a heuristic")

    def set_options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Change some of its scenario's options, with their checks, or else none. Returns what they were."""
        raise ValueError("only a covey scenario has options that a curriculum can set")


class Env(EnvInternals, ABC):
    """A batch of environments, stepped together. `covey.make` builds one.

    A `Step` that was handed out is never overwritten, and the caller's actions are never changed.
    """

    has_snapshots: ClassVar[bool] = False
    """Whether it can `snapshot` and `restore`. Another library's env cannot."""
    dt: float | None = None
    """s: how long a step lasts, if that is known."""
    differentiable: bool = False
    """Whether gradients flow from its rewards and observations to its actions and state."""
    sides: Sides | None = None
    """Which groups, or single agents, are together: a tuple of names for each side. None if the env does not say."""

    def __init__(
        self,
        groups: Mapping[str, Group],
        *,
        num_envs: int,
        seed: int,
        device: torch.device,
        state_space: Space | None = None,
        auto_reset: bool = True,
        illegal: Literal["raise", "pass"] = "raise",
    ) -> None:
        keep_freed_memory()
        self.groups = dict(groups)
        """Each `Group` of agents, by its name."""
        self.num_envs = num_envs
        """The size of the batch."""
        self.device = device
        """Where its tensors live."""
        self.state_space = state_space
        self.auto_reset: bool = options.read("auto_reset", auto_reset, bool)
        self.illegal_actions = 0
        """How many illegal actions ``illegal="pass"`` has let through."""
        self._restarts_singly = True  # whether some envs can restart in mid-episode, while the others go on
        self._refuse_illegal = options.read("illegal", illegal, Literal["raise", "pass"]) == "raise"
        self._rules = {name: ActionRules(group, device) for name, group in self.groups.items()}
        self._seed = seed
        self._samples = 0  # calls of sample_actions so far
        self._last: Step | None = None
        self._source: EnvRef | None = None  # Only a scenario's steps lead back to it.

    @standard_mode()
    def reset(self, where: Any = None, *, seed: int | None = None) -> Step:
        """Start a new episode in every env, or in those `where` (bool ``[env]``) is true.

        Returns the full batch, with zero rewards. With `seed`, every env starts over as if just made with it.
        """
        if where is None:
            if seed is not None:
                self._seed, self._samples = options.read_seed(seed), 0
                self._reseed(self._seed)
            everywhere = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
            return self._hand_out(replace(self._restart(everywhere, asked=True), first=everywhere))
        if seed is not None:
            raise ValueError("reset takes where or seed, not both: a seed restarts every env")
        where = self._read_where(where)
        if self._last is None and where.all():
            return self.reset()
        step = self.observe()
        if where.any():
            step = self._restarted(step, where, step.done & ~where, None)
            step = step if self.auto_reset else _hold_finished(step, step.done)
        return self._hand_out(step)

    @standard_mode()
    def step(self, actions: Mapping[str, Nested]) -> Step:
        """Apply each group's actions, ``[env, agent, ...]``. A lone group's may be given bare, unless they are a dict.

        With `auto_reset`, a finished env restarts within the same step, and `Step.final` keeps its last
        frames. Without it, the env stays `done`, with no agent alive and no rewards, until it is reset.
        """
        return self._hand_out(self._step(actions, self._current("step")))

    @standard_mode()
    def observe(self) -> Step:
        """The envs as they are now, with zero rewards. Call it after editing a world by hand."""
        last = self._current("observe")
        step = replace(self._look(), first=last.first)
        return self._hand_out(step if self.auto_reset else _hold_finished(step, last.done))

    @standard_mode()
    def sample_actions(self) -> dict[str, Nested]:
        """Uniformly random legal actions for every group, from the env's own seeded stream."""
        last = self._current("sample_actions")
        self._samples += 1
        return {
            name: rules.sample(last[name], (self._seed, self._samples, i))
            for i, (name, rules) in enumerate(self._rules.items())
        }

    @standard_mode()
    def snapshot(self) -> Tensors:
        """A copy of everything that decides what happens next, as named tensors."""
        saved = nested.flatten(self._saved(self._current("snapshot")))
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in saved.items()}

    @standard_mode()
    def restore(self, snapshot: Mapping[str, Tensor]) -> Step:
        """Go back to a `snapshot` of this env, or of one made alike. Returns its step, with zero rewards."""
        if not isinstance(snapshot, Mapping):
            raise ValueError(f"restore needs what snapshot() returned, got a {type(snapshot).__name__}")
        try:
            saved = nested.unflatten(snapshot, like=self._saved(self._last or self._look()))
        except ValueError as error:
            raise ValueError(f"this snapshot is not from an env like this one: {error}") from None
        self._load(saved["inner"])
        self._seed, self._samples, self.illegal_actions = saved["counters"].tolist()
        frames = {name: Frame.start(**saved["frames"][name]) for name in self.groups}
        return self._hand_out(Step(frames, saved["waiting"], state=saved["state"], first=saved["first"]))

    @standard_mode()
    def render(
        self,
        index: int | Sequence[int] = 0,
        *,
        size: int = 512,
        view: tuple[float, float] | View | None = None,
        follow: str | None = None,
        trail: int = 0,
    ) -> np.ndarray:
        """A picture of one env, or a grid of several: uint8 ``[row, column, 3]``. It needs no display.

        Args:
            index: Which env, or envs.
            size: Pixels along the longer side of each env's picture.
            view: m: ``(low, high)``, or that for x and for y. By default the scenario's, or else all the bodies.
            follow: The name of a body to keep in the middle, such as ``"agents_0"``.
            trail: Moving bodies leave a trail over this many of the latest calls.
        """
        self._current("render")
        if self.camera is None:
            raise ValueError("only an env from covey.make can be drawn")
        return self.camera(self, index, size=size, view=view, follow=follow, trail=trail)

    def detach(self) -> None:
        """Cut the gradients: what follows will not depend on anything before, as far as autograd knows."""

    def close(self) -> None:
        """Release what the env holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _advance(self, actions: Mapping[str, Nested]) -> tuple[Step, bool]:
        """Take one step with checked actions, restarting nothing. Also say whether any env is done."""

    @abstractmethod
    def _restart(self, where: Tensor, *, asked: bool) -> Step:
        """Start the next episode in the envs `where`, because they finished or the user `asked`.

        The full-batch step that comes back need be valid only there.
        """

    @abstractmethod
    def _look(self) -> Step:
        """Observe every env without changing it."""

    @abstractmethod
    def _reseed(self, seed: int) -> None:
        """Make the next episodes the first ones of `seed`."""

    def _step(self, actions: Any, last: Step) -> Step:
        checked, illegal = self._read_actions(actions, last)
        step, some_done = self._advance(checked)
        self.illegal_actions += illegal
        if not self.auto_reset:
            return _hold_finished(step, last.done)
        return self._restarted(step, step.done, step.done, step) if some_done else step

    def _timed_out(self, frame: Frame, where: Tensor) -> Frame:
        """`frame`, had the time limit come at its step in the envs `where` (bool ``[env, 1]``)."""
        return replace(frame, truncated=frame.truncated | (where & frame.alive & ~frame.terminated))

    def _locate(self, step: Step) -> None:
        """Give the frames of `step`, which is the latest, and of all later ones their `position`."""
        raise NotImplementedError

    def _state(self) -> Nested:
        """The tensors that `_load` needs to bring the envs back to this moment."""
        raise ValueError("another library's env keeps its state to itself, so it has no snapshots")

    def _load(self, state: Nested) -> None:
        raise NotImplementedError

    def _merge(self, index: Tensor, new: Tensor, old: Tensor) -> Tensor:
        """`new` in the envs `index`, and `old` in the others. `torch.where` is several times slower on short axes."""
        if signed := _SIGNED.get(old.dtype):
            return self._merge(index, new.view(signed), old.view(signed)).view(old.dtype)
        return old.index_copy(0, index, new.index_select(0, index))

    def _hand_out(self, step: Step) -> Step:
        """Make it the latest step."""
        self._last, step.source = step, self._source
        return step

    def _current(self, caller: str) -> Step:
        if self._last is None:
            raise ValueError(f"call env.reset() for the whole batch before env.{caller}()")
        return self._last

    def _read_where(self, where: Any) -> Tensor:
        expected = f"where must be a bool tensor of shape [{self.num_envs}]"
        try:
            flags = torch.as_tensor(where, device=self.device)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"{expected}, got a {type(where).__name__}") from None
        if flags.dtype != torch.bool or flags.shape != (self.num_envs,):
            raise ValueError(f"{expected}, got {flags.dtype} {list(flags.shape)}")
        return flags.clone(memory_format=torch.contiguous_format)

    def _by_group(self, actions: Any) -> Mapping[str, Nested]:
        if type(actions) is not dict and (type(actions) is Tensor or not isinstance(actions, Mapping)):
            if len(self.groups) > 1:
                found = type(actions).__name__
                raise ValueError(f"actions must be a dict with keys {list(self.groups)}, got a {found}")
            return dict.fromkeys(self.groups, actions)
        for name in actions:
            if name not in self.groups:
                raise options.unknown("group", name, self.groups)
        return actions

    def _read_actions(self, actions: Any, last: Step) -> tuple[dict[str, Nested], int]:
        actions, checked, illegal = self._by_group(actions), {}, 0
        for name, rules in self._rules.items():
            if name not in actions:
                raise ValueError(f"actions must have an entry for group {name!r}, got only {list(actions)}")
            frame = last.frames[name]
            values = rules.read(actions[name], frame.acting, detach=not self.differentiable)
            if frame.mask is not None:
                illegal += rules.count_illegal(values, frame.acting, frame.mask, refuse=self._refuse_illegal)
            checked[name] = rules.heads.join(values)
        return checked, illegal

    def _restarted(self, step: Step, where: Tensor, done: Tensor, final: Step | None) -> Step:
        """`step`, with what the agents see replaced by the start of a new episode in the envs `where`."""
        fresh, index = self._restart(where, asked=final is None), where.nonzero()[:, 0]

        def merge(old: Nested, new: Nested) -> Nested:
            return nested.apply(partial(self._merge, index), new, old)

        frames = {}
        for name, old in step.frames.items():
            new = fresh.frames[name]
            alive = merge(old.alive, new.alive)
            no_turns = old.acting is old.alive and new.acting is new.alive
            acting = alive if no_turns else merge(old.acting, new.acting)
            obs, mask, position = merge(old.obs, new.obs), merge(old.mask, new.mask), merge(old.position, new.position)
            frames[name] = seeing(old, obs, mask, alive, acting, position)
        first = where if step.first is None else where | step.first
        return Step(frames, done, state=merge(step.state, fresh.state), info=step.info, final=final, first=first)

    def _saved(self, step: Step) -> dict[str, Any]:
        # The step is saved, not observed again: torch may round differently in a batch of another size.
        return {
            "inner": self._state(),
            "counters": torch.tensor([self._seed, self._samples, self.illegal_actions]),
            "frames": {
                name: {"obs": frame.obs, "mask": frame.mask, "alive": frame.alive, "acting": frame.acting}
                for name, frame in step.items()
            },
            "state": step.state,
            "first": torch.zeros_like(step.done) if step.first is None else step.first,
            "waiting": step.done & (not self.auto_reset),
        }


def can_cut_short(env: Env) -> bool:
    """Whether `cut_short` can restart some of its envs in mid-episode."""
    return env.auto_reset and env._restarts_singly


@standard_mode()
def cut_short(env: Env, step: Step, where: Tensor) -> Step:
    """`step`, which `env.step` has just returned, had a time limit ended the episodes `where` (bool ``[env]``).

    Those envs restart. Rewards and info stay as they are, so none of these episodes counts as a success.
    """
    if not can_cut_short(env):
        raise ValueError("only an env that resets itself, and can restart its envs singly, can be cut short")
    if step is not env._last:
        raise ValueError("only the env's latest step can be cut short")
    where = env._read_where(where)
    if not where.any():
        return step
    if (where & step.done).any():
        raise ValueError("an episode that has ended cannot be cut short")

    def ended(step: Step) -> Step:
        frames = {name: env._timed_out(frame, where[:, None]) for name, frame in step.items()}
        return replace(step, frames=frames, done=step.done | where)

    cut = ended(step)
    return env._hand_out(env._restarted(cut, where, cut.done, cut if step.final is None else ended(step.final)))


@contextlib.contextmanager
def passing_illegal(env: Env) -> Iterator[None]:
    """While it lasts, `env` counts illegal actions and passes them on."""
    before, env._refuse_illegal = env._refuse_illegal, False
    try:
        yield
    finally:
        env._refuse_illegal = before


def scenario_of(step: Step, wanted_by: str) -> Env:
    """The env whose latest step this is. It has more to tell than the step holds: positions, and a heuristic."""
    env: Env | None = step.source() if step.source else None
    if env is None or env._last is not step:
        raise ValueError(
            f"{wanted_by} needs a covey scenario. If this env is one, keep it in a variable, and use its latest Step, "
            "such as env.observe() gives"
        )
    return env


def locate(step: Step) -> None:
    """Give its frames their `position`, unless they have it. Keeping positions costs time, so no env does unasked."""
    if any(frame.position is None for frame in step.frames.values()):
        scenario_of(step, "link_range")._locate(step)


def _hold_finished(step: Step, finished: Tensor) -> Step:
    """Without auto-reset, silence the envs that `finished` earlier, and keep them `done`."""
    done = step.done | finished
    if not done.any():
        return step
    ran, runs = ~finished[:, None], ~done[:, None]
    frames = {
        name: replace(
            frame,
            alive=frame.alive & runs,
            acting=frame.acting & runs,
            reward=frame.reward.where(ran, 0.0),
            terminated=frame.terminated & ran,
            truncated=frame.truncated & ran,
            reward_terms={term: value.where(ran, 0.0) for term, value in frame.reward_terms.items()},
        )
        for name, frame in step.items()
    }
    return replace(step, frames=frames, done=done)
