"""Games in which an agent earns something after its death."""

import numpy as np
import pettingzoo
from gymnasium import spaces as gym

STAY, SACRIFICE, FALL = range(3)


class Decoy(pettingzoo.ParallelEnv):
    """At its first step the decoy stays, or dies usefully or in vain. At the last, both earn 1, 10 or 0 for that.

    Only the decoy's choice tells which, as neither sees more than the time. With a `wage`, they earn that at each
    step instead, times the same factor, until a time limit.
    """

    possible_agents = ("decoy", "runner")
    metadata = {}  # noqa: RUF012

    def __init__(self, length=3, wage=0.0, truncates=False):
        self.length, self.wage, self.truncates = length, wage, truncates

    def observation_space(self, agent):
        return gym.Box(0, 1, (2,))

    def action_space(self, agent):
        return gym.Discrete(3)

    def seen(self):
        return dict.fromkeys(self.agents, np.float32([self.t == 0, self.t / self.length * (not self.wage)]))

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return self.seen(), {}

    def step(self, actions):
        self.choice, self.t = actions["decoy"] if self.t == 0 else self.choice, self.t + 1
        last, obs = self.t == self.length, self.seen()
        over = {name: (last and not self.wage) or (name == "decoy" and self.choice != STAY) for name in self.agents}
        self.agents = [name for name in over if not (over[name] or last)]
        pay = (1.0, 10.0, 0.0)[self.choice] * (self.wage or last)
        flags = over, {name: last and not over[name] for name in over}
        return obs, dict.fromkeys(self.possible_agents, pay), *flags[:: -1 if self.truncates and not last else 1], {}
