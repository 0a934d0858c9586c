"""The linear scan's kernel against a loop, and what is built on it against plain torch."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from covey.data.batch import Batch
from covey.data.sequences import discounted_sums, running_sums, scan
from covey.fused import launching
from tests.algos.test_maths import advantages
from tests.fused.test_recurrence import assert_like_acting, team
from tests.nn.test_memory import columns
from tests.support.interpreter import SHARED_MEMORY

WITH_FIXTURE = [HealthCheck.function_scoped_fixture]


@settings(max_examples=10, suppress_health_check=WITH_FIXTURE)
@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 3), st.booleans(), st.booleans())
def test_one_launch_has_the_sums_of_a_loop(interpreter, time, envs, width, reverse, flags):
    values, keeps = torch.randn(envs, time + 1, width).transpose(0, 1), torch.rand(time, envs, 1)
    (start, values), keeps = (values[0], values[1:]), keeps < 0.8 if flags else keeps
    expected = [start]
    for t in range(time)[:: -1 if reverse else 1]:
        expected.append(values[t] + keeps[t] * expected[-1])
    running_sums(start, values, keeps, reverse=reverse)
    interpreter.launched.clear()
    found = running_sums(start, values, keeps, reverse=reverse)
    torch.testing.assert_close(found, torch.stack(expected[:: -1 if reverse else 1]))
    assert interpreter.launched == ["_running_sums"]


@settings(max_examples=4, suppress_health_check=WITH_FIXTURE)
@given(st.integers(2, 12), st.integers(1, 9), st.booleans(), st.booleans())
def test_mingru_has_the_states_and_gradients_of_acting_step_by_step(interpreter, time, units, shared, replayed):
    cell = team("mingru", units, 1 if shared else 2)
    interpreter.launched.clear()
    assert_like_acting(cell, time, replayed, columns(cell, time, 3, 2))
    assert len(interpreter.launched) >= 2


def test_advantages_and_lambda_returns_are_plain_torchs(interpreter):
    assert discounted_sums(torch.ones(3), torch.full((3,), 0.5)).tolist() == [1.75, 1.5, 1]
    assert discounted_sums(torch.ones(1), torch.ones(1)).tolist() == [1]
    interpreter.launched.clear()
    steps = [1, 2, 3], [1, 0, 2], [1, 1, 1], [0, 0, 0], [0, 0, 0], 4
    replayed = *torch.rand(3, 12, 2), torch.rand(12, 2) < 0.8, 0.7
    found = advantages(*steps), Batch(time=4).lambda_return(*replayed)
    assert interpreter.launched
    with launching.allowed(False):
        torch.testing.assert_close(found, (advantages(*steps), Batch(time=4).lambda_return(*replayed)))


def test_a_backward_pass_launches_what_the_forward_one_did_and_has_a_gradient(interpreter):
    """On a GPU it runs in another thread, which has not been told that kernels are allowed."""
    keeps = torch.full((4,), 0.5, requires_grad=True)
    last = scan(torch.ones(4), keeps, 4)[-1]  # 1 + k2 + k2 k1
    interpreter.launched.clear()
    with launching.allowed(False):
        (slopes,) = torch.autograd.grad(last, keeps, create_graph=True)
    assert interpreter.launched
    assert slopes.tolist() == [0, 0.5, 1.5, 0]
    assert torch.autograd.grad(slopes[2], keeps)[0].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_it_builds_for_each_gpu(interpreter, capability):
    interpreter.build_for(capability)
    discounted_sums(*torch.rand(2, 3, 16))
    assert interpreter.shared_memory
    assert not interpreter.refusals
