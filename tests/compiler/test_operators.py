"""Compiled equals eager, for every operator in the table."""

import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from covey.compiler import native, operators
from covey.compiler.graph import Untraceable
from covey.compiler.kernel import trace
from tests.support.compiling import assert_like_eager, compiled, with_gradients

EXTREMES = torch.tensor(
    [0, -0.0, 1, -1, 0.5, 1e-40, -1e-30, 1e-8, 88, -88, -104, 1e30, -3e38, math.inf, -math.inf, math.nan]
)

ELEMENTWISE = {
    "arithmetic": lambda a, b: [a + b, a - b, 2 - a, a * b, a / b, -a, a.add(b, alpha=0.5), a.abs(), a.reciprocal()],
    "activations": lambda a, b: [a.addcmul(a, b, value=0.5), functional.softplus(a), functional.softplus(a, 2, 5)],
    "roots": lambda a, b: [a.sqrt(), a.rsqrt(), a**2, a**3, a**-1, a**0, a.abs() ** 0.5, a.sign(), a.sgn()],
    "transcendental": lambda a, b: [a.exp(), a.expm1(), a.log(), a.log1p(), a.tanh(), a.sigmoid(), a.erf(), a.atanh()],
    "comparisons": lambda a, b: [a == b, a != b, a < b, a <= 0.5, a > b, a >= b, a.isnan(), a.isfinite()],
    "logic": lambda a, b: [(x := a > 0) & (y := b > 0), x | y, x ^ y, ~x, x * y, x + y, x == y, x.float(), x.long()],
    "named logic": lambda a, b: [a.logical_and(b), a.logical_or(b), a.logical_xor(b), a.logical_not(), a.bool()],
    "choices": lambda a, b: [
        a.where(b > 0, b),
        a.masked_fill(b < 0, -math.inf),
        a.maximum(b),
        torch.min(a, b),
        a.minimum(b),
    ],
    "clamps": lambda a, b: [
        a.clamp(-1, 2),
        a.clamp_min(0),
        a.clamp_max(b),
        a.clamp(b, b + 1),
        a.relu(),
        a.nan_to_num(),
    ],
    "rounding": lambda a, b: [a.floor(), a.ceil(), a.trunc(), (2.5 * a).round(), a.div(b, rounding_mode="trunc")],
    "remainders": lambda a, b: [  # Torch's own is NaN if the quotient overflows.
        *(rest(a.masked_fill(a < -1e38, -5), b * (b.abs() > 1e-9)) for rest in (torch.remainder, torch.fmod)),
        *(a % math.pi, a.clamp(-99, 99) // b.clamp_min(0.3), a.isinf()),
    ],
    "angles": lambda a, b: [a.atan(), a.atan2(b), a.asin(), a.acos(), a.copysign(b), a.hypot(b)],
    "waves": lambda a, b: [wave(a.masked_fill(a.abs() > 1e8, math.inf)) for wave in (torch.sin, torch.cos, torch.tan)],
    "powers": lambda a, b: [a.clamp(-9, 9) ** 1.5, 0.9 ** a.clamp(-99, 99), a.clamp(-9, 9).lerp(b.clamp(-9, 9), 0.3)],
    "doubles": lambda a, b: [(a.double() * b + 1e-8).sqrt().float(), a.double() > b],
    "in place": lambda a, b: [(a + 1).clamp_min_(0).log_(), a.clone().zero_(), a.clone().fill_(3), a.clone().copy_(b)],
    "new": lambda a, b: [
        *(torch.zeros_like(a), torch.ones_like(a), torch.full_like(a, 2), torch.empty_like(a).zero_(), a.detach()),
        *(a.new_zeros(len(a), 2), a.new_ones(len(a)), a.new_full((len(a),), 4), a.new_empty(len(a)).fill_(1)),
        *(torch.zeros(len(a), 3), torch.ones(len(a)), torch.full((len(a), 1), 5.0), torch.empty(len(a)).zero_()),
        *(
            a * torch.tensor(2.0),
            a[:, :1] * torch.arange(3),
            a[:, :1] * torch.linspace(0, 1, 4),
            a[..., None] * torch.eye(2)[0],
        ),
    ],
}


@pytest.mark.slow_after(8)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_operator_treats_every_pair_of_extreme_values_as_torch_does(name):
    a, b = torch.cartesian_prod(EXTREMES, EXTREMES).T.reshape(2, -1, 2)
    a, b = torch.cat([a, 3 * torch.randn(9, 2)]), torch.cat([b, 3 * torch.randn(9, 2)])
    assert_like_eager(ELEMENTWISE[name], a, b, atol=1e-37, rtol=1e-5)


@pytest.mark.parametrize(("name", "most"), [("exp", 2), ("log", 2), ("tanh", 3), ("expm1", 3), ("log1p", 3)])
def test_a_function_is_good_to_a_few_ulps_over_all_floats(name, most):
    x = torch.arange(-(2**31), 2**31, 1021).int().view(torch.float32)[:, None]
    found, exact = compiled(getattr(torch, name), x)(x), getattr(torch, name)(x.double())
    finite = exact.float().isfinite()
    torch.testing.assert_close(found[~finite], exact.float()[~finite], equal_nan=True)
    size = exact.float().abs()
    ulp = torch.nextafter(size, torch.tensor(math.inf)).double() - size
    assert ((found - exact).abs() / ulp)[finite].max() <= most


@pytest.mark.skipif(native.vector_lanes() < 8, reason="this processor may have no fused multiply-add")
def test_a_matrix_product_has_fused_multiply_adds_but_elementwise_code_rounds_as_torch_does():
    near_one = 1 + 2**-12  # Its square is 1 + 2^-11 + 2^-24, whose last term a float cannot hold.
    x, weights = torch.tensor([[1, 0, near_one]] * 3), torch.tensor([[-(1 + 2**-11)], [0], [near_one]])
    product, by_hand = compiled(lambda x: (x @ weights, x[:, 2] * near_one + weights[0]), x)(x)
    assert product.flatten().tolist() == [2**-24] * 3
    assert by_hand.tolist() == [0] * 3


def test_a_layer_works_out_only_the_outputs_that_are_used():
    x, weights = torch.randn(5, 3, 8), torch.randn(8, 20)

    def some(x):
        return (x @ weights).tanh().sum(1)[:, 11:13]

    assert_like_eager(some, x)
    schedule = trace(lambda tracer: some(tracer.input(x))).executable.schedule
    assert sum(map(schedule.multiply_adds, schedule.stages[0].per_tile)) == 3 * 8 * 2


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_wave_is_good_to_a_float_for_any_angle_that_floats_can_tell_apart(name):
    x = torch.cat([torch.linspace(-7, 7, 10**5), torch.logspace(-9, 8, 10**5)])[:, None]
    assert (compiled(getattr(torch, name), x)(x) - getattr(torch, name)(x.double())).abs().max() < 1.2e-7


def written_in_parts(x, k):
    """Each view sees what is written through the others."""
    first, flat, earlier = x[:, 0], x.flatten(1), x[..., 1] + 0
    x[..., 1] += k[..., 0]
    first.mul_(2)
    flat[:, -1] = 5
    x[:, :, [0]] = x.view_as(x)[..., -1:] * 3
    return x, first, flat, earlier


SHAPED = {
    "views": lambda x, k: [
        *(x.flatten(1), x.flatten(0, 1).view(-1, *x.shape[1:]), x.mT.reshape(len(x), -1), x[:, None].squeeze(1)),
        *(x.permute(1, 0, 2).transpose(0, 1), x[:, -1], x[:, ::2, 1:], x.flip(1, 2), x[:, :1].expand(-1, 3, -1)),
        *(*x.unbind(2), *x.split(2, 1), *x.split([1, x.shape[2] - 1], 2), x[:, 0].t().t(), x[:], x.repeat(1, 2, 1)),
        *(x.roll(1, 1), x + torch.arange(x.shape[1:].numel()).view(x.shape[1:]).roll(2), x.roll((-1, 3), (2, 1))),
    ],
    "joins": lambda x, k: [torch.cat([x, x[..., :1], 2 * x], -1), torch.stack([x, -x], 1), torch.cat([x, k], 2)],
    "sums": lambda x, k: [x.sum(1), x.sum((1, 2), keepdim=True), x.mean(-1), (x > 0).sum(1), k.sum(1), x.var(2), k % 1],
    "extremes": lambda x, k: [
        x.amax(1),
        x.amin((1, 2)),
        *x.max(2),
        *x.min(1, True),
        x.argmax(2),
        x.argmin(1),
        k.amax(1),
    ],
    "flags": lambda x, k: [(x > 0).any(1), (x > -1).all(2), k.any(1, True), (x > 0).any((1, 2))],
    "over the rows": lambda x, k: [
        x.sum(0),
        x.mean(),
        (x - x.mean(0)) / (x.var(0, correction=0) + 1),
        x / (x > 0).sum().clamp_min(1),
    ],
    "indexing": lambda x, k: [
        x.gather(2, k),
        x.scatter(2, k, 7.0),
        x.scatter(2, k, x[..., :1] + 1),
        x.scatter_add(2, k, k * 1.0),
        x.scatter_reduce(2, k, k * 1.0, "amax"),
        x.index_put([k[..., 0] > 0], torch.tensor(7.0)),
    ],
    "picking": lambda x, k: [
        *(x[:, :, [1, 0, -1]], x[:, [0, 0], [1, 0]], x.index_select(2, torch.tensor([1, 1])), (x > 0)[..., [1]]),
        *(x[torch.arange(len(x)), 0, k[:, 0, 0]], x[torch.arange(len(x))[:, None], :, k[..., 0] - 1]),
        *(
            torch.arange(40.0).view(20, 2)[k],
            torch.eye(5, dtype=torch.bool)[k, k[:, :1]],
            k.repeat(1, 1, 30)[..., [22]],
        ),
    ],
    "assigning": lambda x, k: [
        x.index_put([torch.arange(len(x)), torch.tensor(0), k[:, 0, 0]], x[:, -1, -1]),
        x.index_put([torch.arange(len(x))[:, None], torch.tensor([0, 0])], x[:, :1], accumulate=True),
        x.index_put([k[..., 0] > 0], torch.arange(x.shape[2]) / 2),
        (x[:, 0, :, None] - x[:, 0, None])[:, ~torch.eye(x.shape[2], dtype=torch.bool)],
        *written_in_parts(x.clone(), k),
    ],
    "ordering": lambda x, k: [
        *(
            *x.sort(stable=True, dim=2),
            *x.sort(stable=True, dim=1, descending=True),
            (x > 0).byte().argsort(stable=True),
        ),
        *(x.topk(2).values, x.unfold(2, 2, 1)),
        *(x.cumsum(2), (x > 0).cumsum(1), x.tril(), x.triu(1), x.diagonal(0, 1, 2), x.diagonal(1, 2, 1)),
        *(functional.pad(x, (1, 2), value=3), functional.pad(x, (-1, 1, 2, 0)), functional.pad(k > 0, (0, 1))),
    ],
    "lengths": lambda x, k: [x.norm(dim=2), x.norm(1, 1), x.norm(math.inf, 2, True), torch.cdist(x, x[:, :1] + 1)],
    "integers": lambda x, k: [
        *((k - 2) & 5, k | 2**40, k.byte() ^ 3, ~k.byte(), ~k, k.logical_and(k - 1)),
        *((k - 3) // 2, (k - 3) % -3, (k - 3).fmod(2), (9 - 7 * k).div(k + 1, rounding_mode="trunc"), (k - 2).abs()),
        *(k.int() * 2**30, k.byte() - 2, (k.to(torch.int8) * 100).long(), (10 * x).short(), k.int().sum(1), k.floor()),
    ],
    "softmax": lambda x, k: [x.softmax(1), x.where(x > x.amin(2, True), -math.inf).log_softmax(2), x.logsumexp(2)],
    "products": lambda x, k: [
        x @ x.mT,
        x[:, 0].T @ x[:, -1],
        x.flatten().dot(x.flatten()),
        x[:, 0] @ torch.ones(x.shape[2]),
    ],
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", SHAPED)
@settings(max_examples=4)
@given(rows=st.integers(1, 70), agents=st.integers(1, 4), width=st.integers(2, 5), ties=st.booleans())
def test_an_operator_over_axes_takes_any_shape(name, rows, agents, width, ties):
    x = torch.randn(rows, agents, width)
    assert_like_eager(SHAPED[name], x.round() if ties else x, torch.randint(width, (rows, agents, 1)), atol=1e-4)


def test_a_number_that_torch_would_wrap_around_is_refused():
    with pytest.raises(Untraceable, match="cannot hold"):
        compiled(lambda x: x == 256, torch.zeros(3, 2, dtype=torch.uint8))


def test_sorting_puts_nan_last_and_a_tensor_that_is_made_and_then_changed_is_no_constant():
    x = torch.tensor([[1, math.nan, -3, math.nan, math.inf], [-0.0, 0, 0, -math.inf, 0]])
    assert_like_eager(lambda x: [*x.sort(stable=True), *x.sort(stable=True, descending=True)], x)
    assert_like_eager(lambda x: x + torch.arange(5.0).add_(1), x)


def test_the_extremes_of_a_row_with_nan_are_nan_and_its_place():
    x = torch.tensor([[1, math.nan, 3, math.nan], [-math.inf] * 4, [2, 5, 5, math.inf]])
    assert_like_eager(lambda x: [x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)], x)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_any_kind_of_integer_is_read(dtype):
    x = torch.tensor([[0, 1], [-1, 2**40], [127, 255]]).to(dtype)
    assert_like_eager(lambda x: [x.float() / 2, x.long() * 3 - 1, x != 0], x)


@pytest.mark.slow
@settings(max_examples=12)
@given(rows=st.integers(1, 200), agents=st.integers(1, 3), widths=st.lists(st.integers(1, 90), min_size=2, max_size=3))
def test_layers_of_any_width_have_torchs_gradients(rows, agents, widths):
    layers = [torch.nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    network = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))
    assert_like_eager(with_gradients(network, [*network.parameters()]), torch.randn(rows, agents, widths[0]), atol=2e-4)


def attention(x, weight):
    query, key = (x @ weight[:, :4]).chunk(2, -1)
    return (query @ key.mT).softmax(-1) @ x


DIFFERENTIATED = {
    **{
        name: lambda x, w, name=name: getattr(functional, name)(x @ w)
        for name in ("relu", "elu", "silu", "gelu", "softplus", "leaky_relu", "sigmoid", "tanh")
    },
    "scaled elus": lambda x, w: functional.selu(x @ w) + functional.celu(x @ w, 2) + functional.elu_(x @ w, 0.5),
    "layer norm": lambda x, w: functional.layer_norm(x @ w, (5,), w[0], w[1]),
    "attention": attention,
    "huber": lambda x, w: functional.huber_loss(x @ w, x, reduction="none"),
    "masked choice": lambda x, w: (
        (x @ w).where(x >= x[..., :1], -math.inf).log_softmax(-1).gather(-1, x.argmax(-1, True))
    ),
    "clipping": lambda x, w: torch.minimum((x @ w).exp().clamp(0.8, 1.2) * x, x @ w).amax(1),
    "slices": lambda x, w: torch.cat([(x @ w)[:, 0, 1:3], (x * w[2]).mean(1)], 1),
    "windows": lambda x, w: (x @ w).unfold(2, 3, 2),
    "convolution": lambda x, w: functional.conv2d((x @ w)[:, None], w[None, None, :2, :2]),
    "twins": lambda x, w: (
        torch.baddbmm(w[:2, None], x.flatten(0, 1).expand(2, -1, -1), torch.stack([w, w.T])).amin(0).view_as(x)
    ),
    "embedding": lambda x, w: functional.embedding(x.argmax(-1), w).tanh(),
    "batch mean": lambda x, w: (x @ w - (x @ w).mean(0)).square(),
    "length": lambda x, w: (x @ w).norm(dim=-1),
}


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_a_gradient_equals_autograds(name):
    weight = torch.randn(5, 5, requires_grad=True)
    assert_like_eager(
        with_gradients(lambda x: DIFFERENTIATED[name](x, weight), [weight]), torch.randn(45, 3, 5), atol=3e-4
    )


def test_a_power_is_the_nearest_float_and_so_exact_where_it_can_be():
    special = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, -2.5, 1e-40, 1e30, -1e30, math.inf, -math.inf, math.nan])
    whole = torch.arange(-12.0, 17)
    pairs = torch.cartesian_prod(*[torch.cat([special, whole, 10 * torch.rand(40)])] * 2)
    powers = lambda x, y: [x**y, 10.0**y, x**5, x**-3, x**1.5]  # noqa: E731
    found, expected = compiled(powers, *pairs.T)(*pairs.T), [each.float() for each in powers(*pairs.T.double())]
    torch.testing.assert_close(found, expected, atol=1.5e-45, rtol=1.2e-7, equal_nan=True)
    exact = (pairs[:, 0].double() ** pairs[:, 1].double()) == expected[0]
    assert found[0][exact].equal(expected[0][exact])
    assert found[1][: len(special) + 23][-11:].tolist() == [10**k for k in range(11)]


