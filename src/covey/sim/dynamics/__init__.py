"""How an agent's inputs move it: `Blueprint.add_agents` takes one of these, or your own `Dynamics`."""

from covey.sim.dynamics.controllers import PositionController, VelocityController
from covey.sim.dynamics.drone import Drone
from covey.sim.dynamics.models import Bicycle, DiffDrive, Dynamics, Forward, Holonomic, Kinematic, Rotation, Static

__all__ = [
    "Bicycle",
    "DiffDrive",
    "Drone",
    "Dynamics",
    "Forward",
    "Holonomic",
    "Kinematic",
    "PositionController",
    "Rotation",
    "Static",
    "VelocityController",
]
