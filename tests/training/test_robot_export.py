"""The export of a robot with a lidar and a safety filter, and the ROS node that runs it."""

import json
import math
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace as Fields
from unittest.mock import MagicMock

import numpy as np
import onnxruntime
import pytest
import torch

import covey
from covey import dynamics
from covey.policy.facade import mapping_of
from tests.support.worlds import scenario

NODE = Path(__file__).parents[2] / "examples" / "fleet_node.py"
OPTIONS = {"n_floors": 2, "n_agents": 4, "floor_size": 3, "max_acceleration": 9, "max_turn_acceleration": 99}


def reckless(env, **keywords):
    """A policy that asks for nearly its top speed, whatever it sees."""
    policy = covey.train(env, steps=8, num_envs=2, verbose=False, **keywords)
    biases = [each for each in mapping_of(policy).all_modules.parameters() if each.shape == (2,)]
    for each in biases:
        each.data += torch.tensor([0.9, 0.1])
    return policy


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    covey.export(policy := reckless("fleet", env_args=OPTIONS), path := tmp_path_factory.mktemp("fleet") / "fleet.onnx")
    return policy, str(path)


def commands_beside_motion(policy, env, path, inputs_of):
    """The file's commands are what the simulated robots then do. It gives how often the filter cut one."""
    session, step, cut, waiting = onnxruntime.InferenceSession(path), env.reset(), 0, []
    rows = step["agents"].alive.numel()
    kept = {x.name: np.zeros((rows, *x.shape[1:]), "f") for x in session.get_inputs() if x.name == "recent_motion"}
    for _ in range(25):
        feed = {name: value.flatten(0, 1).numpy() for name, value in inputs_of(step).items()}
        command, *rest = session.run(None, feed | kept)
        kept, wanted, me = dict(zip(kept, rest, strict=True)), policy(step, deterministic=True), env.world["agents"]
        cut += (abs(command - wanted["agents"].flatten(0, 1).numpy()) > 0.01).sum()
        waiting.append(command)
        step, alive = env.step(wanted), me.active.flatten().numpy()
        if len(waiting) > bool(kept):
            yield waiting.pop(0)[alive], me, alive
    assert cut > 10


def test_the_file_gives_the_command_that_the_filter_gives_in_the_simulator(exported):
    policy, path = exported
    named = lambda step: {f"obs.{key}": part for key, part in step["agents"].obs.items()}  # noqa: E731
    for command, me, alive in commands_beside_motion(policy, covey.make("fleet", 3, **OPTIONS), path, named):
        np.testing.assert_allclose(
            command, torch.stack([me.vel.norm(dim=-1), me.spin], -1).flatten(0, 1)[alive], atol=1e-4
        )


def sliders(**hooks):
    def build(world):
        parts = {
            "controls": covey.Controls(scale=0.5, delay=1),
            "sensors": {"lidar": covey.Lidar(72, 2, proximity=True)},
        }
        world.add_agents(
            "agents", 2, covey.Disc(0.1), dynamics=dynamics.Kinematic(), safety=covey.SafetyFilter(), **parts
        )
        world.add_bodies("walls", 1, covey.Box(1.6, 1.6, hollow=True))

    return scenario(build, reset=lambda world: world.scatter("agents", within=(-0.6, 0.6), gap=0.3), **hooks)


def test_a_filter_gets_inputs_of_its_own_for_what_the_policy_does_not_observe(tmp_path):
    covey.export(policy := reckless(sliders()), path := tmp_path / "own.onnx")
    me = (env := covey.make(sliders(), 3)).world["agents"]
    named = lambda step: {"obs": step["agents"].obs, "scan": 2 - me.sense("lidar"), "velocity": me.vel.clone()}  # noqa: E731
    for action, _, _ in commands_beside_motion(policy, env, path, named):
        np.testing.assert_allclose(0.5 * action, me.vel.flatten(0, 1), atol=1e-4)


def test_a_file_that_would_lack_its_filter_is_refused(tmp_path):
    with pytest.raises(ValueError, match="would lack the env's safety filter"):
        covey.export(reckless(sliders(control=lambda world, actions: -actions)), tmp_path / "own.onnx")


