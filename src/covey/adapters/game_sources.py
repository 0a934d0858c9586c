"""Several games that step together."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium

from covey.adapters.entries import Entries
from covey.adapters.games import Game, GameStep, TeamGame, layers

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
        space = getattr(games[0].env, "state_space", None)
        if isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1:  # A picture would be drawn each step.
            self.state_space = space

    def reset(self, seeds: Mapping[int, int | None]) -> Iterator[tuple[int, GameStep]]:
        return ((i, self.games[i].reset(seed)) for i, seed in seeds.items())

    def step(self, actions: Sequence[Mapping[Hashable, Any] | None]) -> Iterator[tuple[int, GameStep]]:
        return ((i, self.games[i].step(each)) for i, each in enumerate(actions) if each is not None)

    def getter(self, name: str | Callable[[Any], Any]) -> Getter | None:
        if callable(name):
            return lambda i: name(self.games[i].env)
        return attribute_getter([game.env for game in self.games], name)

    def of_single(self, read: Callable[[Any], T]) -> T:
        return read(self.games[0].env)

    def as_teams(self, entries: Entries) -> Source:
        return GameList([TeamGame(game.env, entries) for game in self.games], self.borrowed)

    def close(self) -> None:
        for game in self.games[self.borrowed :]:
            game.close()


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
