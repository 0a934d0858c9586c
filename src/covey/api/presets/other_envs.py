"""Presets for other libraries' envs, by kind. `other_envs.py` and `self_play.py` in `benchmarks/` measure them."""

from collections.abc import Iterable

from gymnasium.spaces import Box

from covey.api.presets.preset import Preset
from covey.connectors import Flatten
from covey.core.env import Env
from covey.core.step import Group, heads_of
from covey.policy.config import RunConfig

# Their steps cost more than a scenario's, and their episodes are often long.
_ADAPTED = {"gamma": 0.99, "epochs": 4, "minibatch_size": 128, "clip": 0.25, "max_grad_norm": 0.3}
_ADAPTED_A2C = {"rollout_steps": 4, "lr": 2e-3}
# Sparse rewards need exploring at first, and fine control needs its end. A Box gets no bonus.
_ADAPTED_CHOICES = {"entropy_coef": ((0, 0.1), (100_000, 0.1), (300_000, 0.01))}
# A tactic pays within a few moves, and a policy that stays varied meets the positions that other players make.
_BOARD = {"gamma": 0.8, "gae_lambda": 0.6, "entropy_coef": 0.3, "lr": 4e-3, "epochs": 3, "minibatch_size": 256}
# One wide layer learns a small board better than the default CNN does, and it compiles.
_BOARD_NETWORKS = {"hidden": (512,), "normalize_obs": False}
_LARGEST_BOARD = 512  # cells times planes


def preset_for_adapted(groups: Iterable[Group]) -> Preset:
    """For another library's env."""
    has_box = any(head.box is not None for group in groups for head in heads_of(group))
    tuned = _ADAPTED if has_box else _ADAPTED | _ADAPTED_CHOICES
    return Preset(cases=[({"algo": name}, tuned) for name in ("ppo", "mappo")] + [({"algo": "a2c"}, _ADAPTED_A2C)])


def is_board_game(env: Env) -> bool:
    """Its agents take turns, and see a few small planes of zeros and ones."""
    seen = [group.observation_space for group in env.groups.values()]
    return env.steps_per_round > 1 and all(
        isinstance(space, Box)
        and len(space.shape) == 3
        and space.low.size <= _LARGEST_BOARD
        and (space.low.min(), space.high.max()) == (0, 1)
        for space in seen
    )


def preset_for_board_game(start: RunConfig | None) -> Preset:
    """For PPO's family in self-play. A run that is started from another keeps the kind of networks that that had."""
    if start is not None and tuple(start.algo_spec.settings.get("hidden", ())) != _BOARD_NETWORKS["hidden"]:
        return Preset(settings=_ADAPTED | _BOARD)
    return Preset(settings=_ADAPTED | _BOARD | _BOARD_NETWORKS, connectors=[Flatten()])
