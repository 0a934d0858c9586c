"""Tuned training settings, for the built-in scenarios and for other libraries' envs.

`learning.py`, `other_envs.py` and `self_play.py` in `benchmarks/` measure them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gymnasium.spaces import Box

from covey.algos import ALGORITHMS, Algorithm
from covey.algos.off_policy import OffPolicy
from covey.algos.policy_gradient import PPO
from covey.connectors import Connector, Flatten, RewardApproach
from covey.core import options
from covey.core.env import Env, steps_per_round
from covey.core.step import Group, heads_of
from covey.policy.config import RunConfig

Settings = Mapping[str, Any]

_ADAPTED_NUM_ENVS = 50  # Each of another library's envs costs Python time.
_ADAPTED_NUM_ENVS_IN_PPO = 25  # Its rollouts are as large with fewer, and then longer.
_REPLAYING_NUM_ENVS = (100, 16)  # Each step is learned from many times.
_MODELLING_STEPS, _MODELLING_NUM_ENVS = 50_000, (16, 16)


@dataclass(frozen=True, kw_only=True)
class Preset:
    algo: str = "ppo"
    steps: int = 500_000
    num_envs: int = 250  # It divides the round numbers that people give for steps.
    settings: Settings = field(default_factory=dict)
    """They replace the defaults of whichever algorithm is named, if it has options of those names.

    They were tuned with no replay buffer, so an algorithm that has one takes only `gamma`, as does a wholly new one.
    """
    cases: Sequence[tuple[Settings, Settings]] = ()
    """(when, then): further settings for when the algorithm's name and the env's options are these."""
    connectors: Sequence[Connector] = ()
    """For an algorithm given by name, unless the user has connectors of their own."""

    def budget(self, kind: type[Algorithm]) -> tuple[int, tuple[int, int]]:
        """The usual steps; and the usual number of envs, for a scenario and for another library's env."""
        if kind.models:
            return _MODELLING_STEPS, _MODELLING_NUM_ENVS
        adapted = _ADAPTED_NUM_ENVS_IN_PPO if issubclass(kind, PPO) else _ADAPTED_NUM_ENVS
        return self.steps, _REPLAYING_NUM_ENVS if kind.replays else (self.num_envs, adapted)

    def settings_for(self, kind: type[Algorithm], env_args: Settings) -> dict[str, Any]:
        """A subclass gets those of the algorithm that it is built on, but for any whose default it has changed."""
        stock = ALGORITHMS.get(kind.name)
        tuned = {key: value for key, value in self.settings.items() if key == "gamma" or (stock and not kind.replays)}
        for when, then in self.cases:
            if when.items() <= {**env_args, "algo": kind.name}.items():
                tuned |= then
        known, inherited = options.fields(kind), options.fields(stock or (OffPolicy if kind.replays else Algorithm))
        return {key: value for key, value in tuned.items() if key in known and known[key] is inherited.get(key)}


_TEAMS = {"entropy_coef": 0, "minibatch_size": 512}
_QUICK = {"entropy_coef": 0, "minibatch_size": 1024, "epochs": 2}
_BOLD = {"hidden": (48, 48), "initial_std": 1.2, "lr": 1.1e-2, "gamma": 0.955, "gae_lambda": 0.6, "clip": 0.23}
_BOLD |= {"rollout_steps": 20, "epochs": 3, "minibatch_size": 160, "value_coef": 0.7, "max_grad_norm": 0.5}
_LEAN = {"normalize_obs": False, "updates_per_step": 2, "target_rate": 0.03}