def test_the_file_describes_its_rays_and_takes_readings_as_ros_gives_them(exported):
    session = onnxruntime.InferenceSession(exported[1])
    known = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    rays = {"rays": 360, "angle_min": 0, "angle_increment": math.tau / 360, "range_min": 0.12, "range_max": 3.5}
    assert (known["dt"], known["lidars"]) == (0.2, {"obs.scan": rays | {"offset": [0, 0]}})
    assert [(each["unit"], each["scale"]) for each in known["labels"]["action"]] == [("m/s", 1), ("rad/s", 1)]

    def command(scan, velocity=(0, 0), waypoint=(0.8, 0)):
        given = {"obs.scan": np.broadcast_to(scan, 360), "obs.velocity": velocity, "obs.waypoint": waypoint}
        return session.run(None, {name: np.float32([value]) for name, value in given.items()})[0][0].tolist()

    assert command(np.inf) == command(3.5) == command(np.r_[np.nan, [np.inf] * 359])
    assert command(np.inf)[0] > 0.15
    assert [command(unknown)[0] for unknown in (np.nan, 0, -np.inf, 0.1)] == [0] * 4
    assert command(3.5, velocity=(np.nan, 0)) == command(3.5, waypoint=(np.inf, 0)) == [0, 0]


def laser_scan(ranges, start=-math.pi, arc=math.tau, **more):
    return Fields(
        ranges=ranges, angle_min=start, angle_increment=arc / len(ranges), range_min=0.15, range_max=12, **more
    )


def test_the_node_resamples_any_scan_to_the_files_rays(exported):
    assert len(NODE.read_text().splitlines()) < 100
    pilot, fine = runpy.run_path(str(NODE))["Pilot"](exported[1]), np.full(1080, np.inf)
    fine[[811, 270, 540]], fine[900:930] = (0.5, 0.1, np.nan), 0
    found = pilot.resampled(laser_scan(fine), 0)
    assert (found[90], found[270], found[0], found[125], (found == 12).sum()) == (0.5, 12, 12, 0, 350)
    assert pilot.resampled(laser_scan(fine), math.pi / 2).argmin() == 211  # A lidar that is mounted sideways.
    front = pilot.resampled(laser_scan([2.0] * 45, start=math.pi / 2, arc=-math.pi), 0)  # Coarse, and clockwise.
    assert (front[:90].tolist(), front[100:270].tolist()) == ([2] * 90, [0] * 170)


class Clock(float):
    """It stands in for ROS's Time and Duration, in seconds."""

    from_msg = to_msg = lambda self: Clock(self)
    nanoseconds = property(lambda self: 1e9 * self)

    def __sub__(self, other):
        return Clock(float(self) - other)


def test_the_node_drives_until_an_input_is_missing_or_stale_or_the_goal_is_reached(exported, monkeypatch):
    """ROS itself is a mock here."""
    ros = MagicMock(Time=Clock, TransformException=LookupError)
    for name in ["rclpy", "rclpy.qos", "rclpy.time", "tf2_ros", "geometry_msgs.msg", "nav_msgs.msg", "sensor_msgs.msg"]:
        monkeypatch.setitem(sys.modules, name, ros)
    runpy.run_path(str(NODE))["main"](exported[1])
    node = ros.create_node.return_value
    hear = {call.args[1]: call.args[2] for call in node.create_subscription.call_args_list}
    period, tick = node.create_timer.call_args.args
    node.get_clock().now.return_value = Clock(10)

    def speed(scan=10, odom=10, pose=10, robot_x=0, silent=False):
        """The robot faces along the plan's x axis, on which the path runs from 0 to 2 m."""
        transform = Fields(translation=Fields(x=-robot_x, y=0), rotation=Fields(x=0, y=0, z=0, w=1))
        ros.Buffer().lookup_transform.return_value = Fields(header=Fields(stamp=pose), transform=transform)
        if not silent:
            hear["scan"](laser_scan([math.inf] * 400, header=Fields(stamp=scan, frame_id="laser")))
            twist = Fields(twist=Fields(linear=Fields(x=0), angular=Fields(z=0)))
            hear["odom"](Fields(header=Fields(stamp=odom), twist=twist))
            poses = [Fields(pose=Fields(position=Fields(x=x / 10, y=0))) for x in range(21)]
            hear["plan"](Fields(header=Fields(frame_id="map"), poses=poses))
        ros.TwistStamped.return_value = Fields(header=Fields(), twist=Fields(linear=Fields(x=0), angular=Fields(z=0)))
        tick()
        return node.create_publisher().publish.call_args.args[0].twist.linear.x

    assert (period, speed(silent=True), speed() > 0.15) == (0.2, 0, True)
    assert [speed(scan=9.5), speed(odom=9.5), speed(pose=9.5), speed(scan=11), speed(robot_x=1.9)] == [0] * 5
