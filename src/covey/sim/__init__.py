"""The batched 2D simulator: Warp kernels over torch memory, driven by a `Scenario`."""

from covey.core.options import option
from covey.sim.blueprint import Blueprint
from covey.sim.controls import Controls
from covey.sim.scenario import Scenario
from covey.sim.sensors import Lidar
from covey.sim.shapes import Box, Disc, Line
from covey.sim.world import World

__all__ = ["Blueprint", "Box", "Controls", "Disc", "Lidar", "Line", "Scenario", "World", "option"]
