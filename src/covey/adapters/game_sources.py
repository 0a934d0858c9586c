"""Several games that step together."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium

from covey.adapters.entries import Entries
from covey.adapters.foreign_spaces import kind_of
from covey.adapters.games import Game, GameStep, SimultaneousGame, SoloGame, TeamGame, TurnGame, layers, looks_like_env
from covey.adapters.pymarl import PyMarlGame, is_pymarl

T = TypeVar("T")
Getter = Callable[[int], Any]
"""Reads something from the env of that index."""


class Source(ABC):
    size: int
    agents: Mapping[Hashable, tuple[Any, Any]]
    games: Sequence[Game] = ()
    """Empty for a vector env, which keeps its single envs to itself."""
    state_space: Any = None
    entries: Entries | None = None
    """For a team within a Gymnasium env."""
    restarts_singly = True
    """Whether some envs can restart on request, while the others go on."""

    @abstractmethod
    def reset(self, seeds: Mapping[int, int | None]) -> Iterator[tuple[int, GameStep]]:
        """Restart the envs whose indices are the keys. Read each step before the next: envs may share arrays."""

    @abstractmethod
    def step(self, actions: Sequence[Mapping[Hashable, Any] | None]) -> Iterator[tuple[int, GameStep]]:
        """Likewise, step every env whose actions are not None."""

    @abstractmethod
    def getter(self, name: str | Callable[[Any], Any]) -> Getter | None:
        """For an attribute, a method that needs no argument, or a function of the env. None if there is none."""

    @abstractmethod
    def of_single(self, read: Callable[[Any], T]) -> T:
        """What `read` makes of one of its envs, which has been reset."""

    @abstractmethod
    def as_teams(self, entries: Entries) -> "Source":
        """The same envs, with an agent for each of the `entries` in place of the one."""

    def preview(self) -> GameStep:
        """The first env's, as in `Game.preview`."""
        return dict(self.reset(dict.fromkeys(range(self.size), 0)))[0]

    def find(self, read: Callable[[Any], T | None]) -> T | None:
        """As `of_single`; but a vector env, with its own wrappers, is read first."""
        return self.of_single(read)

    def close(self) -> None:  # noqa: B027 (a vector env is the user's to close)
        """Close the envs that it made."""


class GameList(Source):
    def __init__(self, games: Sequence[Game], borrowed: int = 0) -> None:
        """The first `borrowed` games are the user's to close."""
        self.games, self.borrowed = games, borrowed
        self.size, self.agents = len(games), games[0].agents
        self.entries = games[0].entries if isinstance(games[0], TeamGame) else None
        space = games[0].state_space or getattr(games[0].env, "state_space", None)
        if isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1:  # A picture would be drawn each step.
            self.state_space = space

    def reset(self, seeds: Mapping[int, int | None]) -> Iterator[tuple[int, GameStep]]:
        return ((i, self.games[i].reset(seed)) for i, seed in seeds.items())

    def preview(self) -> GameStep:
        first, *_ = (game.preview() for game in self.games)
        return first

    def step(self, actions: Sequence[Mapping[Hashable, Any] | None]) -> Iterator[tuple[int, GameStep]]:
        return ((i, self.games[i].step(each)) for i, each in enumerate(actions) if each is not None)

    def getter(self, name: str | Callable[[Any], Any]) -> Getter | None:
        if callable(name):
            return lambda i: name(self.games[i].env)
        if name in self.games[0].answers:
            return lambda i: getattr(self.games[i], name)()
        return attribute_getter([game.env for game in self.games], name)

    def of_single(self, read: Callable[[Any], T]) -> T:
        return read(self.games[0].env)

    def as_teams(self, entries: Entries) -> Source:
        return GameList([TeamGame(game.env, entries) for game in self.games], self.borrowed)

    def close(self) -> None:
        for game in self.games[self.borrowed :]:
            game.close()


def as_game(env: Any) -> Game:
    if not looks_like_env(env):
        raise ValueError(f"expected an env with reset and step methods, got {env!r}")
    if is_pymarl(env):
        return PyMarlGame(env)
    if hasattr(env, "agent_iter") and hasattr(env, "observe"):
        return TurnGame(env)
    # A single-agent env may well have an attribute called `agents`.
    declares_agents = any(hasattr(env, name) for name in ("possible_agents", "observation_spaces", "get_agent_ids"))
    if all(isinstance(getattr(env, name, None), list | tuple) for name in ("observation_space", "action_space")):
        if (entries := Entries.of(env.observation_space, env.action_space)) is None:
            raise ValueError(f"{type(env).__name__} must have as many observation spaces as action spaces")
        return TeamGame(env, entries)
    if declares_agents or "MultiAgentEnv" in kind_of(env) or hasattr(env, "_agent_ids"):
        return SimultaneousGame(env)
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise ValueError(f"{type(env).__name__} has no {name}")
    return SoloGame(env)


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has such an attribute."""
    return next((layer for layer in layers(env) if getattr(layer, name, None) is not None), None)


def attribute_getter(envs: Sequence[Any], name: str) -> Getter | None:
    owners = [owner_of(env, name) for env in envs]
    if owners[0] is None:
        return None
    if not callable(found := getattr(owners[0], name)):
        return lambda i: getattr(owners[i], name)
    return None if arguments_needed(found) else lambda i: getattr(owners[i], name)()


def arguments_needed(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
