"""Changing a scenario's options after its env is made."""

import copy
import math
from dataclasses import dataclass

import pytest
import torch

import covey
from covey.cli.main import main
from covey.sim.kernels.per_thread import PerThread
from covey.sim.segment import Segment
from tests.support.envs import Counter
from tests.support.runs import assert_same_run, rows
from tests.support.stepping import assert_steps_alike, compiled_and_eager, eager_stages

QUICK = {"num_envs": 10, "verbose": False, "algo_args": {"rollout_steps": 10}}


@dataclass(kw_only=True, slots=True)
class Paid(covey.Scenario):
    """An episode is one step, and pays the `level` at which it began."""

    level: float = covey.option(100.0, "the pay", least=0)
    robots: float = 1.0
    max_steps = 1

    def build(self, world):
        world.configure(view=((-1, 1 + self.level), (-1, 1)))
        world.add_agents("agents", int(self.robots), covey.Disc())
        world.remember("pay")

    def reset(self, world):
        world.memory["pay"] = self.level

    def observe(self, world):
        return world["agents"].pos

    def reward(self, world):
        return world.memory["pay"]


def next_level(progress, row):
    return {"level": row.get("curriculum/level", 0) + 1}


@pytest.mark.parametrize("as_object", [False, True])
def test_training_follows_the_stages_and_evaluation_keeps_the_runs_own_options(as_object, tmp_path):
    env, asked = Paid(level=7) if as_object else Paid, []

    def stages(progress, row):
        asked.append(progress)
        return None if progress == 0.5 else {"level": 1 + 4 * progress}

    options = {} if as_object else {"env_args": {"level": 7}}
    policy = covey.train(env, curriculum=stages, steps=400, eval_every=100, out=tmp_path, **options, **QUICK)
    assert asked == [0, 0.25, 0.5, 0.75, 1]
    assert [row["curriculum/level"] for row in rows(tmp_path)] == [1, 2, 2, 4]
    assert [row["return_mean"] for row in rows(tmp_path)] == pytest.approx([1, 1.9, 2, 3.8])  # One had begun before.
    assert {row["eval/return_mean"] for row in rows(tmp_path)} == {7}
    assert covey.evaluate(policy, env, episodes=2, **options).return_mean == 7


def test_the_stage_resumes_and_the_run_needs_its_curriculum_again(tmp_path):
    keywords = {"curriculum": next_level, "steps": 500, **QUICK}
    covey.train(Paid, out=tmp_path / "whole", **keywords)
    covey.train(Paid, out=tmp_path / "parts", callbacks=[lambda row, _: row["steps"] == 300], **keywords)
    with pytest.raises(ValueError, match="curriculum is 'next_level' there but None here"):
        covey.train(Paid, out=tmp_path / "parts", **QUICK)
    covey.train(Paid, out=tmp_path / "parts", **keywords)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.slow
def test_workers_take_each_stage_together(tmp_path):
    words = ["train", f"{__name__}:Paid", "--curriculum", f"{__name__}:next_level", "--workers", "2", "--steps", "300"]
    assert main([*words, "--num-envs", "10", "--rollout-steps", "10", "--episodes", "2", "--out", str(tmp_path)]) == 0
    assert [row["return_mean"] for row in rows(tmp_path)] == pytest.approx([1, 1.9, 2.9])


@pytest.mark.parametrize(
    ("env", "stage", "message"),
    [
        (Paid, {"levl": 1}, "Did you mean 'level'"),
        (Paid, {"level": -1}, "level must be at least 0"),
        (Paid, {"level": 1, "robots": 2}, "Paid.build reads robots,"),
        (Paid, 3, "must give None, or a dict"),
        (Counter, {}, "only a covey scenario"),
    ],
)
def test_a_stage_that_cannot_be_is_refused(env, stage, message):
    with pytest.raises(ValueError, match=message):
        covey.train(env, curriculum=lambda progress, row: stage, steps=10, **QUICK)


def test_an_attribute_that_would_change_the_world_is_refused_until_it_is_put_back():
    env = covey.make(Paid)
    env.reset()
    env.scenario.robots = 1.5  # It builds the same.
    env.step(env.sample_actions())
    env.scenario.robots = 2.0
    for call in (env.reset, env.observe, lambda: env.step(torch.zeros(1, 1, 2))):
        with pytest.raises(ValueError, match="build reads robots"):
            call()
    env.scenario.robots = 1.0
    assert env.reset()["agents"].obs.shape == (1, 1, 2)


def test_so_is_a_plain_attribute_and_a_build_that_draws_at_random_raises_no_false_alarm():
    class Plain(covey.Scenario):
        mass, pay = 1.0, 0.0
        reset, observe = lambda self, world: None, Paid.observe

        def build(self, world):
            world.add_agents("agents", 1, covey.Disc(), pos=torch.rand(2), mass=self.mass)

        def reward(self, world):
            return torch.full((world.num_envs,), self.pay)

    env = covey.make(Plain)
    env.reset()
    env.scenario.pay = 3.0
    assert env.step(env.sample_actions())["agents"].reward == 3
    env.scenario.mass = 2.0
    with pytest.raises(ValueError, match="build reads mass"):
        env.reset()


