"""A small saved run of each algorithm family. For a new format: python -m tests.support.saved_runs

The runs of a format that has been released must never be written again.
"""

import json
from pathlib import Path

import torch

import covey
from covey.training.config import FORMAT
from covey.training.run import Run

SAVED_RUNS = Path(__file__).parents[1] / "training" / "saved_runs"
_REPLAY = {"warmup_steps": 40, "buffer_size": 200, "minibatch_size": 16, "updates_per_step": 1}
FAMILIES = {
    "mappo": covey.MAPPO(hidden=(8, 8), rollout_steps=10, memory="gru", memory_units=4),
    "qmix": covey.QMIX(hidden=(8, 8), mixer_units=4, **_REPLAY),
    "masac": covey.MASAC(hidden=(8, 8), **_REPLAY),
    "dreamer": covey.Dreamer(sequence_length=4, imagined_steps=3, **_REPLAY),
}


def behaviour(policy):
    """Actions and their log-probabilities, for some fixed observations in a row."""
    found = []
    for obs in (torch.arange(3 * 8 * 2 * 18) * 7 % 23 / 8 - 1).view(3, 8, 2, 18):
        log_prob = policy.log_prob(
            obs, torch.zeros(8, 2, *policy.groups["agents"].action_space.shape, dtype=torch.long)
        )
        found += [log_prob.flatten(), policy.act(obs).flatten().float()]
    return torch.cat(found)


if __name__ == "__main__":
    (folder := SAVED_RUNS / f"format-{FORMAT}").mkdir()
    for family, algo in FAMILIES.items():
        options = {"max_steps": 13, "n_agents": 2}
        policy = covey.train("navigation", algo, steps=120, num_envs=4, env_args=options, out=folder / family)
        (folder / f"{family}.json").write_text(json.dumps([round(x, 6) for x in behaviour(policy).tolist()]) + "\n")
        for path in (
            *(folder / family).glob("events.*"),
            *(folder / family).glob(".lock"),
            *Run(folder / family).checkpoints()[:-1],
        ):
            path.unlink()
