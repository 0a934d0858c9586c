"""A compiled env against an eager one."""

import copy
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey import dynamics
from covey.cli.main import main
from covey.compiler.executable import NativeCall
from covey.scenarios import BUILT_IN
from tests.support.outlines import ELL, WEDGE
from tests.support.stepping import assert_steps_alike, compiled_and_eager, eager_stages, everything, with_state
from tests.support.worlds import scenario

BUSY = {"continuous_actions": False, "shield": True, "walls": True, "neighbors": 2, "min_agents": 2}
VARIANTS = [
    ("navigation", BUSY),
    ("navigation", {"auto_reset": False, "n_agents": 7, "enforce_bounds": True}),
    ("give_way", {"box_agents": True, "dt_delay": 2, "obs_noise": 0.1}),
    ("warehouse", {"continuous_actions": False}),
    ("simple_world_comm", {"continuous_actions": False}),
    ("discovery", {"targets_respawn": False, "covering_range": 0.6}),
    ("discovery", {"covering_range": 0.6}),
]


@pytest.fixture(autouse=True)
def _as_for_a_user(monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")


@pytest.mark.slow_after(len(BUILT_IN))
@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in BUILT_IN), *VARIANTS])
def test_a_built_in_scenario_steps_and_restarts_as_in_eager(name, options):
    compiled, eager = compiled_and_eager(name, compile="auto", max_steps=9, **options)
    # A pin that is nearly closed magnifies the last bit of a sine, as docs/physics.md says. So does a ray that
    # grazes a corner, and a fleet has 4,320 rays.
    assert_steps_alike(compiled, eager, 20, *((5e-4, 0.95) if compiled._plan.pins or name == "fleet" else (1e-4, 1)))
    assert eager_stages(compiled) == set()


SHAPES = [covey.Disc(0.15), covey.Line(0.5), covey.Box(0.4, 0.2), covey.Box(1.4, 1.2, hollow=True)]
DRIVES = [dynamics.Holonomic(rotation=True), dynamics.Kinematic(), dynamics.DiffDrive(), dynamics.Bicycle()]
DRIVES += [dynamics.Drone(), dynamics.PositionController(), dynamics.Forward()]


@pytest.mark.slow
@settings(max_examples=8)
@given(
    shapes=st.tuples(st.sampled_from(SHAPES[:3]), st.sampled_from(SHAPES), st.sampled_from(SHAPES)),
    drive=st.sampled_from(DRIVES),
    count=st.integers(1, 4),
    bounded=st.booleans(),
)
def test_the_physics_and_queries_of_any_world_are_those_of_warps_kernels(shapes, drive, count, bounded):
    def build(world):
        world.configure(substeps=3, x_bounds=(-0.6, 0.6) if bounded else None)
        sensors = {"lidar": covey.Lidar(5, 0.8), "near": covey.Neighbors(2, 0.7, sees=("agents", "crates"))}
        controls = covey.Controls(scale=4, noise=0.01)
        world.add_agents("agents", count, shapes[0], dynamics=drive, controls=controls, sensors=sensors)
        world.add_bodies("crates", 2, shapes[1], movable=True, rotatable=True, linear_friction=0.1, max_speed=2)
        world.add_bodies("walls", 2, shapes[2])

    def reset(world):
        for team in world.teams:
            world.scatter(team, within=(-0.6, 0.6), gap=0.1)
            world[team].angle = world.normal(len(world[team]), std=4)
        world["crates"].vel, world["crates"].active = world.normal(2, 2), world.uniform(2) < 0.8

    def observe(world):
        me = world["agents"]
        gaps = world.clearance("agents", "crates", all_pairs=True), world.clearance_at(me.pos, "walls")
        counts = world.touching("agents", "walls", margin=0.02), world.nearest("agents", "crates").clamp_max(9)
        return {"flat": world.join(me.sense("lidar"), *gaps, *counts), "near": me.sense("near")}

    assert_steps_alike(
        *compiled_and_eager(scenario(build, reset=reset, observe=observe), 40, max_steps=5), 10, 5e-4, 0.99
    )


