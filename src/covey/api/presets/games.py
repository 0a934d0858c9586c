"""The presets of the field's benchmarks, for a task or its whole family. `benchmarks/game_scores.py` measures them."""

from dataclasses import replace

from covey.api.presets.preset import Preset
from covey.connectors import Flatten

_PPO = {"gamma": 0.99, "gae_lambda": 0.95, "epochs": 2, "entropy_coef": 0.01, "rollout_steps": 32}
_MPE = _PPO | {"gamma": 0.95, "gae_lambda": 0.8, "rollout_steps": 25, "minibatch_size": 1024}
_STEADY = {"lr": 1e-3, "target_rate": 0.01}  # Any quicker, and the mixer's values grow without bound on some seeds.
_FORAGING = _PPO | {"gamma": 0.95, "minibatch_size": 2048}
# Deliveries are rare at first. A smaller rollout may have none, and its advantages are then noise.
_WAREHOUSE = _PPO | {"rollout_steps": 64, "minibatch_size": 4096, "lr": 1.5e-3}
_BATTLE = _PPO | {"minibatch_size": 512, "hidden": (128, 64), "normalize_obs": False}
_KITCHEN = _PPO | {"minibatch_size": 1024, "lr": 2e-3, "normalize_obs": False}

GAME_PRESETS = {
    "lbf": Preset(algo="mappo", steps=8_000_000, num_envs=500, settings=_FORAGING),
    "mpe": Preset(algo="mappo", steps=3_000_000, settings=_MPE, cases=[({"algo": "qmix"}, _STEADY)]),
    "overcooked": Preset(steps=5_000_000, settings=_KITCHEN, connectors=[Flatten()], fading={"shaping": 1.0}),
    "rware": Preset(steps=30_000_000, num_envs=1000, settings=_WAREHOUSE),
    "smax": Preset(steps=10_000_000, settings=_BATTLE),
}
GAME_PRESETS["overcooked/cramped_room"] = replace(GAME_PRESETS["overcooked"], steps=2_000_000)
GAME_PRESETS["smax/2s3z"] = replace(GAME_PRESETS["smax"], steps=3_000_000)
