"""The batched 2D simulator: Warp kernels over torch memory, driven by a `Scenario`."""

from covey.core.picture import Canvas
from covey.sim import dynamics
from covey.sim.blueprint import Blueprint
from covey.sim.bodies import Bodies
from covey.sim.controls import Controls, Radio
from covey.sim.dynamics import Dynamics
from covey.sim.lidar import Lidar
from covey.sim.odometry import Odometry
from covey.sim.safety import SafetyFilter
from covey.sim.scenario import Scenario
from covey.sim.sensors import BirdsEye, Neighbors, Sensor
from covey.sim.shapes import Box, Disc, Line, Polygon
from covey.sim.world import World
from covey.util.options import option

__all__ = [
    "BirdsEye",
    "Blueprint",
    "Bodies",
    "Box",
    "Canvas",
    "Controls",
    "Disc",
    "Dynamics",
    "Lidar",
    "Line",
    "Neighbors",
    "Odometry",
    "Polygon",
    "Radio",
    "SafetyFilter",
    "Scenario",
    "Sensor",
    "World",
    "dynamics",
    "option",
]
