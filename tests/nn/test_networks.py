import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import covey
from covey.connectors import OneHot
from covey.nn.encoders import Encoder
from covey.policy.facade import mapping_of
from tests.support.envs import Bandit, Gift, Recall


def train(env, algo="ppo", steps=6000, encoder=None, connectors=(), callbacks=(), **settings):
    settings = {"rollout_steps": 14, "lr": 0.01, "hidden": (16,)} | settings
    settings = ({"memory_units": 16} if settings.get("memory") else {}) | settings
    return covey.train(
        env,
        algo,
        steps=steps,
        num_envs=20,
        algo_args=settings,
        encoder=encoder,
        connectors=connectors,
        callbacks=callbacks,
        verbose=False,
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("algo", "memory"),
    [("ppo", "lstm"), ("ppo", "gru"), ("ppo", "mingru"), ("a2c", "gru"), ("pg", "lstm"), ("ppo", None)],
)
def test_a_memory_task_is_solved_with_memory_and_not_without(algo, memory):
    score = covey.evaluate(train(Recall, algo, 6000 if algo == "ppo" else 20_000, memory=memory), Recall).return_mean
    assert score == 1 if memory else abs(score) < 0.25


@pytest.mark.parametrize("env", [Recall, Gift])
@pytest.mark.parametrize("share", [True, False])
def test_the_update_replays_memory_exactly_across_restarts_and_turns(env, share):
    rows, rollout = [], 14 * 20 * (2 if env is Gift else 1)  # env steps
    settings = {"epochs": 1, "minibatch_size": rollout, "sequence_length": 5, "lr": 0.1, "share_weights": share}
    train(env, steps=1500, memory="lstm", callbacks=[lambda row, _: rows.append(row)], **settings)
    assert max(abs(row["agents/kl"]) for row in rows) < 1e-9
    assert np.isfinite([row["agents/entropy"] for row in rows]).all()


def test_memory_is_cleared_exactly_at_episode_starts_and_never_by_log_prob():
    policy, env = train(Recall, steps=100, memory="gru"), covey.make(Recall, 2)

    def memory():
        return mapping_of(policy).runners["agents"][0].memory["actor"].clone()

    def after(*observations):
        fresh = covey.Policy(mapping_of(policy).fork(0))
        for obs in observations:
            fresh.act([[obs]])
        return mapping_of(fresh).runners["agents"][0].memory["actor"][0]

    step, episode = env.reset(), []
    for t in range(11):
        if t == 6:
            step = env.reset([True, False])
        episode = [*([] if t in (0, 4, 6, 10) else episode), step["agents"].obs[0].item()]
        step = env.step(policy(step))
        policy.log_prob([[1]] * 5, [[1]] * 5)
        torch.testing.assert_close(memory()[0], after(*episode))
    policy.reset([True, False])
    assert memory().flatten(1).any(1).tolist() == [False, True]


def test_a_users_module_receives_the_nested_observation_intact_also_with_an_lstm():
    space = gym.Dict(a=gym.Tuple([gym.Discrete(3), gym.Box(0, 255, (2, 2), np.uint8)]), b=gym.MultiBinary(2))

    class Own(torch.nn.Module):
        def forward(self, obs):
            assert (obs["a"][0].shape[1:], obs["a"][1].shape[1:], obs["b"].shape[1:]) == ((3,), (2, 2), (2,))
            return obs["a"][0]

    def make():
        return Bandit(gym.Discrete(3), None, space, pay=lambda obs, action: float(action == obs["a"][0]))

    policy = train(make, steps=2000, encoder=Own(), connectors=[OneHot()], memory="lstm")
    assert covey.evaluate(policy, make, episodes=20).return_mean == 1


@pytest.mark.parametrize(
    ("shape", "convolutions"), [((7, 7, 20), 2), ((4, 84, 84), 3), ((40, 60, 3), 3), ((3, 3, 2), 0)]
)
def test_images_get_a_cnn(shape, convolutions):
    encoder = Encoder(gym.Dict(image=gym.Box(0, 255, shape, np.uint8), n=gym.Discrete(2)), (8,), "relu")
    assert sum(isinstance(module, torch.nn.Conv2d) for module in encoder.modules()) == convolutions
    assert encoder({"image": torch.zeros(2, 3, *shape, dtype=torch.uint8), "n": torch.zeros(2, 3).long()}).shape == (
        2,
        3,
        8,
    )
