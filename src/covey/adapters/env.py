"""Another library's envs, as one covey `Env`."""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.adapters.game_batch import GameBatch, GameBatchSpec, StepArrays
from covey.adapters.games import MAPPINGS, SOLO
from covey.adapters.infos import numbers_by_agent, numbers_in
from covey.adapters.workers import RemoteGameBatch
from covey.core import spaces
from covey.core.env import Env
from covey.core.step import Frame, Step, heads_of
from covey.util import seeds
from covey.util.nested import Nested, label

_SUCCESS_KEYS = ("is_success", "success", "battle_won")


class UnfitEnvError(ValueError):
    """Results on this env would be wrong. `covey.check` counts it as a problem."""


class AdaptedEnv(Env):
    """``step.info["envs"]`` has what each env itself returned as info."""

    def __init__(
        self, spec: GameBatchSpec, *, num_envs: int, processes: int, timeout: float, checked: bool, **keywords: Any
    ) -> None:
        """The other `keywords` are `Env`'s.

        Unless it is `checked`, an objection to the envs is only a warning: a saved run has already played them.
        """
        self._batch: GameBatch | RemoteGameBatch | None = (
            RemoteGameBatch(spec, num_envs, processes, timeout) if processes else GameBatch(spec, num_envs)
        )
        description = self._batch.describe()
        for objection in dict.fromkeys(description.objections):
            if checked:
                self._batch.close()
                raise UnfitEnvError(objection)
            warnings.warn(f"this run goes on as it began, but a new one would be refused: {objection}", stacklevel=1)
        super().__init__(description.groups, num_envs=num_envs, state_space=description.state_space, **keywords)
        device = self.device
        self._tensor: Callable[[np.ndarray], Tensor] = (
            torch.from_numpy if device.type == "cpu" else lambda array: torch.from_numpy(array).to(device)
        )
        self.mask_sources = description.mask_sources
        self.steps_per_round = description.steps_per_round
        self.repeats_seeds = description.repeats_seeds
        self._restarts_singly = description.restarts_singly
        self._limit = description.step_limit
        self._ids = {id_ for group in self.groups.values() for id_ in group.ids} - {SOLO}  # that may key an info
        for path in dict.fromkeys(path for group in self.groups.values() for path in group.raw.dropped):
            warnings.warn(f"{label('obs', path)} is text, so it is left out of the observation", stacklevel=1)
        self._reseed(self._seed)

    def close(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.close()

    def step_limit(self) -> int | None:
        return self._limit

    def episode_info(self, info: Mapping[str, Any], index: Tensor) -> dict[str, Tensor]:
        episodes = [numbers_in(info["envs"][i], self._ids) for i in index.tolist()]
        return {
            name: torch.from_numpy(np.array([each.get(name, math.nan) for each in episodes], np.float64))
            for name in dict.fromkeys(itertools.chain.from_iterable(episodes))
        }

    def step_numbers(self, info: Mapping[str, Any]) -> dict[str, Tensor]:
        ids = [id_ if id_ in self._ids else object() for group in self.groups.values() for id_ in group.ids]
        return {name: self._tensor(table) for name, table in numbers_by_agent(info["envs"], ids).items()}

    def _timed_out(self, frame: Frame, where: Tensor) -> Frame:
        frame = super()._timed_out(frame, where)
        ending = where & (frame.terminated | frame.truncated)  # As an episode ends, the batch shows these as acting.
        return replace(frame, alive=frame.alive | ending, acting=frame.acting | ending)

    def picture(self, index: int) -> np.ndarray:
        image = self._open_batch().render(index)
        if not isinstance(image, np.ndarray) or image.ndim != 3:
            raise ValueError("this env's render() gives no image: make it with render_mode='rgb_array'")
        return image.astype(np.uint8)

    def _advance(self, actions: Mapping[str, Nested]) -> tuple[Step, bool]:
        leaves = {
            name: [*map(_array, spaces.split(group.action_space, actions[name], "action"))]
            for name, group in self.groups.items()
        }
        arrays = self._open_batch().step(leaves)
        step = self._step_of(arrays)
        if some_done := any(arrays.done):
            success = [_success(info) if arrays.done[i] else None for i, info in enumerate(arrays.infos)]
            if success.count(None) < len(success):
                step.info = {**step.info, "success": self._tensor(np.array([bool(flag) for flag in success]))}
        return step, some_done

    def _restart(self, where: Tensor, *, asked: bool) -> Step:
        due = {i: self._seeds.pop(i, None) for i in itertools.compress(itertools.count(), where.tolist())}
        return self._step_of(self._open_batch().reset(due))

    def _merge(self, index: Tensor, new: Tensor, old: Tensor) -> Tensor:
        return new  # The batch keeps the other envs' rows as they were.

    def _look(self) -> Step:
        return self._restart(torch.zeros(self.num_envs, dtype=torch.bool), asked=True)

    def _reseed(self, seed: int) -> None:
        self._seeds = {i: seeds.of_env(seed, self.index_offset + i) for i in range(self.num_envs)}

    def _open_batch(self) -> GameBatch | RemoteGameBatch:
        if self._batch is None:
            raise ValueError("this env is closed")
        return self._batch

    def _step_of(self, arrays: StepArrays) -> Step:
        tensor, frames = self._tensor, {}
        for name, group in self.groups.items():
            obs, masks, alive, acting, reward, terminated, truncated = arrays.frames[name]
            present, masks = tensor(alive), masks if name in self.mask_sources else []
            frames[name] = Frame(
                obs=spaces.nest(group.observation_space, [*map(tensor, obs)]),
                mask=heads_of(group).join_masks([m if m is None else tensor(m) for m in masks]) if masks else None,
                alive=present,
                acting=present if acting.tobytes() == alive.tobytes() else tensor(acting),  # `is` says that none waits.
                reward=tensor(reward),
                terminated=tensor(terminated),
                truncated=tensor(truncated),
            )
        state = None if arrays.state is None else tensor(arrays.state)
        return Step(frames, tensor(np.array(arrays.done, bool)), state=state, info={"envs": arrays.infos})


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)  # To force takes four more operators.


def _success(info: Any) -> bool | None:
    flags = [info[key] for key in _SUCCESS_KEYS if key in info] if isinstance(info, MAPPINGS) else []
    return bool(np.all(flags[0])) if flags else None
