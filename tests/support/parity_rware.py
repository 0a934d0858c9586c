"""Replaying the real rware beside covey's, from its states and with its dice."""

import dataclasses
import itertools

import gymnasium
import numpy as np
import torch
from rware import warehouse

import covey
from covey.core import spaces
from covey.scenarios import rware
from covey.scenarios.rware.game import RobotWarehouse
from covey.util import options


class WarehouseWithDice(RobotWarehouse):
    """rware breaks ties among four robots or more by the order of a Python set, so those count as dice too."""

    def build(self, world):
        super().build(world)
        world.remember("dice", len(self.floor.goals), dtype=torch.int64)
        world.remember("favoured", self.n_agents, dtype=torch.bool)

    def draw_requests(self, world):
        return world.memory["dice"]

    def precedence(self, world):
        return super().precedence(world) - 1 + self.n_agents * world.memory["favoured"]


class WatchedGenerator:
    """In place of the reference's, during a step. It notes which of the candidates each goal's delivery drew."""

    def __init__(self, game):
        self.game, self.generator, self.dice, self.goal = game, game.np_random, [0] * len(game.goals), -1

    def choice(self, candidates):
        requested = {(shelf.x, shelf.y) for shelf in self.game.request_queue}
        self.goal = next(k for k, goal in enumerate(self.game.goals) if k > self.goal and goal in requested)
        chosen = self.generator.choice(candidates)
        self.dice[self.goal] = candidates.index(chosen)
        return chosen


def reference(scenario, max_steps=500):
    """The real env, with the scenario's options."""
    given = options.values(scenario) | {
        "reward_type": warehouse.RewardType[scenario.reward_type.upper()],
        "observation_type": warehouse.ObservationType[scenario.observation_type.upper()],
        "image_observation_layers": [warehouse.ImageLayer[x.upper()] for x in scenario.image_observation_layers],
    }
    return warehouse.Warehouse(**given, max_steps=max_steps)


def state_of(game):
    """As covey's memory holds it."""
    load = [robot.carrying_shelf.id if robot.carrying_shelf else 0 for robot in game.agents]
    return {
        "at": [(robot.y, robot.x) for robot in game.agents],
        "facing": [robot.dir.value for robot in game.agents],
        "load": load,
        "standing": np.where(np.isin(game.grid[1], load), 0, game.grid[1]).ravel(),
        "requests": [shelf.id for shelf in game.request_queue] or [0],
    }


def compare(task, act, envs, steps, *, rules=WarehouseWithDice, max_steps=500, compile=True, **changes):
    """The number of env steps compared. `act` maps a covey `Step` to actions. A difference is an AssertionError."""
    scenario = dataclasses.replace(rware.find(task.removeprefix("rware/")), **changes)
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
            assert_same_observations(env, step, seen, games[0])
        actions = act(step)
        actions = torch.as_tensor(actions["agents"] if isinstance(actions, dict) else actions)
        played = [play(game, row) for game, row in zip(games, actions.tolist(), strict=True)]
        seen, rewards, over, dice, moved = map(list, zip(*played, strict=True))
        memory["dice"], memory["favoured"] = torch.tensor(dice), torch.tensor(moved) & (scenario.n_agents > 3)
        step, over, returns = env.step({"agents": actions}), np.array(over), returns + np.sum(rewards, 1)
        assert_same_observations(env, step.final or step, seen, games[0])
        assert step["agents"].mask is None
        assert step["agents"].reward.tolist() == rewards, "rewards"
        assert step.info["team_return"].tolist() == returns.tolist(), "team_return"
        assert step.done.tolist() == over.tolist(), "endings"
        idle = [game._cur_inactive_steps == scenario.max_inactivity_steps for game in games]
        assert step["agents"].terminated[:, 0].tolist() == idle, "terminations"
        for k in (~over).nonzero()[0]:
            for key, value in state_of(games[k]).items():
                assert np.array_equal(memory[key][k].numpy(), value), key
    return envs * steps


def play(game, actions):
    before, game.np_random = [(robot.x, robot.y) for robot in game.agents], (watched := WatchedGenerator(game))
    seen, rewards, over, _, _ = game.step(actions)
    game.np_random = watched.generator
    moved = [bool(was != (robot.x, robot.y)) for was, robot in zip(before, game.agents, strict=True)]
    return seen, rewards, over, watched.dice, moved


def assert_same_observations(env, step, seen, game):
    """A nested one is compared as a policy reads it: flattened, in the order of its space."""
    space, ours = game.observation_space[0], step["agents"].obs
    if isinstance(space, gymnasium.spaces.Dict):
        assert list(ours) == list(space)
        seen = [[gymnasium.spaces.flatten(space, each) for each in row] for row in seen]
        ours = spaces.features(env.groups["agents"].observation_space, ours)
    assert np.array_equal(ours.numpy(), np.array(seen, np.float32)), "observations"


class Couriers:
    """A competent team, which reads the world: each fetches a requested shelf, delivers it and puts it away."""

    def __init__(self, noise=0.1):
        self.noise, self.random = noise, np.random.default_rng(0)
        self.deliveries = 0.0

    def __call__(self, step):
        env = step.source()
        scenario, memory = env.scenario, {key: value.numpy() for key, value in env.world.memory.items()}
        self.deliveries += float(step["agents"].reward.sum())
        shape = memory["load"].shape
        moves = [[self.move(scenario.floor, memory, k, robot) for robot in range(shape[1])] for k in range(shape[0])]
        moves = np.where(self.random.random(shape) < self.noise, self.random.integers(5, size=shape), moves)
        return (
            np.dstack([moves, self.random.integers(2, size=(*shape, scenario.msg_bits))])
            if scenario.msg_bits
            else moves
        )

    def move(self, floor, memory, k, robot):
        standing, requests = memory["standing"][k].reshape(floor.rows, -1), memory["requests"][k].tolist()
        load, at = memory["load"][k, robot], tuple(memory["at"][k, robot].tolist())
        places, standing = floor.shelves.tolist(), standing.tolist()

        def wanted(row, column):
            if not load:
                return standing[row][column] in requests and standing[row][column]
            return (row, column) in floor.goals if load in requests else places[row][column]

        if wanted(*at):
            return 4
        first, queue = dict.fromkeys(map(tuple, memory["at"][k].tolist())), [at]
        for cell in queue:  # A breadth-first search, around the other robots.
            for facing, (down, right) in enumerate([(-1, 0), (1, 0), (0, -1), (0, 1)]):
                row, column = to = (cell[0] + down, cell[1] + right)
                if to in first or not (0 <= row < floor.rows and 0 <= column < floor.columns):
                    continue
                if load and standing[row][column]:
                    continue
                first[to] = facing if cell == at else first[cell]
                if wanted(row, column):
                    clockwise = [0, 3, 1, 2]
                    return [1, 3, 3, 2][(clockwise.index(first[to]) - clockwise.index(memory["facing"][k, robot])) % 4]
                queue.append(to)
        return self.random.integers(1, 4)
