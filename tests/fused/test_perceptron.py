"""The perceptron's kernels against torch's own layers."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from covey.fused import launching
from covey.fused.perceptron import Layer, perceptron
from covey.fused.stacking import stacked
from covey.nn.layers import ACTIVATIONS
from tests.support.interpreter import SHARED_MEMORY

FORWARD, BACKWARD = "perceptron_forward", "perceptron_backward"


def layers_of(widths, activation="tanh", members=(), by_input=False):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        weight = torch.randn(*members, inputs, outputs) / inputs**0.5
        weight = weight.mT if by_input else weight.mT.contiguous()
        layers.append(Layer(weight.requires_grad_(), torch.randn(*members, outputs, requires_grad=True), activation))
    return [*layers[:-1], layers[-1]._replace(activation="none")]


def by_formula(x, layers, offset=None):
    for weight, bias, activation in layers:
        x = torch.einsum("...ri,...oi->...ro", x.double(), weight.double()) + bias[..., None, :]
        if offset is not None:
            x, offset = x + offset.repeat_interleave(x.shape[-2] // offset.shape[-2], -2), None
        x = x if activation == "none" else ACTIVATIONS[activation]()(x)
    return x.float()


def outcome(function, x, layers, offset=None):
    y = function(x, layers, offset)
    given = [x, *(tensor for layer in layers for tensor in layer[:2]), *([] if offset is None else [offset])]
    return [y, *torch.autograd.grad(y.sin().sum(), [each for each in given if each.requires_grad])]


def assert_is_like_the_formula(*given):
    torch.testing.assert_close(outcome(perceptron, *given), outcome(by_formula, *given), atol=2e-4, rtol=1e-4)


@pytest.mark.slow
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    widths=st.lists(st.sampled_from([7, 1, 16, 33, 64, 100]), min_size=2, max_size=5),
    activation=st.sampled_from([*ACTIVATIONS]),
    members=st.sampled_from([(), (3,), (2, 2)]),
    rows=st.integers(1, 20),
    repeat=st.sampled_from([0, 1, 3]),
    by_input=st.booleans(),
    needs_input=st.booleans(),
)
def test_values_and_gradients(interpreter, widths, activation, members, rows, repeat, by_input, needs_input):
    torch.manual_seed(0)
    interpreter.launched.clear()
    x = torch.randn(rows * max(repeat, 1), *members, widths[0], requires_grad=needs_input).movedim(0, -2)
    offset = torch.randn(*members, rows, widths[1], requires_grad=True) if repeat else None
    assert_is_like_the_formula(x, layers_of(widths, activation, members, by_input), offset)
    assert interpreter.launched[-1] == BACKWARD
    assert not interpreter.refusals


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_program_takes_many_tiles_and_a_nan_stays_in_its_row(interpreter, activation):
    x, layers = torch.randn(150, 5, requires_grad=True), layers_of([5, 9, 2], activation)
    assert_is_like_the_formula(x, layers)
    x.detach()[70, 1] = torch.nan
    assert perceptron(x, layers).isnan().nonzero().tolist() == [[70, 0], [70, 1]]


@pytest.mark.parametrize(
    ("widths", "kernels"), [([200, 8, 8, 3], 1), ([4, 8, 300], 1), ([4, 130, 3], 0), ([4] * 7, 2), ([128] * 3, 2)]
)
def test_wide_layers_are_torchs_and_long_chains_are_cut(interpreter, widths, kernels):
    x, layers = torch.randn(2, 5, widths[0]), layers_of(widths, members=(2,))
    assert_is_like_the_formula(x, layers, torch.randn(2, 5, widths[1], requires_grad=True))
    interpreter.launched.clear()
    perceptron(x, layers, torch.randn(2, 5, widths[1], requires_grad=True))
    assert interpreter.launched == [FORWARD] * kernels


def test_an_input_of_the_wrong_width_is_torchs_error_and_launches_nothing(interpreter):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        perceptron(torch.randn(4, 6), layers_of([5, 8, 2]))
    assert not interpreter.launched
    launching.verdicts.clear()


def test_its_output_may_be_changed_in_place(interpreter):
    x, layers = torch.randn(4, 5), layers_of([5, 8, 2])
    found, expected = (outcome(lambda *given, f=f: f(*given).mul_(2), x, layers) for f in (perceptron, by_formula))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap", "autograd of vmap"])
def test_many_runs_are_one_launch(interpreter, order):
    x, layers = torch.randn(2, 6, 5), layers_of([5, 8, 2], members=(3, 2))  # 3 runs of 2 agents, on the same inputs
    weights = [layer[:2] for layer in layers]

    def loss(weights):
        return perceptron(x, [Layer(*w, each.activation) for w, each in zip(weights, layers, strict=True)]).sin().sum()

    def total(weights):
        return torch.vmap(loss)(weights).sum()

    for _ in range(2):
        interpreter.launched.clear()
        if order == "autograd of vmap":
            found = torch.autograd.grad(total(weights), [*itertools.chain(*weights)])
        else:
            gradient = torch.vmap(torch.func.grad(loss)) if order == "vmap of grad" else torch.func.grad(total)
            found = itertools.chain(*gradient([(w.detach(), b.detach()) for w, b in weights]))
    assert interpreter.launched == [FORWARD, BACKWARD]
    torch.testing.assert_close([*found], outcome(by_formula, x.expand(3, -1, -1, -1), layers)[1:])


@pytest.mark.slow
def test_second_derivatives_and_jacobians_are_torchs(interpreter):
    x, layers = torch.randn(3, 5), [Layer(w.detach(), b.detach(), name) for w, b, name in layers_of([5, 8, 2])]
    func = torch.func
    for transform in (func.jacrev, func.hessian, lambda f: func.jacrev(func.jacrev(f))):
        found, expected = (transform(lambda x, f=f: f(x, layers).square().sum(0))(x) for f in (perceptron, by_formula))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("spacing", ["even", "uneven", "apart"])
def test_weights_are_stacked_with_no_copy_if_they_are_evenly_spaced(spacing):
    flat = torch.randn(60)
    members = [[flat[at : at + 6].view(2, 3), flat[at + 6 : at + 8]] for at in (1, 12, 23 + (spacing == "uneven"))]
    if spacing == "apart":
        members[1] = [torch.randn(60).as_strided(x.shape, x.stride(), x.storage_offset()) for x in members[1]]
    members = [[x.detach().requires_grad_() for x in member] for member in members]
    weights, biases = stacked(members)
    torch.testing.assert_close([weights, biases], [torch.stack(kind) for kind in zip(*members, strict=True)])
    assert (weights.data_ptr() == members[0][0].data_ptr()) == (spacing == "even")
    torch.testing.assert_close(torch.autograd.grad(weights.square().sum(), members[2][0])[0], 2 * members[2][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "widths", "precision"),
    [((8, 6), [18, 64, 64, 5], "high"), ((8, 6), [40, 128, 1], "highest"), ((9, 0), [18, 64, 64, 5], "highest")],
)
def test_it_builds_within_the_shared_memory(interpreter, capability, widths, precision):
    interpreter.build_for(capability)
    torch.set_float32_matmul_precision(precision)
    try:
        perceptron(torch.randn(4, widths[0]), layers_of(widths))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (interpreter.launched, interpreter.refusals) == ([FORWARD, BACKWARD, FORWARD], [])
    assert 0 < max(interpreter.shared_memory) <= SHARED_MEMORY[capability]
