"""One env of any library, behind one small interface: dicts keyed by the library's own agent ids."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar, Final, Literal

from gymnasium.vector import VectorEnv

from covey.adapters.entries import Entries
from covey.adapters.foreign_spaces import kind_of
from covey.adapters.infos import preserved

SOLO = "agent"
MAPPINGS: Final = (dict, Mapping)
"""For `isinstance` once per agent and step: it knows a dict several times sooner than it knows a Mapping."""
_INNER = ("aec_env", "parallel_env", "par_env", "gym_env", "venv", "_env")  # what a wrapper wraps, if not its env


@dataclass(slots=True)
class GameStep:
    """One env after a reset or a step. An agent missing from a dict has nothing new there."""

    obs: Mapping[Hashable, Any]
    infos: Mapping[Hashable, Any]
    acting: Collection[Hashable]
    rewards: Mapping[Hashable, float] = field(default_factory=dict)
    terminated: Collection[Hashable] = ()
    truncated: Collection[Hashable] = ()
    done: bool = False


class Game(ABC):
    answers: ClassVar[tuple[str, ...]] = ()
    """Its own methods that stand in for the env's of the same name."""
    state_space: Any = None
    step_limit: int | None = None
    """These two are set if the env does not give them in Gymnasium's or PettingZoo's way."""
    repeats_seeds = True
    """Whether its library expects a seed that is given again to give the same episode."""

    def __init__(self, env: Any, agents: Mapping[Hashable, tuple[Any, Any]]) -> None:
        self.env = env
        self.agents = agents
        """Every agent that may ever take part, with its observation space and action space."""

    @abstractmethod
    def reset(self, seed: int | None) -> GameStep: ...

    @abstractmethod
    def step(self, actions: Mapping[Hashable, Any]) -> GameStep:
        """`actions` has an entry for each agent that is acting."""

    def preview(self) -> GameStep:
        """An episode's start, in which to find the masks and the kinds of values. A `reset` follows it."""
        return self.reset(0)

    def steps_per_round(self, first: GameStep) -> int:
        """How many steps give every agent a turn. `first` is what `reset` has just returned."""
        return 1

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class SoloGame(Game):
    """Gymnasium, or old `gym` with its four-value step."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, {SOLO: (env.observation_space, env.action_space)})

    def reset(self, seed: int | None) -> GameStep:
        obs, info = _reset(self.env, seed, self.agents[SOLO][0])
        return GameStep({SOLO: obs}, {SOLO: info}, (SOLO,))

    def step(self, actions: Mapping[Hashable, Any]) -> GameStep:
        obs, reward, terminated, truncated, info = _five(self.env.step(actions[SOLO]), self.env)
        if truncated is None:
            truncated = terminated and (info or {}).get("TimeLimit.truncated", False)
            terminated = terminated and not truncated
        return solo_step(obs, reward, terminated, truncated, info)


class TeamGame(Game):
    """One Gymnasium or old `gym` env whose spaces, observations and actions have an entry for each agent.

    A single reward is the team's: every agent earns it, also one that has left.
    """

    def __init__(self, env: Any, entries: Entries) -> None:
        super().__init__(env, entries.agents)
        self.entries = entries
        self.rewards_each = False
        """Whether a step has given a reward for each agent."""
        self._actions: dict[Hashable, Any] = {}  # The env wants one from an agent that has left, too.

    def reset(self, seed: int | None) -> GameStep:
        return self.started(*_reset(self.env, seed, self.env.observation_space))

    def step(self, actions: Mapping[Hashable, Any]) -> GameStep:
        self._actions |= actions
        return self.stepped(actions, *_five(self.env.step(self.entries.join(self._actions)), self.env))

    def started(self, obs: Any, info: Any) -> GameStep:
        """From what the env's `reset` gives."""
        return GameStep(self._observations(obs), self._infos(info), list(self.agents))

    def stepped(self, acted: Collection[Hashable], obs: Any, rewards: Any, ends: Any, cuts: Any, info: Any) -> GameStep:
        """From what its `step` gives."""
        self.rewards_each = self.entries.by_agent(rewards) is not None
        if cuts is None and isinstance(info, MAPPINGS) and info.get("TimeLimit.truncated"):
            ends, cuts = False, True
        terminated, truncated = (_raised(self._shared(flags)) for flags in (ends, cuts))
        acting = [agent for agent in acted if agent not in terminated and agent not in truncated]
        obs, infos = self._observations(obs), self._infos(info)
        return GameStep(obs, infos, acting, self._shared(rewards), terminated, truncated, done=not acting)

    def _shared(self, value: Any) -> dict[Hashable, Any]:
        return self.entries.by_agent(value) or dict.fromkeys(self.agents, value)

    def _observations(self, obs: Any) -> dict[Hashable, Any]:
        if (each := self.entries.by_agent(obs)) is None:
            name = type(self.env).__name__
            raise ValueError(f"{name} must give an observation for each of its {len(self.agents)} agents")
        return each

    def _infos(self, info: Any) -> dict[Hashable, Any]:
        """An agent's is under its id, or else has its share of each entry. The env's own is kept whole, beside them."""
        if not isinstance(info, MAPPINGS):
            return self.entries.by_agent(info) or {}
        split = {key: self._shared(value) for key, value in info.items()}
        shares = {agent: {key: each[agent] for key, each in split.items()} for agent in self.agents}
        return {SOLO: info} | {k: info[k] if isinstance(info.get(k), MAPPINGS) else own for k, own in shares.items()}


