"""Learning algorithms, one family per file. Each plugs into the one training loop through `base`."""

from covey.algos.base import Algorithm
from covey.algos.dqn import DQN, QMIX, VDN
from covey.algos.dreamer import Dreamer
from covey.algos.policy_gradient import A2C, MAPPO, PG, PPO
from covey.algos.sac import MASAC, SAC

__all__ = ["ALGORITHMS", "Algorithm"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    kind.name: kind for kind in (PPO, MAPPO, A2C, PG, DQN, VDN, QMIX, SAC, MASAC, Dreamer)
}
