import random
import time

import numpy as np
import pytest
import torch

import covey
from covey.compiler.threads import Threaded
from covey.scenarios import BUILT_IN
from covey.sim.kernels import threads
from covey.util import nested
from tests.support.tasks import robots
from tests.support.worlds import close, push, sandbox


def play(name, num_envs, watched, disturb=False, seed=5):
    """The states and observations of the first `watched` envs over several episodes."""
    env = covey.make(name, num_envs, seed=seed, max_steps=15)
    env.reset()
    states, observations = [], []
    for t in range(50):
        if disturb:
            env.reset((torch.arange(num_envs) >= watched) & (torch.arange(num_envs) % 7 == t % 7))
        actions = env.sample_actions()
        for part in nested.tensors(actions) if disturb else ():
            part[watched:] *= -1 if part.is_floating_point() else 1
        seen = nested.tensors([frame.obs for frame in env.step(actions).values()])
        observations.append(torch.cat([part[:watched].flatten(1).float() for part in seen], 1))
        fields = [getattr(env.world[team], f) for team in env._plan.embodied for f in ("pos", "vel", "angle", "spin")]
        fields = fields or seen  # A board game shows its whole state.
        states.append(torch.cat([field[:watched].flatten(1) for field in fields], 1))
    return torch.stack(states), torch.stack(observations)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("name", BUILT_IN)
def test_an_env_plays_the_same_episodes_whatever_the_batch_and_its_neighbours(name):
    states, observations = play(name, 3, 3)
    for others in (play(name, 130, 3), play(name, 41, 3, disturb=True)):
        assert torch.equal(others[0], states)
        close(others[1], observations)
    assert not torch.equal(play(name, 3, 3, seed=6)[1], observations)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("name", BUILT_IN)
def test_an_env_plays_the_same_episodes_whatever_the_thread_count(name, threads_used, request):
    alone = play(name, 101, 101)
    assert threads_used == set()
    request.getfixturevalue("threads")(3)
    shared = play(name, 101, 101)
    assert threads_used == {3}
    assert torch.equal(shared[0], alone[0])
    close(shared[1], alone[1])


@pytest.fixture
def threads_used(monkeypatch):
    """Makes every launch count as large, and notes into how many parts launches are cut."""
    used = set()
    job_for = threads.job_for
    monkeypatch.setattr(threads, "SECONDS_PER_THREAD", 1e-12)
    monkeypatch.setattr(Threaded, "alone_until", 0)
    monkeypatch.setattr(threads, "job_for", lambda *kernel: used.add(len(kernel[-1])) or job_for(*kernel))
    return used


def test_the_same_seed_gives_the_same_starts_and_each_episode_is_new():
    env = covey.make("navigation", 4, seed=1)
    first, second = (env.reset()["agents"].obs for _ in range(2))
    assert len(torch.cat([first, second])[:, 0, 0].unique()) == 8
    assert torch.equal(env.reset(seed=1)["agents"].obs, first)
    assert torch.equal(covey.make("navigation", 4).reset(seed=1)["agents"].obs, first)


def test_no_global_generator_is_touched():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    train = covey.train  # Importing rich draws from Python's generator.
    before = states()
    policy = train("navigation", steps=200, num_envs=10, verbose=False)
    covey.evaluate(policy, episodes=2, deterministic=False)
    covey.evaluate("random", "balance", episodes=2)
    assert states() == before


def test_observing_twice_agrees_but_draws_steps_and_hooks_differ():
    def noisy(world):
        return torch.cat([world.normal(1, 2), world.normal(1, 2)], -1)

    env = sandbox(robots(), 3, observe=noisy, reward=lambda world: world.normal(1))
    first = push(env)["agents"]
    assert torch.equal(env.observe()["agents"].obs, first.obs)
    values = torch.cat([first.obs.flatten(), first.reward.flatten(), push(env)["agents"].obs.flatten()])
    assert len(values.unique()) == len(values)


def test_a_named_stream_does_not_depend_on_the_draws_before_it():
    world = sandbox(robots(), 3).world
    first = world.uniform(4, stream="wind")
    world.uniform(2)
    assert torch.equal(world.uniform(4, stream="wind"), first)
    assert not torch.equal(world.uniform(4, stream="rain"), first)


