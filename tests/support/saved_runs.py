"""A small saved run of each algorithm family. For a new format or family: python -m tests.support.saved_runs

The runs of a format that has been released must never be written again.
"""

import json
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces as gym

import covey
from covey import connectors
from covey.policy.config import FORMAT
from covey.policy.facade import mapping_of
from covey.training.run import Run

SAVED_RUNS = Path(__file__).parents[1] / "training" / "saved_runs"
_REPLAY = {"warmup_steps": 40, "buffer_size": 200, "minibatch_size": 16, "updates_per_step": 1}
FAMILIES = {
    "mappo": covey.MAPPO(hidden=(8, 8), rollout_steps=10, memory="gru", memory_units=4),
    "qmix": covey.QMIX(hidden=(8, 8), mixer_units=4, **_REPLAY),
    "masac": covey.MASAC(hidden=(8, 8), **_REPLAY),
    "ppo": covey.PPO(hidden=(8, 8), rollout_steps=10, share_weights=False),
    "dreamer": covey.Dreamer(sequence_length=4, imagined_steps=3, **_REPLAY),
    "happo": covey.HAPPO(hidden=(8, 8), rollout_steps=10, communication="attention", message_units=4),
    "matd3": covey.MATD3(hidden=(8, 8), communication="gnn", message_units=4, **_REPLAY),
    "vdn": covey.VDN(hidden=(8,), memory="gru", memory_units=4, sequence_length=4, **_REPLAY),
    "pqn": covey.PQN(hidden=(8, 8), rollout_steps=10),
}
SINCE_FORMAT = {"happo": 2, "matd3": 2, "vdn": 2, "pqn": 3}
POOL = {"self_play": "pool", "sides": [["agents_0"], ["agents_1"]], "eval_every": 40, "eval_episodes": 2}
"""The "vdn" run has these."""

OPTIONS = {"max_steps": 13, "n_agents": 2}
SHIELDED = OPTIONS | {"continuous_actions": False, "shield": True}
CONNECTORS = [
    connectors.RewardApproach((4, 5), 0.5),
    connectors.Previous(),
    connectors.Flatten(),
    connectors.FrameStack(2),
    connectors.NormalizeObs(clip=5),
    connectors.NormalizeRewards(gamma=0.9),
]
"""The "ppo" run has these, and masks."""


class Awkward(gymnasium.Env):
    """Format 1 took its stack of images for plain numbers, its huge bounds at their word, and its choices for int64."""

    observation_space = gym.Box(0, 255, (2, 1, 5, 5), np.uint8)
    action_space = gym.Dict(
        dose=gym.Box(np.float32([5, -1e10, 2]), np.float32([np.inf, 1e10, 2])),
        gear=gym.MultiDiscrete([2, 3], np.int8),
    )

    def reset(self, *, seed=None, options=None):
        return self.picture(0), {}

    def step(self, action):
        return self.picture(int(action["gear"].sum())), float(action["gear"][0]), True, False, {}

    @staticmethod
    def picture(number):
        return (np.arange(50) * (7 + 4 * number) % 256).astype(np.uint8).reshape(2, 1, 5, 5)

    @classmethod
    def behaviour(cls, policy):
        policy.reset()
        found = []
        for picture in map(cls.picture, range(3)):
            action = policy.act_single(picture)
            other = {"dose": np.float32([[[5.5, 1e9, 2]]]), "gear": np.int64([[[1, 2]]])}
            found += [
                *action["dose"].tolist(),
                *action["gear"].tolist(),
                float(policy.log_prob(picture[None, None], other)),
            ]
        return torch.tensor(found)


def behaviour(policy):
    """Actions and their log-probabilities, for some fixed observations in a row."""
    found, shape = [], policy.groups["agents"].action_space.shape
    mask = (torch.arange(9) % 2 == 0).expand(8, 2, 9) if mapping_of(policy).config.masked else None
    for obs in (torch.arange(3 * 8 * 2 * 18) * 7 % 23 / 8 - 1).view(3, 8, 2, 18):
        found.append(policy.log_prob(obs, torch.zeros(8, 2, *shape, dtype=torch.long), mask).flatten())
        found.append(policy.act(obs, mask).flatten().float())
    return torch.cat(found)


def play(policy, env):
    """For the runs with several groups or turns: the learning agents' log-probabilities, over a few random steps."""
    found, step = [], env.reset(seed=0)
    for _ in range(5):
        actions = env.sample_actions()
        for name, frame in step.items():
            if name != "agents" or "adversaries" not in step:  # Those are played at random.
                found.append(policy.log_prob(frame.obs, actions[name], frame.mask, group=name).flatten())
        step = env.step(actions)
    return torch.cat(found)


if __name__ == "__main__":
    folder = SAVED_RUNS / f"format-{FORMAT}"
    for family, algo in {name: algo for name, algo in FAMILIES.items() if not (folder / name).exists()}.items():
        keywords = {"env_args": SHIELDED, "connectors": CONNECTORS} if family == "ppo" else {"env_args": OPTIONS}
        keywords |= POOL if family == "vdn" else {}
        policy = covey.train("navigation", algo, steps=120, num_envs=4, out=folder / family, **keywords)
        (folder / f"{family}.json").write_text(json.dumps([round(x, 6) for x in behaviour(policy).tolist()]) + "\n")
        for path in (
            *(folder / family).glob("events.*"),
            *(folder / family).glob(".lock"),
            *Run(folder / family).checkpoints()[:-1],
        ):
            path.unlink()
