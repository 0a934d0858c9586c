"""A batch of runs as a GPU has it: no launch is made once for each member."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import torch

from covey.api.env_resolution import resolve_env
from covey.api.profiling import counting
from covey.api.together import train_together
from covey.api.train_options import TrainOptions
from covey.compiler import jit, member_axis, recording
from covey.compiler.guards import Guard
from covey.compiler.member_axis import MemberAxis
from covey.data.sequences import discounted_sums
from covey.fused import launching, noise
from covey.policy.facade import mapping_of
from covey.sim.kernels.per_thread import PerThread
from covey.training.trainer import Trainer
from covey.util import members, seeds
from covey.util.members import PerMember

CPU = torch.device("cpu")
ROUNDS = 4
ON_POLICY = {"hidden": (8,), "rollout_steps": 2, "epochs": 1, "minibatch_size": 4}
OFF_POLICY = {"hidden": (8,), "rollout_steps": 2, "warmup_steps": 4, "minibatch_size": 4, "updates_per_step": 0.5}
CASES = {
    "ppo": (
        "ppo",
        ON_POLICY,
        {"gamma": [0.9, 0.8, 0.7], "lr": [0.01, 0.02, 0.03]},
    ),
    "mappo": ("mappo", ON_POLICY, {}),
    "gru": (
        "ppo",
        ON_POLICY | {"memory": "gru", "memory_units": 4, "sequence_length": 2, "minibatch_size": 2},
        {"clip": [0.1, 0.2, 0.3]},
    ),
    "qmix": ("qmix", OFF_POLICY, {}),
    "masac": ("masac", OFF_POLICY, {}),
}


@pytest.fixture
def threads_for_envs(graphs, monkeypatch):
    monkeypatch.setenv("COVEY_COMPILE", "1")
    monkeypatch.setattr("covey.sim.segment._executable", PerThread)


def endings_of(case, places, rounds=ROUNDS, **keywords):
    algo, settings, varied = CASES[case]
    env = resolve_env("mpe/simple_spread", {"continuous_actions": case in ("mappo", "masac")})
    keywords = {"algo": algo, "steps": 4 * rounds, "num_envs": 2, "compile": True, "verbose": False} | keywords
    runs = [
        TrainOptions(seed=at, algo_args=settings | {name: each[at] for name, each in varied.items()}, **keywords)
        for at in places
    ]
    return [*train_together(env, runs, len(runs))]


def last_round(case, places, **keywords):
    """Its counts, and the weights of the last member."""
    found, advance = [], Trainer.advance

    def counted(trainer, intervals):
        if trainer.steps < 4 * (ROUNDS - 1):
            return advance(trainer, intervals)
        with members.current().paused(), counting() as counts, members.current().resumed():
            advance(trainer, intervals)
        return found.append((counts, trainer.compilation.uncaptured.reasons))

    with mock.patch.object(Trainer, "advance", counted):
        endings = endings_of(case, places, **keywords)
    assert [(each.together, each.reason) for each in endings] == [(len(places), None)] * len(places)
    ((counts, uncaptured),) = found
    assert uncaptured == {}
    return counts, mapping_of(endings[-1].outcome).weights()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_neither_a_rounds_launches_nor_a_members_result_depend_on_the_others(case, threads_for_envs, interpreter):
    (few, weights), (more, expected) = last_round(case, [0, 2]), last_round(case, [1, 0, 2])
    assert few == more
    assert few.reads == 2
    assert few.replayed > 0.8 * few.launches
    assert {"draw", "_adam_for_members", "perceptron_backward_for_members"} <= {*interpreter.launched}
    assert case != "gru" or "elementwise_for_members" in interpreter.launched
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", CASES)
def test_without_triton_only_noise_is_drawn_for_each_member_and_each_is_its_lone_run(case, threads_for_envs):
    one_by_one = member_axis._OperatorCall.one_by_one
    looped = set()

    def noted(call, generator):
        looped.update([call.operator.overloadpacket.__name__] * (recording.current() is not None))
        return one_by_one(call, generator)

    with mock.patch.object(member_axis._OperatorCall, "one_by_one", noted):
        _, weights = last_round(case, [0, 2])
    assert set() < looped <= {"rand", "randn", "randperm"}
    torch.testing.assert_close(weights, mapping_of(endings_of(case, [2])[0].outcome).weights(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("copying", [lambda x: x.T.flatten(), lambda x: x.T.contiguous(), lambda x: x.double()])
def test_a_replay_repeats_a_copy_that_torch_calls_a_view(copying):
    def function():
        return copying(source) + 0

    source = torch.zeros(2, 3)
    with torch.inference_mode():  # It skips autograd, as the code within a mode does.
        captured, _ = jit.capture(function, function, Guard([], suspect=False), torch.zeros(1, dtype=torch.int32))
        assert isinstance(captured, jit.Captured), captured
        source += 1
        captured.replay()
    assert captured.result.eq(1).all()


def sums_of_members(values):
    axis = MemberAxis(len(values), exact=False)
    with members.using(axis):
        sums = discounted_sums(axis.stacked(values), torch.full((3,), 0.5))
    return axis.whole(sums).tolist()


def test_a_launch_for_all_members_that_is_wrong_gives_way_to_one_for_each(interpreter, monkeypatch):
    from covey.fused import member_launches

    values, expected = torch.tensor([[1.0, 1, 1], [0, 0, 4]]), [[1.75, 1.5, 1], [1, 2, 4]]
    assert sums_of_members(values) == expected
    assert interpreter.launched[-1] == "_running_sums_for_members"
    right = member_launches.for_members

    def unmoved(kernel, wholes):
        wrapper, (*given, strides) = right(kernel, wholes)
        return wrapper, [*given, (0, *strides[1:])]

    monkeypatch.setattr(member_launches, "for_members", unmoved)
    assert sums_of_members(values) == expected
    assert interpreter.launched[-2:] == ["_running_sums"] * 2
    assert [*map(type, interpreter.refusals)] == [launching.DisagreementError]
    launching.verdicts.clear()


@pytest.mark.slow
def test_the_kernels_of_a_batch_build(threads_for_envs, interpreter):
    interpreter.build_for((9, 0))
    endings_of("gru", [0, 1], rounds=1)
    drawn(DRAWS["randn"][0], [0, 1])
    assert len({name for name in interpreter.launched if name.endswith("_for_members")}) == 9
    assert not interpreter.refusals


# Noise.

DRAWS = {
    "rand": (lambda g: torch.rand(50, 40, generator=g), scipy.stats.uniform()),
    "randn": (lambda g: torch.randn(2000, generator=g), scipy.stats.norm()),
    "uniform_": (lambda g: torch.empty(40, 50).T.uniform_(-1, 3, generator=g), scipy.stats.uniform(-1, 4)),
    "normal_": (lambda g: torch.empty(2000).normal_(5, 2, generator=g), scipy.stats.norm(5, 2)),
    "randint": (lambda g: torch.randint(-5, 2**40, (2000,), generator=g), scipy.stats.uniform(0, 2**40)),
}


def drawn(draw, own_seeds, steps=0):
    """``[draw, member, number]``, of two draws."""
    axis = MemberAxis(len(own_seeds), exact=False, noise=(source := noise.MemberNoise()))
    source.begin_round(steps)
    with members.using(axis):
        generator = seeds.generator(PerMember(own_seeds), "test", CPU)
        found = [draw(generator) for _ in range(2)]
    return torch.stack([*map(axis.whole, found)]).flatten(2)


def test_philox_gives_the_known_answer_of_its_authors():
    words = [np.array([each], np.uint64) for each in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)]
    found = noise.philox(0x299F31D0_A4093822, words)
    assert [each.item() for each in found] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("name", DRAWS)
def test_noise_has_its_distribution_and_is_new_for_each_member_draw_and_round(name, interpreter):
    draw, law = DRAWS[name]
    first = drawn(draw, [1, 2])
    interpreter.launched.clear()
    samples = torch.cat([first, drawn(draw, [1, 2], steps=1)]).flatten(0, 1).double()
    assert interpreter.launched == ["draw"] * 2
    assert scipy.stats.kstest(samples.flatten(), law.cdf).pvalue > 0.001
    assert (samples.corrcoef() - torch.eye(8)).abs().max() < 0.1
    assert torch.equal(drawn(draw, [2, 7, 8])[:, 0], first[:, 1])


def test_a_draw_with_more_blocks_than_counters_repeats_nothing(interpreter, monkeypatch):
    monkeypatch.setattr(noise, "_COUNTERS", 3)
    assert drawn(DRAWS["randint"][0], [1, 2]).unique().numel() == 8000


def test_a_seed_repeats_its_noise_and_a_state_is_refused(interpreter):
    def again(generator):
        return torch.rand(3, generator=generator.manual_seed(PerMember([4, 5])))

    first, second = drawn(again, [0, 0])
    assert torch.equal(first, second)
    assert not torch.equal(*first)
    with pytest.raises(RuntimeError, match="earlier state"):
        drawn(lambda generator: torch.rand(3, generator=generator.set_state(generator.get_state())), [0, 1])


@pytest.mark.slow
def test_a_resumed_batch_draws_the_noise_of_a_whole_one(threads_for_envs, interpreter, tmp_path):
    def train(name, **keywords):
        algo, settings, _ = CASES["mappo"]
        common = {"algo": algo, "algo_args": settings, "steps": 8, "num_envs": 2, "compile": True, "verbose": False}
        runs = [TrainOptions(seed=at, out=tmp_path / name / f"{at}", **common, **keywords) for at in range(2)]
        endings = train_together(resolve_env("mpe/simple_spread", {"continuous_actions": True}), runs, 2)
        return [mapping_of(each.outcome).weights() for each in endings]

    train("parts", callbacks=[lambda *_: True])
    torch.testing.assert_close(train("parts"), train("whole"), atol=1e-6, rtol=0)


# Memory.


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (recording.Recorder, "_note_write", torch.OutOfMemoryError("CUDA out of memory")),
        (member_axis._OperatorCall, "_with", RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")),
    ],
)
def test_a_batch_that_runs_out_of_memory_is_freed_and_halved(owner, name, error, threads_for_envs):
    real, begin, large, kept = getattr(owner, name), Trainer.__init__, [], []

    def limited(*arguments, **keywords):
        if members.current().count > 2 and large:
            raise type(error)(*error.args)
        return real(*arguments, **keywords)

    def noted(trainer, *arguments, **keywords):
        if (count := members.current().count) == 2:
            kept.extend(each() is not None for each in large)
        begin(trainer, *arguments, **keywords)
        large.extend([weakref.ref(trainer)] * (count > 2))

    gc.disable()
    try:
        with mock.patch.object(owner, name, limited), mock.patch.object(Trainer, "__init__", noted):
            endings = endings_of("mappo", range(4), rounds=2)
    finally:
        gc.enable()
    assert [(each.together, each.reason) for each in endings] == [(2, None)] * 4
    assert kept == [False, False]
