"""Whatever goes wrong, the message is clear and the last good checkpoint stays. `test_runs.py` has damaged files."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import covey
from covey.cli.main import main
from covey.scenarios.particles.simple_spread import SimpleSpread
from covey.training.run import Run
from tests.support.envs import Counter
from tests.support.runs import assert_same_run, rows

resource = pytest.importorskip("resource")
SMALL = {"num_envs": 4, "steps": 160, "checkpoint_seconds": 0, "verbose": False}


def train(env, out, algo="ppo", **changes):
    return covey.train(env, algo, out=out, algo_args={"rollout_steps": 4}, **SMALL | changes)


def test_a_disk_that_fills_during_a_checkpoint_loses_nothing(tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(row, _):
        if row["steps"] == 48:  # From now on, no file may be as large as a checkpoint.
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (Run(tmp_path / "a").checkpoints()[-1].stat().st_size // 2, usual[1])
            )

    try:
        with pytest.raises(OSError, match=r"could not write to the run .* can resume from step-0+32\."):
            train("navigation", tmp_path / "a", callbacks=[fill])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(tmp_path.rglob("*.partial"))
    for name in "ab":
        train("navigation", tmp_path / name)
    assert_same_run(tmp_path / "a", tmp_path / "b")


FAULTS = {
    "raise": (lambda obs, reward: 1 / 0, ZeroDivisionError, "division"),
    "NaN obs": (lambda obs, reward: (obs * np.nan, reward), ValueError, "obs must be finite"),
    "NaN reward": (lambda obs, reward: (obs, reward * np.nan), ValueError, "reward must be finite"),
    "wrong shape": (lambda obs, reward: (obs[..., :0], reward), ValueError, r"\[0\]"),
    "huge obs": (
        lambda obs, reward: ((obs + 1) * 1e30 * np.random.rand(), reward),
        FloatingPointError,
        "huge observations",
    ),
}


@pytest.mark.slow_after(7)
@pytest.mark.parametrize("algo", ["ppo", "dqn"])  # The second is still warming up, so no loss would notice.
@pytest.mark.parametrize("kind", ["gym", "scenario"])
@pytest.mark.parametrize("fault", FAULTS)
def test_an_env_that_goes_wrong_midway_keeps_the_last_good_checkpoint(fault, kind, algo, tmp_path):
    (spoil, error, message), broken = FAULTS[fault], []

    def shown(obs, reward):
        return spoil(obs, reward) if broken else (obs, reward)

    class Gym(Counter):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return *shown(obs, reward), *rest

    class Scenario(SimpleSpread):
        def observe(self, world):
            return shown(super().observe(world), 0)[0]

        def reward(self, world):
            return shown(world["agents"].pos, -world.nearest("landmarks", "agents"))[1]

    env = Gym if kind == "gym" else Scenario
    with pytest.raises(error, match=message):
        train(env, tmp_path, algo, callbacks=[lambda row, _: broken.append(1) if row["steps"] == 48 else None])
    assert Run(tmp_path).checkpoints()[-1].name == "step-000000000048.safetensors"
    broken.clear()
    train(env, tmp_path, algo)
    assert rows(tmp_path)[-1]["steps"] == 160


def test_a_loss_that_overflows_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="lower lr"):
        covey.train("navigation", covey.PPO(lr=1e30, rollout_steps=4), out=tmp_path, **SMALL)
    assert covey.load(tmp_path).act(torch.zeros(1, 4, 18)).isfinite().all()


def test_damaged_tensorboard_events_and_locks_do_not_stop_a_run(tmp_path):
    train("navigation", tmp_path)
    for path in (*tmp_path.glob("events.*"), tmp_path / ".lock"):
        path.write_bytes(b"\xff" * 99)
    train("navigation", tmp_path, steps=192)
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("seconds")] == [176, 192]


def test_only_true_stops_a_run(tmp_path):
    train("navigation", tmp_path, callbacks=[lambda row, _: 17])
    assert rows(tmp_path)[-1]["steps"] == 160


def test_paths_may_hold_any_letters_and_names_print_as_plain_text(tmp_path, capsys):
    (folder := tmp_path / "mes éssais [bold] 机器人").mkdir()
    (folder / "task.py").write_text(
        "import covey\nclass Task(covey.Scenario):\n"
        "    def build(self, world): world.add_agents('agents', 1, covey.Disc())\n"
        "    def reset(self, world): pass\n"
        "    def observe(self, world): return world['agents'].pos\n"
        "    def reward(self, world): return {'[red]\\x1b[2J:fire:': world['agents'].angle}\n"
    )
    env, run = f"{folder}/task.py:Task", str(folder / "rün 1")
    assert main(["train", env, "--out", run, "--steps", "40", "--num-envs", "2", "--episodes", "2"]) == 0
    assert main(["render", run, "--env", env, "--out", str(folder / "vidéo.mp4"), "--steps", "2", "--size", "64"]) == 0
    assert main(["plot", run, "--out", str(folder / "courbe é.png"), "--metric", "seconds"]) == 0
    assert main(["eval", "\x1b[2J"]) == 2
    shown = "".join(capsys.readouterr())
    assert r"[red]\x1b[2J:fire:" in shown
    assert run in shown
    assert "\x1b" not in shown


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux's caps are read")
def test_sizes_beyond_a_memory_cap_are_refused():
    program = """
import covey, psutil, resource
covey.train("navigation", steps=1, num_envs=1, verbose=False)
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**30] * 2)
for call in (
    lambda: covey.make("navigation", 10**6),
    lambda: covey.make("simple_spread", 4, n_agents=5000),
    lambda: covey.train("navigation", covey.DQN(buffer_size=5 * 10**6)),
    lambda: covey.train("navigation", covey.PPO(hidden=(8000, 8000))),
    lambda: covey.train("navigation", covey.PPO(rollout_steps=10**4), steps=10**7),
    lambda: covey.train("navigation", covey.DQN(minibatch_size=10**7)),
    lambda: covey.train("navigation", covey.Dreamer(minibatch_size=10**5)),
    lambda: covey.make("navigation", 1, n_agents=1000, world_spawning_x=16, world_spawning_y=16).reset(),
):
    try:
        print(len(call()["agents"].obs[0]))
    except ValueError as error:
        print("GiB of memory" in str(error))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True"] * 7 + ["1000"]
