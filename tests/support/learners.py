"""Reaching into a run, and tasks for the algorithms that replay."""

from unittest import mock

import gymnasium
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces as gym

import covey
from covey.algos.sizes import Sizes
from covey.training.trainer import Trainer

SMALL = {
    "hidden": (16,),
    "warmup_steps": 100,
    "minibatch_size": 64,
    "target_rate": 0.1,
    "lr": 0.01,
    "updates_per_step": 1,
}
SMALL_DREAMS = {
    "warmup_steps": 100,
    "minibatch_size": 64,
    "sequence_length": 4,
    "imagined_steps": 4,
    "updates_per_step": 1,
}


def unlearning():
    """While it lasts, a run may end within its warm-up."""
    return mock.patch.object(Sizes, "_fit_warm_up")


def trained(env, algo, steps, num_envs=10, algo_args=None, **keywords):
    """The policy, the networks of its first learner, and the trainer. The run may only fill a replay buffer."""
    with (
        mock.patch.object(Trainer, "advance", autospec=True, side_effect=Trainer.advance) as advance,
        unlearning(),
    ):
        settings = (SMALL_DREAMS if getattr(algo, "name", algo) == "dreamer" else SMALL) | (algo_args or {})
        policy = covey.train(env, algo, steps=steps, num_envs=num_envs, algo_args=settings, verbose=False, **keywords)
    trainer = advance.call_args.args[0]
    return policy, trainer.learners[0].nets, trainer


def updated(learner, algorithm, batches):
    """The figures of an update on those batches."""
    outcome = learner.update(algorithm, [lambda batch=batch: batch for batch in batches], report=True)
    return learner.figures(algorithm.lr, iter(torch.cat(outcome).tolist()))


def replayed(trainer, learner=0):
    """A minibatch from the replay buffer, as that learner's `prepare` gets it."""
    storage, nets, algorithm = trainer.collector.storage, trainer.learners[learner].nets, trainer.algorithm
    if isinstance(algorithm, covey.OffPolicy):
        return storage.transitions(nets, algorithm.minibatch_size)
    return storage.sequences(nets, algorithm.minibatch_size // algorithm.sequence_length)


class Ladder(gymnasium.Env):
    """Three rungs. Action 0 climbs for 0 and action 1 for 1. Action 2 pays 10, and is legal only on the first rung.

    All rungs look alike to a network that has not been told otherwise, which it never is about action 2.
    """

    action_space, observation_space = gym.Discrete(3), gym.Box(0, 1, (3,))

    def show(self):
        return np.eye(4, 3, dtype=np.float32)[self.t] / 3 + 0.5, {"action_mask": np.int8([1, 1, self.t == 0])}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show()

    def step(self, action):
        assert action < 2 or self.t == 0, "illegal"
        self.t += 1
        obs, info = self.show()
        return obs, (0.0, 1.0, 10.0)[action], self.t == 3, False, info


class TwoStep(pettingzoo.ParallelEnv):
    """The game of Rashid et al. (2018). The first agent picks a matrix: 7 whatever both do, or [[0, 1], [1, 8]]."""

    possible_agents = ("agent_0", "agent_1")
    metadata = {}  # noqa: RUF012

    def observation_space(self, agent):
        return gym.Discrete(6)

    def action_space(self, agent):
        return gym.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.stage = list(self.possible_agents), 0
        return {"agent_0": 0, "agent_1": 3}, {}

    def step(self, actions):
        a, b = actions["agent_0"], actions["agent_1"]
        over, reward = self.stage > 0, (0, 7, (0, 1, 8)[a + b])[self.stage]
        self.stage, self.agents = self.stage or 1 + a, [] if over else self.agents
        each = [dict.fromkeys(self.possible_agents, value) for value in (float(reward), over, False, {})]
        return {"agent_0": self.stage, "agent_1": 3 + self.stage}, *each


class Jackpot(gymnasium.Env):
    """A corridor of 5 cells, for 20 steps. The actions are left, right, rest for 0.2, and the jackpot.

    That pays 5 and leads back to the first cell, but is legal only in the last. So the best return is 20.
    """

    action_space, observation_space = gym.Discrete(4), gym.Discrete(5)

    def show(self):
        return self.cell, {"action_mask": np.int8([self.cell > 0, self.cell < 4, 1, self.cell == 4])}

    def reset(self, *, seed=None, options=None):
        self.cell = self.t = 0
        return self.show()

    def step(self, action):
        assert self.show()[1]["action_mask"][action], "illegal"
        self.cell, self.t = self.cell + (-1, 1, 0, -4)[action], self.t + 1
        obs, info = self.show()
        return obs, (0.0, 0.0, 0.2, 5.0)[action], False, self.t == 20, info


class Bonus(gymnasium.Env):
    """Each of 21 steps shows a cue from 0 to 2. The action of that number pays 1, and the other two cost 1.

    Action 3 pays 2, but is legal only at every third step, when a flag is up. So the best return is 28,
    and guessing at the cues earns 9.3.
    """

    action_space, observation_space = gym.Discrete(4), gym.MultiDiscrete([3, 2])

    def show(self):
        self.cue, self.flag = int(self.np_random.integers(3)), self.t % 3 == 0
        return np.array([self.cue, self.flag]), {"action_mask": np.int8([1, 1, 1, self.flag])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        assert action < 3 or self.flag, "illegal"
        reward, self.t = 2.0 if action == 3 else 1.0 if action == self.cue else -1.0, self.t + 1
        obs, info = self.show()
        return obs, reward, False, self.t == 21, info
