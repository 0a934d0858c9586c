"""An env on which it is known beforehand whether greedy or sampled actions earn more."""

import gymnasium
import numpy as np

import covey

QUICK = {"steps": 8, "num_envs": 2, "algo_args": {"lr": 1e-9}, "verbose": False}


class Habit(gymnasium.Env):
    """It pays `change` for each action that differs from the last, and `noise` times a draw at the end.

    The observation is constant, so greedy actions never change. An untrained policy's samples do, half the time.
    """

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, change=1.0, noise=0.0, render_mode=None):
        self.change, self.noise = change, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.actions = []
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.actions.append(int(action))
        done, changed = len(self.actions) == 5, len({*self.actions[-2:]}) > 1
        return np.zeros(1, "f"), self.change * changed + done * self.noise * self.np_random.normal(), done, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Restless(Habit):
    """Each step also pays 1, and an episode with both actions is a success."""

    def step(self, action):
        obs, reward, done, *_ = super().step(action)
        return obs, reward + 1, done, False, {"is_success": len({*self.actions}) > 1}


def untrained(env=Habit, **keywords):
    return covey.train(env, **QUICK | keywords)
