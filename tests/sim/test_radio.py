import gymnasium.spaces as gym
import pytest
import torch

import covey
from covey import dynamics
from tests.support.worlds import close, sandbox


def talkers(radio, num_envs=1, continuous=True, **team):
    def build(world):
        world.add_agents("agents", 3, covey.Disc(), pos=[(0, 0), (1, 0), (3, 0)], radio=radio, **team)

    return sandbox(build, num_envs, {"continuous_actions": continuous}, observe=lambda world: world.hear("agents"))


@pytest.mark.parametrize("model", [dynamics.Static(), dynamics.Forward(), dynamics.Holonomic(rotation=True)])
def test_a_message_follows_however_many_inputs_there_are(model):
    env, inputs = talkers(covey.Radio(2), dynamics=model), len(model.ranges)
    assert env.groups["agents"].action_space.low.tolist() == [-1] * inputs + [0, 0]
    said = torch.rand(1, 3, 2)
    heard = env.step(torch.cat([-torch.ones(1, 3, inputs), said], -1))["agents"].obs
    assert torch.equal(heard, said[:, [[1, 2], [0, 2], [0, 1]]])
    assert not env.reset()["agents"].obs.any()


def test_a_word_is_the_last_digit_of_a_discrete_action_and_arrives_one_hot():
    env = talkers(covey.Radio(4), continuous=False)
    assert env.groups["agents"].action_space == gym.Discrete(36)
    heard = env.step(torch.tensor([[0, 6 * 4 + 3, 1]]))["agents"].obs
    assert heard[0, 0].tolist() == [[0, 0, 0, 1], [0, 1, 0, 0]]
    close(env.world["agents"].force[0, 1], [1, 0])


def test_words_may_go_with_continuous_moves():
    env = talkers(covey.Radio(2, discrete=True))
    assert env.groups["agents"].action_space == gym.Dict(move=gym.Box(-1, 1, (2,)), say=gym.Discrete(2))
    step = env.step({"agents": {"move": torch.zeros(1, 3, 2), "say": torch.tensor([[0, 1, 0]])}})
    assert step["agents"].obs[0, 2].tolist() == [[1, 0], [0, 1]]


def heard_ones(radio, num_envs=1):
    env = talkers(radio, num_envs, dynamics=dynamics.Static())
    return env, env.step(torch.ones(num_envs, 3, 1))["agents"].obs[..., 0]


def test_nothing_arrives_from_beyond_the_range_or_from_an_inactive_speaker():
    env, heard = heard_ones(covey.Radio(range=2.5))
    assert heard[0].tolist() == [[1, 0], [1, 1], [0, 1]]
    env.world["agents"].active[0, 2] = False
    assert env.world.hear("agents")[0, ..., 0].tolist() == [[1, 0], [1, 0], [0, 0]]


def test_each_listener_has_its_own_losses_and_noise_and_listening_twice_agrees():
    env, heard = heard_ones(covey.Radio(loss=0.3, noise=0.1), 10_000)
    arrived = heard != 0
    close(arrived.float().mean(0), 0.7, 0.02)
    close((arrived[:, 1, 0] & arrived[:, 2, 0]).float().mean(), 0.49, 0.02)
    close(heard[arrived].std(), 0.1, 0.003)
    assert torch.equal(env.world.hear("agents")[..., 0], heard)


def test_neighbors_can_carry_their_messages():
    sensors = {"near": covey.Neighbors(2, 2.5, messages=True)}
    env = talkers(covey.Radio(), dynamics=dynamics.Static(), sensors=sensors)
    env.step(torch.tensor([[[0.1], [0.2], [0.3]]]))
    close(env.world["agents"].sense("near")["items"][0, ..., 4], [[0.2, 0], [0.1, 0.3], [0.2, 0]])


def test_a_team_without_a_radio_cannot_be_heard():
    with pytest.raises(ValueError, match="'agents' cannot be heard"):
        talkers(None)
