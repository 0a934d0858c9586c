"""Playing covey's Overcooked and JaxMARL's side by side. Only `reference_for` and `compare` need JAX."""

import functools
import textwrap
import warnings

import numpy as np
import torch

import covey
from covey.scenarios.overcooked import game, layouts

# By JaxMARL's index of an object. Its floor stands for empty hands too, and a cook stands on floor.
_KINDS = torch.tensor(
    [
        *(-1, layouts.FLOOR, layouts.COUNTER, game.ONION, layouts.ONION_PILE, game.PLATE, layouts.PLATE_PILE),
        *(layouts.HATCH, layouts.POT, game.SOUP, layouts.FLOOR),
    ]
)
_PADDING = 4  # cells around its map
_WAYS = ((-1, 0), (1, 0), (0, 1), (0, -1))  # rows and columns, for each move


@functools.cache
def reference_for(layout, random_reset=False, max_steps=400):
    """JaxMARL's `reset` and `step_env`, over a batch. `layout` is a name or text."""
    import jax
    from jaxmarl.environments.overcooked.layouts import layout_grid_to_dict, overcooked_layouts
    from jaxmarl.environments.overcooked.overcooked import Overcooked

    plan = overcooked_layouts.get(layout) or layout_grid_to_dict(textwrap.dedent(layout))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        env = Overcooked(plan, random_reset, max_steps)
    reset, step = jax.jit(jax.vmap(env.reset)), jax.jit(jax.vmap(functools.partial(env.step_env, jax.random.key(0))))
    return lambda seed, envs: reset(jax.random.split(jax.random.key(seed), envs)), step


def memory_of(state):
    """JaxMARL's state, as covey remembers it."""
    inner = _tensor(state.maze_map).long()[:, _PADDING:-_PADDING, _PADDING:-_PADDING]
    kinds, (x, y) = _KINDS[inner[..., 0].flatten(1)], _tensor(state.agent_pos).long().unbind(-1)
    held = _KINDS[_tensor(state.agent_inv).long()]
    return {
        "kinds": kinds,
        "pots": inner[..., 2].flatten(1).where(kinds == layouts.POT, game.EMPTY),
        "cell": y * inner.shape[2] + x,
        "facing": _tensor(state.agent_dir_idx).long(),
        "held": held.where(held != layouts.FLOOR, game.NOTHING),
    }


def compare(task, act, envs, steps, **options):
    """The number of steps in which the two agreed; it fails at the first difference.

    Only a start has dice, so each episode is given JaxMARL's.
    """
    env = covey.make(f"overcooked/{task.rpartition('/')[2]}", envs, compile=True, **options)
    reset, advance = reference_for(env.scenario.layout, env.scenario.random_reset, env.max_steps)
    ours = env.reset()
    for count in range(steps):
        if count % env.max_steps == 0:
            (obs, state), total = reset(count, envs), 0
            for name, value in memory_of(state).items():
                if env.scenario.random_reset or name == "facing":
                    env.world.memory[name] = value
            ours = env.observe()
            _require_equal("the first obs", ours["agents"].obs, _both(obs))
        actions = act(ours)
        actions = actions["agents"] if isinstance(actions, dict) else actions
        obs, state, reward, done, info = advance(state, {f"agent_{i}": actions[:, i].numpy() for i in range(2)})
        ours = env.step(actions)
        frame, total = (ours.final or ours)["agents"], total + _both(reward)[:, 0]
        _require_equal("obs", frame.obs, _both(obs))
        _require_equal("reward", frame.reward, _both(reward) + env.scenario.shaping * _both(info["shaped_reward"]))
        _require_equal("team_return", ours.info["team_return"], total)
        _require_equal("the ending", frame.truncated, _both(done))
        assert not frame.terminated.any()
    return envs * steps


def cook(step, noise=0.2):
    """A player that goes for the nearest thing that it needs, and acts at random with the chance `noise`."""
    seen = step["agents"].obs.numpy()
    me, pot, counter, onions, plates, hatch, cooking, soup, plate, onion = (
        seen[..., plane] > 0 for plane in (0, 10, 11, 12, 14, 15, 18, 21, 22, 23)
    )

    def anywhere(cells):
        return cells.any((2, 3), keepdims=True)

    floor = ~(pot | counter | onions | plates | hatch | soup | plate | onion) | me
    reach = _distances(me, floor) < 99
    near = np.any(_around(reach), 0) & (seen[..., 1] == 0)
    due = (pot & cooking).sum((2, 3), keepdims=True) > plate.sum((2, 3), keepdims=True)
    pile, loose = np.where(due, plates, onions) & near, plate | onion | (soup & ~pot)
    fetch = np.where(anywhere(pile), pile | (loose & anywhere(pot & near)), loose)
    holds = [anywhere(me & thing) for thing in (onion, plate, soup)]
    wanted = np.select(holds, [pot & ~cooking, pot & cooking, hatch], fetch) & near & ~me
    above, below, right, left = _around(floor | (seen[..., 1] > 0))
    shared = counter & near & ((above & below) | (right & left))
    spare = np.where(anywhere(shared), shared, counter & near) & np.any(holds, 0)
    wanted = np.where(anywhere(wanted), wanted, spare)
    costs = np.stack([(way * me).sum((2, 3)) for way in _around(_distances(wanted, floor & (seen[..., 1] == 0)))], -1)
    faces_it = ((costs == 0) & seen[..., 2:6].any((2, 3))).any(-1)
    actions = torch.tensor(np.where(faces_it, game.INTERACT, costs.argmin(-1)))
    return actions.where(torch.rand(actions.shape) >= noise, torch.randint(6, actions.shape))


def _around(cells):
    """For each move, what the neighbour that way has."""
    return [np.roll(cells, (-down, -right), (2, 3)) for down, right in _WAYS]


def _distances(sources, floor):
    """Moves from the nearest of `sources` across `floor`, or 99."""
    found, before = np.where(sources, 0, 99), None
    while not np.array_equal(found, before):
        found, before = np.where(floor, np.minimum(found, np.min(_around(found), 0) + 1), found), found
    return found


def _tensor(array):
    return torch.tensor(np.asarray(array, np.float32))


def _both(by_agent):
    return torch.stack([_tensor(by_agent[f"agent_{i}"]) for i in range(2)], 1)


def _require_equal(name, ours, theirs):
    assert ours.shape == theirs.shape, name
    assert torch.equal(ours.float(), theirs), f"{name} differs at {(ours != theirs).nonzero()[0].tolist()}"
