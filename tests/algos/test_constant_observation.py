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
@pytest.mark.parametrize("layer_norm", [False, True])
def test_zeros_give_every_layer_a_gradient(activation, layer_norm):
    encoder = Encoder(Levers.observation_space, (16, 16), activation, None, layer_norm=layer_norm)
    (encoder(torch.zeros(1, 1)) * torch.arange(16)).sum().backward()
    assert all(weight.grad.any() for name, weight in encoder.named_parameters() if name.endswith("bias"))


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "steps"), [("dqn", 4000), ("pqn", 20_000)])
def test_q_learning_finds_the_payoffs(algo, steps):
    policy = covey.train(Levers, algo, steps=steps, compile=False, verbose=False)
    assert policy.inspect(np.ones(1, np.float32)).q.tolist() == pytest.approx([10, 11, 12], abs=0.3)
