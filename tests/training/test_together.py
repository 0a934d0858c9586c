"""Runs as one batch. The known answer is each run alone."""

import math
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Discrete

import covey
from covey.api.env_resolution import resolve_env
from covey.api.together import train_together
from covey.api.train_options import TrainOptions
from covey.api.training import train_with
from covey.parallel import executors
from covey.policy.facade import mapping_of
from covey.training.run import Run
from covey.util import resources
from covey.util.members import PartingError
from tests.support.runs import assert_same_run, in_this_process, rows

SMALL = {"hidden": (16,), "rollout_steps": 8, "minibatch_size": 32}
REPLAY = {"hidden": (16,), "minibatch_size": 32, "warmup_steps": 100, "buffer_size": 320, "updates_per_step": 0.5}
SPREAD = resolve_env("mpe/simple_spread")


@pytest.fixture(autouse=True)
def compiled_steps(monkeypatch):
    monkeypatch.setenv("COVEY_COMPILE", "1")


class Mortal(covey.Scenario):
    """An agent dies if it picks 1, and the team goes on earning."""

    max_steps = 6

    def build(self, world):
        world.add_agents("agents", 3, action_space=Discrete(3))

    def reset(self, world):
        pass

    def advance(self, world, actions):
        world["agents"].active &= actions != 1

    def observe(self, world):
        return world.join(world["agents"].active, world.uniform(3))

    def reward(self, world):
        return world["agents"].active.sum(1) / 3


@dataclass(frozen=True, kw_only=True)
class Noisy(covey.PPO):
    """A user's loss, with a float of its own, and noise from torch's global generator."""

    beta: float = 0.1

    def loss(self, nets, batch):
        return super().loss(nets, batch) | {
            "noise": self.beta * (nets.critic(batch) - torch.randn_like(batch.target)).square()
        }


@dataclass(frozen=True, kw_only=True)
class NeedsFloat(Noisy):
    def loss(self, nets, batch):
        return {name: math.exp(self.beta) * term for name, term in covey.PPO.loss(self, nets, batch).items()}


class Weighted(covey.PPO):
    """Its subclasses come by ``nets.weight`` in ways that a batch could get wrong."""

    def loss(self, nets, batch):
        return super().loss(nets, batch) | {"size": nets.weight * nets.critic(batch).square()}

    def build(self, nets):
        super().build(nets)
        nets.weight = self.weight()


@dataclass(frozen=True, kw_only=True)
class Derived(Weighted):
    beta: float = 0.1

    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "twice", 2 * self.beta)

    def weight(self):
        return torch.rand(())

    def loss(self, nets, batch):
        return {name: self.twice * term for name, term in super().loss(nets, batch).items()}


@dataclass(frozen=True, kw_only=True)
class LookedUp(Weighted):
    beta: float = 0.1

    def weight(self):
        return {0.1: 1.0, 0.5: 2.0}.get(self.beta, 0.0)