PRESETS = {
    "balance": Preset(algo="mappo", steps=2_000_000, settings=_QUICK | {"gamma": 0.98}),
    "discovery": Preset(steps=1_000_000, settings=_QUICK | {"gamma": 0.95}),
    "football": Preset(
        algo="mappo",
        steps=5_000_000,
        num_envs=500,
        settings=_QUICK | {"gamma": 0.96, "gae_lambda": 0.8, "initial_std": 0.8},
    ),
    "maze": Preset(steps=2_000_000, settings=_QUICK | {"gamma": 0.98, "gae_lambda": 0.9, "rollout_steps": 32}),
    "navigation": Preset(
        algo="mappo",
        steps=300_000,
        # Normalising would magnify the lidar's rare readings, and leave robots too timid to pass each other.
        settings=_TEAMS | {"lr": 6e-3, "gamma": 0.94, "gae_lambda": 0.7, "epochs": 2, "normalize_obs": False},
        cases=[
            ({"algo": "mappo"}, _BOLD),
            ({"algo": "ppo", "shared_rew": False}, _BOLD),
            # A critic that sees one robot credits it with the team's progress, and so rewards staying away from
            # the goal. Leaning on the critic as little as possible cures that.
            ({"algo": "ppo", "shared_rew": True}, {"gamma": 0.9, "gae_lambda": 1.0, "rollout_steps": 20}),
            *(({"algo": name}, _LEAN | {"lr": 1e-3}) for name in ("dqn", "vdn", "qmix")),
            *(({"algo": name}, _LEAN | {"temperature": 0.01}) for name in ("sac", "masac")),
        ],
    ),
    "road_traffic": Preset(
        steps=600_000,
        num_envs=50,
        settings=_QUICK | {"gamma": 0.95, "gae_lambda": 0.8, "rollout_steps": 32, "minibatch_size": 128},
    ),
    "sampling": Preset(settings=_QUICK | {"gamma": 0.9}),
    "simple_reference": Preset(algo="mappo", steps=1_000_000, settings=_TEAMS | {"gamma": 0.9, "epochs": 4}),
    "simple_speaker_listener": Preset(algo="mappo", settings=_QUICK | {"gamma": 0.9}),
    "simple_spread": Preset(
        algo="mappo",
        steps=2_000_000,
        settings=_TEAMS | {"gamma": 0.9, "gae_lambda": 0.8, "epochs": 2, "rollout_steps": 8, "normalize_obs": False},
    ),
    "transport": Preset(
        steps=6_000_000,
        settings=_QUICK
        | {"lr": 4e-3, "gamma": 0.98, "gae_lambda": 0.95, "rollout_steps": 32, "activation": "tanh"}
        | {"initial_std": 1.5, "entropy_coef": 0.003},
        # A random robot almost never meets the package, and 10 million steps without this learn nothing.
        connectors=[RewardApproach((6, 7), 5.0)],
    ),
    "warehouse": Preset(steps=1_000_000, settings=_QUICK | {"gamma": 0.95}),
    "wheel": Preset(steps=2_000_000, settings=_QUICK | {"gamma": 0.97, "initial_std": 1.0}),
}


# Their steps cost more than a scenario's, and their episodes are often long.
_ADAPTED = {"gamma": 0.99, "epochs": 4, "minibatch_size": 128, "clip": 0.25, "max_grad_norm": 0.3}
_ADAPTED_A2C = {"rollout_steps": 4, "lr": 2e-3}
# Sparse rewards need exploring at first, and fine control needs its end. A Box gets no bonus.
_ADAPTED_CHOICES = {"entropy_coef": ((0, 0.1), (100_000, 0.1), (300_000, 0.01))}
# A tactic pays within a few moves, and a policy that stays varied meets the positions that other players make.
_BOARD = {"gamma": 0.8, "gae_lambda": 0.6, "entropy_coef": 0.3, "lr": 4e-3, "epochs": 3, "minibatch_size": 256}
# One wide layer learns a small board better than the default CNN does, and it compiles.
_BOARD_NETWORKS = {"hidden": (512,), "normalize_obs": False}
_LARGEST_BOARD = 512  # cells times planes


def preset_for(env_name: str) -> Preset:
    return PRESETS.get(env_name, Preset())


def preset_for_adapted(groups: Iterable[Group]) -> Preset:
    """For another library's env."""
    has_box = any(head.box is not None for group in groups for head in heads_of(group))
    tuned = _ADAPTED if has_box else _ADAPTED | _ADAPTED_CHOICES
    return Preset(cases=[({"algo": name}, tuned) for name in ("ppo", "mappo")] + [({"algo": "a2c"}, _ADAPTED_A2C)])


def is_board_game(env: Env) -> bool:
    """Its agents take turns, and see a few small planes of zeros and ones."""
    seen = [group.observation_space for group in env.groups.values()]
    return steps_per_round(env) > 1 and all(
        isinstance(space, Box)
        and len(space.shape) == 3
        and space.low.size <= _LARGEST_BOARD
        and (space.low.min(), space.high.max()) == (0, 1)
        for space in seen
    )


def preset_for_board_game(start: RunConfig | None) -> Preset:
    """For PPO's family in self-play. A run that is started from another keeps the kind of networks that that had."""
    if start is not None and tuple(start.algo_spec.settings.get("hidden", ())) != _BOARD_NETWORKS["hidden"]:
        return Preset(settings=_ADAPTED | _BOARD)
    return Preset(settings=_ADAPTED | _BOARD | _BOARD_NETWORKS, connectors=[Flatten()])
