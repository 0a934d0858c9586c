"""A ROS 2 node that follows a planner's path with an export of `fleet`: python fleet_node.py fleet.onnx"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before the import, or onnxruntime reports to its makers.

import numpy as np
import onnxruntime

STALE = 0.4  # s: the robot stops if a scan, its odometry or its pose is older
LOOKAHEAD, GOAL_RADIUS, BASE = 0.8, 0.15, "base_link"  # m and m, as in training; and the robot's frame


class Pilot:
    def __init__(self, file):
        self.session = onnxruntime.InferenceSession(file)
        known = {key: json.loads(text) for key, text in self.session.get_modelmeta().custom_metadata_map.items()}
        self.dt, self.lidar = known["dt"], known["lidars"]["obs.scan"]
        kept = [each for each in self.session.get_inputs() if not each.name.startswith("obs.")]
        self.memory = {each.name: np.zeros((1, *each.shape[1:]), np.float32) for each in kept}

    def resampled(self, scan, yaw):
        """Each of the file's rays takes the least of the real ones around it. 0 is unknown, as is what none covers."""
        real = np.where(np.isposinf(scan.ranges), scan.range_max, scan.ranges)
        real = np.where((real > 0) & (real >= scan.range_min) & (real <= scan.range_max), real, np.inf)
        theirs = yaw + scan.angle_min + scan.angle_increment * np.arange(len(real))
        ours = self.lidar["angle_min"] + self.lidar["angle_increment"] * np.arange(self.lidar["rays"])
        width = max(abs(scan.angle_increment), self.lidar["angle_increment"])
        is_near = np.cos(ours[:, None] - theirs) >= np.cos(0.501 * width)
        return np.nan_to_num(np.where(is_near, real, np.inf).min(1, initial=np.inf), posinf=0)

    def command(self, scan, velocity, path, yaw=0.0):
        """m/s and rad/s. `path` is [point, 2] m in the robot's frame, and `yaw` the angle of the lidar in that."""
        if np.linalg.norm(path[-1]) < GOAL_RADIUS:
            return 0.0, 0.0
        ahead = path[np.linalg.norm(path, axis=1).argmin() :]
        along = np.r_[0, np.linalg.norm(np.diff(ahead, axis=0), axis=1).cumsum()]
        waypoint = [np.interp(LOOKAHEAD, along, axis) for axis in ahead.T]
        obs = {"obs.scan": self.resampled(scan, yaw), "obs.velocity": velocity, "obs.waypoint": waypoint}
        given = {name: np.float32([value]) for name, value in obs.items()} | self.memory
        action, *kept = self.session.run(["action", *(f"next_{name}" for name in self.memory)], given)
        self.memory = dict(zip(self.memory, kept, strict=True))
        return tuple(action[0].tolist())


def planar(transform):
    """x, y and yaw."""
    at, q = transform.transform.translation, transform.transform.rotation
    return at.x, at.y, np.arctan2(2 * (q.w * q.z + q.x * q.y), 1 - 2 * (q.y**2 + q.z**2))


def main(file):
    import rclpy
    import tf2_ros
    from geometry_msgs.msg import Twist, TwistStamped
    from nav_msgs.msg import Odometry, Path
    from rclpy.qos import qos_profile_sensor_data
    from rclpy.time import Time
    from sensor_msgs.msg import LaserScan

    rclpy.init()
    node, pilot, latest, frames = rclpy.create_node("covey_fleet"), Pilot(file), {}, tf2_ros.Buffer()
    node.listener, stamped = tf2_ros.TransformListener(frames, node), node.declare_parameter("stamped", True).value
    publisher = node.create_publisher(TwistStamped if stamped else Twist, "cmd_vel", 1)
    for topic, kind in {"scan": LaserScan, "odom": Odometry, "plan": Path}.items():
        node.create_subscription(kind, topic, lambda m, key=topic: latest.update({key: m}), qos_profile_sensor_data)

    def wanted(now):
        scan, odom, plan = latest["scan"], latest["odom"], latest["plan"]
        pose, mount = (frames.lookup_transform(BASE, each.header.frame_id, Time()) for each in (plan, scan))
        ages = [(now - Time.from_msg(each.header.stamp)).nanoseconds / 1e9 for each in (scan, odom, pose)]
        if max(map(abs, ages)) > STALE or not plan.poses:
            return 0.0, 0.0
        (x, y, yaw), speeds = planar(pose), odom.twist.twist
        points = np.array([complex(p.pose.position.x, p.pose.position.y) for p in plan.poses])
        path = (points * np.exp(1j * yaw) + complex(x, y)).view(float).reshape(-1, 2)
        return pilot.command(scan, (speeds.linear.x, speeds.angular.z), path, planar(mount)[2])

    def tick():
        now, message = node.get_clock().now(), TwistStamped()
        message.header.stamp, message.header.frame_id = now.to_msg(), BASE
        try:
            message.twist.linear.x, message.twist.angular.z = wanted(now)
        except (KeyError, tf2_ros.TransformException) as error:
            node.get_logger().warning(f"standing still for want of {error}", throttle_duration_sec=5)
        finally:
            publisher.publish(message if stamped else message.twist)

    node.create_timer(pilot.dt, tick)
    rclpy.spin(node)


if __name__ == "__main__":
    main(sys.argv[1])
