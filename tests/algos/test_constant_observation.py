"""In a stateless game the normalised observation is all zeros."""

import gymnasium
import numpy as np
import pytest
import torch

import covey
from covey.nn.encoders import Encoder


class Levers(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 10.0 + action, True, False, {}


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu", "silu"])
def test_zeros_give_every_layer_a_gradient(activation):
    encoder = Encoder(Levers.observation_space, (16, 16), activation, None)
    encoder(torch.zeros(1, 1)).sum().backward()
    assert all(weight.grad.any() for name, weight in encoder.named_parameters() if name.endswith("bias"))


@pytest.mark.slow
def test_q_learning_finds_the_payoffs():
    policy = covey.train(Levers, "dqn", steps=4000, compile=False, verbose=False)
    assert policy.inspect(np.ones(1, np.float32)).q.tolist() == pytest.approx([10, 11, 12], abs=0.3)
