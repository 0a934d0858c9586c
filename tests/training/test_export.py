import json
import subprocess
import sys
from pathlib import Path

import gymnasium.spaces as gym
import numpy as np
import onnxruntime
import pytest
import torch

import covey
from covey.algos import ALGORITHMS
from covey.cli.main import main
from covey.connectors import FrameStack, MaskFromObs, OneHot, Previous, RescaleActions
from covey.policy.facade import mapping_of
from covey.util import nested
from tests.support.envs import Bandit, Counter, InObs

EXAMPLES = Path(__file__).parents[2] / "examples"
SHIELDED = {"continuous_actions": False, "shield": True, "max_steps": 7}


def jumbled(env, algo, **keywords):
    """A policy with real statistics, and weights large enough for every input to matter."""
    policy = covey.train(env, algo, steps=64, num_envs=4, verbose=False, **keywords)
    for weight in mapping_of(policy).all_modules.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return policy


def named(root, value):
    return {
        f"{root}/{k}".strip("/").replace("/", "."): v.flatten(0, 1).numpy() for k, v in nested.flatten(value).items()
    }


def assert_same_play(policy, env, path, group="agents", agent=None):
    covey.export(policy, path, group=group if agent is None else f"{group}_{agent}")
    session, step, taken = onnxruntime.InferenceSession(path), env.reset(), []
    rows = slice(agent, None, None if agent is None else env.groups[group].size)
    shapes = {part.name: part.shape for part in session.get_inputs()}
    memory = np.zeros((step[group].alive.numel(), shapes.get("memory", [0, 0])[1]), np.float32)[rows]
    for _ in range(12):
        frame, actions = step[group], policy(step)
        fresh = (frame.terminated | frame.truncated).flatten().numpy()[rows]
        given = named("obs", frame.obs) | named("mask", frame.mask) | named("prev_reward", frame.reward)
        feed = {name: value[rows] for name, value in given.items()} | {"memory": memory * ~fresh[:, None]}
        feed["prev_reward"] = feed["prev_reward"] * ~fresh
        results = session.run(None, {name: feed[name] for name in shapes})
        outputs = {part.name: result for part, result in zip(session.get_outputs(), results, strict=True)}
        memory = outputs.pop("next_memory", memory)
        expected = named("action", actions[group])
        assert outputs.keys() == expected.keys()
        for name, value in expected.items():
            assert (outputs[name].shape, outputs[name].dtype) == (value[rows].shape, value[rows].dtype)
            np.testing.assert_allclose(outputs[name], value[rows], atol=1e-4)
        taken.append(np.concatenate([value.reshape(len(value), -1) for value in outputs.values()], 1))
        step = env.step(actions)
    assert len(np.unique(np.concatenate(taken), axis=0)) > 1
    return session


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_onnxruntime_gives_each_algorithms_masked_and_normalised_actions(algo, tmp_path):
    name, options = (
        ("navigation", SHIELDED) if algo in ("dqn", "vdn", "qmix", "pqn", "a2c") else ("warehouse", {"max_steps": 7})
    )
    settings = {"normalize_obs": True} | {"ppo": {"memory": "lstm"}, "a2c": {"memory": "gru"}}.get(algo, {})
    policy = jumbled(name, algo, env_args=options, algo_args=settings)
    agent = 1 if algo == "happo" else None  # Each has its own network.
    session = assert_same_play(policy, covey.make(name, 5, **options), tmp_path / "policy.onnx", agent=agent)
    assert json.loads(session.get_modelmeta().custom_metadata_map["action_space"])["type"] in ("Dict", "Discrete")
    assert str(Path(covey.__file__).parent).encode() not in (tmp_path / "policy.onnx").read_bytes()


@pytest.mark.slow
def test_a_mingru_is_saved_loaded_and_exported(tmp_path):
    settings = {"memory": "mingru", "memory_units": 5}
    policy = covey.train("warehouse", steps=64, num_envs=4, algo_args=settings, out=tmp_path / "run", verbose=False)
    loaded, env = covey.load(tmp_path / "run"), covey.make("warehouse", 5, max_steps=7)
    step = env.reset()
    for _ in range(3):
        torch.testing.assert_close(loaded(step), actions := policy(step), atol=0, rtol=0)
        step = env.step(actions)
    for weight in mapping_of(loaded).all_modules.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    session = assert_same_play(loaded, env, tmp_path / "policy.onnx")
    assert "next_memory" in [part.name for part in session.get_outputs()]


