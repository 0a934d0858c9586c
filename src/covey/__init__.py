"""Multi-agent reinforcement learning: a batched 2D simulator, and trainers that respect action masks.

The names in ``__all__`` are the public interface. Each loads on first use, so that ``import covey``
costs neither torch nor Warp.
"""

import threading
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey import connectors, dynamics, nn
    from covey.algos.base import Algorithm, Phase
    from covey.algos.ddpg import DDPG, MADDPG, MATD3, TD3
    from covey.algos.dqn import DQN, QMIX, VDN
    from covey.algos.dreamer import Dreamer
    from covey.algos.happo import HAPPO
    from covey.algos.off_policy import OffPolicy
    from covey.algos.policy_gradient import A2C, MAPPO, PG, PPO
    from covey.algos.pqn import PQN
    from covey.algos.sac import MASAC, SAC
    from covey.api.checking import check
    from covey.api.envs import make
    from covey.api.evaluation import evaluate
    from covey.api.exporting import export
    from covey.api.hosting import to_gymnasium, to_gymnasium_vector, to_pettingzoo, to_rllib, to_sb3, to_torchrl
    from covey.api.imitation import imitate
    from covey.api.loading import load
    from covey.api.recording import record
    from covey.api.tournaments import Standings, tournament
    from covey.api.training import train
    from covey.connectors import Connector
    from covey.core.env import Env
    from covey.core.step import Frame, Group, Step
    from covey.data.batch import Batch
    from covey.experiments.config import read_config
    from covey.experiments.cross_playing import CrossPlay, cross_play
    from covey.experiments.reporting import Report, report
    from covey.experiments.sweeping import Sweep, sweep
    from covey.experiments.tuning import tune
    from covey.policy.facade import Policy
    from covey.sim import (
        BirdsEye,
        Blueprint,
        Bodies,
        Box,
        Canvas,
        Controls,
        Disc,
        Dynamics,
        Lidar,
        Line,
        Neighbors,
        Odometry,
        Polygon,
        Radio,
        SafetyFilter,
        Scenario,
        Sensor,
        World,
        option,
    )
    from covey.training.evaluation import Result

__version__ = "0.1.0"

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "HAPPO",
    "MADDPG",
    "MAPPO",
    "MASAC",
    "MATD3",
    "PG",
    "PPO",
    "PQN",
    "QMIX",
    "SAC",
    "TD3",
    "VDN",
    "Algorithm",
    "Batch",
    "BirdsEye",
    "Blueprint",
    "Bodies",
    "Box",
    "Canvas",
    "Connector",
    "Controls",
    "CrossPlay",
    "Disc",
    "Dreamer",
    "Dynamics",
    "Env",
    "Frame",
    "Group",
    "Lidar",
    "Line",
    "Neighbors",
    "Odometry",
    "OffPolicy",
    "Phase",
    "Policy",
    "Polygon",
    "Radio",
    "Report",
    "Result",
    "SafetyFilter",
    "Scenario",
    "Sensor",
    "Standings",
    "Step",
    "Sweep",
    "World",
    "check",
    "connectors",
    "cross_play",
    "dynamics",
    "evaluate",
    "export",
    "imitate",
    "load",
    "make",
    "nn",
    "option",
    "read_config",
    "record",
    "report",
    "sweep",
    "to_gymnasium",
    "to_gymnasium_vector",
    "to_pettingzoo",
    "to_rllib",
    "to_sb3",
    "to_torchrl",
    "tournament",
    "train",
    "tune",
]

_MODULES = {
    "algos.base": ("Algorithm", "Phase"),
    "algos.off_policy": ("OffPolicy",),
    "data.batch": ("Batch",),
    "algos.policy_gradient": ("A2C", "MAPPO", "PG", "PPO"),
    "algos.dqn": ("DQN", "QMIX", "VDN"),
    "algos.ddpg": ("DDPG", "MADDPG", "MATD3", "TD3"),
    "algos.pqn": ("PQN",),
    "algos.happo": ("HAPPO",),
    "algos.dreamer": ("Dreamer",),
    "algos.sac": ("MASAC", "SAC"),
    "api.checking": ("check",),
    "connectors": ("Connector",),
    "api.envs": ("make",),
    "api.evaluation": ("evaluate",),
    "api.exporting": ("export",),
    "api.hosting": ("to_gymnasium", "to_gymnasium_vector", "to_pettingzoo", "to_rllib", "to_sb3", "to_torchrl"),
    "api.imitation": ("imitate",),
    "api.tournaments": ("Standings", "tournament"),
    "api.loading": ("load",),
    "api.recording": ("record",),
    "api.training": ("train",),
    "experiments.config": ("read_config",),
    "experiments.cross_playing": ("CrossPlay", "cross_play"),
    "experiments.reporting": ("Report", "report"),
    "experiments.sweeping": ("Sweep", "sweep"),
    "experiments.tuning": ("tune",),
    "core.env": ("Env",),
    "core.picture": ("Canvas",),
    "core.step": ("Frame", "Group", "Step"),
    "sim": ("Blueprint", "Bodies", "Box", "Disc", "Line", "Polygon", "Scenario", "World", "option"),
    "sim.controls": ("Controls", "Radio"),
    "sim.dynamics": ("Dynamics",),
    "sim.sensors": ("BirdsEye", "Neighbors", "Sensor"),
    "sim.lidar": ("Lidar",),
    "sim.odometry": ("Odometry",),
    "sim.safety": ("SafetyFilter",),
    "training.evaluation": ("Result",),
    "policy.facade": ("Policy",),
}


_IMPORTING = threading.RLock()  # Threads that import different parts at once can deadlock.


def __getattr__(name: str) -> object:
    for module, names in (*_MODULES.items(), *((each, None) for each in ("connectors", "dynamics", "nn"))):
        if name in (names or [module]):
            with _IMPORTING:
                found = import_module(f"covey.{module}")
            globals()[name] = getattr(found, name) if names else found
            return globals()[name]
    raise AttributeError(f"module 'covey' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
