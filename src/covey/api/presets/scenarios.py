"""The preset of each built-in scenario. `benchmarks/presets.yaml` measures them."""

from dataclasses import replace
from typing import Any

from covey.api.presets.preset import Preset
from covey.connectors import Flatten

_TEAMS = {"entropy_coef": 0, "minibatch_size": 512}
_QUICK = {"entropy_coef": 0, "minibatch_size": 1024, "epochs": 2}
_BOLD = {"hidden": (48, 48), "initial_std": 1.2, "lr": 1.1e-2, "gamma": 0.955, "gae_lambda": 0.6, "clip": 0.23}
_BOLD |= {"rollout_steps": 20, "epochs": 3, "minibatch_size": 160, "value_coef": 0.7, "max_grad_norm": 0.5}
_LEAN = {"normalize_obs": False, "updates_per_step": 2, "target_rate": 0.03}
_SHORT = {"entropy_coef": 0, "minibatch_size": 256, "epochs": 2, "gamma": 0.95, "gae_lambda": 0.8}
_SHORTER = _SHORT | {"gamma": 0.9}
_SEPARATE = {"share_weights": False, "hidden": (32, 32)}
# These robots do not observe each other, so only a message can say whose turn it is.
_TAKING_TURNS = _SHORTER | _SEPARATE | {"communication": "gnn", "message_units": 16}
# A language forms only while the speakers still explore.
_TALKING = _SHORTER | {"initial_std": 1.0, "entropy_coef": ((0, 0.02), (1_200_000, 0))}
_CONTEST = Preset(algo="mappo", steps=600_000, settings=_SHORTER | {"minibatch_size": 512})


def _with_best(preset: Preset, **changes: Any) -> Preset:
    return replace(preset, best=replace(preset, **changes))


PRESETS = {
    "balance": Preset(algo="mappo", steps=2_000_000, settings=_QUICK | {"gamma": 0.98}),
    "ball_passage": Preset(algo="mappo", max_steps=200, settings=_SHORT | {"gamma": 0.98, "gae_lambda": 0.9}),
    "ball_trajectory": Preset(algo="mappo", steps=300_000, settings=_SHORT),
    "buzz_wire": Preset(algo="mappo", steps=1_200_000, max_steps=200, settings=_SHORT),
    # A tactic pays within a few moves, and a policy that stays varied meets the positions that other players make.
    "connect_four": Preset(
        steps=20_000_000,
        num_envs=500,
        settings=_QUICK
        | {"gamma": 0.75, "gae_lambda": 0.4, "entropy_coef": 0.2, "clip": 0.25, "max_grad_norm": 0.3}
        | {"hidden": (256, 128), "normalize_obs": False},
        connectors=[Flatten()],
    ),
    "discovery": Preset(steps=1_000_000, settings=_QUICK | {"gamma": 0.95}),
    # With shared weights, robots that start on one spot stay together, and tour the food.
    "dispersion": _with_best(
        Preset(steps=800_000, max_steps=400, settings=_SHORTER),
        steps=300_000,
        settings=_SHORT | _SEPARATE,
    ),
    # Without shaping, the cost of effort teaches all to stand still.
    "dropout": _with_best(
        Preset(steps=300_000, settings=_SHORT),
        algo="mappo",
        steps=800_000,
        settings=_SHORT | _SEPARATE,
    ),
    # The robots cannot see each other, so with much noise they rely on it to keep apart.
    "flocking": Preset(
        algo="mappo",
        steps=600_000,
        settings=_SHORT | {"minibatch_size": 512, "gamma": 0.97, "gae_lambda": 0.9, "initial_std": 0.15},
    ),
    "football": Preset(
        algo="mappo",
        steps=5_000_000,
        num_envs=500,
        settings=_QUICK | {"gamma": 0.96, "gae_lambda": 0.8, "initial_std": 0.8},
    ),
    "give_way": _with_best(
        Preset(steps=800_000, max_steps=400, settings=_SHORTER),
        settings=_TAKING_TURNS,
    ),
    "joint_passage": _with_best(
        Preset(algo="mappo", max_steps=500, settings=_SHORT),
        steps=2_000_000,
        settings=_SHORT | {"gamma": 0.97, "communication": "gnn"},
    ),
    "joint_passage_size": _with_best(
        Preset(algo="mappo", max_steps=400, settings=_SHORT),
        steps=1_500_000,
        settings=_SHORT | {"share_weights": False},
    ),
    "maze": Preset(steps=2_000_000, settings=_QUICK | {"gamma": 0.98, "gae_lambda": 0.9, "rollout_steps": 32}),
    "multi_give_way": _with_best(
        Preset(steps=600_000, max_steps=400, settings=_SHORTER),
        steps=1_500_000,
        # The last moves are learned late, and a robot that asks for under 0.08 m/s stands still and explores nothing.
        settings=_TAKING_TURNS | {"entropy_coef": ((0, 0.05), (900_000, 0.05), (1_300_000, 0))},
    ),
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
    "passage": Preset(steps=1_000_000, max_steps=300, settings=_SHORT),
    "reverse_transport": Preset(max_steps=500, settings=_SHORTER),
    "road_traffic": Preset(
        steps=600_000,
        num_envs=50,
        settings=_QUICK | {"gamma": 0.95, "gae_lambda": 0.8, "rollout_steps": 32, "minibatch_size": 128},
    ),
    "sampling": Preset(settings=_QUICK | {"gamma": 0.9}),
    "simple": Preset(steps=400_000, settings=_SHORTER),
    "simple_adversary": _CONTEST,
    "simple_crypto": _CONTEST,
    "simple_push": _CONTEST,
    "simple_reference": Preset(
        algo="mappo",
        steps=3_000_000,
        settings=_TALKING,
    ),
    "simple_speaker_listener": Preset(algo="mappo", steps=1_500_000, settings=_TALKING | {"gae_lambda": 0.9}),
    "simple_spread": Preset(
        algo="mappo",
        steps=2_000_000,
        settings=_SHORTER | {"normalize_obs": False},
    ),
    "simple_tag": _CONTEST,
    "simple_world_comm": _CONTEST,
    "transport": Preset(
        steps=6_000_000,
        settings=_QUICK
        | {"lr": 4e-3, "gamma": 0.98, "gae_lambda": 0.95, "rollout_steps": 32, "activation": "tanh"}
        | {"initial_std": 1.5, "entropy_coef": 0.003},
    ),
    "warehouse": Preset(steps=1_000_000, settings=_QUICK | {"gamma": 0.95}),
    "wheel": Preset(
        steps=500_000,
        settings=_SHORT | {"initial_std": 1.0},
    ),
    "wind_flocking": Preset(algo="mappo", steps=300_000, settings=_SHORT),
}
