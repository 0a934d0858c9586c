"""Stand-ins that keep the conventions of SMAC, SMACv2's wrapper and EPyMARL's wrappers, awkward ones included."""

import numpy as np


class MultiAgentEnv:
    def get_env_info(self):
        sizes = {"state_shape": 2, "obs_shape": 3, "n_actions": 3}
        return sizes | {"n_agents": self.n_agents, "episode_limit": self.episode_limit}

    def seed(self):
        raise NotImplementedError

    render = close = seed


class Skirmish(MultiAgentEnv):
    """Actions: 0 is the no-op, 1 waits, and 2 hits for 1 of the enemy's 4 health. Unit 1 dies in the first step.

    A win pays 1 in all. Until an episode has ended, each reset launches a game and adds to the reward's divisor.
    """

    n_agents = 2

    def __init__(self, seed=None, episode_limit=5, continuing_episode=False, lost_at=None):
        self._seed, self.episode_limit, self.continuing, self.lost_at = seed, episode_limit, continuing_episode, lost_at
        self._sc2_proc, self._episode_count, self.timeouts, self.divisor, self.launches = None, 0, 0, 0, []

    def reset(self, terrain=0.0):
        if self._episode_count == 0:
            self._sc2_proc, self.divisor = "running", self.divisor + 4
            self.launches.append(self._seed)
        self.t, self.health, self.terrain = 0, 4, terrain
        return self.get_obs(), self.get_state()

    def step(self, actions):
        assert all(mask[action] for mask, action in zip(self.get_avail_actions(), actions, strict=True))
        damage = min(self.health, int((actions == 2).sum()))
        self.t, self.health = self.t + 1, self.health - damage
        info, over = {"battle_won": self.health == 0}, self.health == 0 or self.t == self.lost_at
        if not over and self.t >= self.episode_limit:
            over, self.timeouts = True, self.timeouts + 1
            info |= {"episode_limit": True} if self.continuing else {}
        self._episode_count += over
        return damage / self.divisor, over, info

    def get_obs(self):
        return [np.array([k, self.t, self.terrain]) for k in range(2)]

    def get_state(self):
        return np.array([self.health, self.launches[-1] or 0], np.float32)

    def get_avail_actions(self):
        return [[0, 1, 1], [1, 0, 0] if self.t else [0, 1, 1]]

    def seed(self):
        return self._seed

    def render(self, mode="human"):
        return np.full((8, 8, 3), self.health, np.uint8) if mode == "rgb_array" else None

    def close(self):
        self._sc2_proc = None


class Terrains:
    def __init__(self):
        self.rng = np.random.default_rng()


class Varied(MultiAgentEnv):
    """As SMACv2's wrapper: it draws each episode from an unseeded generator, and forwards what it lacks."""

    def __init__(self, **kwargs):
        self.distributions, self.env = {"terrain": Terrains()}, Skirmish(**kwargs)

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self):
        return self.env.reset(self.distributions["terrain"].rng.random())

    def render(self):
        return self.env.render()


class FiveValues(MultiAgentEnv):
    """As EPyMARL's wrapper of SMAC: it needs a seed, and its reset passes one to a method that takes none."""

    def __init__(self, seed, **kwargs):
        self.env = Skirmish(seed, **kwargs)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.env.seed(seed)
        return self.env.reset()[0], {}

    def step(self, actions):
        reward, over, info = self.env.step(actions)
        return self.get_obs(), reward, over, False, info

    def seed(self, seed=None):
        self.env.seed(seed)

    def get_obs(self):
        return self.env.get_obs()

    def get_state(self):
        return self.env.get_state()

    def get_avail_actions(self):
        return self.env.get_avail_actions()

    def get_env_info(self):
        return self.env.get_env_info()


class Matrix(MultiAgentEnv):
    """One step, whose reward is the sum of the actions. Its reset returns nothing."""

    n_agents, episode_limit, drawn = 2, 1, 0.0

    def reset(self):
        pass

    def step(self, actions):
        return actions.sum(), True, {}

    def get_obs(self):
        return np.full((2, 3), self.drawn)

    def get_state(self):
        return np.zeros(2)

    def get_avail_actions(self):
        return np.ones((2, 3))


class OwnRewards(Matrix):
    """As EPyMARL's wrapper of Gymnasium without `common_reward`. Each agent earns its action, for two steps."""

    episode_limit = 9

    def reset(self, seed=None, options=None):
        self.t, self.drawn = 0, self.drawn if seed is None else seed
        return self.get_obs(), {}

    def step(self, actions):
        self.t += 1
        return self.get_obs(), actions.tolist(), False, self.t == 2, {}