@dataclass(kw_only=True)
class Spread(covey.Scenario):
    """Like `Paid`, but it can be compiled."""

    level: float | None = 1.0
    gap: float = 0.1
    max_steps = 1

    def build(self, world):
        world.add_agents("agents", 2, covey.Disc())

    def reset(self, world):
        world.scatter("agents", within=(0, math.fabs(self.level or 1.0)), gap=self.gap)

    observe = Paid.observe

    def reward(self, world):
        return {"pay": (self.level or 1.0, world.all_within("agents", "agents", self.gap))}


class Smooth(Spread):
    """It does nothing with its options but arithmetic."""

    def reset(self, world):
        world.scatter("agents", within=(0, self.level), gap=self.gap)

    def reward(self, world):
        return {"pay": (self.level, world.all_within("agents", "agents", self.gap))}


class Asking(Smooth):
    def reward(self, world):
        return torch.ones(world.num_envs) * (self.level if type(self.level) is float else -1)


class Staged(Smooth):
    """It relies on how Python's numbers differ from tensors, and on a branch that always goes one way."""

    def reward(self, world):
        pay = half = self.level if isinstance(self.level, float) else -1
        half /= 2
        return torch.ones(world.num_envs) * max(pay, 0) * ((pay > 0) + (pay > 1) - 1)


@pytest.fixture
def built(monkeypatch):
    """The source of each kernel that is traced, as for a user."""
    monkeypatch.delenv("COVEY_COMPILE")
    sources, real = [], Segment.__init__
    monkeypatch.setattr(
        Segment, "__init__", lambda it, *given: real(it, *given) or sources.append(it.kernel.executable.source)
    )
    return sources


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("kind", "retraces"), [(Smooth, False), (Spread, True), (Asking, True), (Staged, False)])
def test_a_float_that_keeps_being_set_takes_effect_with_no_new_kernel_and_mostly_no_new_trace(kind, retraces, built):
    env, levels = covey.make(kind, 50), [2.5 + k for k in range(6)]
    for level in levels:
        env.set_options({"level": level, "gap": level / 10})
        if level == levels[0]:
            env.reset()
        step = env.step(env.sample_actions())
        assert (step["agents"].reward == level).all()
        assert level - 0.5 < step["agents"].obs.max() <= level
        assert step["agents"].obs.diff(dim=1).norm(dim=-1).min() >= level / 10
        assert type(env.scenario.level) is float
    assert eager_stages(env) == set()
    assert len(set(built)) == 3  # to restart, to step, and to check the actions
    assert (len(built) > 3) == retraces


def test_an_option_that_was_set_may_then_be_assigned_to_or_cease_to_be_a_float(built):
    env = covey.make(Smooth, 3)
    env.set_options({"level": 2.0})
    env.reset()
    for level in (2.0, 3.0, 4, 5.0):
        env.scenario.level = level
        assert (env.step(env.sample_actions())["agents"].reward == level).all()


def test_a_copy_has_options_of_its_own(built):
    env = covey.make(Smooth, 3)
    env.set_options({"level": 2.0})
    env.reset()
    (other := copy.deepcopy(env)).set_options({"level": 3.0})
    assert [each.step(each.sample_actions())["agents"].reward.mean() for each in (env, other)] == [2, 3]


@pytest.mark.parametrize(
    ("stage", "message"),
    [({"level": -1.0}, "low end"), ({"gap": -1.0}, "gap must be at least 0"), ({"gap": 9.0}, "cannot place 2 bodies")],
)
def test_a_value_that_a_compiled_reset_cannot_use_raises_eagers_error(stage, message, built):
    env = covey.make(Smooth, 3)
    env.set_options({"level": 2.0, "gap": 0.2})
    env.reset()
    env.set_options(stage)
    with pytest.raises(ValueError, match=message):
        env.reset()
    assert len(built) == 1


@pytest.mark.slow
@pytest.mark.parametrize("as_for_cuda", [False, True])
def test_navigation_steps_as_in_eager_at_each_stage(as_for_cuda, built, monkeypatch):
    if as_for_cuda:
        monkeypatch.setattr("covey.sim.segment._executable", PerThread)
    both = compiled_and_eager("navigation", max_steps=3)
    for half in (0.6, 0.8, 1.3):
        for env in both:
            env.set_options({"world_spawning_x": half, "agent_collision_penalty": -half, "final_reward": half})
        assert_steps_alike(*both, 4, 1e-4)
    assert len(built) == 3


def rising(progress, row):
    return {"level": 1 + progress} | ({"gap": 0.1 if progress < 0.6 else progress / 7} if progress > 0.1 else {})


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Smooth, Spread])
def test_a_compiled_run_follows_its_curriculum_and_resumes_bit_for_bit(kind, built, tmp_path):
    keywords = {"curriculum": rising, "steps": 800, "compile": True, **QUICK}
    covey.train(kind, out=tmp_path / "whole", **keywords)
    assert built
    assert [row["return_mean"] for row in rows(tmp_path / "whole")] == pytest.approx([1 + k / 8 for k in range(8)])
    covey.train(kind, out=tmp_path / "parts", callbacks=[lambda row, _: row["steps"] == 300], **keywords)
    covey.train(kind, out=tmp_path / "parts", **keywords)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
