"""Replaying the real lbforaging beside covey's, from its states. A step has no dice."""

import dataclasses
import itertools

import gymnasium
import numpy as np
import torch
from lbforaging.foraging import ForagingEnv

import covey
from covey.scenarios import lbf
from covey.util import options


class GridForagingEnv(ForagingEnv):
    """The reference declares a space for its grids that Gymnasium refuses. Only that is replaced."""

    def _get_observation_space(self):
        return gymnasium.spaces.Box(0, np.inf, (3, 2 * self.sight + 1, 2 * self.sight + 1))


def reference(scenario, max_steps=50):
    """The real env, with the scenario's options."""
    given = options.values(scenario) | {"sight": scenario.reach, "max_episode_steps": max_steps}
    return (GridForagingEnv if scenario.grid_observation else ForagingEnv)(**given)


def state_of(game):
    """As covey's memory holds it at the start of an episode."""
    cells, missing = np.argwhere(game.field), game.max_num_food - np.count_nonzero(game.field)
    return {
        "at": [player.position for player in game.players],
        "level": [player.level for player in game.players],
        "food_at": np.pad(cells, ((0, missing), (0, 0))),
        "food": np.pad(game.field[tuple(cells.T)], (0, missing)),
        "spawned": game._food_spawned,
    }


def compare(task, act, envs, steps, *, rules=lbf.LevelBasedForaging, max_steps=50, compile=True, **changes):
    """The number of env steps compared. `act` maps a covey `Step` to actions. A difference is an AssertionError."""
    scenario = dataclasses.replace(lbf.find(task.removeprefix("lbf/")), **changes)
    env = covey.make(rules(**options.values(scenario)), envs, max_steps=max_steps, compile=compile)
    games = [reference(scenario, max_steps) for _ in range(envs)]
    seeds, returns, step, over = itertools.count(), np.zeros(envs), env.reset(), np.ones(envs, bool)
    memory, seen = env.world.memory, [None] * envs
    for _ in range(steps):
        if over.any():
            for k in over.nonzero()[0]:
                seen[k], returns[k] = games[k].reset(seed=next(seeds))[0], 0
                for key, value in state_of(games[k]).items():
                    memory[key][k] = torch.as_tensor(np.array(value))
            step = env.observe()
            assert np.array_equal(step["agents"].obs.numpy(), seen), "observations"
        actions = act(step)
        actions = torch.as_tensor(actions["agents"] if isinstance(actions, dict) else actions)
        played = [game.step(row)[:3] for game, row in zip(games, actions.tolist(), strict=True)]
        seen, rewards, over = map(np.array, zip(*played, strict=True))
        step, returns = env.step({"agents": actions}), returns + rewards.sum(1)
        assert np.array_equal((step.final or step)["agents"].obs.numpy(), seen), "observations"
        assert step["agents"].mask is None
        assert np.allclose(step["agents"].reward.numpy(), rewards, rtol=1e-6, atol=0), "rewards"
        assert np.allclose(step.info["team_return"].numpy(), returns, rtol=1e-5, atol=1e-6), "team_return"
        assert step.done.tolist() == over.tolist(), "endings"
        assert step["agents"].terminated[:, 0].tolist() == [not game.field.any() for game in games], "terminations"
        at = np.array([[player.position for player in game.players] for game in games])
        assert np.array_equal(memory["at"].numpy()[~over], at[~over]), "positions"
    return envs * steps


class Foragers:
    """A competent team, which reads the world: all head for the first food that is left, and load it."""

    def __init__(self, noise=0.2):
        self.noise, self.random = noise, np.random.default_rng(0)
        self.steps_after_a_meal = 0

    def __call__(self, step):
        memory = {key: value.numpy() for key, value in step.source().world.memory.items()}
        self.steps_after_a_meal += int((memory["food"].sum(-1) < memory["spawned"]).sum())
        food = memory["food_at"][np.arange(len(memory["food"])), (memory["food"] > 0).argmax(-1)]
        down, right = np.moveaxis(food[:, None] - memory["at"], -1, 0)
        vertical = self.random.random(down.shape) * (abs(down) + abs(right)) < abs(down)
        moves = np.where(abs(down) + abs(right) == 1, 5, np.where(vertical, 1 + (down > 0), 3 + (right > 0)))
        return np.where(self.random.random(down.shape) < self.noise, self.random.integers(6, size=down.shape), moves)
