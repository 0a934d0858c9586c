"""Heterogeneous-agent PPO."""

import collections
import random
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from covey.algos.base import Networks, Phase, Terms
from covey.algos.policy_gradient import MAPPO, PG
from covey.data.batch import Batch
from covey.util.options import PairingError, inherit


@dataclass(frozen=True, kw_only=True)
class HAPPO(MAPPO):
    """Heterogeneous-agent PPO (Kuba et al. 2022): a side's agents have their own weights, and update in turn.

    Each takes account of how those before it have changed. The order is drawn anew for each rollout.
    """

    name: ClassVar[str] = "happo"
    joint: ClassVar[bool] = True
    sequential: ClassVar[bool] = True

    share_weights: bool = inherit(PG, "share_weights", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_weights:
            raise PairingError(
                "happo updates one agent at a time, which needs share_weights=False. Otherwise use mappo"
            )

    def phases(self, nets: Networks) -> dict[str, Phase]:
        """What agents have in common all the same, such as the layers that communicate, is trained after them."""
        used = [actor.parameters_of(agent) for actor in nets.actors for agent in range(actor.copies)]
        users = collections.Counter(weight for weights in used for weight in weights)
        order = random.Random(int(nets.generator.initial_seed())).sample(
            range(len(used)), len(used)
        )  # It is new each time.
        phases = {f"actor_{i}": Phase(self.loss, [weight for weight in used[i] if users[weight] == 1]) for i in order}
        if common := [weight for weight, count in users.items() if count > 1 and weight.requires_grad]:
            phases["common"] = Phase(self.loss, common)
        return phases | {"critic": Phase(self.critic_loss, [nets.critic])}

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        """Every agent's. A phase trains one agent's weights, and so descends only that agent's."""
        return PG.loss(self, nets, batch)

    def advantage(self, nets: Networks, batch: Batch, log_ratio: Tensor) -> Tensor:
        """Times the probability ratios of the agent's teammates, which are 1 for those that have yet to update."""
        own = log_ratio.detach()
        weighted: Tensor = batch.advantage * (own @ nets.teams @ nets.teams.T - own).exp()
        return weighted
