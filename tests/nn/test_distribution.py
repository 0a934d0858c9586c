import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from hypothesis import given

from covey.core.step import heads_of
from covey.nn.action_layers import ActionLayer, Unpacker
from covey.nn.distribution import ActionDistribution
from tests.support.tasks import Still, any_space, group_with, random_mask

CPU = torch.device("cpu")


def categorical(logits, mask):
    return ActionDistribution(heads_of(group_with(gym.Discrete(logits.shape[-1]))), [logits], mask)


def random_distribution(group, mask, batch, scale=1.0):
    """The same random distribution all over the batch."""
    layer = ActionLayer(heads_of(group), 1, 1.0)
    outputs = scale * torch.randn(layer.linear.out_features).expand(*batch, -1)
    return Unpacker(heads_of(group), CPU)(outputs, torch.zeros_like(layer.log_std), mask)


@given(any_space)
def test_every_choice_is_legal_in_any_space_however_extreme_the_logits(space):
    group = group_with(space)
    mask = random_mask(group, (3, 2))
    distribution = random_distribution(group, mask, (3, 2), scale=1e4)
    for values in (distribution.sample(), distribution.mode()):
        Still(group, mask).step({"agents": heads_of(group).join(values)})  # It raises for an illegal one.
        assert distribution.log_prob(values).isfinite().all()
        assert distribution.entropy(values).isfinite().all()


def test_ten_million_draws_give_no_illegal_action():
    generator = torch.Generator().manual_seed(0)
    for scale in (1e-3, 1, 30, 1e4, 1e30):
        legal = torch.rand(100_000, 5) < 0.4
        legal[:, 4] |= ~legal.any(-1)
        distribution = categorical(scale * (torch.randn(100_000, 5) - 5 * legal), legal)  # The illegal look best.
        for _ in range(20):
            assert legal.gather(1, distribution.sample(generator)[0][:, None]).all()


def test_thousands_of_actions_stay_normalised():
    legal = (torch.rand(5000) < 0.3).expand(5000, 5000)
    log_probs = categorical((20 * torch.randn(5000)).expand(5000, 5000), legal).log_prob([torch.arange(5000)])
    assert log_probs.logsumexp(0).item() == pytest.approx(0, abs=1e-5)
    assert torch.equal(log_probs.isfinite(), legal[0])


def test_an_empty_multidiscrete_head_adds_nothing():
    heads, logits = heads_of(group_with(gym.MultiDiscrete([2, 3]))), torch.randn(1, 3, requires_grad=True)
    distribution = ActionDistribution(heads, [torch.zeros(1, 2), logits], (None, torch.zeros(1, 3, dtype=torch.bool)))
    values = distribution.sample()
    total = distribution.log_prob(values) + 2 * distribution.entropy(values)
    assert (values[1].item(), total.item()) == (0, pytest.approx(math.log(2)))
    assert not torch.autograd.grad(total, logits)[0].any()


def test_a_legal_action_wins_even_with_a_logit_of_minus_infinity():
    distribution = categorical(torch.tensor([[math.inf, -math.inf]]), torch.tensor([[False, True]]))
    assert distribution.sample()[0].item() == distribution.mode()[0].item() == 1


def test_probabilities_entropy_and_gradients_cover_only_legal_actions():
    logits = torch.tensor([[0.0, 50.0, math.log(3)]], requires_grad=True)
    distribution = categorical(logits, torch.tensor([[True, False, True]]))
    log_probs = [distribution.log_prob([torch.tensor([a])]) for a in range(3)]
    assert [p.exp().item() for p in log_probs] == pytest.approx([0.25, 0, 0.75])
    entropy = distribution.entropy([])
    assert entropy.item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    (gradient,) = torch.autograd.grad(entropy + log_probs[0], logits)
    assert gradient[0, 1] == 0
    assert gradient.isfinite().all()
    assert gradient[0, 0] != 0


def test_sampled_frequencies_match_log_prob_with_a_conditional_head():
    group, draws = group_with(gym.MultiDiscrete([3, 4]), parents={(1,): (0,)}), 60_000
    table = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0]]).bool()
    distribution = random_distribution(group, (None, table.expand(draws, 3, 4)), (draws,))
    first, second = distribution.sample(torch.Generator().manual_seed(0))
    frequencies = torch.bincount(4 * first + second, minlength=12) / draws
    pairs = itertools.product(range(3), range(4))
    expected = [distribution.log_prob([torch.full((draws,), a) for a in pair])[0].exp().item() for pair in pairs]
    assert sum(expected) == pytest.approx(1)
    assert [p > 0 for p in expected] == [1, 1, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0]
    np.testing.assert_allclose(frequencies, expected, atol=0.007)


def test_a_box_is_a_gaussian_scaled_to_its_range():
    heads = heads_of(group_with(gym.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))))
    distribution = Unpacker(heads, CPU)(
        torch.tensor([0.2, 0.2]).expand(50_000, 2), torch.tensor([0.5, 2.0]).log(), None
    )
    expected = torch.distributions.Normal(torch.tensor([6.0, 0.2]), torch.tensor([2.5, 2.0]))
    (value,) = distribution.sample()
    torch.testing.assert_close(distribution.log_prob([value]), expected.log_prob(value).sum(-1))
    torch.testing.assert_close(distribution.entropy([value])[0], expected.entropy().sum())
    torch.testing.assert_close(value.mean(0), expected.mean, atol=0.05, rtol=0)
    torch.testing.assert_close(value.std(0), expected.stddev, atol=0.05, rtol=0)
