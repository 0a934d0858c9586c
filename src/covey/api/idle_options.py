"""Refusing what was given for a new run but would do nothing: an option of its scenario or algorithm, or a keyword."""

from collections.abc import Callable
from typing import Any

from covey.algos.idle import OVERRULED, idle_options
from covey.algos.policy_gradient import PPO
from covey.api.choices import Choices
from covey.api.evaluator_setup import evaluates
from covey.api.train_options import TrainOptions
from covey.core.env import Env
from covey.scenarios import BUILT_IN
from covey.training.trainer import Trainer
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


def require_effective_settings(choices: Choices, trainer: Trainer) -> None:
    """Those of the algorithm, and then the keywords."""
    given, config = choices.given, trainer.config
    idle, known = _idle_settings(choices, trainer), options.fields(config.algo)
    refused = {
        name: why
        for name, why in idle.items()
        if name in choices.overridden and (name in OVERRULED or getattr(config.algo, name) != known[name].default)
    }
    for name, need, is_met in (
        ("pool_share", "self_play='pool'", given.self_play),
        ("eval_episodes", "eval_every", evaluates(config.plan)),
        ("checkpoint_seconds", "out", given.out is not None),
        ("use_masks", "action masks", config.masked or trainer.masked_by_connectors),
    ):
        if not is_met and getattr(given, name) != getattr(TrainOptions, name):
            refused[name] = f"without {need}"
    for name, why in refused.items():
        raise PairingError(f"{name} has no effect {why}. Change that, or leave {name} out")


def _idle_settings(choices: Choices, trainer: Trainer) -> dict[str, str]:
    algorithm, rollout_size = trainer.config.algo, trainer.collector.horizon * trainer.config.num_envs  # env steps
    one_step = isinstance(trainer.algorithm, PPO) and trainer.algorithm.epochs == 1 and not algorithm.sequential
    one_step = one_step and round(rollout_size / vars(algorithm)["minibatch_size"]) <= 1
    tasks = [task for nets in trainer.critics.networks for task in nets.tasks]
    idle = idle_options(algorithm, tasks, one_step=one_step)
    theirs = choices.parent.algo_spec.settings if choices.parent else {}
    learned = {"initial_std": True, "temperature": getattr(algorithm, "learn_temperature", False)}
    for name in (name for name in learned if learned[name] and name in options.fields(algorithm) and name in theirs):
        if getattr(algorithm, name) != theirs[name]:
            idle.setdefault(name, "with init_from, whose weights have what it has become in that run")
    return idle