class Reseeded(Weighted):
    def weight(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return torch.rand(())


class DrawsInPython(covey.PPO):
    def prepare(self, nets, batch):
        return super().prepare(nets, batch.replace(reward=batch.reward + np.random.normal()))


class Annealing(covey.PPO):
    def prepare(self, nets, batch):
        nets.actor.rounds = getattr(nets.actor, "rounds", 0) + 1
        return super().prepare(nets, batch)


class Counting(Mortal):
    """It pays for each episode that this object has begun."""

    begun = 0

    def reset(self, world):
        self.begun += 1

    def reward(self, world):
        return super().reward(world) + self.begun


class Staged:
    """A curriculum that remembers how often it was asked."""

    asked = 0

    def __call__(self, progress, row):
        self.asked += 1
        return {"local_ratio": 1 / self.asked}


def runs_of(folder, algo="ppo", settings=SMALL, seeds=(0, 1, 2), varied=None, **keywords):
    keywords = {"steps": 512, "num_envs": 8, "compile": True, "verbose": False} | keywords
    settings = [settings | {name: each[at] for name, each in (varied or {}).items()} for at in range(len(seeds))]
    return [
        TrainOptions(algo=algo, seed=seed, algo_args=own, out=folder / f"{at}", **keywords)
        for at, (seed, own) in enumerate(zip(seeds, settings, strict=True))
    ]


def trained(runs, env=SPREAD):
    return sorted(train_together(env, runs, len(runs)), key=lambda ending: ending.place)


def sizes(endings):
    return [repr(each.outcome) if isinstance(each.outcome, Exception) else each.together for each in endings]


def assert_as_alone(run, env=SPREAD):
    train_with(env, replace(run, out=(alone := run.out.with_suffix(".alone")), callbacks=()))
    assert_same_run(run.out, alone)


VARIED = {"lr": [1e-3, 3e-3, 1e-2], "gamma": [0.9, 0.95, 0.99], "clip": [0.1, 0.2, 0.3], "max_grad_norm": [0.1, 0.5, 9]}
CASES = {
    "mappo": ("mpe/simple_spread", "mappo", SMALL, {"varied": VARIED, "eval_every": 256, "eval_episodes": 4}),
    "own loss": ("mpe/simple_spread", Noisy, SMALL, {"varied": {"beta": [0.1, 1, 5], "entropy_coef": [0.1, 0.2, 0.3]}}),
    "qmix": ("lbf/8x8-2p-2f-coop", "qmix", REPLAY, {"varied": {"lr": VARIED["lr"], "gamma": VARIED["gamma"]}}),
    "pqn": ("smax/3m", "pqn", SMALL, {"varied": {"gamma": VARIED["gamma"], "td_lambda": [0.2, 0.5, 0.9]}}),
    "masac": ("simple_spread", "masac", REPLAY, {}),
    "memory": ("smax/3m", "ppo", SMALL | {"memory": "gru", "memory_units": 8, "sequence_length": 4}, {}),
    "curriculum": ("overcooked/cramped_room", "ppo", SMALL, {}),
    "deaths": (Mortal, "ppo", SMALL, {"varied": {"gamma": VARIED["gamma"]}}),
    "turns": ("connect_four", "ppo", SMALL, {}),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", CASES)
def test_on_a_cpu_a_member_is_its_lone_run_bit_for_bit(case, tmp_path):
    name, algo, settings, keywords = CASES[case]
    env, runs = resolve_env(name), runs_of(tmp_path, algo, settings, **keywords)
    endings = trained(runs, env)
    assert sizes(endings) == [3, 3, 3], endings[0].reason
    assert rows(runs[1].out) != rows(runs[2].out)
    assert_as_alone(runs[2], env)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "settings", "steps"), [(Noisy, SMALL, 64), ("qmix", REPLAY, 128)])
def test_in_graphs_a_members_first_update_does_not_depend_on_the_others(algo, settings, steps, graphs, tmp_path):
    def weights(folder, seeds, rates):
        endings = trained(runs_of(tmp_path / folder, algo, settings, seeds, {"lr": rates}, steps=steps))
        assert sizes(endings) == [len(seeds)] * len(seeds), endings[0].reason
        return [torch.cat([x.flatten() for x in mapping_of(each.outcome).weights().values()]) for each in endings]

    (_, _, last), (first, slower) = weights("a", (0, 1, 2), [1e-3, 2e-3, 1e-2]), weights("b", (2, 2), [1e-2, 1e-3])
    torch.testing.assert_close(first, last, atol=1e-5, rtol=1e-5)
    assert (slower - last).abs().max() > 1e-3


@pytest.mark.slow
def test_in_graphs_members_learn_as_lone_runs_do(graphs, tmp_path):
    env, settings = resolve_env("mpe/simple"), SMALL | {"rollout_steps": 25, "minibatch_size": 400}
    runs = runs_of(tmp_path, "ppo", settings | {"lr": 1e-2}, range(4), steps=40_000, num_envs=64)
    together = [ending.outcome for ending in trained(runs, env) if ending.together == 4]
    assert len(together) == 4
    alone = [train_with(env, replace(run, out=None)) for run in runs[:2]]
    chance, *returns = (covey.evaluate(each, "mpe/simple").return_mean for each in ("random", *together, *alone))
    assert chance < -30 < -12 < min(returns)
    assert abs(sum(returns[:4]) / 4 - sum(returns[4:]) / 2) < 1