def test_so_are_those_of_polygons_and_maps():
    def build(world):
        world.configure(substeps=2, contact_damping=0.5, contact_friction=0.3)
        sensors = {"lidar": covey.Lidar(5, 0.8)}
        world.add_agents(
            "agents",
            2,
            covey.Disc(0.1),
            dynamics=dynamics.DiffDrive(),
            controls=covey.Controls(scale=4),
            sensors=sensors,
        )
        world.add_bodies("crates", 2, [ELL, WEDGE], movable=True, rotatable=True)
        plans = [torch.rand(n, 12, generator=torch.Generator().manual_seed(n)) < 0.04 for n in (10, 14)]
        world.add_map("walls", plans, cell=0.15, origin=(-1, -0.5, 0.2), enclosed=True)

    def reset(world):
        world.scatter("crates", "agents", within="walls")
        world["crates"].vel, world["agents"].angle = world.normal(2, 2), world.normal(2, std=4)

    def observe(world):
        gaps = world.clearance("agents", "crates"), world.clearance("crates", "walls")
        ways = world.path_distance("agents", "crates", around="walls").clamp_max(99)
        seen = world.visible("agents", "crates", blocked_by="walls")
        return world.join(world["agents"].sense("lidar"), *gaps, ways, seen, world.touching("agents", "walls"))

    assert_steps_alike(
        *compiled_and_eager(scenario(build, reset=reset, observe=observe), 40, max_steps=5), 10, 5e-4, 0.97
    )


def played(name, num_envs, steps=12, **options):
    env = covey.make(name, num_envs, max_steps=5, **options)
    env.reset()
    return [with_state(env, env.step(env.sample_actions())) for _ in range(steps)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("navigation", BUSY), ("joint_passage", {}), ("warehouse", {})])
def test_an_env_is_the_same_bit_for_bit_at_any_batch_size_and_thread_count(name, options, threads):
    threads(2)
    many = played(name, 777, **options)
    threads(1)
    for size in (1, 19, 777):
        for ours, theirs in zip(played(name, size, **options), many, strict=True):
            assert [key for key, value in ours.items() if not value.equal(theirs[key][:size])] == []


