"""The preset of each built-in scenario. `benchmarks/presets.yaml` measures them."""

from dataclasses import replace

from covey.api.presets.preset import Preset
from covey.connectors import Flatten, PoolScan

_TEAMS = {"entropy_coef": 0, "minibatch_size": 512}
_QUICK = {"entropy_coef": 0, "minibatch_size": 1024, "epochs": 2}
_BOLD = {"hidden": (48, 48), "initial_std": 1.2, "lr": 1.1e-2, "gamma": 0.955, "gae_lambda": 0.6, "clip": 0.23}
_BOLD |= {"rollout_steps": 20, "epochs": 3, "minibatch_size": 160, "value_coef": 0.7, "max_grad_norm": 0.5}
_LEAN = {"normalize_obs": False, "updates_per_step": 2, "target_rate": 0.03}
_SHORT = {"entropy_coef": 0, "minibatch_size": 256, "epochs": 2, "gamma": 0.95, "gae_lambda": 0.8}
_SHORTER = _SHORT | {"gamma": 0.9}
_LONG = {"gamma": 0.99, "gae_lambda": 0.95, "epochs": 2, "minibatch_size": 2048, "entropy_coef": 0.01}
_LONG |= {"rollout_steps": 32}
_APART = _LONG | {"agent_ids": True}  # For robots that see the same, and must do different things.
_PRECISE = _APART | {"gamma": 0.97, "gae_lambda": 0.9, "entropy_coef": 0, "minibatch_size": 1024}
# A language forms only while the speakers still explore.
_TALKING = _SHORTER | {"initial_std": 1.0, "entropy_coef": ((0, 0.02), (1_200_000, 0))}
# Neither robot observes the rod's direction, which only the two positions together give.
_CARRYING = Preset(
    algo="mappo", steps=24_000_000, num_envs=500, max_steps=500, settings=_PRECISE | {"communication": "gnn"}
)
_CONTEST = Preset(algo="mappo", steps=600_000, settings=_SHORTER | {"minibatch_size": 512})


PRESETS = {
    "balance": Preset(steps=5_000_000, num_envs=500, max_steps=500, settings=_LONG),
    "ball_passage": Preset(algo="mappo", max_steps=200, settings=_SHORT | {"gamma": 0.98, "gae_lambda": 0.9}),
    "ball_trajectory": Preset(algo="mappo", steps=300_000, settings=_SHORT),
    # A touch costs ten times what the whole way pays, so without optimism the robots learn to stand still.
    "buzz_wire": Preset(
        algo="mappo",
        steps=8_000_000,
        num_envs=500,
        max_steps=200,
        settings=_PRECISE | {"initial_std": 0.3, "negative_advantages": 0.1},
    ),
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
    "dispersion": Preset(steps=5_000_000, num_envs=500, max_steps=400, settings=_APART),
    "dropout": Preset(steps=2_000_000, num_envs=500, settings=_LONG),
    "fleet": Preset(
        steps=1_000_000,
        num_envs=128,
        settings=_LONG
        | {"gamma": 0.98, "gae_lambda": 0.9, "minibatch_size": 256, "entropy_coef": 0.002, "hidden": (96, 64)},
        connectors=[PoolScan(sectors=72)],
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
    "give_way": Preset(steps=5_000_000, num_envs=500, max_steps=400, settings=_APART | {"entropy_coef": 0.02}),
    "joint_passage": replace(_CARRYING, best=replace(_CARRYING, steps=56_000_000)),
    # The last centimetre pays almost nothing, and is found by noise. Longer training lessens that, and so the success.
    "joint_passage_size": Preset(
        algo="mappo",
        steps=2_000_000,
        num_envs=500,
        max_steps=400,
        settings=_PRECISE | {"gamma": 0.95, "entropy_coef": 0.01, "negative_advantages": 0.5},
    ),
    "maze": Preset(steps=2_000_000, settings=_QUICK | {"gamma": 0.98, "gae_lambda": 0.9, "rollout_steps": 32}),
    "multi_give_way": Preset(
        algo="mappo", steps=14_000_000, num_envs=500, max_steps=400, settings=_APART | {"negative_advantages": 0.3}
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
    "passage": Preset(steps=4_000_000, num_envs=500, max_steps=300, settings=_LONG),
    "reverse_transport": Preset(steps=2_000_000, num_envs=500, max_steps=1000, settings=_LONG),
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
        steps=4_000_000,
        settings=_TALKING
        | {"gamma": 0.92, "gae_lambda": 0.9, "entropy_coef": ((0, 0.02), (2_500_000, 0))}
        | {"minibatch_size": 512, "rollout_steps": 16},
    ),
    "simple_speaker_listener": Preset(algo="mappo", steps=1_500_000, settings=_TALKING | {"gae_lambda": 0.9}),
    "simple_spread": Preset(
        steps=8_000_000,
        num_envs=500,
        settings=_LONG
        | {"gamma": 0.92, "gae_lambda": 0.8, "entropy_coef": 0.003, "minibatch_size": 1024}
        | {"normalize_obs": False, "hidden": (96, 64)},
    ),
    "simple_tag": _CONTEST,
    "simple_world_comm": _CONTEST,
    # Until the robots have found the package, a larger entropy bonus is all that they learn from.
    "transport": Preset(
        steps=16_000_000,
        num_envs=500,
        max_steps=1000,
        settings=_APART
        | {"hidden": (96, 64), "initial_std": 1.0}
        | {
            "entropy_coef": (
                (0, 0.003),
                (2_000_000, 0.003),
                (4_000_000, 0.012),
                (11_000_000, 0.012),
                (16_000_000, 0.003),
            )
        },
    ),
    "warehouse": Preset(steps=1_000_000, settings=_QUICK | {"gamma": 0.95}),
    "wheel": Preset(
        steps=3_000_000,
        settings=_LONG
        | {"gamma": 0.98, "entropy_coef": 0.003, "minibatch_size": 1024}
        | {"initial_std": 1.0, "negative_advantages": 0.3},
    ),
    "wind_flocking": Preset(algo="mappo", steps=300_000, settings=_SHORT),
}
