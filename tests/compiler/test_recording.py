"""A function that is recorded once and replayed with no Python does what it does in Python."""

import contextlib
import types
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from covey.compiler import jit
from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.recording import Recorder
from covey.compiler.replaying import LaunchList, _copies_by_kind
from covey.util.tracing import finds

# Each takes two matrices that may be temporaries or views, the state, and a generator.
STEPS = [
    lambda a, b, *_: (a @ b.T).tanh(),
    lambda a, b, *_: a.T.clone().mul_(b),
    lambda a, b, *_: torch.cat([a, b])[2:6],
    lambda a, b, *_: torch.zeros(4, 4).add_(a).masked_fill_(b > 0, 0.5),
    lambda a, b, *_: torch.tensor([1.0, 2, 3, 4]).sub_(a[0]) * b.sin(),
    lambda a, b, *_: torch.linspace(a.min(), b.max(), 4) + torch.full_like(a, 2),
    lambda a, b, *_: a.index_select(0, b.argmax(1)),
    lambda a, b, *_: a.sort(0).values + b.double().mean().float(),
    lambda a, b, state, _: state["ring"].index_copy_(0, state["cursor"].add_(3).remainder_(9), a)[:4] * 0.5,
    lambda a, b, state, _: state["total"].lerp_(a, 0.5) - b,
    lambda a, b, _, generator: a * torch.rand(4, 4, generator=generator),
    lambda a, b, _, generator: b[torch.randperm(4, generator=generator)],
]


def program(choices):
    """A function of no arguments, and all that it changes."""
    generator = torch.Generator().manual_seed(0)
    state = {"ring": torch.zeros(9, 4), "cursor": torch.arange(4), "total": torch.rand(4, 4, generator=generator)}

    def function():
        values = [state["total"] + 1, state["ring"][5:]]
        for step, first, second in choices:
            values.append(STEPS[step](values[-1 - first % 2], values[second % len(values)], state, generator))
        return values[-1].clone()

    return function, state, generator


def captured(function):
    return jit.capture(function, function, Guard([], suspect=False), torch.zeros(1, dtype=torch.int32))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 1), st.integers(0, 20)), max_size=14))
def test_any_program_replays_as_it_runs(choices):
    (ours, our_state, our_generator), (theirs, their_state, their_generator) = program(choices), program(choices)
    graph, first = captured(ours)
    assert torch.equal(first, theirs())  # It has taken effect once.
    for times in (1, 3):
        graph.replay(times)
        expected = [theirs() for _ in range(times)][-1]
        torch.testing.assert_close((graph.result, our_state), (expected, their_state), atol=0, rtol=0)
    assert torch.equal(our_generator.get_state(), their_generator.get_state())


def test_a_loss_that_torch_reduces_in_its_output_is_replayed():
    odds = torch.full((5, 5), 0.5)
    graph, _ = captured(lambda: torch.nn.functional.binary_cross_entropy(odds, torch.ones(5, 5)))
    odds.fill_(0.25)
    graph.replay()
    torch.testing.assert_close(graph.result, torch.tensor(4.0).log())


def test_temporaries_share_memory():
    def function():
        value = start
        for _ in range(50):
            value = value.sin()
        return value

    start = torch.rand(1000)
    launches = captured(function)[0].replay.launches
    assert len({launch.keywords["out"].data_ptr() for launch in launches}) == 3


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        (lambda x: bool(x.any()), "takes a number"),
        (lambda x: x.tolist(), "with tolist"),
        (lambda x: x[x > 0], "shape depends on values"),
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: x.unique(), "shape depends on values"),
        (lambda x: x.to("meta") + 1, "a tensor on meta"),
        (lambda x: x.unsqueeze_(0).squeeze_(0), "changes the shape"),
        (lambda x: types.SimpleNamespace(x=x), "SimpleNamespace"),
    ],
)
def test_what_cannot_be_replayed_is_named_and_takes_effect_once(rest, reason):
    x = torch.zeros(3)
    failure, _ = captured(lambda: rest(x.add_(1)))
    assert isinstance(failure, Untraceable)
    assert reason in str(failure)
    assert x.tolist() == [1, 1, 1]


def test_copies_are_grouped_for_a_gpu_by_their_kind():
    sources = [torch.rand(2, 3), torch.rand(4) > 0.5, torch.rand(3, 2).T, torch.rand(5), torch.arange(2)]
    targets = [torch.zeros(each.shape, dtype=each.dtype) for each in sources]
    assert len([launch() for launch in _copies_by_kind(targets, sources)]) == 4
    torch.testing.assert_close(targets, sources, atol=0, rtol=0)


def test_a_check_raises_the_flag_in_the_replay_in_which_it_fails():
    count, flags = torch.zeros(()), torch.zeros(1, dtype=torch.int32)
    function = lambda: finds(count.add_(1) > 2)  # noqa: E731
    graph, _ = jit.capture(function, function, Guard([], suspect=False), flags)
    assert [(graph.replay(), flags.item())[1] for _ in range(2)] == [0, 1]


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it runs nothing as it captures, and refuses a generator that it was not told of."""

    def __init__(self):
        super().__init__()
        self.calls, self.generators = [], set()

    def register_generator_state(self, generator):
        self.generators.add(generator.initial_seed())

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert not keywords.get("generator") or keywords["generator"].initial_seed() in self.generators
        self.calls.append((operator, arguments, keywords))
        return keywords.get("out", arguments[0])

    def replay(self):
        for operator, arguments, keywords in self.calls:
            operator(*arguments, **keywords)


@contextlib.contextmanager
def imitated_cuda():
    names = ("Stream", "current_stream", "device", "stream", "get_sync_debug_mode", "set_sync_debug_mode")
    others = {name: mock.MagicMock() for name in names}
    with mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=lambda graph, **_: graph, **others):
        yield


def recorded_on_a_gpu(function):
    result = (recorder := Recorder(torch.zeros(1, dtype=torch.int32))).run(function, Guard([], suspect=False))
    recorder.undo()
    return LaunchList(recorder), recorder, result


def test_a_cuda_graph_is_tried_first_and_captured_from_the_same_state():
    choices = [(10, 0, 0), (9, 0, 1), (0, 1, 2)]
    (ours, state, _), (theirs, expected, _) = program(choices), program(choices)
    with imitated_cuda(), mock.patch("covey.compiler.replaying._are_plain", return_value=False):
        launches, recorder, result = recorded_on_a_gpu(ours)
        launches.capture(recorder.undo)
        assert torch.cuda.set_sync_debug_mode.call_args_list[0] == mock.call("error")
    launches.launches.clear()
    launches(2)
    torch.testing.assert_close((result, state), ([theirs(), theirs()][-1], expected), atol=0, rtol=0)


def test_an_operator_that_waits_for_the_gpu_is_found_before_any_capture():
    function, state, _ = program([(9, 0, 0)])
    before = state["total"].clone()
    launches, recorder, _ = recorded_on_a_gpu(function)
    launches._steps.append(mock.Mock(side_effect=RuntimeError("called a synchronizing CUDA operation")))
    with imitated_cuda(), mock.patch.object(torch.cuda, "graph", None), pytest.raises(Untraceable, match="waits for"):
        launches.capture(recorder.undo)
    assert torch.equal(state["total"], before)


def test_rows_may_be_selected_into_a_given_tensor():
    table, rows, held = torch.arange(12.0).view(4, 3), torch.tensor([0, 1]), torch.zeros(2, 3)
    graph, _ = captured(lambda: torch.index_select(table, 0, rows, out=held))
    rows += 2
    graph.replay()
    assert torch.equal(held, table[2:])
