"""Small maps, with robots on them."""

import numpy as np

import covey
from tests.support.worlds import sandbox


def noise(seed, rows=20, columns=30, share=0.1):
    return np.random.default_rng(seed).random((rows, columns)) < share


def drawn(*rows):
    return np.array([[cell == "#" for cell in row] for row in rows])


def on(cells, shape=None, num_envs=1, count=1, make=None, agents=None, **placement):
    """Robots and their goals, scattered on that map."""

    def build(world):
        world.add_agents("agents", count, shape or covey.Disc(0.04), **agents or {})
        world.add_bodies("goals", count, covey.Disc(0.01), collide=False)
        world.add_map("walls", cells, **{"cell": 0.1} | placement)

    def reset(world):
        world.scatter("agents", "goals", within="walls", gap=0.1)
        world["agents"].angle = world.uniform(count, high=7)

    return sandbox(build, num_envs, make, reset=reset)
