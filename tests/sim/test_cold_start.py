"""A compiled env builds none of Warp's modules, and is checked as well as an eager one."""

import math

import pytest
import torch

import covey
from covey.core.env import facts_for_export
from covey.scenarios import BUILT_IN
from covey.sim.kernels import cache
from tests.support.stepping import twins
from tests.support.worlds import scenario


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    """The names of those that are asked for."""
    monkeypatch.delenv("COVEY_COMPILE")
    names, real = set(), cache.load

    def load(kernel, device):
        names.add(kernel.module.name.rpartition(".")[2].partition("_")[0])
        real(kernel, device)

    monkeypatch.setattr(cache, "load", load)
    return names


@pytest.mark.parametrize(
    ("compile", "expected"),
    [("auto", set()), (False, {"distances", "draws", "episode", "lidar", "physics", "surfaces", "tensors"})],
)
def test_only_an_eager_env_needs_warps_modules(compile, expected, modules):
    env = covey.make("navigation", 5, max_steps=1, compile=compile)
    env.reset(seed=1)
    env.step(env.sample_actions())
    env.restore(env.snapshot())
    env.step(env.sample_actions())
    covey.evaluate("random", env, episodes=5)
    env.render(size=32)
    assert facts_for_export(env)["labels"]["agents"]["obs"][-1] == {"name": "near.proximity[11]", "unit": "m"}
    assert modules == expected


@pytest.mark.slow
def test_nor_does_a_compiled_run_or_its_video(modules, tmp_path):
    policy = covey.train("navigation", steps=5000, eval_every=2500, eval_episodes=4, compile=True, verbose=False)
    covey.record(policy, out=tmp_path / "a.png", steps=2)
    assert modules == set()


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_dry_rehearsal_finds_what_a_real_one_does(name, modules):
    dry = covey.make(name)
    assert bool(modules) == (name == "maze")  # Only a launch can tell whether bodies fit on a map.
    real = covey.make(name, compile=False)
    assert (dry.groups, dry.state_space, dry._plan.varied) == (real.groups, real.state_space, real._plan.varied)


def robots(world):
    world.add_agents("agents", 9, covey.Disc())
    world.add_bodies("rock", 1, covey.Disc(0.1))


def test_so_it_does_of_constants_that_a_hook_varies(modules):
    def reset(world):
        world["agents"].drag = world.uniform(9)

    env = covey.make(scenario(robots, reset=reset), compile=True)
    env.reset()
    assert (modules, env._plan.varied) == (set(), {("agents", "drag")})


def test_a_hook_that_reads_a_value_is_given_real_ones(modules):
    def observe(world):
        return world.uniform(9, 1 + bool(world.uniform(1).gt(0).all()))

    assert covey.make(scenario(robots, observe=observe)).groups["agents"].observation_space.shape == (2,)
    assert "draws" in modules


def under_a_swollen_rock(world):
    world["rock"].size = 5
    world.scatter("agents", within=(-1, 1), avoid="rock")


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"observe": lambda w: w["agents"].pos[:, 0]}, r"observe must give .* = \[3, 9\]"),
        ({"reward": lambda w: w["agents"].pos}, "reward must be a tensor"),
        ({"terminated": lambda w: w.distance("agents", "rocks")}, "Did you mean 'rock'"),
        ({"reset": lambda w: w.scatter("agents", within=(0, 1), gap=0.51)}, "cannot place 9 bodies"),
        ({"reset": lambda w: w.scatter("agents", within=(-0.05, 0.05), avoid="rock")}, "cannot place 9 bodies"),
        ({"reset": under_a_swollen_rock}, "cannot place 9 bodies"),
    ],
)
def test_a_mistake_is_still_found_as_the_env_is_made(hooks, message):
    with pytest.raises(ValueError, match=message):
        covey.make(scenario(robots, **hooks))


def test_an_edit_is_inspected_by_torch_until_edits_are_many(modules, monkeypatch):
    monkeypatch.setattr("covey.sim.env._RARE_INSPECTIONS", 2)
    env = covey.make("navigation", 3)
    env.reset()
    env.world["goals"].pos[2, 1] = math.nan
    for expected in (set(), set(), {"episode"}):
        with pytest.raises(ValueError, match="env 2: the pos of goals_1 must be finite"):
            env.step(env.sample_actions())
        assert modules == expected


def test_a_compiled_envs_picture_has_the_same_rays():
    rays = []
    for env in twins("navigation", 2, world_spawning_x=0.5, world_spawning_y=0.5, lidar_range=1.0):
        env.reset()
        rays.append([torch.tensor(each.rays) for each in env._picture(1).figures if each.role == "agent"])
    torch.testing.assert_close(*rays)
    assert torch.stack(rays[0])[..., 2].any()