class SimultaneousGame(Game):
    """A PettingZoo parallel env, or an RLlib `MultiAgentEnv`, in which whoever gets an observation acts."""

    def __init__(self, env: Any) -> None:
        self._pettingzoo = callable(getattr(env, "observation_space", None))
        ids = _agent_ids(env) or list(_reset(env, None, None)[0])
        super().__init__(env, {i: (_space_for(env, "observation", i), _space_for(env, "action", i)) for i in ids})

    def reset(self, seed: int | None) -> GameStep:
        obs, infos = _reset(self.env, seed, None)
        return GameStep(obs, infos, self._acting(obs))

    def step(self, actions: Mapping[Hashable, Any]) -> GameStep:
        obs, rewards, terminations, truncations, infos = _five(self.env.step(dict(actions)), self.env)
        terminated, truncated = _raised(terminations), _raised(truncations or {})
        if "__all__" in terminated or "__all__" in truncated:
            rest = set(self.agents) - terminated - truncated
            (terminated if "__all__" in terminated else truncated).update(rest)
            return GameStep(obs, infos, (), rewards, terminated, truncated, done=True)
        acting = [i for i in self._acting(obs) if i not in terminated and i not in truncated]
        if self._pettingzoo:
            terminated.update(i for i in actions if i not in acting and i not in truncated)  # Gone without a flag.
        return GameStep(obs, infos, acting, rewards, terminated, truncated, done=self._pettingzoo and not acting)

    def steps_per_round(self, first: GameStep) -> int:
        if self._pettingzoo:
            return 1
        listed = getattr(self.env, "agents", None)
        present = len(listed) if isinstance(listed, Collection) else 0
        return max(1, (present or len(self.agents)) // max(1, len(first.acting)))

    def _acting(self, obs: Mapping[Hashable, Any]) -> list[Hashable]:
        return list(self.env.agents if self._pettingzoo else obs)


class TurnGame(Game):
    """A PettingZoo agent-environment-cycle env.

    It pays through `rewards`; or if those have always been 0, through the sums that ``last()`` gives.
    """

    counts: Literal["rewards", "last"] | None = None
    """Which of those to go by, if the user has said. Otherwise they must agree."""

    def __init__(self, env: Any) -> None:
        ids = env.possible_agents
        super().__init__(env, {i: (_space_for(env, "observation", i), _space_for(env, "action", i)) for i in ids})
        self._uses_rewards = False
        self._paid = self._summed = 0.0  # to all agents in this episode, in those two ways

    def reset(self, seed: int | None) -> GameStep:
        self.env.reset(seed=seed)
        self._paid = self._summed = 0.0
        return self._settle({})

    def step(self, actions: Mapping[Hashable, Any]) -> GameStep:
        env, agent = self.env, self.env.agent_selection
        before = self._sums() | {agent: 0}  # It has been told its own.
        env.step(actions[agent])
        rewards, gains = preserved(dict(env.rewards)), {i: x - before.get(i, 0) for i, x in self._sums().items()}
        self._uses_rewards = self._uses_rewards or any(map(bool, rewards.values()))
        by_rewards = self._uses_rewards and self.counts != "last"
        step = self._settle(rewards if by_rewards else dict.fromkeys(rewards, 0.0) | gains)
        self._paid, self._summed = self._paid + sum(step.rewards.values()), self._summed + sum(gains.values())
        agree = not step.done or not self._summed or math.isclose(self._paid, self._summed, rel_tol=1e-3, abs_tol=1e-3)
        if not agree and self.counts is None:
            raise ValueError(
                f"the rewards of {type(layers(env)[-1]).__name__} do not add up to what its last() gives. Clear them "
                "and call _accumulate_rewards in every step; or say which count, with the env's option "
                "turn_rewards='last' or turn_rewards='rewards'"
            )
        return step

    def steps_per_round(self, first: GameStep) -> int:
        return len(self.agents)

    def _sums(self) -> dict[Hashable, float]:
        sums: dict[Hashable, float] = preserved(dict(getattr(self.env, "_cumulative_rewards", {})))
        return sums

    def _settle(self, rewards: Mapping[Hashable, float]) -> GameStep:
        env = self.env
        obs, infos = {i: preserved(env.observe(i)) for i in env.agents}, preserved(dict(env.infos))
        terminated, truncated = _raised(env.terminations), _raised(env.truncations)
        for _ in range(len(obs)):  # PettingZoo wants an empty last move from each agent that has ended.
            if not env.agents or env.agent_selection not in terminated | truncated:
                break
            env.step(None)
        done = not set(env.agents) - terminated - truncated
        return GameStep(obs, infos, () if done else (env.agent_selection,), rewards, terminated, truncated, done)


def solo_step(obs: Any, reward: float, terminated: bool, truncated: bool, info: Any) -> GameStep:
    if terminated or truncated:
        return GameStep({SOLO: obs}, {SOLO: info}, (), {SOLO: reward}, (SOLO,) if terminated else (), (SOLO,), True)
    return GameStep({SOLO: obs}, {SOLO: info}, (SOLO,), {SOLO: reward})


def looks_like_env(thing: Any) -> bool:
    return not isinstance(thing, type) and all(callable(getattr(thing, name, None)) for name in ("reset", "step"))


def layers(env: Any) -> list[Any]:
    """`env`, and everything under its wrappers."""
    found = [env]
    while True:
        attributes = getattr(found[-1], "__dict__", {})
        if (inner := attributes.get("env")) is None:
            inner = next(filter(looks_like_env, map(attributes.get, _INNER)), getattr(found[-1], "unwrapped", env))
        if inner is None or any(inner is layer for layer in found):
            return found
        found.append(inner)


def time_limit(env: Any) -> int | None:
    """The most steps that Gymnasium's `TimeLimit` wrappers, and the env's spec, allow an episode."""
    if isinstance(env, VectorEnv) and isinstance(own := getattr(env, "max_episode_steps", None), int) and own > 0:
        return own  # With no single envs, it counts its own steps, and its spec may be out of date.
    limits = [getattr(layer, "_max_episode_steps", None) for layer in layers(env) if "TimeLimit" in kind_of(layer)]
    limits.append(getattr(getattr(env, "spec", None), "max_episode_steps", None))
    return min((int(limit) for limit in limits if isinstance(limit, Integral) and int(limit) > 0), default=None)


def _reset(env: Any, seed: int | None, space: Any) -> tuple[Any, Any]:
    if seed is None:
        result = env.reset()
    elif _takes_seed(env):
        result = env.reset(seed=seed)
    else:
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        result = env.reset()
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], MAPPINGS)
    if paired and kind_of(space) & {"Tuple", "list"} and len(space) == 2 and "Dict" in kind_of(space[1]):
        paired = set(result[1]) != set(space[1].spaces)  # Otherwise it is old gym's bare observation.
    return result if paired else (result, {})


