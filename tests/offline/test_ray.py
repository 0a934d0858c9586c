import copy
import os
import pickle
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from gymnasium import spaces as gym
from ray.rllib.utils.pre_checks.env import check_multiagent_environments

import covey
from covey.parallel import process_group
from covey.scenarios.navigation import Navigation
from covey.scenarios.particles.simple import Simple
from tests.offline import machines
from tests.support.envs import TAXI, Bandit, Counter, Gift
from tests.support.runs import assert_same_run

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def address(there):
    """Of a cluster of two machines, with one core each."""
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(covey.__file__).parents[1])])
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # Or it listens only on the loopback device.
    variables = machines.variables(PYTHONUNBUFFERED="1", RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="0")
    address, nodes = f"{machines.HERE}:6379", []
    command = [sys.executable, "-m", "ray.scripts.scripts"]
    subprocess.run([*command, "get-auth-token", "--generate"], check=True, capture_output=True)  # into their one HOME
    start = [*command, "start", "--block", "--num-cpus=1"]
    head = [*start, "--head", "--include-dashboard=false", f"--node-ip-address={machines.HERE}"]
    try:
        for words in (head, [*there, *start, f"--address={address}", f"--node-ip-address={machines.THERE}"]):
            nodes.append(subprocess.Popen(words, env=variables, stdout=subprocess.PIPE))
            assert any(b"Ray runtime started" in line for line in nodes[-1].stdout)
        yield address
    finally:
        ray.shutdown()
        for node in reversed(nodes):
            node.terminate()
            node.communicate()


def test_killing_a_worker_loses_only_the_steps_since_the_last_checkpoint(address, tmp_path):
    class Mortal(Navigation):
        def after_step(self, world):
            super().after_step(world)
            if world.num_envs == 10 and "RAY_JOB_ID" in os.environ:
                with (log := tmp_path / f"worker-{process_group.current().rank}").open("a") as file:
                    print(ray.util.get_node_ip_address(), file=file)
                if process_group.current().rank == 1 and len(log.read_text().split()) == 55:
                    os.kill(os.getpid(), signal.SIGKILL)

    keywords = {
        "steps": 2000,
        "num_envs": 20,
        "workers": 2,
        "algo_args": {"rollout_steps": 10},
        "checkpoint_seconds": 0,
    }
    policy = covey.train(Mortal, out=tmp_path / "killed", ray=address, **keywords)
    first, second = ((tmp_path / f"worker-{rank}").read_text().split() for rank in (0, 1))
    assert {first[0], second[0]} == {machines.HERE, machines.THERE}
    assert len(second) == 100 + 5
    covey.train(Mortal, out=tmp_path / "whole", verbose=False, **keywords)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    assert covey.evaluate(policy, Mortal, episodes=4) == covey.evaluate(tmp_path / "whole", Mortal, episodes=4)
    assert not list(tmp_path.glob(".ray*"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"workers": 3}, "need a CPU each, but 2 of the cluster's 2 are free"),
        ({"workers": 2, "device": "cuda"}, "need a GPU each"),
    ],
)
def test_a_request_that_cannot_be_met_is_an_error(keywords, message, address, tmp_path):
    with pytest.raises(ValueError, match=message):
        covey.train("navigation", ray=address, out=tmp_path / "run", **keywords)


def test_one_workers_error_reaches_the_caller_with_no_restart(address, tmp_path):
    class Failing(Counter):
        def step(self, action):
            if process_group.current().rank:
                (tmp_path / f"failed-{os.getpid()}").touch()
                raise ValueError("the motor is on fire")
            return super().step(action)

    with pytest.raises(ValueError, match="on fire"):
        covey.train(Failing, ray=address, workers=2, num_envs=2, out=tmp_path / "run")
    assert len(list(tmp_path.glob("failed-*"))) == 1


def test_rllib_gets_masks_turns_and_endings():
    check_multiagent_environments(covey.to_rllib("navigation"))
    env = covey.to_rllib(Counter, length=2)
    for last, ending in ((1, [True, False]), (3, [False, True])):
        obs = env.reset()[0]["agents_0"]
        assert env.observation_spaces["agents_0"].contains(obs)
        assert obs["action_mask"].tolist() == [1, 0, 1, 0]
        env.step({"agents_0": 0})
        obs, _, *flags, _ = env.step({"agents_0": last})
        assert (obs["agents_0"]["observations"], [each["__all__"] for each in flags]) == (2, ending)
    env = covey.to_rllib(Gift, cost=0.25)
    assert list(env.reset()[0]) == ["agents_0"]
    assert list(env.step({"agents_0": 1})[0]) == ["agents_1"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (f"gym:{TAXI}", {}),
        ("pettingzoo:classic/connect_four-v3", {}),
        ("navigation", {"continuous_actions": False, "shield": True}),
        (Bandit(gym.Dict(a=gym.MultiDiscrete([2, 3]), b=gym.Box(0, 1)), {"a": ([0, 1], [0, 0, 1]), "b": None}), {}),
    ],
)
def test_rllibs_check_passes_on_masked_envs_and_on_their_copies(name, options):
    env = covey.to_rllib(name, **options)
    for each in (env, copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        for _ in range(20):
            check_multiagent_environments(each)


def test_rllibs_spaces_sample_legally_but_an_illegal_action_is_still_refused():
    env = covey.to_rllib(Counter)
    env.reset()
    twin, space = copy.deepcopy(env), env.get_action_space("agents_0")
    env.step({"agents_0": 0})
    spaces = space, twin.get_action_space("agents_0"), copy.deepcopy(space), pickle.loads(pickle.dumps(space))
    assert [{each.sample() for _ in range(99)} for each in spaces] == [{1, 3}, {0, 2}, {0, 1, 2, 3}, {0, 1, 2, 3}]
    assert space == gym.Discrete(4)
    assert b"covey" not in pickle.dumps(space)
    with pytest.raises(ValueError, match="illegal"):
        env.step({"agents_0": 0})
    assert twin.step({"agents_0": 2})[1] == {"agents_0": 2}


def test_rllib_improves_the_return(address):
    ray.init(address)
    before, after = runpy.run_path(str(ROOT / "examples" / "with_rllib.py"))["main"](8)
    assert after > before + 0.5


def test_a_sweep_runs_as_tasks_on_both_machines_and_ends_as_it_does_locally(address, tmp_path):
    class Logged(Simple):
        def after_step(self, world):
            if "RAY_JOB_ID" in os.environ:
                (tmp_path / f"on-{ray.util.get_node_ip_address()}").touch()

    study = {"env": Logged, "steps": 200, "num_envs": 10, "grid": {"algo_args.gamma": [0.9, 2], "seed": [0, 1]}}
    theirs = covey.sweep(study, out=tmp_path / "ray", ray=address)
    assert {path.name for path in tmp_path.glob("on-*")} == {f"on-{machines.HERE}", f"on-{machines.THERE}"}
    assert [*theirs.failed.values()] == ["gamma must be at most 1, got 2"] * 2
    for run, same in zip(theirs.runs, covey.sweep(study, out=tmp_path / "here", jobs=1).runs, strict=True):
        assert_same_run(run, same)
    with pytest.raises(ValueError, match="each run needs 2 CPUs"):
        covey.sweep(study | {"workers": 2}, out=tmp_path / "large", ray=address)
