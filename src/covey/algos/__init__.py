"""Learning algorithms, one family per file. Each plugs into the one training loop through `base`."""

from covey.algos.base import Algorithm
from covey.algos.policy_gradient import A2C, MAPPO, PG, PPO

__all__ = ["ALGORITHMS", "Algorithm"]

ALGORITHMS: dict[str, type[Algorithm]] = {algorithm.name: algorithm for algorithm in (PPO, MAPPO, A2C, PG)}