def _takes_seed(env: Any) -> bool:
    """Wrappers pass keywords on, so the first layer that names its parameters decides."""
    for layer in filter(looks_like_env, layers(env)):
        parameters = inspect.signature(layer.reset).parameters
        if "seed" in parameters or not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return "seed" in parameters
    return True


def _five(result: Any, env: Any) -> Any:
    """A step's five values. With the old four, `truncated` is None."""
    count = len(result) if isinstance(result, (tuple, list)) else 0
    if count == 5:
        return result
    if count == 4:
        return result[0], result[1], result[2], None, result[3]
    raise ValueError(f"{type(env).__name__}.step must return (obs, reward, terminated, truncated, info)")


def _raised(flags: Mapping[Hashable, bool]) -> set[Hashable]:
    return {agent for agent, flag in flags.items() if flag}


def _agent_ids(env: Any) -> list[Hashable]:
    for name in ("possible_agents", "observation_spaces", "get_agent_ids", "_agent_ids", "agents"):
        ids = getattr(env, name, None)
        if ids := ids() if callable(ids) else ids:
            return sorted(ids, key=lambda i: (len(str(i)), str(i))) if isinstance(ids, set) else list(ids)
    return []


def _space_for(env: Any, kind: str, agent: Hashable) -> Any:
    space = getattr(env, f"{kind}_space", None)
    if callable(space):
        return space(agent)
    if callable(get := getattr(env, f"get_{kind}_space", None)) and inspect.signature(get).parameters:
        own = get(agent)
        if own is not None and own is not space:  # RLlib's default may give the table of all the agents.
            return own
    for table in (getattr(env, f"{kind}_spaces", None), getattr(space, "spaces", space)):
        if isinstance(table, Mapping) and agent in table:
            return table[agent]
    if space is None:
        raise ValueError(f"{type(env).__name__} has no {kind} space for agent {agent!r}")
    return space