def test_draws_follow_their_distributions_and_are_uncorrelated():
    world = sandbox(robots(), 20_000).world
    uniform, normal = world.uniform(3, low=2, high=4), world.normal(3, mean=1, std=2)
    levels = torch.tensor([0.01, 0.25, 0.5, 0.9])
    close(uniform.quantile(levels), 2 + 2 * levels, 0.02)
    close(normal.quantile(levels), 1 + 2 * torch.special.ndtri(levels), 0.08)
    columns = torch.cat([uniform, normal, uniform.roll(1, 0)], 1)
    close(torch.corrcoef(columns.T), torch.eye(9), 0.03)


def test_scatter_is_uniform_keeps_its_gap_and_avoids_obstacles():
    def build(world):
        robots(5)(world)
        world.add_bodies("walls", 1, covey.Box(1.0, 0.4), pos=(1, 0))
        world.add_bodies("posts", 1, covey.Disc(0.2), pos=(1, 0.8))

    def reset(world):
        world.scatter("agents", within=((0, 2), (-1, 1)), gap=0.2, avoid=("walls", "posts"))

    world = sandbox(build, 4000, reset=reset).world
    pos = world["agents"].pos
    assert 0.2 - 1e-6 <= world.nearest("agents").min() < 0.205
    outside = ((pos - torch.tensor([1, 0])).abs() - torch.tensor([0.5, 0.2])).clamp_min(0).norm(dim=-1)
    assert 0.2 - 1e-6 <= outside.min() < 0.205
    assert 0.4 - 1e-4 <= world.distance("agents", "posts").min() < 0.405
    close(pos.flatten(0, 1).amin(0), [0, -1], 0.005)
    close(pos.flatten(0, 1).amax(0), [2, 1], 0.005)
    close(pos[..., 0].mean(), 1.0, 0.02)


@pytest.mark.parametrize("n_agents", [500, 40])  # One cannot fit at all; the other only if packed like a crystal.
def test_bodies_that_do_not_fit_are_refused(n_agents):
    with pytest.raises(ValueError, match=f"cannot place {2 * n_agents} bodies .* 0.25 m apart in an area of 2 x 2 m"):
        covey.make("navigation", 4096, n_agents=n_agents)


def test_draws_between_steps_do_not_depend_on_neighbours_or_history():
    def draw(neighbour_steps):
        env.reset(seed=3)
        env.world.steps[1] = neighbour_steps
        push(env)
        return env.world.uniform(2)[0]

    env = covey.make("navigation", 2)
    assert torch.equal(draw(0), draw(99))


def test_scatter_can_move_some_bodies_clear_of_those_that_stay():
    def build(world):
        world.add_agents("agents", 6, covey.Disc())

    world = sandbox(build, 500, reset=lambda world: world.scatter("agents", within=(-1, 1), gap=0.5)).world
    before, chosen = world["agents"].pos.clone(), torch.rand(500, 6) < 0.4
    world.scatter("agents", within=(-1, 1), gap=0.5, where=chosen)
    assert torch.equal((world["agents"].pos != before).any(-1), chosen)
    assert 0.5 <= world.nearest("agents").min() < 0.501


def test_integers_and_permutations_are_uniform():
    world = sandbox(lambda world: world.add_agents("agents", 1, covey.Disc()), 30_000).world
    assert (world.integers(below=5).bincount() / 6000 - 1).abs().max() < 0.05
    orders, counts = world.permutation(3).unique(dim=0, return_counts=True)
    assert len(orders) == 6
    assert (counts / 5000 - 1).abs().max() < 0.05


def test_a_launch_that_keeps_waiting_for_a_core_runs_alone_for_a_while(threads_used, request):
    request.getfixturevalue("threads")(2)
    env, calls = covey.make("simple", 8), []
    env.reset()
    for _ in range(5):
        env.step(env.sample_actions())
    physics, Threaded.alone_until = env._engine.simulate.func, 0
    physics._shared = {1: lambda: calls.append(1), 2: lambda: calls.append(2) or time.sleep(0.06)}
    physics(), physics(), physics()
    Threaded.alone_until = 0
    physics()
    assert calls == [2, 2, 1, 2]