@pytest.mark.slow
def test_a_member_that_gives_nan_fails_alone(tmp_path):
    runs = runs_of(tmp_path, Noisy, varied={"beta": [0.1, 1e38, 1]})
    first, failed, last = trained(runs)
    assert isinstance(failed.outcome, FloatingPointError)
    assert sizes([first, last]) == [2, 2]
    assert all(
        x.isfinite().all() for x in mapping_of(covey.load(runs[1].out, code={"Noisy": Noisy})).weights().values()
    )
    assert_as_alone(runs[2])


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "settings"), [("ppo", SMALL), ("qmix", REPLAY)])
def test_members_stop_singly_and_resume_alone_or_together(algo, settings, tmp_path):
    runs = runs_of(tmp_path, algo, settings)
    stops = [[lambda row, _, at=at: row["steps"] >= at] for at in (256, 384, 256)]
    assert sizes(trained([replace(run, callbacks=each) for run, each in zip(runs, stops, strict=True)])) == [3, 3, 3]
    assert [Run(run.out).saved_steps() for run in runs] == [256, 384, 256]
    assert sizes(trained(runs)) == [2, 1, 2]
    for run in runs[1:]:
        assert_as_alone(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "varied", "expected", "reason"),
    [
        (NeedsFloat, {"beta": [0.1, 0.2, 0.1]}, [2, 1, 2], "as a Python value"),
        ("ppo", {"entropy_coef": [0, 0.1, 0.2]}, [1, 2, 2], "a branch"),
        ("ppo", {"epochs": [1, 1, 2]}, [2, 2, 1], "more than their seeds and floats"),
        ("happo", {}, [1, 1, 1], "as a Python value"),
    ],
)
def test_members_part_where_python_would_have_to_tell_them_apart(algo, varied, expected, reason, tmp_path):
    runs = runs_of(tmp_path, algo, varied=varied, steps=192)
    endings = trained(runs)
    assert sizes(endings) == expected
    assert reason in endings[0].reason
    assert_as_alone(runs[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "varied", "size"),
    [(Derived, {"beta": [0.1, 0.5]}, 2), (LookedUp, {"beta": [0.1, 0.5]}, 1), (Reseeded, {}, 1)],
)
def test_what_a_method_keeps_beside_its_options_and_weights_is_each_members_own(algo, varied, size, tmp_path):
    runs = runs_of(tmp_path, algo, seeds=(0, 1), varied=varied, steps=64)
    assert sizes(trained(runs)) == [size, size]
    assert_as_alone(runs[1])


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "reason"), [(DrawsInPython, "numpy.random"), (Annealing, "actor.rounds")])
def test_members_part_if_python_draws_for_them_or_changes_their_policies(algo, reason, tmp_path):
    endings = trained(runs_of(tmp_path, algo, seeds=(0, 1), steps=64))
    assert sizes(endings) == [1, 1]
    assert reason in endings[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("own", [{"env": Counting()}, {"env": "mpe/simple_spread", "curriculum": Staged()}])
def test_cells_do_not_share_the_state_of_the_users_objects(own, tmp_path, monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")
    monkeypatch.setattr(executors, "processes", in_this_process)
    study = own | {"algo": "ppo", "algo_args": SMALL, "steps": 128, "num_envs": 8, "grid": {"seed": [0, 1]}}
    ours, alone = (covey.sweep(study, out=tmp_path / f"{n}", together=n, verbose=False).runs for n in (2, 1))
    assert_same_run(ours[1], alone[1])


@pytest.mark.slow
def test_ctrl_c_stops_a_batch_that_parts_in_the_same_round(tmp_path):
    def interrupt(row, _):
        signal.raise_signal(signal.SIGINT)
        raise PartingError("by chance", [0, 1])

    first, second = runs_of(tmp_path, seeds=(0, 1), steps=128)
    with pytest.raises(KeyboardInterrupt):
        next(train_together(SPREAD, [replace(first, callbacks=[interrupt]), second], 2))
    assert [Run(run.out).saved_steps() for run in (first, second)] == [0, 0]


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_halved(tmp_path, monkeypatch):
    runs = runs_of(tmp_path, "qmix", REPLAY | {"buffer_size": 100_000}, range(4), steps=128)
    monkeypatch.setattr(resources, "_ALWAYS_FITS", 2**24)
    monkeypatch.setattr(resources, "_free_memory", lambda device: 2**27 + 2**26)
    assert sizes(trained(runs)) == [2, 2, 2, 2]


@pytest.mark.slow
@pytest.mark.posix
def test_a_batch_that_is_killed_resumes(tmp_path, capsys):
    study = tmp_path / "study.yaml"
    study.write_text(
        "env: mpe/simple_spread\nalgo: ppo\nsteps: 6400\nnum_envs: 8\ncheckpoint_seconds: 0\ncompile: true\n"
        "algo_args: {hidden: [16], rollout_steps: 8, minibatch_size: 32}\n"
        "grid: {seed: [0, 1, 2]}"
    )
    command = [sys.executable, "-m", "covey", "sweep", study, "--out", tmp_path / "out", "--jobs", "1"]
    parent, last = psutil.Popen(command, stdout=subprocess.DEVNULL), Run(tmp_path / "out" / "seed=2")
    while parent.poll() is None and (last.saved_steps() or 0) < 640:
        time.sleep(0.01)
    for process in (processes := [parent, *parent.children()]):
        process.kill()
    psutil.wait_procs(processes, 10)
    assert 640 <= last.saved_steps() < 6400
    assert len(covey.sweep(study, out=tmp_path / "out", jobs=1, together=3).runs) == 3
    assert "in a batch of" in capsys.readouterr().out
    train_with(SPREAD, runs_of(tmp_path, seeds=[2], steps=6400)[0])
    assert_same_run(last.path, tmp_path / "0")
