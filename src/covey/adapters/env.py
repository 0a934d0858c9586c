"""Another library's envs, as one covey `Env`."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from covey.adapters.games import SOLO
from covey.adapters.infos import numbers_in, preserved
from covey.adapters.rack import Description, Recipe, Sheet
from covey.adapters.workers import LocalWorker, Worker
from covey.core import spaces
from covey.core.env import Env
from covey.core.nested import Nested, label
from covey.core.step import Frame, Step, heads_of

_SEED_STRIDE = 1_000_003  # Env 0 gets the seed itself, and nearby seeds share no env's.
_SUCCESS_KEYS = ("is_success", "success")


class AdaptedEnv(Env):
    """``step.info["envs"]`` has what each env itself returned as info."""

    def __init__(
        self,
        recipe: Recipe,
        *,
        num_envs: int,
        seed: int,
        device: torch.device,
        processes: int = 0,
        timeout: float = 300.0,
        auto_reset: bool = True,
        illegal: Literal["raise", "pass"] = "raise",
    ) -> None:
        parts = max(1, min(processes, num_envs))
        self._spans = list(itertools.pairwise(num_envs * i // parts for i in range(parts + 1)))
        self._workers: list[LocalWorker | Worker] = [
            Worker(recipe, stop - start, start, timeout) if processes else LocalWorker(recipe, num_envs)
            for start, stop in self._spans
        ]
        description: Description = self._ask("describe", [()] * parts)[0]
        super().__init__(
            description.groups,
            num_envs=num_envs,
            seed=seed,
            device=device,
            state_space=description.state_space,
            auto_reset=auto_reset,
            illegal=illegal,
        )
        self._mask_sources = description.mask_sources
        self._steps_per_round = description.steps_per_round
        self._restarts_singly = description.restarts_singly
        self._limit = description.step_limit
        self._ids = {id_ for group in self.groups.values() for id_ in group.ids} - {SOLO}  # that may key an info
        for path in dict.fromkeys(path for group in self.groups.values() for path in group.raw.dropped):
            warnings.warn(f"{label('obs', path)} is text, so it is left out of the observation", stacklevel=1)
        self._reseed(seed)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.close()

    def _step_limit(self) -> int | None:
        return self._limit

    def _numbers(self, info: Mapping[str, Any], index: Tensor) -> dict[str, Tensor]:
        episodes = [numbers_in(info["envs"][i], self._ids) for i in index.tolist()]
        return {
            name: torch.from_numpy(np.array([each.get(name, math.nan) for each in episodes], np.float64))
            for name in dict.fromkeys(itertools.chain.from_iterable(episodes))
        }

    def _timed_out(self, frame: Frame, where: Tensor) -> Frame:
        frame = super()._timed_out(frame, where)
        ending = where & (frame.terminated | frame.truncated)  # As an episode ends, a rack shows these as acting.
        return replace(frame, alive=frame.alive | ending, acting=frame.acting | ending)

    def _picture(self, index: int) -> np.ndarray:
        asked = [(index - start if start <= index < stop else None,) for start, stop in self._spans]
        image = next((each for each in self._ask("render", asked) if each is not None), None)
        if not isinstance(image, np.ndarray) or image.ndim != 3:
            raise ValueError("this env's render() gives no image: make it with render_mode='rgb_array'")
        return image.astype(np.uint8)

    def _advance(self, actions: Mapping[str, Nested]) -> tuple[Step, bool]:
        leaves = {
            name: [part.cpu().numpy() for part in spaces.split(group.action_space, actions[name], "action")]
            for name, group in self.groups.items()
        }
        shares = [({name: [part[a:b] for part in parts] for name, parts in leaves.items()},) for a, b in self._spans]
        sheets = self._ask("step", shares)
        return self._join(sheets, stepped=True), any(sheet.done.any() for sheet in sheets)

    def _restart(self, where: Tensor, *, asked: bool) -> Step:
        chosen = where.tolist()
        seeds = [({i - a: self._seeds.pop(i, None) for i in range(a, b) if chosen[i]},) for a, b in self._spans]
        return self._join(self._ask("reset", seeds), stepped=False)

    def _restarted(self, step: Step, where: Tensor, done: Tensor, final: Step | None) -> Step:
        infos = step.info["envs"]
        for i in where.nonzero().flatten().tolist():
            infos[i] = preserved(infos[i])
        return super()._restarted(step, where, done, final)

    def _merge(self, where: Tensor, new: Tensor, old: Tensor) -> Tensor:
        return new  # A rack keeps the other envs' rows as they were.

    def _look(self) -> Step:
        return self._restart(torch.zeros(self.num_envs, dtype=torch.bool), asked=True)

    def _reseed(self, seed: int) -> None:
        self._seeds = {i: (seed + (self._offset + i) * _SEED_STRIDE) % 2**32 for i in range(self.num_envs)}

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if not self._workers:
            raise ValueError("this env is closed")
        try:
            for worker, each in zip(self._workers, arguments, strict=True):
                worker.send(method, *each)
            return [worker.receive() for worker in self._workers]
        except BaseException:
            if isinstance(self._workers[0], Worker):  # Some may still owe an answer, so none can be asked again.
                self.close()
            raise

    def _join(self, sheets: Sequence[Sheet], *, stepped: bool) -> Step:
        def tensor(parts: Sequence[Any]) -> Any:
            if parts[0] is None:
                return None
            return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts)).to(self.device)

        frames = {}
        for name, group in self.groups.items():
            fields = {key: [sheet.frames[name][key] for sheet in sheets] for key in sheets[0].frames[name]}
            obs, masks = ([tensor(parts) for parts in zip(*fields.pop(key), strict=True)] for key in ("obs", "mask"))
            frames[name] = Frame(
                obs=spaces.assemble(group.observation_space, lambda *_, obs=obs: obs.pop(0)),
                mask=heads_of(group).join_masks(masks),
                **{key: tensor(parts) for key, parts in fields.items()},
            )
        done = tensor([sheet.done for sheet in sheets])
        infos = [info for sheet in sheets for info in sheet.infos]
        info: dict[str, Any] = {"envs": infos}
        if stepped and any(sheet.done.any() for sheet in sheets):
            success = [_success(each) if ended else None for each, ended in zip(infos, done.tolist(), strict=True)]
            if any(flag is not None for flag in success):
                info["success"] = torch.tensor([bool(flag) for flag in success], device=self.device)
        return Step(frames, done, state=tensor([sheet.state for sheet in sheets]), info=info)


def _success(info: Any) -> bool | None:
    flags = [info[key] for key in _SUCCESS_KEYS if key in info] if isinstance(info, Mapping) else []
    return bool(np.all(flags[0])) if flags else None