def test_a_step_that_keeps_waiting_for_a_core_runs_alone_for_a_while(threads, monkeypatch):
    env, used = covey.make("simple", 8), []
    env.reset()
    env.step(env.sample_actions())
    call, clock, durations = env._chain._bindings[0].call, [0.0], iter([1e-4, 0.02, 1e-4, 0.02, 1e-4, 1.0, 1e-4])

    def run(_):
        used.append(call._threads)
        clock[0] += next(durations)

    threads(2)
    monkeypatch.setattr("covey.compiler.threads.Threaded.alone_until", 0)
    monkeypatch.setattr("covey.compiler.threads.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(call.program, "function", run)
    for _ in range(7):
        call.run()
    assert used == [2, 2, 2, 2, 1, 1, 2]


@pytest.mark.slow
def test_a_step_with_restarts_is_one_native_call(monkeypatch):
    env, real, calls = covey.make("warehouse", 5, max_steps=2), NativeCall.run, []
    monkeypatch.setattr(NativeCall, "run", lambda call: calls.append(real(call)))
    env.reset()
    env.step(env.sample_actions())
    calls.clear()
    monkeypatch.setattr(env, "_read_actions", None)
    assert env.step(env.sample_actions()).final is not None
    assert len(calls) == 1


def test_a_step_that_was_handed_out_is_never_overwritten():
    env = covey.make("navigation", 9, max_steps=4, **BUSY)
    kept = [(step := env.reset(), copy.deepcopy(everything(step)))]
    for turn in range(14):
        step = env.reset(where=torch.arange(9) == turn) if turn % 5 == 2 else env.step(env.sample_actions())
        kept.append((step, copy.deepcopy(everything(step))))
    for step, tensors in kept:
        assert all(value.equal(tensors[name]) for name, value in everything(step).items())


def test_a_partial_reset_leaves_what_the_other_envs_see_bit_for_bit():
    env = covey.make("wheel", 9)
    env.reset()
    before = [env.step(env.sample_actions()) for _ in range(3)][-1]["agents"].obs
    after = env.reset(where=torch.arange(9) < 2)["agents"].obs
    assert (after == before).flatten(1).all(1).tolist() == [False] * 2 + [True] * 7


def last_entry(actions, value):
    actions["agents"].view(-1)[-1] = value
    return actions


def an_illegal_one(env):
    actions = env.sample_actions()
    actions["agents"]["hand"][-1, -1] = 2  # It has nothing to drop.
    return actions


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "options", "spoil", "message"),
    [
        ("navigation", {}, lambda env: last_entry(env.sample_actions(), math.nan), "env 39, agent agents_3.*NaN"),
        ("navigation", BUSY | {"min_agents": 4}, lambda env: last_entry(env.sample_actions(), 9), "one of 9 choices"),
        ("navigation", {}, lambda env: torch.zeros(40, 4, 3), "shape"),
        ("navigation", {}, lambda env: env.sample_actions() | {"other": 1}, "unknown group"),
        ("warehouse", {}, an_illegal_one, "env 39, agent agents_2.*illegal"),
    ],
)
def test_bad_actions_are_refused_before_any_state_changes(name, options, spoil, message):
    env = covey.make(name, 40, **options)
    env.reset()
    env.step(env.sample_actions())
    actions, before = spoil(env), env.snapshot()
    with pytest.raises(ValueError, match=message):
        env.step(actions)
    assert all(value.equal(before[key]) for key, value in env.snapshot().items())
    assert env.step(env.sample_actions()).final is None


def test_actions_in_any_form_give_the_same_step_and_illegal_ones_are_counted():
    env = covey.make("navigation", 6)
    env.reset()
    env.step(env.sample_actions())
    start, actions = env.snapshot(), 3 * env.sample_actions()["agents"]
    expected = env.step({"agents": actions.clamp(-1, 1)})["agents"].obs
    for form in (actions, actions.numpy(), actions.double(), actions.tolist(), actions.mT.contiguous().mT):
        env.restore(start)
        assert env.step(form)["agents"].obs.equal(expected)
    env = covey.make("warehouse", 6, illegal="pass")
    env.reset()
    for _ in range(3):
        env.step(an_illegal_one(env))
    assert env.illegal_actions == 3


def two_robots(world):
    world.add_agents("agents", 2, covey.Disc())


def late(world):
    """Bool ``[env, 1]``"""
    return (world.steps >= 3)[:, None]


def set_mass(world):
    world["agents"].mass = 1 - 2.0 * late(world)


