"""A GRU's and an LSTM's kernels against torch's cells."""

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from covey.algos.optimizer import Optimizer
from covey.fused import launching
from covey.nn.layers import PerAgent
from covey.nn.memory import make_cell
from tests.nn.test_memory import FEATURES, columns, one_by_one, unrolled
from tests.support.interpreter import SHARED_MEMORY
from tests.training.test_round import BUSY, train

KINDS = ("gru", "lstm")


def team(kind, units, copies=1):
    return PerAgent(lambda: make_cell(kind, FEATURES, units), copies)


def with_gradients(function, cell, features, memory, *flags):
    features, memory = (each.detach().requires_grad_() for each in (features, memory))
    states = function(features, memory, *flags)
    return states, torch.autograd.grad(states.sin().sum(), [features, memory, *cell.parameters()])


def assert_like_acting(cell, time, replayed, given):
    found = with_gradients(unrolled(cell, time, replayed), cell, *given)
    expected = with_gradients(lambda *each: one_by_one(cell, time, replayed, *each), cell, *given)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    time=st.integers(2, 5),
    units=st.integers(1, 70),
    sequences=st.integers(1, 7),
    agents=st.integers(1, 3),
    shared=st.booleans(),
    replayed=st.booleans(),
    restarts=st.floats(0, 1),
    waits=st.floats(0, 1),
)
@example(time=3, units=37, sequences=6, agents=3, shared=True, replayed=False, restarts=0.3, waits=0.3)
@example(time=2, units=5, sequences=17, agents=2, shared=False, replayed=True, restarts=0.3, waits=0.3)
def test_kernels_have_the_states_and_gradients_of_acting_step_by_step(
    interpreter, kind, time, units, sequences, agents, shared, replayed, restarts, waits
):
    cell = team(kind, units, 1 if shared else agents)
    Optimizer(cell.parameters(), None)  # The weights become views of one vector, as in a run.
    interpreter.launched.clear()
    assert_like_acting(cell, time, replayed, columns(cell, time, sequences, agents, restarts, waits))
    assert interpreter.launched[-2:] == ["_forward", "_backward"]
    assert not interpreter.refusals


def test_an_error_in_the_kernel_is_found_before_it_is_used(interpreter, monkeypatch):
    from covey.fused import recurrence_kernels

    monkeypatch.setattr(recurrence_kernels, "_begins", lambda clears, row, *_: row < 0)
    cell = team("gru", 4)
    assert_like_acting(cell, 3, True, columns(cell, 3, 8, 2, restarts=0))  # These inputs would not show it.
    assert [type(error) for error in interpreter.refusals] == [launching.DisagreementError]
    launching.verdicts.clear()


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_has_a_gradient(interpreter, kind):
    cell = team(kind, 4)
    given, weights = columns(cell, 3, 2, 2), list(cell.parameters())

    def of_penalty():
        slopes = torch.autograd.grad(unrolled(cell, 3, True)(*given).sin().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), weights)

    found = of_penalty()
    assert interpreter.launched.count("_forward") == 2
    with launching.allowed(False):
        torch.testing.assert_close(found, of_penalty(), atol=1e-4, rtol=1e-4)


def test_a_target_network_saves_nothing_and_a_restart_clears_a_nan(interpreter):
    cell = team("gru", 4).requires_grad_(False)
    features, memory, acting, first = columns(cell, 3, 2, 1, restarts=0)
    memory[:], first[0] = torch.nan, True
    states = unrolled(cell, 3, True)(features, memory, acting, first)
    assert interpreter.launched == ["_forward"] * 2
    assert states.isnan().all(-1).flatten().tolist() == [False, True] * 3


class Remembering(torch.nn.Module):
    def __init__(self, kind, copies):
        super().__init__()
        self.cell = team(kind, 4, copies)

    def forward(self, *given):
        return unrolled(self.cell, 3, True)(*given).sin().sum()


