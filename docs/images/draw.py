"""Draws the manual's pictures again: python docs/images/draw.py"""

from pathlib import Path

import covey
from covey.scenarios import BUILT_IN

HERE = Path(__file__).parent

for name, kind in BUILT_IN.items():
    policy = "heuristic" if "heuristic" in vars(kind) else "random"
    covey.record(policy, name, out=HERE / f"{name}.png", steps=4 if name == "dispersion" else 25, size=220)

for task in ("mpe/simple_spread", "lbf/8x8-2p-2f-coop", "rware/tiny-2ag", "smax/2s3z", "overcooked/cramped_room"):
    covey.record("random", task, out=HERE / f"{task.partition('/')[0]}.png", steps=12, size=220)

covey.record(covey.train("warehouse"), out=HERE / "trained.gif", steps=150, num_envs=2, size=380, seed=1)
