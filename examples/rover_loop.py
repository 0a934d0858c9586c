"""A robot's control loop, with only onnxruntime and numpy.

    covey train examples/rover.py:Rover --steps 200k --out runs/rover
    covey export runs/rover --out rover.onnx
    python examples/rover_loop.py rover.onnx

`Robot` stands in for the hardware. On yours, `pose` comes from odometry, and `drive` sets the wheels and waits.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before the import, or onnxruntime reports to its makers.

import numpy as np
import onnxruntime

PERIOD = 0.1  # s, as in the scenario


class Robot:
    def __init__(self):
        self.pose = np.zeros(3)  # x and y in m, and the heading in rad

    def drive(self, speed, turn_rate):
        heading = self.pose[2] + turn_rate * PERIOD / 2
        self.pose += PERIOD * np.array([speed * np.cos(heading), speed * np.sin(heading), turn_rate])


def go_to(goal, robot, policy):
    """Returns the seconds that it took, or None if it gave up."""
    memory = {
        part.name: np.zeros((1, part.shape[1]), np.float32) for part in policy.get_inputs() if part.name == "memory"
    }
    for tick in range(150):
        (x, y), heading = goal - robot.pose[:2], robot.pose[2]
        if np.hypot(x, y) < 0.1:
            robot.drive(0, 0)
            return tick * PERIOD
        ahead, left = np.cos(heading) * x + np.sin(heading) * y, np.cos(heading) * y - np.sin(heading) * x
        action, *remembered = policy.run(None, {"obs": np.float32([[ahead, left]]), **memory})
        memory = dict(zip(memory, remembered, strict=True))
        robot.drive(*action[0])
    robot.drive(0, 0)
    return None


if __name__ == "__main__":
    robot, policy = Robot(), onnxruntime.InferenceSession(sys.argv[1])
    for goal in np.array([[0.8, 0.5], [-0.5, 0.7], [0, -0.8]]):
        seconds = go_to(goal, robot, policy)
        print(f"{goal}: {'not reached' if seconds is None else f'reached in {seconds:.1f} s'}")
