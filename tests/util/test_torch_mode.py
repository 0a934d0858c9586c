import contextlib
import threading

import pytest
import torch

import covey
from covey.core import env as core
from covey.util import nested
from covey.util.torch_mode import standard_mode
from tests.adapters.vmas_support import Yard
from tests.support.envs import Market
from tests.support.worlds import scenario

STANDARD = (False, False, torch.float32, "cpu")


def settings():
    return *map(torch.is_autocast_enabled, ("cpu", "cuda")), torch.empty(1).dtype, torch.empty(1).device.type


@contextlib.contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


HABITS = {
    "autocast": lambda: torch.autocast("cpu"),
    "cuda autocast": lambda: changed(lambda on: torch.set_autocast_enabled("cuda", on), True, False),
    "float64": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "meta": lambda: changed(torch.set_default_device, "meta", None),
    "with meta": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_callers_settings_are_set_aside_and_put_back(habit):
    @standard_mode()
    def fail():
        with standard_mode():
            assert settings() == STANDARD
        assert settings() == STANDARD
        raise KeyError

    with HABITS[habit]():
        before = settings()
        with pytest.raises(KeyError):
            fail()
        assert settings() == before != STANDARD
    assert settings() == STANDARD


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("habit", [torch.no_grad, torch.inference_mode])
def test_gradients_are_enabled_only_on_request(habit, gradients):
    with habit():
        with standard_mode(gradients=gradients):
            assert (torch.ones(1, requires_grad=True) * 2).requires_grad == gradients
        assert not torch.is_grad_enabled()
        assert torch.is_inference_mode_enabled() == (habit is torch.inference_mode)


def test_the_dtype_is_put_back_by_the_last_thread_to_leave():
    inside, alone, seen = threading.Event(), threading.Event(), []

    @standard_mode()
    def outstay():
        inside.set()
        alone.wait(10)
        seen.append(torch.get_default_dtype())

    with HABITS["float64"]():
        with standard_mode():
            (thread := threading.Thread(target=outstay)).start()
            inside.wait(10)
        alone.set()
        thread.join()
        assert [*seen, torch.get_default_dtype()] == [torch.float32, torch.float64]


MIXER = scenario(
    lambda world: world.add_agents("agents", 2, covey.Disc()),
    reset=lambda world: world.scatter("agents", within=(-1, 1)),
    observe=lambda world: world["agents"].pos @ torch.tensor([[0.1, 0.7], [0.3, 0.9]]),
)


def trace(source):
    env = covey.make(source, 2, max_steps=3)
    steps = [env.reset(), *(env.step(env.sample_actions()) for _ in range(4))]
    steps += [core.cut_short(env, steps[-1], [True, False]), env.reset([False, True]), env.observe()]
    if env.has_snapshots:
        steps += [env.restore(env.snapshot()), env.step(env.sample_actions())]
    values = nested.tensors([(frame.obs, frame.reward, step.done) for step in steps for frame in step.values()])
    return [(value.dtype, value.tolist()) for value in values], env.dt and env.render(size=32).tolist()


@pytest.mark.parametrize("source", [MIXER, "navigation", Yard, Market])
@pytest.mark.parametrize("habit", ["autocast", "float64", "meta"])
def test_an_env_gives_the_same_steps_whatever_the_caller_has_set(habit, source):
    with HABITS[habit]():
        found = trace(source)
        assert covey.check(source, episodes=1, env_args={"max_steps": 3}) == []
    assert found == trace(source)


def test_gradients_are_the_same_under_another_default_dtype():
    def gradient():
        env = covey.make("simple", differentiable=True)
        env.reset()
        action = torch.full((1, 1, 2), 0.5, dtype=torch.float32, requires_grad=True)
        return torch.autograd.grad(env.step(action)["agents"].reward.sum(), action)[0]

    with HABITS["float64"]():
        found = gradient()
    assert torch.equal(found, gradient())
