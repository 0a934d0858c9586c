"""A compiled env builds none of Warp's kernels that it does not launch, and is checked as well as an eager one."""

import math

import pytest
import torch

import covey
from covey.scenarios import BUILT_IN
from covey.sim.kernels import cache
from tests.support.stepping import compiled_and_eager, eager_stages
from tests.support.worlds import scenario


@pytest.fixture(autouse=True)
def _as_for_a_user(monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")


def on_each_first_launch(monkeypatch, note):
    real = cache.load
    monkeypatch.setattr(cache, "load", lambda kernel, device: (note(kernel), real(kernel, device)))


@pytest.fixture
def modules(monkeypatch):
    """The names of the files whose kernels are launched."""
    names = set()
    on_each_first_launch(monkeypatch, lambda kernel: names.add(kernel.func.__module__.rpartition(".")[2]))
    return names


@pytest.fixture
def kernels(monkeypatch):
    """The names of those that are built, and of those that are launched."""
    built, launched = set(), set()
    on_each_first_launch(monkeypatch, lambda kernel: (built.update(kernel.module.kernels), launched.add(kernel.key)))
    return built, launched


HELD = ("navigation", "simple", "maze", "joint_passage", "sampling")  # Each needs a kernel that no other test builds.


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("name", "auto_reset"), [*((name, False) for name in HELD), *((x, True) for x in BUILT_IN)])
def test_stepping_and_drawing_a_scenario_builds_no_kernel_that_it_can_do_without(name, auto_reset, kernels):
    built, launched = kernels
    env = covey.make(name, 3, max_steps=9, auto_reset=auto_reset)
    env.reset()
    for _ in range(10):
        env.step(env.sample_actions())
    env.reset(torch.tensor([True, False, False]))
    env.step(env.sample_actions())
    env.render(size=32)
    env.labels()
    assert built == launched <= {"cast_rays", "join"}  # These make a map's tables of paths.


@pytest.mark.parametrize("apart", [True, False])
def test_a_query_outside_the_step_builds_only_its_own_kernel(apart, kernels, monkeypatch):
    if not apart:  # The control: as Warp would have it.
        monkeypatch.setattr("covey.sim.engine.in_form", lambda kernel, *_: kernel)

    def draw(world, canvas):
        canvas.disc(world["agents"].pos, world.nearest("agents", "rock"))

    env = covey.make(scenario(robots, draw=draw), compile=True)
    env.reset()
    env.render(size=32)
    built, launched = kernels
    assert launched == {"nearest"}
    assert built - launched == (set() if apart else {"offset", "distance", "progress", "all_within"})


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
    assert env.labels()["agents"]["obs"][-1] == {"name": "near.proximity[11]", "unit": "m"}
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
    assert not modules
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


@pytest.mark.slow
def test_so_is_a_map_that_has_no_room():
    with pytest.raises(ValueError, match="cannot place 16 bodies"):
        covey.make("maze", n_agents=8, rooms=1, n_floors=2)


def test_an_edit_is_inspected_by_torch_until_edits_are_many(modules, monkeypatch):
    monkeypatch.setattr("covey.sim.env._RARE_INSPECTIONS", 2)
    env = covey.make("navigation", 3)
    env.reset()
    env.world["goals"].pos[2, 1] = math.nan
    for expected in (set(), set(), {"episode"}):
        with pytest.raises(ValueError, match="env 2: the pos of goals_1 must be finite"):
            env.step(env.sample_actions())
        assert modules == expected


@pytest.mark.parametrize("eager", [set(), {"after_step"}])
def test_a_finished_env_stands_still_whichever_hooks_are_compiled(eager):
    def build(world):
        robots(world)
        world.remember("wide", 2000)  # More than a kernel could take at once.

    def before_step(world):
        world.memory["wide"][:, 7].add_(1)

    def after_step(world):
        world["rock"].pos += world["rock"].mass[0].item() if eager else 1.0

    env = covey.make(scenario(build, before_step=before_step, after_step=after_step), 2, max_steps=2, auto_reset=False)
    env.reset()
    for _ in range(2):
        env.step(env.sample_actions())
    env.reset(torch.tensor([True, False]))
    before = env.world._engine.copy_of_fields()
    env.step(env.sample_actions())
    assert eager_stages(env) == eager
    assert all(torch.equal(field[1], before[name][1]) for name, field in env.world._engine.fields.items())
    assert env.world.memory["wide"][:, 7].tolist() == env.world["rock"].pos[:, 0, 0].tolist() == [1, 2]


def test_a_compiled_envs_picture_has_the_same_rays():
    rays = []
    for env in compiled_and_eager("navigation", 2, world_spawning_x=0.5, world_spawning_y=0.5, lidar_range=1.0):
        env.reset()
        rays.append([torch.tensor(each.rays) for each in env.picture(1).figures if each.role == "agent"])
    torch.testing.assert_close(*rays)
    assert torch.stack(rays[0])[..., 2].any()
