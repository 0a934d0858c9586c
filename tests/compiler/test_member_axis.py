"""Code under a hidden axis of members gives what it gives each of them alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.compiler.member_axis import MemberAxis
from covey.util import members, seeds
from covey.util.members import PartingError, PerMember

CPU = torch.device("cpu")
SHARED = torch.linspace(-1, 1, 16).view(4, 4)


def into_a_view(x):
    (y := torch.zeros(4, 8))[:, ::2] = x
    return y[:, 2:6]


def gradient(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad((x @ SHARED).tanh().square().sum(), x)[0]


STEPS = [
    torch.tanh,
    torch.t,
    into_a_view,
    gradient,
    lambda x: x @ SHARED,
    lambda x: x - x.mean(0),
    lambda x: x * x.sum().double(),
    lambda x: x.sort(1).values,
    lambda x: x.index_select(0, x[0].argsort()),
    lambda x: x.clone().index_copy_(0, x[:1, 0].gt(0).long(), x[3:]),
    lambda x: x.clone().index_add_(0, x[0].argsort()[:2], x[2:]),
    lambda x: x.clone().clamp_(-0.5, 0.5),
    lambda x: torch.add(x, 1, out=torch.empty(4, 4)),
    lambda x: torch.searchsorted(x.flatten().sort().values, SHARED.flatten()).view(4, 4).float(),
    lambda x: x.contiguous().view(torch.uint8).flip(0).view(torch.float32),
    lambda x: x + torch.randn(4, 4),
    lambda x: torch.nn.functional.dropout(x, 0.5),
]


def program(steps, seed):
    with seeds.initializing(seed, "test"):
        x = torch.rand(4, 4, generator=seeds.generator(seed, "start", CPU)) - 0.5
        for step in steps:
            x = step(x)
        return x


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), max_size=6), st.booleans())
def test_any_program_gives_each_member_its_own_result(steps, exact):
    with members.using(axis := MemberAxis(3, exact=exact)):
        result = program(steps, PerMember([5, 6, 7]))
    expected = torch.stack([program(steps, seed) for seed in (5, 6, 7)])
    torch.testing.assert_close(axis.whole(result), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("read", [bool, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.item])
def test_python_gets_a_value_only_if_all_members_have_it(read):
    axis = MemberAxis(3, exact=True)
    values = axis.stacked(torch.tensor([1.0, -1.0, 2.0]))
    with members.using(axis):
        assert read(values != 0)
        with pytest.raises(PartingError) as error:
            read(values > 0)
    first, second, third = error.value.labels
    assert first == third != second


def test_no_member_may_write_to_what_they_share():
    shared = torch.zeros(())
    with members.using(MemberAxis(2, exact=True)), pytest.raises(RuntimeError, match="that they share"):
        shared.add_(torch.ones(()))
    assert shared == 0
