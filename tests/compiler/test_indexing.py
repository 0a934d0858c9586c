"""Indexing and sorting along axes of any length."""

import itertools
import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from covey.compiler import native
from covey.compiler.kernel import trace
from tests.support.compiling import assert_like_eager, breaks_ties_alike, compiled, with_gradients

ODD = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-40, -1e-40])


def assert_exact(function, *inputs):
    assert_like_eager(function, *inputs, atol=0, rtol=0)


def keys_with_ties(rows, count):
    """``[row, 2, count]``. Each row has another number of distinct keys, and some have the oddest floats."""
    keys = (torch.randn(rows, 2, count) * torch.logspace(-0.5, 4, rows)[:, None, None]).round()
    keys[0] = (torch.arange(count) - count // 2).abs().neg()  # A peak in the middle is quicksort's worst case.
    return keys.where(
        torch.rand(rows, 2, count) > 0.3 * torch.rand(rows, 1, 1) - 0.2, ODD[torch.randint(8, keys.shape)]
    )


def moved(x, k):
    """`x` is ``[row, 3, n]``, and `k` is ``[row, 2, m]``, with repeats."""
    row, news = torch.arange(len(x))[:, None, None], (k + torch.arange(k.shape[2])).float()
    changed = x * 2
    before = changed.gather(2, k)
    changed.scatter_(2, k, news).scatter_add_(2, k.flip(1), before)
    changed[row, k % 3, -1 - k] = before
    reductions = itertools.product((news, news % 3 > 0), ("sum", "prod", "amax", "amin"))
    return [
        *(x.to(new.dtype).scatter_reduce(2, k, new, how, include_self=how < "amin") for new, how in reductions),
        *(changed, x.gather(2, k), x.flip(2).gather(2, k), x[:, :1].expand(-1, 2, -1).gather(2, k)),
        *(
            x.mT.gather(1, k.mT),
            *(functional.pad(x, (1, 1), mode) for mode in ("replicate", "reflect", "circular")),
            (x > 0).scatter(2, k, True),
            x.long().scatter_add(2, k[..., :1], k),
        ),
        *(
            x.double()[row, :, k],
            x.index_put((row, k % 3, k), news, accumulate=True),
            changed.scatter(2, k, changed[:, 1:, :1].expand_as(k)),
        ),
    ]


@pytest.mark.slow
@settings(max_examples=3)
@given(rows=st.integers(1, 70), length=st.sampled_from([2, 17, 300]), count=st.integers(1, 40))
def test_gathers_and_scatters_equal_torchs_with_repeated_indices(rows, length, count):
    assert_exact(moved, torch.randn(rows, 3, length), torch.randint(length, (rows, 2, count)))


@pytest.mark.parametrize("length", [4, 40])
def test_an_index_out_of_range_is_flagged_though_it_lies_within_the_tensor(length):
    x, k = torch.randn(20, 2, length), torch.zeros(20, 1, 1, dtype=torch.int64)

    def all_ways(x, gathered, scattered, read, written):
        row = torch.arange(len(x))[:, None, None]
        put = x.index_put((row, torch.tensor(0), written), torch.tensor(1.0))
        return x.gather(2, gathered), x.scatter(2, scattered, 1.0), x[row, 0, read], put

    call = compiled(all_ways, x, k, k, k, k)
    for way in range(4):
        lowest = -length if way > 1 else 0
        for index in (lowest - 1, lowest, length - 1, length, 2**32, -(2**63)):
            indices = [k.clone() for _ in range(4)]
            indices[way][7] = index
            assert (call(x, *indices) is None) == (not lowest <= index < length)


def test_an_input_of_which_a_few_elements_are_used_stays_in_its_buffer():
    x, k = torch.randn(45, 2, 5000), torch.randint(3, (45, 2, 4)) * 2000

    def few(x, k):
        changed = x.scatter(2, k[..., :1], 7.0).scatter_add(2, k, k.float())
        return changed.gather(2, k), x.gather(2, k), changed.scatter(2, k[..., 2:], 1.0).gather(2, k)

    assert_exact(few, x, k)
    assert trace(lambda tracer: few(tracer.input(x), tracer.input(k))).executable.scratch_bytes < 1000 * native.TILE


def windows(grid, at):
    """`grid` is ``[row, channel, y, x]``, and `at` is ``[row, agent, 2]``."""
    row, (y, x), span = torch.arange(len(grid))[:, None], at.unbind(-1), torch.arange(3)
    padded = functional.pad(grid, (1, 1, 1, 1))
    found = [
        padded[row[..., None, None], :, y[..., None, None] + span[:, None], x[..., None, None] + span],
        padded.unfold(2, 3, 1).unfold(-2, 3, 1)[row, :, y, x],
        grid.unfold(3, 4, 2),
        functional.unfold(grid, 3, padding=1, stride=2),
    ]
    return torch.cat([each.flatten(1) for each in found], 1)


def test_windows_and_their_gradients_equal_torchs():
    grid, at, weight = torch.randn(37, 2, 6, 7), torch.randint(6, (37, 3, 2)), torch.randn(2, 6, 7, requires_grad=True)
    assert_like_eager(with_gradients(lambda grid, at: windows(grid * weight, at), [weight]), grid, at, atol=1e-3)


def test_gradients_flow_through_indexing_and_sorting():
    x, k, weight = torch.randn(45, 3, 30), torch.randint(30, (45, 2, 9)), torch.randn(3, 30, requires_grad=True)

    def chosen(x, k):
        x, row = x * weight, torch.arange(len(x))[:, None, None]
        parts = [
            x.gather(2, k),
            x.scatter(2, k, x[:, 1:, :9]),
            x.scatter_add(2, k, x[:, :2, :9]),
            x[row, k % 3, k],
            weight.T[k],
        ]
        parts += [x.index_put((row, k % 3, k), x[:, 1:, :9]), x.sort(1).values, x.topk(4).values, x.cumsum(2)]
        return torch.cat([part.flatten(1) for part in parts], 1)

    assert_like_eager(with_gradients(chosen, [weight]), x, k, atol=2e-3)


@breaks_ties_alike
@settings(max_examples=2)
@example(count=200)
@given(count=st.integers(1, 200))
def test_sorting_equals_torchs_with_ties_and_nan(count):
    def ordered(x):
        whole = x.nan_to_num(0, 9, -9).long() * 2**40
        return [
            *x.sort(),
            *x.sort(descending=True),
            x.double().argsort(),
            *whole.sort(),
            *(x > 0).sort(1),
            (x > 0).byte().argsort(),
        ]

    def stably(x):
        return [*x.sort(stable=True), *x.sort(stable=True, descending=True)]

    assert_exact(lambda x: ordered(x) + stably(x), keys_with_ties(50, count))


@breaks_ties_alike
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("count", [200, 21, 3])
def test_topk_breaks_ties_as_torch_does(count):
    def tops(x):
        wanted = sorted({1, 2, 3, count // 3, count - 1, count})
        found = [x.topk(k, largest=k % 2 == 0, sorted=tidy) for k in wanted for tidy in (True, False)]
        return [*map(tuple, found), x.nan_to_num(0, 9, -9).long().topk(2).indices]

    assert_exact(tops, keys_with_ties(200, count))


def test_a_running_total_rounds_as_torchs_does():
    x = torch.randn(20, 2, 700) * 1e3
    assert_exact(lambda x: [x.cumsum(2), x.cumsum(1), x.long().cumsum(-1), (x > 0).cumsum(2)], x)


def test_the_room_that_they_take_is_in_proportion_to_the_axis():
    def room(length):
        x, k = torch.randn(2, length), torch.zeros(2, length, dtype=torch.int64)
        work = lambda x, k: x.gather(1, k).scatter(1, k, x).cumsum(1).sort().values.topk(5)  # noqa: E731
        return trace(lambda tracer: [*work(tracer.input(x), tracer.input(k))]).executable.scratch_bytes

    assert room(1000) <= 10 * room(100)
