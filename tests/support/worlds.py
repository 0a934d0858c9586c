"""Small worlds made on the spot."""

import torch

import covey


def scenario(build, **hooks):
    """A scenario from functions of the world. Unless told otherwise, it observes positions and rewards nothing."""
    defaults = {
        "build": build,
        "reset": lambda world: None,
        "observe": lambda world: world["agents"].pos,
        "reward": lambda world: torch.zeros(world.num_envs),
    }
    methods = {name: staticmethod(hook) for name, hook in (defaults | hooks).items()}
    return type("Sandbox", (covey.Scenario,), methods)()


def sandbox(build, num_envs=1, make=None, **hooks):
    env = covey.make(scenario(build, **hooks), num_envs, **{"max_steps": 10**6} | (make or {}))
    env.reset()
    return env


def pair_world(a, b, num_envs, **settings):
    """Two free bodies, "a" and "b", and an agent that touches neither."""

    def build(world):
        world.configure(**settings)
        world.add_agents("agents", 1, covey.Disc(), collide=False)
        world.add_bodies("a", 1, a, movable=True, rotatable=True)
        world.add_bodies("b", 1, b, movable=True, rotatable=True)

    return sandbox(build, num_envs)


def push(env, force=(0.0, 0.0)):
    return env.step({n: torch.tensor(force).expand(env.num_envs, g.size, 2) for n, g in env.groups.items()})


def close(actual, expected, tolerance=1e-6):
    expected = torch.as_tensor(expected, dtype=actual.dtype).expand_as(actual)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
