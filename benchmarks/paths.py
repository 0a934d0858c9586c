"""Path distances on large and real plans: python benchmarks/paths.py [MAP ...]

For each plan and a robot of radius 0.11 m: the time to build the tables, on one thread; that of a query in a compiled
step; how many of 100 steepest descents stick; and the error against fast marching (scikit-fmm), on a grid of 12.5 mm
or for a large plan 25 mm, over 200 pairs that are 1 m or more apart. "rooms N" is N x N cells of 0.05 m, with a room in
each 40 x 40. A pair is left out if its way leads through a gap with less than 5 mm to spare on each side.
"""

import sys
import time
from pathlib import Path

import numpy as np
import skfmm
import torch
from common import Table, describe_machine, finish
from scipy import ndimage

import covey
from covey.sim import roadmaps
from covey.sim.world import maps_in

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.paths import descend
from tests.support.worlds import sandbox

RADIUS, WAY = 0.11, {"a": "agents", "b": "goals", "around": "walls"}


def rooms(cells):
    k = np.arange(cells) % 40
    return ((k == 0)[:, None] & (abs(k - 20) > 7)) | ((k == 0) & (abs(k - 20) > 7)[:, None])


def on(source, envs, compile):
    def build(world):
        world.add_agents("agents", 1, covey.Disc(RADIUS))
        world.add_bodies("goals", 1, covey.Disc(RADIUS), collide=False)
        world.add_map("walls", source, cell=None if isinstance(source, str) else 0.05, enclosed=True)

    def reset(world):
        world.scatter("agents", "goals", within="walls", gap=RADIUS + 0.03, avoid="walls")

    def reward(world):
        return world.path_distance(**WAY).clamp_max(999)

    return sandbox(build, envs, {"compile": compile}, reset=reset, **({"reward": reward} if compile else {}))


def errors(world, plan):
    """As shares of the exact lengths, for 4 goals with 50 starts each; NaN where the way only just fits."""
    fine = round(plan.cell / (0.0125 if plan.blocked.size * plan.cell**2 < 700 else 0.025))
    side, found = plan.cell / fine, []
    room = side * (ndimage.distance_transform_edt(~plan.blocked.repeat(fine, 0).repeat(fine, 1)) - 0.5)
    starts, goals = ((world[team].pos[:, 0].numpy() - plan.grid_corner) / side for team in ("agents", "goals"))
    (rows, columns), goals = np.indices(room.shape) + 0.5, iter(zip(goals, world["goals"].pos.clone(), strict=True))
    while len(found) < 4:
        (x, y), world["goals"].pos = next(goals)
        circle, cells = np.hypot(columns - x, rows - y) - 2, starts[:, ::-1].T.astype(int)
        exact, wider = (
            side * (skfmm.distance(np.ma.MaskedArray(circle, room < radius)).filled(np.inf)[*cells] + 2)
            for radius in (RADIUS, RADIUS + 0.005)
        )
        ours = world.path_distance(**WAY)[:, 0].numpy()
        if (counts := np.isfinite(exact) & (exact >= 1)).sum() >= 50:
            is_tight = wider[counts] > 1.02 * exact[counts]
            found.append(np.where(is_tight, np.nan, ours[counts] / exact[counts] - 1)[:50])
    return np.concatenate(found)


if __name__ == "__main__":
    describe_machine("scikit-fmm")
    torch.set_num_threads(1)
    roadmaps._built(maps_in(on(rooms(80), 1, False).world)["walls"], RADIUS)  # It builds the kernels.
    table = Table(
        "plan", "corners", "s to build", "µs a query", "descents that stick", "median error", "worst", "left out"
    )
    for name in sys.argv[1:] or ("rooms 400", "rooms 1000", "rooms 4000"):
        source = rooms(int(name.split()[1])) if name.startswith("rooms ") else name
        floors, start = maps_in(world := on(source, 100, False).world)["walls"], time.process_time()
        corners = len(roadmaps._built(floors, RADIUS)["corners"]) - 1
        seconds, has_way = time.process_time() - start, world.path_distance(**WAY).isfinite()
        is_huge, env = corners > 20_000, on(source, 256, True)
        env.step(actions := 0 * env.sample_actions()["agents"])
        start = time.process_time()
        env.step(actions)
        query = (time.process_time() - start) / 256 * 1e6
        if is_huge:  # Neither check would end within minutes.
            table.row(name, f"{corners:,}", f"{seconds:.1f}", f"{query:.0f}", "", "", "", "")
            continue
        stuck, found = int((descend(world, 2000, 0.1, 8)[has_way] > 0.2).sum()), errors(world, floors.plans[0])
        tight, found = int(np.isnan(found).sum()), found[~np.isnan(found)]
        sizes = f"{np.median(found):+.1%}", f"{found[abs(found).argmax()]:+.1%}"
        cells = Path(name).parent.name or name, f"{corners:,}", f"{seconds:.1f}", f"{query:.0f}", stuck, *sizes, tight
        table.row(*cells, ok=not stuck and abs(found).max() <= 0.03)
    finish()
