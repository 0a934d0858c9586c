"""The least that other libraries' envs can be. Keywords become attributes."""

import gymnasium
import numpy as np
from gymnasium import spaces as gym
from pettingzoo import AECEnv
from pettingzoo.utils.conversions import aec_to_parallel


class Plain(gymnasium.Env):
    """Each episode is one step, which pays `pay`."""

    observation_space, action_space = gym.Box(0, 9, (1,)), gym.Discrete(3)
    obs, pay = np.zeros(1, np.float32), 1.0

    def __init__(self, **attributes):
        self.info, self.actions = {}, []
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.obs, self.info

    def step(self, action):
        self.actions.append(action)
        return self.obs, self.pay, True, False, self.info


class Pair(Plain):
    """Two agents in one Gymnasium env."""

    observation_space, action_space = gym.Tuple([gym.Box(0, 9, (1,))] * 2), gym.Tuple([gym.Discrete(4)] * 2)
    obs, pay = (np.float32([1]), np.float32([2])), (1.0, 3.0)


class Turns(AECEnv):
    """Two players take three turns each. `pay` gives their rewards after each."""

    def __init__(self):
        self.metadata, self.render_mode, self.possible_agents = {"is_parallelizable": True}, None, ["p_0", "p_1"]

    def observation_space(self, agent):
        return gym.Box(0, 9, (1,))

    def action_space(self, agent):
        return gym.Discrete(2)

    def observe(self, agent):
        return np.float32([self.t])

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.agent_selection = ["p_0", "p_1"], 0, "p_0"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            dict.fromkeys(self.agents, value) for value in (0, 0, False, False, {})
        )

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.t += 1
        self.terminations, self.agent_selection = dict.fromkeys(self.agents, self.t >= 6), self.agents[self.t % 2]
        self.pay()

    def pay(self):
        pass


class OnlyOne(Turns):
    def action_masks(self):
        return {agent: np.array([False, True]) for agent in self.agents}


def missed_mask():
    """Format 1 was written before a mask was found under this wrapper."""
    return aec_to_parallel(OnlyOne())
