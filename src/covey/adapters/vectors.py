"""The vector envs of Gymnasium and of Stable-Baselines3, which restart their envs by themselves."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from covey.adapters.entries import Entries
from covey.adapters.foreign_spaces import kind_of
from covey.adapters.game_sources import GameList, Getter, Source, as_game, attribute_getter
from covey.adapters.games import SOLO, GameStep, TeamGame, solo_step
from covey.adapters.infos import preserved

T = TypeVar("T")
_MASK_NAMES = ("action_masks", "action_mask")


def is_vector(env: Any) -> bool:
    return isinstance(env, VectorEnv) or "VecEnv" in kind_of(env)


def source_for(env: Any, _envs: range) -> Source:
    """Single envs serve better than a vector env does, since nothing restarts behind our back."""
    if type(env) is SyncVectorEnv or type(env).__name__ == "DummyVecEnv":
        return GameList([as_game(single) for single in env.envs], borrowed=env.num_envs)
    source = Vector(env if isinstance(env, VectorEnv) else FromStableBaselines(env))
    if type(env) is AsyncVectorEnv and source.mode is AutoresetMode.SAME_STEP and any(map(source.has, _MASK_NAMES)):
        return GameList([as_game(make()) for make in env.env_fns])  # Only so can the last mask be read in time.
    return source


class Vector(Source):
    """A vector env in any of Gymnasium's three auto-reset modes.

    In next-step mode the env spends a step on restarting. Unless it can restart some envs on request, that
    step shows up as one before the agent joins: so nothing is learned from it.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._env = env
        self.size = env.num_envs
        self.agents = {SOLO: (env.single_observation_space, env.single_action_space)}
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.restarts_singly = self.mode is AutoresetMode.DISABLED or (
            # Without shared memory, Gymnasium's workers restart a second time after a request.
            isinstance(env, AsyncVectorEnv) and env.shared_memory
        )
        self._filler = next(iter(iterate(env.action_space, create_empty_array(env.single_action_space, 1))))
        self._team: TeamGame | None = None
        self._begun: dict[int, GameStep] = {}  # by the env itself, and not yet handed on
        self._cut: set[int] = set()  # those of them that were truncated
        self._called: dict[str, Sequence[Any]] = {}  # since the last reset or step

    def reset(self, seeds: Mapping[int, int | None]) -> Iterator[tuple[int, GameStep]]:
        if all(seed is None and i in self._begun for i, seed in seeds.items()):
            return ((i, self._begun.pop(i)) for i in seeds)
        listed: Any = [seeds.get(i) for i in range(self.size)]
        if len(seeds) == self.size:
            obs, infos = self._env.reset(seed=listed if isinstance(self._env.unwrapped, AsyncVectorEnv) else listed[0])
        elif self.restarts_singly:
            obs, infos = self._env.reset(seed=listed, options={"reset_mask": np.isin(range(self.size), list(seeds))})
        else:
            raise ValueError(f"{self._env} cannot restart some of its envs: build it with AutoresetMode.DISABLED")
        self._begun, self._called = {}, {}
        rows = list(iterate(self._env.observation_space, obs))
        return ((i, self._start(rows[i], _info_of(infos, i))) for i in seeds)

    def step(self, actions: Sequence[Mapping[Hashable, Any] | None]) -> Iterator[tuple[int, GameStep]]:
        if None in actions:
            raise ValueError("a vector env steps all of its envs together, so it needs auto_reset=True")
        space = self._env.single_action_space
        chosen = [self._joined(each) if each else self._filler for each in actions]
        empty: Any = create_empty_array(space, self.size)
        obs, rewards, terminated, truncated, infos = self._env.step(concatenate(space, chosen, empty))
        self._called, self._cut = {}, set(np.flatnonzero(np.greater(truncated, terminated)).tolist())
        for i, row in enumerate(iterate(self._env.observation_space, obs)):
            info = _info_of(infos, i)
            if (terminated[i] or truncated[i]) and self.mode is AutoresetMode.SAME_STEP:
                self._begun[i] = self._start(row, info)
                row, info = info.pop("final_obs"), info.pop("final_info", {})
            elif (terminated[i] or truncated[i]) and not self.restarts_singly:
                self._begun[i] = GameStep({}, {}, ())
            outcome = row, rewards[i], terminated[i], truncated[i], info
            yield i, solo_step(*outcome) if self._team is None else self._team.stepped(self.agents, *outcome)

    def as_teams(self, entries: Entries) -> Source:
        self._team, self.entries, self.agents = TeamGame(self._env, entries), entries, entries.agents
        return self

    def find(self, read: Callable[[Any], T | None]) -> T | None:
        if isinstance(self._env, FromStableBaselines) and not self._env.envs:
            return read(self._env) or read(self._env.attributes())
        return read(self._env) or self.of_single(read)

    def getter(self, name: str | Callable[[Any], Any]) -> Getter | None:
        if callable(name):
            raise ValueError("a mask function needs the single envs: pass a function that makes one, not a vector env")
        return functools.partial(self._call, name) if self.has(name) else None

    def of_single(self, read: Callable[[Any], T]) -> T:
        # Asking an asynchronous env for what it lacks would end its workers, so look at a fresh single env.
        inner = self._env.unwrapped
        if singles := getattr(inner, "envs", None):
            return read(singles[0])
        if makers := getattr(inner, "env_fns", None):
            with makers[0]() as single:
                single.reset()
                return read(single)
        return read(inner)

    def _joined(self, actions: Mapping[Hashable, Any]) -> Any:
        return actions[SOLO] if self.entries is None else self.entries.join(actions)

    def _start(self, obs: Any, info: Any) -> GameStep:
        obs = preserved(obs)
        return GameStep({SOLO: obs}, {SOLO: info}, (SOLO,)) if self._team is None else self._team.started(obs, info)

    def has(self, name: str) -> bool:
        if isinstance(self._env, FromStableBaselines) and not self._env.envs:
            return self._env.has(name)
        return self.of_single(lambda env: attribute_getter([env], name) is not None)

    def _call(self, name: str, index: int) -> Any:
        if index in self._begun and self.mode is AutoresetMode.SAME_STEP and name != "render":
            if index in self._cut:
                warnings.warn(
                    f"this vector env restarts an env before its last {name} can be read, so the value at a time limit "
                    "counts every action as legal. To avoid that, pass a function that makes one env",
                    stacklevel=1,
                )
            return None
        if name not in self._called:
            inner: Any = self._env.unwrapped
            found = inner.call(name) if hasattr(inner, "call") else getattr(inner, name)
            self._called[name] = found() if callable(found) else found
        return self._called[name][index]


