"""A kernel that cannot be had is a reason to run eagerly. An exception in the compiler is not."""

import re
from typing import Any, cast
from unittest import mock

import pytest
import torch
from warp._src import context

import covey
from covey.compiler import native, operators, updates
from covey.sim.kernels.per_thread import PerThread
from covey.training.run import Run
from tests.support.stepping import assert_steps_alike, compiled_and_eager
from tests.support.worlds import scenario

QUICK = {"steps": 96, "num_envs": 8, "algo_args": {"hidden": (8,), "rollout_steps": 4, "epochs": 1}}
REPLAYS = QUICK | {"algo_args": {"hidden": (8,), "warmup_steps": 16, "minibatch_size": 8}}


@pytest.fixture(autouse=True)
def _as_for_a_user(monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")
    monkeypatch.setattr("covey.api.choices._STEPS_WORTH_COMPILING", 0)
    yield
    updates.why_unbuilt.cache_clear()


@pytest.fixture
def refused(monkeypatch):
    """Given words, it makes clang refuse each kernel whose source has them."""
    real = native.load

    def refuse(words):
        monkeypatch.setattr(
            native, "load", lambda source, *a, **k: real("#error" if words in source else source, *a, **k)
        )

    return refuse


def test_a_kernel_that_cannot_be_linked_is_not_handed_out():
    with pytest.raises(native.BuildError, match="could not be linked"):
        native.load('extern "C" void absent(); extern "C" void run(void*) { absent(); }')


def test_another_target_triple_has_another_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "cache_folder", lambda: tmp_path)
    native.start_warp()
    for triple in (b"x86_64-pc-linux-gnu", b"x86_64-pc-windows-msvc", b"x86_64-pc-linux-gnu"):
        monkeypatch.setattr(cast(Any, context.runtime).llvm, "wp_get_cpu_target_triple", lambda triple=triple: triple)
        monkeypatch.setattr(native, "_LOADED", {})
        native.load('extern "C" void run(void*) {}')
    assert len([*tmp_path.iterdir()]) == 2


@pytest.mark.parametrize("as_for_cuda", [False, True])
def test_a_step_that_cannot_be_built_is_eager_or_with_true_an_error(as_for_cuda, refused, monkeypatch):
    refused("")
    if as_for_cuda:
        monkeypatch.setattr("covey.sim.segment._executable", PerThread)
        monkeypatch.setattr("covey.sim.kernels.per_thread.cache", mock.Mock(**{"load.side_effect": Exception("no")}))
    auto, eager = compiled_and_eager("simple", compile="auto", max_steps=2)
    assert_steps_alike(auto, eager, 3, 0)
    assert all("its kernel could not be built" in reason for reason in auto.compiled_parts().values())
    with pytest.raises(ValueError, match="compile=True, but reset cannot be compiled, because its kernel could not"):
        covey.make("simple", compile=True).reset()


@pytest.mark.slow
@pytest.mark.parametrize(("words", "part"), [("", "agents/critic"), ("void adam", "the update of the weights")])
def test_so_is_a_run(words, part, refused, tmp_path, capsys):
    refused(words)
    for how in ("auto", False):
        covey.train("simple", "sac", compile=how, out=tmp_path / str(how), **REPLAYS)
    assert f"Not compiled: {part}, because its kernel could not be built" in " ".join(capsys.readouterr().out.split())
    saved = (Run(tmp_path / how).read_checkpoint() for how in ("auto", "False"))
    found, expected = ({k: x for k, x in each.items() if not re.search("eager|retraces|seconds", k)} for each in saved)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match=r"compile=True, but .* because its kernel could not be built"):
        covey.train("simple", "sac", compile=True, verbose=False, **REPLAYS)


def step():
    env = covey.make("simple", 2)
    env.reset()


def learn():
    covey.train("gym:CartPole-v1", verbose=False, **QUICK)


@pytest.mark.parametrize(
    ("place", "work"),
    [
        *((place, work) for place in ("mul", "compiler.codegen.source_of") for work in (step, learn)),
        ("compiler.purity.names_read_by", step),
        ("sim.kernels.lowering.lower", step),
        ("compiler.recording.require_static", learn),
        ("compiler.replaying._linked", learn),
    ],
)
def test_an_exception_in_the_compiler_is_raised(place, work, monkeypatch):
    def broken(*_, **__):
        raise TypeError("a slip")  # Torch takes this kind, from an operator, for NotImplemented.

    if place in operators.OPERATORS:
        monkeypatch.setitem(operators.OPERATORS, place, broken)
    else:
        monkeypatch.setattr(f"covey.{place}", broken)
    with pytest.raises(TypeError, match=r"a slip\nThis is a bug in covey's compiler"):
        work()


@pytest.mark.slow
def test_the_general_form_of_the_physics_compiles_for_a_world_with_no_map(monkeypatch):
    def build(world):
        world.add_agents("agents", 3, covey.Disc(0.21))

    monkeypatch.setattr("covey.sim.kernels.lowering.code._MOST_LINES", 0)
    crowded = scenario(build, reset=lambda world: world.scatter("agents", within=(-0.4, 0.4), gap=0.3))
    assert_steps_alike(*compiled_and_eager(crowded), 3)
