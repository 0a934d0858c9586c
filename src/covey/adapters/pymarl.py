"""PyMARL's `MultiAgentEnv`, the interface of SMAC, SMACv2, PyMARL2 and EPyMARL, as a `Game`."""

import contextlib
import inspect
import random
from collections.abc import Collection, Hashable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from covey.adapters.games import SOLO, Game, GameStep, layers, time_limit
from covey.core.infos import TEAM_RETURN
from covey.util import options

MASK_METHOD = "get_avail_actions"
"""Also the key of the mask in each agent's info."""

_METHODS = ("get_env_info", "get_obs", MASK_METHOD)
_GENERATOR_DEPTH = 6  # attributes and items, from the env to a random generator


def is_pymarl(env: Any) -> bool:
    """Of an env or its class. A Gymnasium or PettingZoo env that has these methods as well stays what it is."""
    is_other = hasattr(env, "unwrapped") and (isinstance(env, type) or hasattr(env, "observation_space"))
    return not is_other and all(callable(getattr(env, name, None)) for name in _METHODS)


class PyMarlGame(Game):
    """Every agent acts until the episode ends. A dead unit's mask leaves it only the no-op."""

    answers = ("state", "render")

    def __init__(self, env: Any) -> None:
        self._name, facts = type(env).__name__, env.get_env_info()
        if np.dtype(facts.get("actions_dtype", int)).kind == "f":
            raise ValueError(f"{self._name} has continuous actions, but PyMARL's interface is for discrete ones")
        count, choices, self.step_limit = (
            options.read(f"{key} in {self._name}.get_env_info()", facts.get(key), int, least=1)
            for key in ("n_agents", "n_actions", "episode_limit")
        )
        self._seen = gym.Box(-np.inf, np.inf, self._shape(facts, "obs_shape"), np.float32)
        super().__init__(env, dict.fromkeys(range(count), (self._seen, gym.Discrete(choices))))
        if facts.get("state_shape"):
            self.state_space = gym.Box(-np.inf, np.inf, (int(np.prod(self._shape(facts, "state_shape"))),), np.float32)
        # A wrapper may take a seed that the env within it does not: EPyMARL's for SMAC raises if it is given one.
        self._core = next(filter(is_pymarl, reversed(layers(env))))
        self._seeds_reset = "seed" in _parameters(env, "reset") and (
            "seed" in _parameters(self._core, "reset") or bool(_parameters(self._core, "seed"))
        )
        self._seeders = [each for each in (env, self._core) if _parameters(each, "seed")]
        self.repeats_seeds = self._seeds_reset or bool(_parameters(self._core, "seed"))
        self._choices, self._steps, self._team_return = choices, 0, 0.0

    def preview(self) -> GameStep:
        """SMAC's first reset starts StarCraft, which fixes its seed. So that waits for the real seed."""
        masks = {agent: {MASK_METHOD: np.ones(self._choices)} for agent in self.agents}
        return GameStep(dict.fromkeys(self.agents, np.zeros(self._seen.shape, np.float32)), masks, self.agents)

    def reset(self, seed: int | None) -> GameStep:
        """What the env's `reset` returns is never read: it may be None, ``(obs, state)`` or ``(obs, info)``."""
        core = self._core
        if getattr(core, "_sc2_proc", None) is not None and getattr(core, "_episode_count", None) == 0:
            # Until an episode has ended, SMAC's reset starts another StarCraft, and adds to its reward's divisor.
            core._episode_count = 1
        if seed is not None and self._seeds_reset:
            self.env.reset(seed=seed)
        else:
            if seed is not None:
                self._seed(seed)
            self.env.reset()
        self._steps, self._team_return = 0, 0.0
        return self._observed({})

    def step(self, actions: Mapping[Hashable, Any]) -> GameStep:
        timeouts = getattr(self._core, "timeouts", None)
        result = self.env.step(np.array([actions[agent] for agent in self.agents], np.int64))
        if not isinstance(result, tuple | list) or len(result) not in (3, 5):
            raise ValueError(
                f"{self._name}.step must return (reward, terminated, info), or (obs, reward, terminated, truncated, "
                "info)"
            )
        reward, ended, cut, info = result[1:] if len(result) == 5 else (*result[:2], False, result[2])
        ended, info = bool(np.all(ended)), info if isinstance(info, Mapping) else {}
        paid = np.asarray(reward, np.float64).ravel().tolist()
        if len(paid) not in (1, len(self.agents)):
            raise ValueError(f"{self._name}.step must give one reward, or one for each agent; got {reward!r}")
        self._steps, self._team_return = self._steps + 1, self._team_return + sum(paid)
        step = self._observed(info)
        step.rewards = {agent: paid[k % len(paid)] for k, agent in enumerate(self.agents)}
        if ended and not self._ran_out(info, timeouts, tells_cuts=len(result) == 5):
            step.acting, step.terminated, step.done = (), self.agents, True
        elif ended or np.all(cut) or self._steps == self.step_limit:
            step.acting, step.truncated, step.done = (), self.agents, True
        return step

    def state(self) -> np.ndarray:
        state = np.ravel(self.env.get_state())
        if state.shape != self.state_space.shape:
            size = self.state_space.shape[0]
            raise ValueError(f"{self._name}.get_state() has {state.size} values, but its state_shape has {size}")
        return state

    def render(self) -> Any:
        """The wrappers of SMACv2 and EPyMARL pass on no `mode`, and EPyMARL's return nothing."""
        own = layers(self.env)
        with contextlib.suppress(NotImplementedError):
            if drawer := [each for each in own if "mode" in _parameters(each, "render")]:
                return drawer[0].render(mode="rgb_array")
            if (image := self.env.render() if hasattr(self.env, "render") else None) is not None:
                return image
            return next((each.render() for each in own if getattr(each, "render_mode", None) == "rgb_array"), None)
        return None

    def close(self) -> None:
        with contextlib.suppress(NotImplementedError):  # as the base class has it
            super().close()

    def _observed(self, info: Mapping[str, Any]) -> GameStep:
        obs, masks = self._by_agent("get_obs"), self._by_agent(MASK_METHOD)
        infos: dict[Hashable, Any] = {agent: {MASK_METHOD: mask} for agent, mask in masks.items()}
        return GameStep(obs, infos | {SOLO: {TEAM_RETURN: self._team_return, **info}}, self.agents)

    def _by_agent(self, method: str) -> dict[Hashable, Any]:
        rows = getattr(self.env, method)()
        if not isinstance(rows, Collection) or isinstance(rows, Mapping) or len(rows) != len(self.agents):
            raise ValueError(f"{self._name}.{method}() must give a list with an entry for each of its agents")
        return dict(enumerate(map(np.asarray, rows)))

    def _ran_out(self, info: Mapping[str, Any], timeouts: Any, *, tells_cuts: bool) -> bool:
        """Whether it was the time limit that ended the episode. `timeouts` is SMAC's count before this step.

        SMAC sets ``info["episode_limit"]`` only with `continuing_episode`, and EPyMARL's three-value wrapper drops
        what its `TimeLimit` says. An env that gives no sign has really ended, as in PyMARL: a matrix game does so at
        its limit.
        """
        if "episode_limit" in info:
            return bool(info["episode_limit"])
        if isinstance(timeouts, int):
            return bool(self._core.timeouts > timeouts)
        if "battle_won" in info:
            return self._steps == self.step_limit and not info["battle_won"]
        return not tells_cuts and self._steps == time_limit(self.env)

    def _seed(self, seed: int) -> None:
        if self.repeats_seeds:
            self._seeders[0].seed(seed)
            return
        # It takes a seed only as it is made, or none. Left alone, copies of it would all draw the same episodes.
        if hasattr(self._core, "_seed") and not callable(self._core._seed):
            self._core._seed = seed
        for index, generator in enumerate(_generators(self.env, _GENERATOR_DEPTH, set())):
            own = int(np.random.SeedSequence([seed, index]).generate_state(1)[0])
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own)

    def _shape(self, facts: Mapping[str, Any], key: str) -> tuple[int, ...]:
        sizes = given if isinstance(given := facts.get(key), tuple | list) else [given]
        return tuple(options.read(f"{key} in {self._name}.get_env_info()", each, int, least=1) for each in sizes)


def _parameters(env: Any, method: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(found).parameters if callable(found := getattr(env, method, None)) else {}


def _generators(thing: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """The random generators that `thing` holds, in a fixed order."""
    if id(thing) in seen or isinstance(thing, type | ModuleType):
        return
    seen.add(id(thing))
    if isinstance(thing, np.random.Generator | np.random.RandomState | random.Random):
        yield thing
    elif depth:
        held = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
        for part in [*(thing if isinstance(thing, list | tuple) else held.values())]:
            yield from _generators(part, depth - 1, seen)
