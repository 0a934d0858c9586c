"""The options of the built-in scenarios that do nothing without another, and so are refused for a new run."""

from collections.abc import Callable
from typing import Any

from covey.core.env import Env
from covey.scenarios import BUILT_IN
from covey.util import options
from covey.util.options import PairingError

_Need = tuple[Callable[[Any], object], str]
"""Whether a scenario meets it, and what to type if not."""

_COLLISIONS: _Need = lambda s: s.collisions, "collisions=True"
_WEIGHT: _Need = lambda s: s.asym_package, "asym_package=True"
_TURNING: _Need = lambda s: s.rot_shaping_factor, "a rot_shaping_factor other than 0"
_NEEDS: dict[str, dict[str, _Need]] = {
    "discovery": {"n_lidar_rays_agents": (lambda s: s.use_agent_lidar, "use_agent_lidar=True")},
    "give_way": {"min_input_norm": (lambda s: s.use_velocity_controller, "use_velocity_controller=True")},
    "joint_passage": {"mass_position": _WEIGHT, "all_passed_rot": _TURNING},
    "joint_passage_size": {"mass_position": _WEIGHT, "middle_angle_180": _TURNING},
    "maze": dict.fromkeys(("rooms", "extra_doors", "n_floors", "floor_seed"), (lambda s: s.map is None, "map=None")),
    "navigation": {
        "agent_collision_penalty": _COLLISIONS,
        "lidar_range": (lambda s: s.collisions or s.neighbors, "collisions=True or neighbors"),
        "n_lidar_rays": (lambda s: s.collisions and not s.neighbors, "collisions=True and neighbors=0"),
    },
    "sampling": {"lidar_range": _COLLISIONS},
    "wind_flocking": {
        "desired_vel": (lambda s: s.vel_shaping_factor, "a vel_shaping_factor other than 0"),
        "cover_angle_tolerance": (lambda s: s.wind, "a wind other than 0"),
        "wind_shaping_factor": (lambda s: s.wind or not s.wind_shaping_factor, "a wind other than 0"),
    },
}


def require_effective_options(name: str, env: Env) -> None:
    """`name` is the env's. A saved run may have such options, so `make` takes them."""
    for option, (is_met, need) in _NEEDS.get(name, {}).items():
        scenario = vars(env)["scenario"]
        if getattr(scenario, option) != options.fields(BUILT_IN[name])[option].default and not is_met(scenario):
            raise PairingError(f"{option} has no effect without {need}. Change that, or leave {option} out of env_args")
