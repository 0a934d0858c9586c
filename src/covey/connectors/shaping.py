"""Help for a task whose own reward is too rare to learn from."""

import torch
from gymnasium.spaces import Box

from covey.connectors.base import Connector, Experience, Flow
from covey.connectors.routes import ROUTES
from covey.core.spaces import Space
from covey.util import options

_NEAR, _CLOSEST = 0.04, 0.01  # m


class RewardApproach(Connector):
    """Adds `weight` to the rewards that are learned from, for each unit by which an observed offset shrinks.

    `entries` are that offset's places in the observation. The bonus needs the next step, so the last step of each
    batch and of each life gets none. Logged and evaluated returns stay as the env gives them.
    """

    def __init__(self, entries: tuple[int, ...], weight: float = 1.0) -> None:
        super().__init__()
        self._entries = list(options.read("entries", entries, tuple[int, ...], least=0))
        self._weight: float = options.read("weight", weight, float)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        if not isinstance(space, Box) or len(space.shape) != 1 or max(self._entries, default=2**63) >= space.shape[0]:
            raise ValueError(f"RewardApproach needs a flat Box with the entries {self._entries}, got {space}")
        return space

    def to_policy(self, flow: Flow) -> None:
        flow.extras[f"length of {self._entries}"] = flow.obs[..., self._entries].float().norm(dim=-1)

    def to_learner(self, batch: Experience) -> None:
        length = batch.extras[f"length of {self._entries}"]
        fall = (length[:-1] - length[1:]).where(batch.acting[:-1] & batch.acting[1:] & ~batch.ended[:-1], 0.0)
        batch.reward = batch.reward + self._weight * torch.cat([fall, torch.zeros_like(length[:1])])


class RewardRoute(Connector):
    """Potential-based shaping for a preset: each agent earns the metres by which its route to its goal shortens.

    Args:
        route: Its name in `routes.py`.
        own: The weight that is left to the scenario's own reward.
        team: The share of an agent's earnings that is the team's mean.
        precision: m; the weight of the distance's logarithm, which makes the last centimetres count.
        arrival: What each earns if the episode ends with all on their goals.
    """

    def __init__(
        self, route: str, own: float = 0.0, team: float = 0.0, precision: float = 0.1, arrival: float = 1.0
    ) -> None:
        super().__init__()
        if route not in ROUTES:
            raise options.unknown("route", route, ROUTES)
        self._route = ROUTES[route]
        self._own, self._team, self._precision, self._arrival = own, team, precision, arrival

    def to_policy(self, flow: Flow) -> None:
        flow.extras["obs for the route"] = flow.obs

    def to_learner(self, batch: Experience) -> None:
        distance = self._route(batch.extras["obs for the route"]).expand_as(batch.reward)
        cost = distance + self._precision * (distance + _CLOSEST).log()
        fall = torch.cat([(cost[:-1] - cost[1:]).where(~batch.ended[:-1], 0.0), torch.zeros_like(cost[:1])])
        arrived = batch.ended & (distance < _NEAR).all(-1, keepdim=True)
        shared = fall.lerp(fall.mean(-1, keepdim=True), self._team)
        batch.reward = self._own * batch.reward + shared + self._arrival * arrived


SHAPING = (RewardApproach.__name__, RewardRoute.__name__)
"""The stock connectors that change only what is learned from, and have no state."""
