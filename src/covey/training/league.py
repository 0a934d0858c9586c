"""The snapshots of a policy that plays itself, with their ratings."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from covey.parallel import process_group
from covey.policy.mapping import PolicyMapping
from covey.training import ratings
from covey.training.matches import Tally
from covey.util import nested, seeds
from covey.util.nested import Tensors

_RIVALS = 6  # for each new snapshot
MOST_KEPT = 32
_LEAST_PRIORITY = 0.01  # so that no snapshot is forgotten


class League:
    """Member 0 is a random player, whose rating is 0. The others are numbered as they join."""

    def __init__(self, match: Callable[[PolicyMapping, Tensors | None, int], Tally], seed: int) -> None:
        """`match` plays the policy against some weights, or at random, from a seed. Only the first worker calls it."""
        self._match, self._seed = match, seed
        self.snapshots: dict[int, Tensors] = {}
        """The weights of the members that are still played against."""
        self._wins, self._draws = np.zeros((1, 1)), np.zeros((1, 1))  # [member, opponent]
        self._threat = np.zeros(1)  # [member]: its score against the latest snapshot that it has met
        self._best = 0

    def priorities(self) -> dict[int, float]:
        """For each snapshot, in proportion to its chance of being played (Vinyals et al. 2019)."""
        return {member: self._priority(member) for member in sorted(self.snapshots)}

    def admit(self, mapping: PolicyMapping) -> tuple[float, float, bool]:
        """Take a snapshot, and play it against some others. Returns its rating, the best's, and whether it is that."""
        new, rivals = len(self._threat), self._rivals()
        self._wins, self._draws = np.pad(self._wins, (0, 1)), np.pad(self._draws, (0, 1))
        self._threat = np.append(self._threat, 0.5)

        def play() -> list[Tally]:
            seed = seeds.derived(self._seed, "rating", new << 8)  # A match varies its lowest bits.
            return [self._match(mapping, self.snapshots.get(rival), seed) for rival in rivals]

        for rival, tally in zip(rivals, process_group.current().lead(play), strict=True):
            self._wins[new, rival], self._wins[rival, new] = tally.wins, tally.losses
            self._draws[new, rival] = self._draws[rival, new] = tally.draws
            self._threat[rival] = 1 - tally.score
        elo = process_group.current().lead(lambda: ratings.elo(self._wins, self._draws))
        if self._best == 0 or elo[new] >= elo[self._best]:
            self._best = new
        self.snapshots[new] = nested.apply(torch.clone, mapping.weights())
        if len(self.snapshots) > MOST_KEPT:
            spare = {member: each for member, each in self.priorities().items() if member not in (new, self._best)}
            del self.snapshots[min(spare, key=spare.__getitem__)]
        return float(elo[new] - elo[0]), float(elo[self._best] - elo[0]), self._best == new

    def state(self) -> Tensors:
        record = {"wins": self._wins, "draws": self._draws, "threat": self._threat, "best": self._best}
        return nested.flatten({"snapshots": self.snapshots, **nested.apply(torch.tensor, record)})

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self._wins, self._draws, self._threat = (saved[name].numpy().copy() for name in ("wins", "draws", "threat"))
        self._best, kept = int(saved["best"]), nested.under("snapshots", saved)
        self.snapshots = {int(key): nested.under(key, kept) for key in {name.partition("/")[0] for name in kept}}

    def _priority(self, member: int) -> float:
        return float(self._threat[member] ** 2 + _LEAST_PRIORITY)

    def _rivals(self) -> list[int]:
        """The latest member and the best, and others by their priority."""
        certain = {len(self._threat) - 1, self._best}
        rest = {0: self._priority(0)} | self.priorities()
        members = [member for member in rest if member not in certain]
        if members:
            chance = np.array([rest[member] for member in members])
            generator, count = np.random.default_rng([self._seed, len(self._threat)]), _RIVALS - len(certain)
            members = generator.choice(
                members, min(count, len(members)), replace=False, p=chance / chance.sum()
            ).tolist()
        return sorted(certain.union(members))