def test_these_tests_use_every_operator_in_the_table(monkeypatch):
    used, table = set(), dict(operators.OPERATORS)
    for name, entry in table.items():
        monkeypatch.setitem(
            operators.OPERATORS, name, lambda *a, name=name, entry=entry, **k: (used.add(name), entry(*a, **k))[1]
        )
    monkeypatch.setattr("covey.compiler.native.load", lambda *_, **__: None)
    x, weight = torch.randn(4, 3, 5), torch.randn(5, 5, requires_grad=True)
    for function in ELEMENTWISE.values():
        compiled(function, x[:, 0], x[:, 1])
    for function in SHAPED.values():
        compiled(function, x, x.argmax(2, True))
    for function in DIFFERENTIATED.values():
        compiled(with_gradients(lambda x, function=function: function(x, weight), [weight]), x)
    assert [name for name in table if table[name] not in map(table.get, used)] == []  # Synonyms share an entry.


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_vectors_give_the_same(capability):
    """Torch's "default" has the four lanes of NEON."""
    program = f"import {__name__} as t"
    program += "; t.test_layers_of_any_width_have_torchs_gradients.hypothesis.inner_test(45, 2, [19, 70, 3])"
    program += "; t.test_an_elementwise_operator_treats_every_pair_of_extreme_values_as_torch_does('transcendental')"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, check=True)