@pytest.mark.parametrize(("kind", "copies"), [("gru", 1), ("lstm", 2)])
def test_many_runs_with_their_own_weights_are_one_batch(interpreter, kind, copies):
    runs = [Remembering(kind, copies) for _ in range(2)]
    weights, _ = torch.func.stack_module_state(runs)
    features, memory, acting, first = zip(*(columns(each.cell, 3, 2, 2) for each in runs), strict=True)
    slopes = torch.func.grad_and_value(lambda own, *given: torch.func.functional_call(runs[0], own, given))
    given = torch.stack(features), memory[0], torch.stack(acting, 1), torch.stack(first)
    with torch.no_grad():
        gradients, losses = torch.vmap(slopes, (0, 0, None, 1, 0))(weights, *given)
    assert interpreter.launched[-2:] == ["_forward", "_backward"]
    for i, run in enumerate(runs):
        with launching.allowed(False):
            loss = run(features[i], memory[0], acting[i], first[i])
        expected = [loss, *torch.autograd.grad(loss, [*run.parameters()])]
        torch.testing.assert_close([each[i] for each in (losses, *gradients.values())], expected, atol=1e-4, rtol=1e-4)


def test_wide_cells_and_faulty_shapes_are_left_to_torch(interpreter):
    wide, cell = team("gru", 129), team("gru", 4)
    assert_like_acting(wide, 2, True, columns(wide, 2, 2, 1))
    features, memory, *flags = given = columns(cell, 4, 3, 2)
    with pytest.raises(RuntimeError, match="unflatten"):
        unrolled(cell, 4, True)(*(each[:-1] for each in given))
    with pytest.raises(RuntimeError, match="hidden_size"):
        unrolled(cell, 4, True)(features, memory.repeat(1, 1, 2), *flags)
    assert not interpreter.launched


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "capability"), [*(("gru", each) for each in SHARED_MEMORY), ("lstm", (7, 5))])
def test_the_widest_cell_fits_each_gpu(interpreter, kind, capability):
    interpreter.build_for(capability)
    assert_like_acting(cell := team(kind, 128), 2, True, columns(cell, 2, 2, 1))
    assert interpreter.shared_memory
    assert not interpreter.refusals


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "options", "kernel"),
    [
        ("mappo", {"memory": "gru", "epochs": 1, "minibatch_size": 12}, "_backward"),
        (
            "qmix",
            {"memory": "mingru", "sequence_length": 2, "td_lambda": 0.5, "updates_per_step": 0.5, "warmup_steps": 12},
            "_running_sums",
        ),
    ],
)
def test_a_recorded_run_learns_what_an_eager_one_does(interpreter, algo, options, kernel):
    game, options = BUSY | {"n_agents": 2, "min_agents": 1}, options | {"rollout_steps": 2, "memory_units": 4}
    eager = train("eager", "navigation", algo, 7, game, options)
    assert not interpreter.launched
    recorded = train("graphs", "navigation", algo, 7, game, options)
    assert {kernel, "_running_sums", "_adam"} <= set(interpreter.launched)
    assert recorded.compilation.uncaptured.reasons == {}
    assert recorded.compilation.graphs["agents/update"]
    torch.testing.assert_close(*(each.weights() for each in (recorded, eager)), atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("kind", [*KINDS, "mingru"])
@pytest.mark.parametrize(("units", "copies"), [(128, 1), (64, 3), (21, 1)])
def test_a_gpu_gives_torchs_results_and_repeats_them(kind, units, copies, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(launching, "verdicts", {})
    cell = team(kind, units, copies).cuda()
    given = [each.cuda() for each in columns(cell, 70, 500, 3, restarts=0.03)]
    expected = with_gradients(unrolled(cell, 70, False), cell, *given)
    with launching.allowed():
        found, again = (with_gradients(unrolled(cell, 70, False), cell, *given) for _ in range(2))
    assert set(launching.verdicts.values()) == {None}
    launching.require_close([found[0], *found[1]], [expected[0], *expected[1]], 1e-4)
    torch.testing.assert_close(found, again, atol=0, rtol=0)
