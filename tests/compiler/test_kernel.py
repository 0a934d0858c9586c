"""One trace and a rehearsal stand in for two traces only where they show as much."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.kernel import for_learning, trace
from tests.support.compiling import assert_like_eager, with_gradients

WEIGHT = torch.ones(3, requires_grad=True)


def traced_rows(function, *, watched=False):
    """Those of each trace that was made. Unless it is `watched`, `function` passes for covey's own code."""
    guard, found = Guard([]), []

    def run(tracer):
        return function(tracer.input(torch.ones(5, 3)))

    def run_watched(tracer):
        with tracer.watching(guard):
            return run(tracer)

    def build(tracer):
        found.append(tracer.rows)
        return for_learning(tracer)

    trace(run_watched if watched else run, [guard], build=build)
    return found


def loss(x):
    return torch.autograd.grad((x * WEIGHT).tanh().mean(), WEIGHT)


def test_only_the_users_code_is_traced_twice():
    assert traced_rows(loss) == [101]
    assert traced_rows(loss, watched=True) == [101, 103]


def test_a_constant_that_is_a_multiple_of_the_rows_stays_a_constant():
    assert traced_rows(lambda x: x * 202) == [101, 103]
    assert_like_eager(with_gradients(lambda x: x * WEIGHT * 202, WEIGHT), torch.randn(7, 3))


HIDDEN = {
    "in a backward pass": lambda x: torch.autograd.grad(torch.std_mean(x * WEIGHT)[0], WEIGHT),
    "in a decomposition": with_gradients(
        lambda x: functional.batch_norm(x * WEIGHT, None, None, training=True), WEIGHT
    ),
    "in a new tensor": lambda x: x * torch.tensor(len(x)),
    "in an array": lambda x: x * torch.from_numpy(np.full(3, len(x))),
    "in a result": lambda x: (x + 1, len(x)),
}


@pytest.mark.parametrize("function", HIDDEN.values(), ids=list(HIDDEN))
def test_the_number_of_rows_is_found_where_no_call_shows_it(function):
    with pytest.raises(Untraceable, match="whatever the number of rows"):
        traced_rows(function)
