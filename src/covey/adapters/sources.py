"""Several games that step together: a list of envs, or a Gymnasium vector env."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from covey.adapters.games import SOLO, Game, Moment, layers, solo_moment, time_limit

T = TypeVar("T")
Getter = Callable[[int], Any]
"""Reads something from the env of that index."""


class Source(ABC):
    size: int
    agents: Mapping[Hashable, tuple[Any, Any]]
    state_space: Any = None
    restarts_singly = True
    """Whether some envs can restart on request, while the others go on."""

    @abstractmethod
    def reset(self, seeds: Mapping[int, int | None]) -> dict[int, Moment]:
        """Restart the envs whose indices are the keys."""

    @abstractmethod
    def step(self, actions: Sequence[Mapping[Hashable, Any] | None]) -> dict[int, Moment]:
        """Step every env whose actions are not None."""

    @abstractmethod
    def getter(self, name: str | Callable[[Any], Any]) -> Getter | None:
        """For an attribute, a method that needs no argument, or a function of the env. None if there is none."""

    @abstractmethod
    def time_limit(self) -> int | None:
        """The first env's own, in steps, if it is known."""

    def steps_per_round(self, first: Moment) -> int:
        """How many steps give every agent a turn. `first` is what the first env's reset has just returned."""
        return 1

    @abstractmethod
    def close(self) -> None: ...


class GameList(Source):
    def __init__(self, games: Sequence[Game], borrowed: int = 0) -> None:
        """The first `borrowed` games are the user's to close."""
        self._games, self._borrowed = games, borrowed
        self.size, self.agents = len(games), games[0].agents
        space = getattr(games[0].env, "state_space", None)
        if isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1:  # A picture would be drawn each step.
            self.state_space = space

    def reset(self, seeds: Mapping[int, int | None]) -> dict[int, Moment]:
        return {i: self._games[i].reset(seed) for i, seed in seeds.items()}

    def step(self, actions: Sequence[Mapping[Hashable, Any] | None]) -> dict[int, Moment]:
        return {i: self._games[i].step(each) for i, each in enumerate(actions) if each is not None}

    def getter(self, name: str | Callable[[Any], Any]) -> Getter | None:
        if callable(name):
            return lambda i: name(self._games[i].env)
        owners = [_owner(game.env, name) for game in self._games]
        if owners[0] is None:
            return None
        if not callable(found := getattr(owners[0], name)):
            return lambda i: getattr(owners[i], name)
        return (lambda i: getattr(owners[i], name)()) if _needs_no_argument(found) else None

    def time_limit(self) -> int | None:
        return time_limit(self._games[0].env)

    def steps_per_round(self, first: Moment) -> int:
        return self._games[0].steps_per_round(first)

    def close(self) -> None:
        for game in self._games[self._borrowed :]:
            game.close()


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
        self._begun: dict[int, Moment] = {}  # by the env itself, and not yet handed on
        self._called: dict[str, Sequence[Any]] = {}  # since the last reset or step

    def reset(self, seeds: Mapping[int, int | None]) -> dict[int, Moment]:
        if all(seed is None and i in self._begun for i, seed in seeds.items()):
            return {i: self._begun.pop(i) for i in seeds}
        listed: Any = [seeds.get(i) for i in range(self.size)]
        if len(seeds) == self.size:
            obs, infos = self._env.reset(seed=listed if isinstance(self._env.unwrapped, AsyncVectorEnv) else listed[0])
        elif self.restarts_singly:
            obs, infos = self._env.reset(seed=listed, options={"reset_mask": np.isin(range(self.size), list(seeds))})
        else:
            raise ValueError(f"{self._env} cannot restart some of its envs: build it with AutoresetMode.DISABLED")
        self._begun, self._called = {}, {}
        rows = list(iterate(self._env.observation_space, obs))
        return {i: _start(rows[i], _info_of(infos, i)) for i in seeds}

    def step(self, actions: Sequence[Mapping[Hashable, Any] | None]) -> dict[int, Moment]:
        if None in actions:
            raise ValueError("a vector env steps all of its envs together, so it needs auto_reset=True")
        space = self._env.single_action_space
        chosen = [each[SOLO] if each else self._filler for each in actions]
        empty: Any = create_empty_array(space, self.size)
        batch = concatenate(space, chosen, empty)
        obs, rewards, terminated, truncated, infos = self._env.step(batch)
        self._called, moments = {}, {}
        for i, row in enumerate(iterate(self._env.observation_space, obs)):
            info = _info_of(infos, i)
            if (terminated[i] or truncated[i]) and self.mode is AutoresetMode.SAME_STEP:
                self._begun[i] = _start(row, info)
                row, info = info.pop("final_obs"), info.pop("final_info", {})
            elif (terminated[i] or truncated[i]) and not self.restarts_singly:
                self._begun[i] = Moment({}, {}, ())
            moments[i] = solo_moment(row, rewards[i], terminated[i], truncated[i], info)
        return moments

    def getter(self, name: str | Callable[[Any], Any]) -> Getter | None:
        if callable(name):
            raise ValueError("a mask function needs the single envs: pass a function that makes one, not a vector env")
        if not self._has(name):
            return None
        if self.mode is AutoresetMode.SAME_STEP:
            raise ValueError(
                f"in same-step mode, an env restarts before its last {name} can be read. "
                "Build it in another mode, or pass a function that makes one env"
            )
        return functools.partial(self._call, name)

    def time_limit(self) -> int | None:
        def limit(env: Any) -> int | None:
            # A vector env with no single envs counts its own steps, and its spec may be out of date.
            own = getattr(env, "max_episode_steps", None) if isinstance(env, VectorEnv) else None
            return own if isinstance(own, int) and own > 0 else time_limit(env)

        return self._of_single(limit)

    def offers_masks(self) -> bool:
        """Whether the envs have a method or attribute of one of the usual names."""
        return self._has("action_masks") or self._has("action_mask")

    def close(self) -> None:
        """It is the user's to close."""

    def _has(self, name: str) -> bool:
        return self._of_single(lambda env: _offers(env, name))

    def _of_single(self, read: Callable[[Any], T]) -> T:
        # Asking an asynchronous env for what it lacks would end its workers, so look at a fresh single env.
        inner = self._env.unwrapped
        if singles := getattr(inner, "envs", None):
            return read(singles[0])
        if makers := getattr(inner, "env_fns", None):
            with makers[0]() as single:
                single.reset()
                return read(single)
        return read(inner)

    def _call(self, name: str, index: int) -> Any:
        if name not in self._called:
            inner: Any = self._env.unwrapped
            found = inner.call(name) if hasattr(inner, "call") else getattr(inner, name)
            self._called[name] = found() if callable(found) else found
        return self._called[name][index]


def _start(obs: Any, info: Any) -> Moment:
    return Moment({SOLO: obs}, {SOLO: info}, (SOLO,))


def _info_of(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One env's share. Batched infos hold zeros for the envs that gave no value, and flag those that did."""
    return {
        key: _info_of(value, index) if isinstance(value, Mapping) else value[index]
        for key, value in infos.items()
        if not (key.startswith("_") and key[1:] in infos) and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }


def _owner(env: Any, name: str) -> Any:
    return next((layer for layer in layers(env) if getattr(layer, name, None) is not None), None)


def _offers(env: Any, name: str) -> bool:
    owner = _owner(env, name)
    return owner is not None and (not callable(found := getattr(owner, name)) or _needs_no_argument(found))


def _needs_no_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True
