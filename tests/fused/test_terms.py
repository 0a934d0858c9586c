"""The kernels of a loss's terms against torch's distributions and the papers' formulas."""

import math

import pytest
import torch
from gymnasium import spaces as gym
from torch import distributions

import covey
from covey.core.step import heads_of
from covey.fused import launching
from covey.fused.terms import of_choice
from covey.nn.distribution import ActionDistribution, Gaussian
from tests.support.interpreter import SHARED_MEMORY
from tests.support.tasks import group_with

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy meets infinities.


def with_gradients(y, *inputs):
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    return [y, *torch.autograd.grad(y, inputs, weights)]


def assert_same(found, expected, *inputs):
    pair = (with_gradients(y, *inputs) for y in (found, expected))
    torch.testing.assert_close(*pair, atol=1e-5, rtol=1e-4, equal_nan=True)


def choices(logits, mask):
    return ActionDistribution(heads_of(group_with(gym.Discrete(logits.shape[-1]))), [logits], mask)


@pytest.mark.parametrize("is_masked", [True, False])
@pytest.mark.parametrize("n", [1, 5, 16, 70])
def test_log_probabilities_and_entropies_of_choices(interpreter, n, is_masked):
    outputs = (3 * torch.randn(13, 3, n + 2)).requires_grad_()  # as if there were another head
    legal = (torch.rand(13, 3, n) < 0.5) | (torch.rand(13, 3, n).argsort() == 0) | (not is_masked)
    ours = choices(outputs[..., 1:-1], legal if is_masked else None)
    chosen = (torch.rand(13, 3, n) + legal).argmax(-1)

    def theirs():
        return distributions.Categorical(logits=outputs[..., 1:-1].where(legal, -1e30))

    assert_same(ours.log_prob([chosen]), theirs().log_prob(chosen), outputs)
    assert_same(ours.entropy([chosen]), theirs().entropy(), outputs)
    assert interpreter.launched == ["categorical"] * 8


def test_illegal_choices_empty_masks_and_nans_are_as_in_plain_torch(interpreter):
    logits = torch.tensor([[1.0, 2, 3], [1, 2, 3], [1, math.nan, 3], [1, math.nan, 3], [1e30, -1e30, 0]])
    mask = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 1]]).bool()
    chosen = torch.tensor([1, 0, 2, 2, 0])
    for name in ("log_prob", "entropy"):
        found = getattr(choices(logits.requires_grad_(), mask), name)([chosen])
        with launching.allowed(False):
            assert_same(found, getattr(choices(logits, mask), name)([chosen]), logits)
    assert of_choice(logits[:2], None, torch.tensor([3, -1])).isnan().all()


@pytest.mark.parametrize("spread", [(2,), (3, 2), (100, 3, 2)])
@pytest.mark.parametrize("is_squashed", [True, False])
def test_the_density_of_a_gaussian(interpreter, spread, is_squashed):
    normal, mean, log_std = (torch.randn(shape, requires_grad=True) for shape in ((100, 3, 2), (100, 3, 2), spread))
    found = Gaussian(mean, 0.3 * log_std, (0, 1) if is_squashed else None).log_density(5 * normal)
    expected = distributions.Normal(mean, (0.3 * log_std).exp()).log_prob(5 * normal)
    expected = expected + is_squashed * 2 * (5 * normal).double().cosh().log().float()
    torch.testing.assert_close(
        *(with_gradients(y, normal, mean, log_std) for y in (found, expected)), atol=1e-3, rtol=1e-4
    )
    assert interpreter.launched == ["elementwise"] * 4


def test_ppos_surrogate_on_both_sides_of_its_range_at_ties_and_with_nans(interpreter):
    ratios, advantages = torch.tensor([0.1, 0.69, 0.71, 1, 1.29, 1.31, 9, math.nan]), torch.tensor([-2, 0, 3, math.nan])
    log_ratio, advantage = (x.clone().requires_grad_() for x in torch.meshgrid(ratios.log(), advantages, indexing="ij"))
    found, ratio = covey.PPO(clip=0.3).policy_loss(log_ratio, advantage), log_ratio.exp()
    assert_same(found, -torch.minimum(ratio * advantage, ratio.clamp(0.7, 1.3) * advantage), log_ratio)
    found = covey.PPO(clip=0.3).policy_loss(log_ratio, advantage)[:-1, :-1]
    ratio = log_ratio.exp()
    assert_same(found, -torch.minimum(ratio * advantage, ratio.clamp(0.7, 1.3) * advantage)[:-1, :-1], advantage)
    assert interpreter.launched


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_they_build_within_the_shared_memory(interpreter, capability):
    interpreter.build_for(capability)
    x, mask = torch.randn(4, 5, requires_grad=True), torch.rand(4, 5) < 0.5
    of_choice(x, mask, torch.zeros(4, dtype=torch.int64)), of_choice(x, None, None)
    Gaussian(x, x[0], (0, 1)).log_density(x), covey.PPO().policy_loss(x, x.detach())
    assert not interpreter.refusals
    assert len(interpreter.shared_memory) == 12
