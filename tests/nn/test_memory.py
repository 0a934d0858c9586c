"""Memories over sequences: eager against a plain loop, and compiled against eager."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.compiler.graph import Untraceable
from covey.data.batch import Batch
from covey.data.sequences import scan
from covey.nn.layers import PerAgent
from covey.nn.memory import make_cell, unroll
from tests.support.compiling import assert_like_eager, compiled, with_gradients

KINDS = ("gru", "lstm", "mingru")
FEATURES = 5


def columns(cell, time, sequences, agents, restarts=0.2, waits=0.3):
    rows = (time * sequences, agents)
    given = torch.randn(*rows, FEATURES), torch.randn(*rows, cell.first.size)
    return *given, torch.rand(rows) >= waits, torch.rand(rows) < restarts


def unrolled(cell, time, replayed, front=None):
    def states(features, memory, acting, flags):
        ends = {"first": flags} if replayed else {"terminated": flags, "truncated": torch.zeros_like(flags)}
        batch = Batch(time=time, memory=memory, acting=acting, **ends)
        return unroll(cell, front(features) if front else features, batch)

    return states


def one_by_one(cell, time, replayed, features, memory, acting, flags):
    """As an agent acts."""
    count, states = len(features) // time, []
    memory = memory[:count]
    for now in torch.arange(len(features)).split(count):
        begins = flags[now] if replayed else flags[now - count] & bool(states)
        memory = memory * ~begins[..., None]
        states.append(cell((features[now], memory)))
        memory = torch.where(acting[now, :, None], states[-1], memory)
    return torch.cat(states)


@settings(max_examples=30)
@given(st.sampled_from(KINDS), st.integers(2, 20), st.integers(1, 3), st.booleans(), st.booleans())
def test_a_sequence_has_the_states_and_gradients_of_acting_step_by_step(kind, time, agents, shared, replayed):
    cell = PerAgent(lambda: make_cell(kind, FEATURES, 7), 1 if shared else agents)
    given, weights = columns(cell, time, 3, agents), list(cell.parameters())
    found = with_gradients(unrolled(cell, time, replayed), weights)(*given)
    expected = with_gradients(lambda *each: one_by_one(cell, time, replayed, *each), weights)(*given)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4)
@given(
    time=st.integers(2, 150),
    units=st.sampled_from([1, 16, 21, 48, 64, 80]),
    agents=st.integers(1, 3),
    shared=st.booleans(),
    replayed=st.booleans(),
)
def test_a_kernel_has_eagers_states_and_gradients(kind, time, units, agents, shared, replayed):
    cell = PerAgent(lambda: make_cell(kind, FEATURES, units), 1 if shared else agents)
    front = torch.nn.Linear(FEATURES, FEATURES)  # Its gradient has come through the cell's input.
    function = with_gradients(unrolled(cell, time, replayed, front), [*cell.parameters(), *front.parameters()])
    kernel = compiled(function, *columns(cell, time, 2, agents))
    for sequences, restarts, waits in ((1, 0, 0), (7, 0.1, 0.3), (35, 0.5, 0.8), (2, 1, 1)):
        given = columns(cell, time, sequences, agents, restarts, waits)
        (states, gradients), (expected, wanted) = kernel(*given), function(*given)
        torch.testing.assert_close(states, expected, atol=1e-5, rtol=1e-4)
        for found, each in zip(gradients, wanted, strict=True):
            assert (found - each).norm() <= 1e-4 * each.norm()


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_threads_change_no_bit(kind, threads):
    cell = PerAgent(lambda: make_cell(kind, FEATURES, 64), 1)
    given = columns(cell, 9, 45, 3)
    kernel = compiled(with_gradients(unrolled(cell, 9, True), list(cell.parameters())), *given)
    alone = kernel(*given)
    threads(3)
    torch.testing.assert_close(kernel(*given), alone, atol=0, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_are_no_whole_sequences_are_refused(kind):
    cell = PerAgent(lambda: make_cell(kind, FEATURES, 8), 1)
    given, function = columns(cell, 4, 3, 2), unrolled(cell, 4, True)
    assert compiled(function, *given)(*(each[:-1] for each in given)) is None
    with pytest.raises(RuntimeError, match="unflatten"):
        function(*(each[:-1] for each in given))


@pytest.mark.parametrize("kind", KINDS)
def test_a_learned_first_memory_gets_its_gradient_or_stays_eager(kind):
    cell = PerAgent(lambda: make_cell(kind, FEATURES, 4), 1)
    given, start = columns(cell, 3, 2, 1, restarts=0), torch.nn.Parameter(torch.randn(cell.first.size))

    def gradient(run):
        return with_gradients(lambda x, memory, *flags: run(x, memory + start, *flags), [start])

    function, expected = gradient(unrolled(cell, 3, True)), gradient(lambda *each: one_by_one(cell, 3, True, *each))
    torch.testing.assert_close(function(*given), expected(*given))
    with pytest.raises(Untraceable):
        compiled(function, *given)


def test_a_penalty_on_a_grus_gradient_stays_eager():
    cell = PerAgent(lambda: make_cell("gru", FEATURES, 4), 1)

    def slope(*given):
        return torch.autograd.grad(unrolled(cell, 3, True)(*given).sum(), [*cell.parameters()], create_graph=True)

    with pytest.raises(Untraceable, match="differentiates a memory's gradient"):
        compiled(slope, *columns(cell, 3, 2, 1))


def test_a_scan_adds_up_a_geometric_series_both_ways():
    ones, halves = torch.ones(8), torch.full((8,), 0.5)
    assert scan(ones, halves, 4, start=4 * ones).tolist() == [4, 4, 3, 3, 2.5, 2.5, 2.25, 2.25]
    assert scan(ones, halves, 4, reverse=True).tolist() == [1.75, 1.75, 1.5, 1.5, 1, 1, 0, 0]
    values, keeps = torch.rand(2, 10, 3, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda *each: scan(*each, 5), (values, keeps))


@settings(max_examples=3)
@given(st.integers(2, 40), st.integers(1, 20), st.integers(1, 4))
def test_a_kernel_has_eagers_lambda_returns(time, sequences, agents):
    given = *torch.rand(3, time * sequences, agents), torch.rand(time * sequences, agents) < 0.8
    assert_like_eager(lambda *each: Batch(time=time).lambda_return(*each, 0.7), *given)


def test_lambda_returns_broadcast_their_flags_and_ignore_what_invalid_rows_hold():
    valid = torch.tensor([[True], [True], [False], [True]])
    reward, value = (torch.ones(4, 2).where(valid, odd) for odd in (torch.nan, torch.inf))

    def returns(reward, value, valid):
        return Batch(time=4).lambda_return(reward, torch.full_like(value, 0.5), value, valid, 0.5).where(valid, 0.0)

    assert returns(reward, value, valid).tolist() == [[1.625] * 2, [1.5] * 2, [0] * 2, [1.5] * 2]
    assert_like_eager(returns, reward, value, valid)