class FromStableBaselines(VectorEnv[Any, Any, Any]):
    """A `VecEnv`, as a Gymnasium vector env in same-step mode."""

    def __init__(self, env: Any) -> None:
        self._env, self.num_envs = env, env.num_envs
        self.envs = getattr(env.unwrapped, "envs", None)
        """The single envs, if they are in this process."""
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.observation_space = batch_space(env.observation_space, env.num_envs)
        self.action_space = batch_space(env.action_space, env.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if seed is not None:
            self._env.seed(seed)
        return self._env.reset(), self._env.unwrapped.reset_infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        obs, rewards, done, infos = self._env.step(actions)
        truncated = done & np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        infos, first = [dict(info) for info in infos], self._env.unwrapped.reset_infos
        for i in np.flatnonzero(done):
            infos[i] = {**first[i], "final_obs": infos[i].pop("terminal_observation"), "final_info": infos[i]}
        return obs, rewards, done & ~truncated, truncated, infos

    def has(self, name: str) -> bool:
        """In a subprocess, a method cannot be told from an attribute without risk, and SB3's masks are a method."""
        return name != "action_mask" and bool(self._env.has_attr(name))

    def attributes(self) -> SimpleNamespace:
        """Of an env in a subprocess, the attributes that say whether it is a team, or keeps running statistics."""
        names = ("n_agents", "num_agents", "obs_rms", "return_rms", "_update_running_mean")
        return SimpleNamespace(**{name: self._env.get_attr(name, 0)[0] for name in names if self.has(name)})

    def call(self, name: str) -> Any:
        is_method = not self.envs or callable(self._env.get_attr(name, 0)[0])
        return self._env.env_method(name) if is_method else self._env.get_attr(name)

    def __repr__(self) -> str:
        return type(self._env).__name__


def _info_of(infos: Mapping[str, Any] | Sequence[Mapping[str, Any]], index: int) -> dict[str, Any]:
    """One env's share. Batched infos hold zeros for the envs that gave no value, and flag those that did."""
    if not isinstance(infos, Mapping):
        return dict(infos[index])
    return {
        key: _info_of(value, index) if isinstance(value, Mapping) else value[index]
        for key, value in infos.items()
        if not (key.startswith("_") and key[1:] in infos) and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }
