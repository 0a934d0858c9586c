"""Named players, and the env that they meet in: what `tournament` and `cross_play` share."""

import warnings
from collections.abc import Container, Mapping
from contextlib import AbstractContextManager
from typing import Any

from covey.api import envs, opponents
from covey.api.evaluation import usual_num_envs
from covey.api.players import resolve
from covey.core.env import Env
from covey.core.sides import Sides, read_sides
from covey.policy.facade import Policy, mapping_of
from covey.policy.module import PolicyModule
from covey.policy.specs import RANDOM
from covey.training import evaluation
from covey.training.matches import Entrant
from covey.training.reward_probe import Agent
from covey.training.rival_sides import declared_sides


class Roster:
    def __init__(self, players: Any) -> None:
        if not isinstance(players, Mapping) or len(players) < 2 or not all(isinstance(name, str) for name in players):
            raise ValueError(f"players must map at least two names to players, got {players!r}")
        self.players: dict[str, Any] = opponents.all_loaded(players)
        self.trained = {name: player for name, player in self.players.items() if isinstance(player, Policy)}
        self.first = next(iter(self.trained.values()), None)
        """Its run gives the env and the sides, unless the user does."""

    def arena(
        self, env: Any, env_args: Mapping[str, Any] | None, num_envs: int | None, episodes: int, seed: int
    ) -> AbstractContextManager[Env]:
        """For playing that many `episodes` at a time."""
        _, env = resolve(self.first or RANDOM, env, env_args)
        devices = {player.device for player in self.trained.values()} | ({env.target.device} if env.is_ready else set())
        if len(devices) > 1:
            raise ValueError(f"the players and the env must be on one device, but are on {sorted(map(str, devices))}")
        usual, device = usual_num_envs(episodes), next(iter(devices), None)
        return envs.opened(env, num_envs=num_envs, usual_num_envs=usual, seed=seed, device=device)

    def sides(self, env: Env, given: Any) -> Sides | None:
        """None if nothing declares them."""
        if given is not None:
            return read_sides(given, env.groups)
        return declared_sides(mapping_of(self.first).config, env) if self.first else env.sides

    def entrants(self, env: Env, role: str, but: Container[Agent] = ()) -> dict[str, Entrant]:
        """`role` is what each must be able to do, in words."""
        return {name: entrant_for(name, player, env, role, but) for name, player in self.players.items()}


def entrant_for(name: str, player: Any, env: Env, role: str, but: Container[Agent]) -> Entrant:
    try:
        if isinstance(player, Policy):
            evaluation.require_sound(mapping_of(player))
        entrant = opponents.entrant(player, env, but)
    except ValueError as error:
        raise ValueError(f"the player {name!r} cannot {role}: {error}") from None
    for group, players in entrant.items():
        if any(isinstance(each, PolicyModule) and not each.spec.learns for each in players):
            warnings.warn(f"{name!r} did not learn to play {group!r}, so its frozen opponent does that", stacklevel=1)
    return entrant
