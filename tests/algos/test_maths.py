from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.algos.optimizer import Optimizer
from covey.data import returns


def advantages(value, reward, acting, ended, end_value, last_value, last_acting=True):
    floats = {"value": value, "reward": reward, "end_value": end_value, "last_value": last_value}
    flags = {"acting": acting, "ended": ended, "last_acting": last_acting}
    advantage, valid = returns.advantages(
        **{k: torch.tensor(v).float() for k, v in floats.items()},
        **{k: torch.tensor(v).bool() for k, v in flags.items()},
        gamma=0.5,
        gae_lambda=0.5,
    )
    return advantage.tolist(), valid.tolist()


def test_advantages_are_discounted_sums_of_td_errors():
    errors = [1 + 0.5 * 2 - 1, 0 + 0.5 * 3 - 2, 2 + 0.5 * 4 - 3]
    expected = [errors[0] + errors[1] / 4 + errors[2] / 16, errors[1] + errors[2] / 4, errors[2]]
    assert advantages([1, 2, 3], [1, 0, 2], [1, 1, 1], [0, 0, 0], [0, 0, 0], 4) == (expected, [True] * 3)


@pytest.mark.parametrize(("end_value", "expected"), [(0, 0.0), (10, 5.0)])
def test_nothing_crosses_the_end_of_an_episode_but_the_value_of_its_final_observation(end_value, expected):
    assert advantages([1, 7], [1, 100], [1, 1], [1, 0], [end_value, 0], 50)[0][0] == expected


def test_rewards_add_up_between_an_agents_own_turns():
    waiting = advantages([1, 99, 3, 99], [1, 2, 0, 4], [1, 0, 1, 0], [0, 0, 0, 1], [0] * 4, 99)
    alone = advantages([1, 3], [3, 4], [1, 1], [0, 1], [0] * 2, 99)
    assert waiting == ([alone[0][0], 0, alone[0][1], 0], [True, False, True, False])


def test_a_turn_whose_outcome_is_not_in_yet_is_left_out():
    assert advantages([1, 4, 9], [1, 5, 5], [1, 1, 0], [0] * 3, [0] * 3, 99, False) == ([2, 0, 0], [True, False, False])


def step_by_step(value, reward, acting, ended, end_value, last_value, last_acting, gamma=0.5, trace=0.5):
    """From the last step back, with the lambda return of the agent's next turn and the rewards until then."""
    advantage, valid, ahead, earned, known = [], [], last_value, 0.0, last_acting
    for t in reversed(range(len(value))):
        if ended[t]:
            ahead, earned, known = end_value[t], 0.0, True
        earned += reward[t]
        valid.insert(0, acting[t] and known)
        advantage.insert(0, earned + gamma * ahead - value[t] if valid[0] else 0.0)
        if acting[t]:
            ahead, earned, known = value[t] + trace * advantage[0], 0.0, True
    return advantage, valid


NUMBER = st.integers(-9, 9)


@given(
    st.lists(st.tuples(NUMBER, NUMBER, st.booleans(), st.booleans(), NUMBER), min_size=1, max_size=40),
    NUMBER,
    st.booleans(),
)
def test_the_scan_equals_a_loop_over_any_turns_and_lives(steps, last_value, last_acting):
    columns = *zip(*steps, strict=True), last_value, last_acting
    (found, valid), (expected, known) = advantages(*columns), step_by_step(*columns)
    assert (found, valid) == (pytest.approx(expected, abs=1e-4), known)


def test_the_policy_loss_is_clipped_only_where_the_change_pays():
    ratio, advantage = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]), torch.tensor([2.0, -2, 2, -2, 2])
    loss = covey.PPO(clip=0.2).policy_loss(ratio.log(), advantage)
    assert loss.tolist() == pytest.approx([-2.4, 3, -1, 1.6, -2.2])


def test_the_value_loss_is_clipped_only_where_the_change_pays():
    nets = SimpleNamespace(critic=lambda batch: torch.tensor([1.0, -1.0, 0.1]))
    batch = covey.Batch(value=torch.zeros(3), target=torch.ones(3))
    for clip, expected in ((None, [0, 2, 0.405]), (0.2, [0.32, 2, 0.405])):
        assert covey.PPO(value_clip=clip).critic_loss(nets, batch)["value_loss"].tolist() == pytest.approx(expected)


def adam_for(layer, most, compiled):
    optimizer = Optimizer(layer.parameters(), most, flags=torch.zeros(1, dtype=torch.int32) if compiled else None)
    optimizer.lr.fill_(0.1)
    return optimizer


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("most", [0.5, 1000])
def test_the_optimizer_is_torchs_adam_with_norm_clipping(compiled, most):
    ours, theirs, inputs = torch.nn.Linear(70, 2), torch.nn.Linear(70, 2), torch.randn(5, 4, 70)
    theirs.load_state_dict(ours.state_dict())
    optimizer = adam_for(ours, most, compiled)
    adam = torch.optim.Adam(theirs.parameters(), lr=0.1, eps=1e-5)
    for batch in inputs:
        optimizer.step(optimizer.gradient(loss := ours(batch).square().sum()), loss.detach())
        norm = optimizer.latest[0].item()
        adam.zero_grad()
        theirs(batch).square().sum().backward()
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.parameters(), most).item(), rel=1e-4)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_leaves_the_weights_alone(compiled, bad):
    layer = torch.nn.Linear(1, 1)
    before = layer.weight.clone()
    optimizer = adam_for(layer, None, compiled)
    for gradient, loss in (([1, bad], 7.0), ([1.0, 1.0], 8.0)):  # The first offence stays on record.
        optimizer.step(torch.tensor(gradient), torch.tensor(loss))
    assert not np.isfinite(optimizer.latest[0].item())
    assert optimizer.latest[1] == 7
    assert torch.equal(layer.weight, before)