@pytest.mark.slow
def test_connectors_images_and_nested_spaces_go_inside(tmp_path):
    seen = gym.Dict(
        image=gym.Box(0, 255, (7, 7, 3), np.uint8), more=gym.Tuple([gym.Discrete(3), gym.Box(0, 9, (2,), np.int16)])
    )
    actions = gym.Tuple([gym.MultiDiscrete([3, 2]), gym.Box(2, 7, (2,)), gym.MultiBinary(2)])
    env = Bandit(actions, ((np.int8([0, 1, 1]), np.int8([0, 0])), None, np.int8([[1, 0], [1, 1]])), seen)
    policy = jumbled(env, "ppo", connectors=[OneHot(), FrameStack(2), RescaleActions()])
    assert_same_play(policy, covey.make(env, 3), tmp_path / "a.onnx")

    policy = jumbled(InObs, "ppo", env_args={"mask": False}, connectors=[MaskFromObs(), FrameStack(3), Previous()])
    assert_same_play(policy, covey.make(InObs, 1, mask=False), tmp_path / "b.onnx")


def test_one_network_of_several_must_be_named(tmp_path):
    policy = jumbled("simple_tag", "ppo", algo_args={"share_weights": False})
    with pytest.raises(ValueError, match=r"name the group or agent .*adversaries_1"):
        covey.export(policy, tmp_path / "a.onnx")
    assert_same_play(policy, covey.make("simple_tag", 2), tmp_path / "a.onnx", "adversaries", 0)


class Moody(covey.Connector):
    def to_policy(self, flow):
        flow.obs = flow.obs + 1 if flow.obs.sum() > 3 else flow.obs


def test_a_connector_that_branches_on_values_is_refused_rather_than_frozen(tmp_path):
    with pytest.raises(ValueError, match="must not branch"):
        covey.export(jumbled(Counter, "ppo", connectors=[Moody()]), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_the_example_robot_reaches_its_goals_without_torch(tmp_path):
    covey.train(f"{EXAMPLES / 'rover.py'}:Rover", steps=200_000, out=tmp_path / "run", verbose=False)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "new" / "rover.onnx")]) == 0
    program = "import runpy, sys; sys.modules.update(torch=None, covey=None); "
    program += "runpy.run_path(sys.argv.pop(1), None, '__main__')"
    words = [sys.executable, "-c", program, EXAMPLES / "rover_loop.py", tmp_path / "new" / "rover.onnx"]
    assert subprocess.check_output(words, text=True).count("reached in") == 3


def test_the_metadata_has_the_step_and_names_and_units_for_what_is_known(tmp_path):
    class Rover(covey.Scenario):
        def build(self, world):
            world.configure(dt=0.05)
            parts = {"dynamics": covey.dynamics.DiffDrive(), "controls": covey.Controls(scale=(0.5, 2))}
            world.add_agents("agents", 2, covey.Disc(), sensors={"scan": covey.Lidar(2)}, radio=covey.Radio(), **parts)
            world.add_bodies("goals", 2, covey.Disc())

        def reset(self, world): ...

        def observe(self, world):
            me = world["agents"]
            changed = me.pos.clamp(-5, 5)[..., :1], 2 * me.spin[..., None], me.vel.flip(1)[..., :1]
            known = me.vel[..., 1:], me.angle[..., None], -world.offset("agents", "goals")
            return {"body": torch.cat([*changed, *known], -1), "rays": me.sense("scan"), "flag": me.active}

        def reward(self, world):
            return world["agents"].spin

    covey.train(Rover, steps=4, num_envs=2, out=tmp_path / "run", verbose=False)
    covey.export(tmp_path / "run", tmp_path / "policy.onnx")
    metadata = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_modelmeta().custom_metadata_map
    labels = {
        key: [each and tuple(each.values()) for each in part] for key, part in json.loads(metadata["labels"]).items()
    }
    offsets = [(f"-offset(agents, goals).{axis}", "m") for axis in "xy"]
    assert json.loads(metadata["dt"]) == 0.05
    assert labels == {
        "obs.body": [None, None, None, ("vel.y", "m/s"), ("angle", "rad"), *offsets],
        "obs.rays": [("scan[0]", "m"), ("scan[1]", "m")],
        "action": [("speed", "m/s", 0.5), ("turn rate", "rad/s", 2), ("message[0]", "")],
    }
