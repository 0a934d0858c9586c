import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from hypothesis import given

from covey.core import spaces
from covey.util import nested
from tests.support.tasks import Still, any_space, group_with, random_mask


def is_legal(space, action, mask):
    """For one agent, written apart from the library's own check."""
    if isinstance(space, gym.Dict | gym.Tuple):
        keys = space.keys() if isinstance(space, gym.Dict) else range(len(space))
        return all(is_legal(space[key], action[key], mask[key]) for key in keys)
    if isinstance(space, gym.Box):
        return space.contains(action.numpy())
    if isinstance(space, gym.Discrete):
        return action >= space.start and bool(mask[action - space.start])
    return all(mask[i][choice] for i, choice in enumerate(action))


@given(any_space)
def test_sampled_actions_are_legal_and_reach_the_env_unchanged(space):
    group = group_with(space)
    env = Still(group, mask := random_mask(group, (3, 2)))
    action = env.sample_actions()["agents"]
    for at in np.ndindex(3, 2):
        assert is_legal(space, *nested.apply(lambda x, at=at: x[at], (action, mask)))
    env.step({"agents": action})
    for sent, received in zip(*(spaces.split(space, a, "") for a in (action, env.received[0]["agents"])), strict=True):
        assert torch.equal(sent, received)


def test_sampled_actions_are_uniform_over_the_legal_ones():
    mask = torch.tensor([True, False, True, True]).expand(6000, 2, 4)
    action = Still(group_with(gym.Discrete(4)), mask, num_envs=6000).sample_actions()["agents"]
    np.testing.assert_allclose(action.flatten().bincount() / 12000, [1 / 3, 0, 1 / 3, 1 / 3], atol=0.015)


def masked(**keywords):
    mask = torch.ones(3, 2, 4, dtype=torch.bool)
    mask[2, 1, 3] = False
    return Still(group_with(gym.Discrete(4)), mask, **keywords)


def test_an_illegal_action_is_refused_with_its_env_agent_and_the_legal_ones():
    env = masked()
    with pytest.raises(ValueError, match=r"env 2, agent agents_1: action is choice 3, which is illegal.*\[0, 1, 2\]"):
        env.step(torch.full((3, 2), 3))
    assert env.received == []


def test_illegal_actions_can_be_passed_on_and_counted():
    env = masked(illegal="pass")
    env.step(torch.full((3, 2), 3))
    env.step(torch.full((3, 2), 3))
    assert env.illegal_actions == 2
    assert (env.received[0]["agents"] == 3).all()


def test_the_action_of_an_agent_that_is_not_acting_is_ignored():
    acting = torch.tensor([[True, False]]).expand(3, 2)
    masked(acting=acting).step(torch.tensor([[0, 3], [0, 99], [0, 3]]))
    env = Still(group_with(gym.Box(-1, 1, (1,))), acting=acting)
    env.step(torch.tensor([[0.5], [np.nan]]).expand(3, 2, 1))
    assert env.received[0]["agents"][0].tolist() == [[0.5], [0.0]]


def test_a_head_with_no_legal_action_is_an_error_that_names_it():
    mask = torch.ones(3, 2, 4, dtype=torch.bool)
    mask[1, 0] = False
    env = Still(group_with(gym.Dict(move=gym.Discrete(4))), {"move": mask})
    message = r"env 1, agent agents_0: action\['move'\] has no legal choice"
    with pytest.raises(ValueError, match=message):
        env.sample_actions()
    with pytest.raises(ValueError, match=message):
        env.step({"agents": {"move": torch.zeros(3, 2, dtype=torch.long)}})


def test_an_empty_multidiscrete_head_yields_zero_which_is_legal():
    mask = (torch.ones(3, 2, 2, dtype=torch.bool), torch.zeros(3, 2, 5, dtype=torch.bool))
    env = Still(group_with(gym.MultiDiscrete([2, 5])), mask)
    action = env.sample_actions()["agents"]
    assert (action[..., 1] == 0).all()
    env.step(action)
    with pytest.raises(ValueError, match=r"action\[1\] is choice 1"):
        env.step(torch.ones(3, 2, 2, dtype=torch.long))


def test_a_conditional_mask_follows_its_parents_choice():
    table = torch.eye(3, dtype=torch.bool).expand(50, 2, 3, 3)  # The order must equal the unit.
    group = group_with(
        gym.Dict([("order", gym.Discrete(3)), ("unit", gym.Discrete(3))]), parents={("order",): ("unit",)}
    )
    env = Still(group, {"unit": None, "order": table}, num_envs=50)
    action = env.sample_actions()["agents"]
    assert torch.equal(action["order"], action["unit"])
    assert action["unit"].unique().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"action\['order'\].*illegal"):
        env.step({"agents": action | {"order": (action["order"] + 1) % 3}})


def test_heads_cannot_depend_on_each_other():
    with pytest.raises(ValueError, match="depends on itself"):
        Still(group_with(gym.MultiDiscrete([2, 2]), parents={(0,): (1,), (1,): (0,)}))


def test_continuous_actions_are_clamped_in_a_copy():
    env = Still(group_with(gym.Box(np.float32([-1, 0]), np.float32([1, 5]))))
    action = torch.tensor([-np.inf, 7.0]).repeat(3, 2, 1)
    env.step(action)
    assert env.received[0]["agents"][0, 0].tolist() == [-1, 5]
    assert action[0, 0].tolist() == [-np.inf, 7]


@pytest.mark.parametrize(
    ("space", "actions", "message"),
    [
        (gym.Box(-1, 1, (2,)), torch.full((3, 2, 2), np.nan), "env 0, agent agents_0.*got NaN"),
        (gym.Box(-1, 1, (2,)), torch.zeros(3, 2), r"'agents'.*shape \[3, 2, 2\], got \[3, 2\]"),
        (gym.Box(-1, 1, (2,)), torch.zeros(1, 2, 2), r"got \[1, 2, 2\]"),
        (gym.Box(-1, 1, (2,)), "left", "must be a tensor or array, got a str"),
        (gym.Box(-1, 1, (2,)), None, "must be a tensor or array"),
        (gym.Box(-1, 1, (2,)), {}, "entry for group 'agents'"),
        (gym.Box(-1, 1, (2,)), {"agent": 0}, "unknown group 'agent'. Did you mean 'agents'"),
        (gym.Discrete(3), torch.zeros(3, 2), "must be integers"),
        (gym.Discrete(3), torch.full((3, 2), 3), "one of 3 choices, counted from 0, got 3"),
        (gym.Discrete(3), torch.full((3, 2), -1), "got -1"),
        (gym.Dict(a=gym.Discrete(3)), {"agents": {"b": 0}}, r"keys \['a'\], got keys \['b'\]"),
    ],
)
def test_bad_actions_are_refused_before_anything_changes(space, actions, message):
    env = Still(group_with(space))
    with pytest.raises(ValueError, match=message):
        env.step(actions)
    assert env.received == []
