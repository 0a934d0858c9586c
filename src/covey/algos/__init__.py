"""Learning algorithms, one family per file. Each plugs into the one training loop through `base`."""

from covey.algos.base import Algorithm
from covey.algos.ddpg import DDPG, MADDPG, MATD3, TD3
from covey.algos.dqn import DQN, QMIX, VDN
from covey.algos.dreamer import Dreamer
from covey.algos.happo import HAPPO
from covey.algos.policy_gradient import A2C, MAPPO, PG, PPO
from covey.algos.pqn import PQN
from covey.algos.sac import MASAC, SAC

__all__ = ["ALGORITHMS", "ALIASES", "Algorithm"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    kind.name: kind
    for kind in (PPO, MAPPO, HAPPO, A2C, PG, DQN, VDN, QMIX, PQN, SAC, MASAC, DDPG, MADDPG, TD3, MATD3, Dreamer)
}
ALIASES: dict[str, type[Algorithm]] = {"ippo": PPO, "iql": DQN}
"""What the multi-agent literature calls the independent learners."""