def lose_a_robot(world):
    world["agents"].pos = world["agents"].pos / ~late(world)[..., None]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("hooks", "error", "message"),
    [
        ({"after_step": set_mass}, ValueError, "mass must be positive"),
        ({"after_step": lose_a_robot}, ValueError, "the pos of agents_0 must be finite"),
        ({"control": lambda w, u: u / ~late(w)[..., None]}, ValueError, "control gave NaN or infinity"),
        ({"reward": lambda w: w["agents"].angle.gather(1, 2 * late(w).long())}, RuntimeError, "out of bounds"),
        ({"reward": lambda w: torch.ones(3)[w.steps.long()]}, IndexError, "out of bounds"),
    ],
)
def test_a_fault_in_a_later_step_raises_eagers_error_in_the_same_step(hooks, error, message):
    lasted = []
    for env in compiled_and_eager(scenario(two_robots, **hooks), 40):
        env.reset()
        with pytest.raises(error, match=message):  # noqa: PT012
            for steps in range(9):
                lasted.append(steps)
                env.step(torch.ones(40, 2, 2))
    assert lasted[: len(lasted) // 2] == lasted[len(lasted) // 2 :]


@pytest.mark.slow
def test_a_restart_that_cannot_place_its_bodies_raises_eagers_error():
    def build(world):
        two_robots(world)
        world.add_bodies("rock", 1, covey.Disc(0.01))

    env = covey.make(scenario(build, reset=lambda w: w.scatter("agents", within=(-1, 1), avoid="rock")), 2, max_steps=2)
    env.reset()
    env.step(env.sample_actions())
    env.world["rock"].size = 5
    with pytest.raises(ValueError, match="cannot place 2 bodies"):
        env.step(env.sample_actions())


@pytest.mark.slow
def test_a_copy_goes_on_bit_for_bit():
    env = covey.make("balance", 5, max_steps=4)
    env.reset()
    env.step(env.sample_actions())
    both = env, copy.deepcopy(env)
    for _ in range(6):
        ours, theirs = (everything(each.step(each.sample_actions())) for each in both)
        assert all(value.equal(theirs[name]) for name, value in ours.items())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"differentiable": True}, "it is differentiable"),
        ({"n_agents": 40, "world_spawning_x": 5, "world_spawning_y": 5}, "so many bodies"),
    ],
)
def test_what_cannot_be_compiled_is_eager_or_with_true_an_error(options, reason):
    assert all(reason in each for each in covey.make("navigation", **options).compiled_parts().values())
    with pytest.raises(ValueError, match=f"compile=True, but this env cannot be compiled, because .*{reason}"):
        covey.make("navigation", compile=True, **options)


def test_compile_is_checked_and_an_envs_own_option_of_that_name_stays_its_own():
    @dataclass
    class Own(BUILT_IN["simple"]):
        compile: int = 1

    class Foreign(gymnasium.Wrapper):
        def __init__(self, compile):
            super().__init__(gymnasium.make("CartPole-v1"))
            asked.append(compile)

    asked = []
    covey.make(Foreign, compile=True)
    assert (covey.make(Own, compile=7).scenario.compile, set(asked)) == (7, {True})
    with pytest.raises(ValueError, match="compile must be"):
        covey.make("simple", compile="fast")
    with pytest.raises(ValueError, match="only a covey scenario can be compiled"):
        covey.make("gym:CartPole-v1", compile=True)
    assert covey.make("gym:CartPole-v1", compile=False).num_envs == 1


@pytest.mark.slow
def test_only_long_training_evaluation_and_bench_pay_for_compiling(monkeypatch, tmp_path, capsys):
    real, traced = covey.sim.segment.Segment.__init__, []
    monkeypatch.setattr("covey.sim.segment.Segment.__init__", lambda *given: traced.append(real(*given)))
    covey.check("simple")
    covey.record("random", "simple", out=tmp_path / "a.png")
    covey.train("simple", steps=500, eval_every=250, eval_episodes=2, verbose=False)
    assert traced == []
    covey.train("simple", steps=500, compile=True, verbose=False)
    assert traced
    monkeypatch.setattr("covey.sim.traced._WIDEST", 1024)
    assert main(["bench", "sampling", "--num-envs", "8", "--seconds", "0.05"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Compiled: control, physics, reward, terminated" in shown
    assert "Not compiled: after_step, reset, because it works on more than 1,024 numbers" in shown


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_narrower_vectors_give_the_same(capability):
    """Torch's "default" has the four lanes of NEON."""
    program = "from tests.support.stepping import *\n"
    program += "assert_steps_alike(*compiled_and_eager('warehouse', max_steps=4), 9, 1e-4)\n"
    program += "from tests.support.grid_games import Foraging\n"
    program += "assert_steps_alike(*compiled_and_eager(Foraging, max_steps=4), 9)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, check=True)
