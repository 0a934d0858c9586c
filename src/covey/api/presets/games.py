"""The presets of the field's benchmarks, for a task or its whole family. `benchmarks/game_scores.py` measures them."""

from dataclasses import replace

from covey.api.presets.preset import Preset
from covey.connectors import Flatten

_PPO = {"gamma": 0.99, "gae_lambda": 0.95, "epochs": 2, "entropy_coef": 0.01, "rollout_steps": 32}
_MPE = _PPO | {"gamma": 0.95, "gae_lambda": 0.8, "rollout_steps": 25, "minibatch_size": 1024}
# With QMIX's own defaults, the mixer's values grow without bound on some seeds.
_STEADY = {"lr": 1e-3, "target_rate": 0.01, "n_step": 5}
_FORAGING = _PPO | {"gamma": 0.95, "minibatch_size": 2048}
# Deliveries are rare at first. A smaller rollout may have none, and its advantages are then noise.
_WAREHOUSE = _PPO | {"rollout_steps": 64, "minibatch_size": 4096, "lr": 1.5e-3}
_BATTLE = _PPO | {"minibatch_size": 512, "hidden": (128, 64), "normalize_obs": False}
_KITCHEN = _PPO | {"minibatch_size": 1024, "lr": 2e-3, "normalize_obs": False}
_PQN = {"algo": "pqn"}
_Q_FORAGING = {"normalize_obs": False, "epochs": 1, "rollout_steps": 8, "td_lambda": 0.6, "epsilon_decay_share": 0.02}
# These two are learned early, and the greedy policy is good only once the rate has fallen.
_Q_SEEING_ALL = {"final_epsilon": 0.1, "lr": ((0, 4e-3), (400_000, 4e-3), (1_200_000, 5e-4), (8_000_000, 0))}
_Q_SEEING_ALL |= {"epsilon_decay_share": 0.03}
_Q_SEEING_NEAR = {"final_epsilon": 0.1, "lr": ((0, 6e-3), (800_000, 6e-3), (2_000_000, 5e-4), (8_000_000, 0))}
_Q_SEEING_NEAR |= {"memory": "mingru", "memory_units": 32, "sequence_length": 8, "hidden": (64,)}
_Q_SEEING_NEAR |= {"gamma": 0.93, "agent_ids": True}

GAME_PRESETS = {
    "lbf": Preset(algo="mappo", steps=8_000_000, num_envs=500, settings=_FORAGING, cases=[(_PQN, _Q_FORAGING)]),
    "mpe": Preset(algo="mappo", steps=3_000_000, settings=_MPE, cases=[({"algo": "qmix"}, _STEADY)]),
    "overcooked": Preset(steps=5_000_000, settings=_KITCHEN, connectors=[Flatten()], fading={"shaping": 1.0}),
    "rware": Preset(steps=30_000_000, num_envs=1000, settings=_WAREHOUSE),
    "smax": Preset(steps=10_000_000, settings=_BATTLE, cases=[(_PQN, {"normalize_obs": False})]),
}
GAME_PRESETS["overcooked/cramped_room"] = replace(GAME_PRESETS["overcooked"], steps=2_000_000)
GAME_PRESETS |= {
    f"lbf/{task}": replace(GAME_PRESETS["lbf"], cases=[(_PQN, _Q_FORAGING | settings)])
    for task, settings in (("8x8-2p-2f-coop", _Q_SEEING_ALL), ("2s-8x8-2p-2f-coop", _Q_SEEING_NEAR))
}
GAME_PRESETS["smax/2s3z"] = replace(GAME_PRESETS["smax"], steps=3_000_000)
