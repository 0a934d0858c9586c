"""Noticing wrappers that scale by running statistics, which a policy cannot take with it."""

from typing import Any

from covey.adapters.foreign_spaces import kind_of
from covey.adapters.games import layers, looks_like_env

_OBSERVATIONS = (
    "scales observations by running statistics that are not saved with the policy, so evaluation would see other "
    "values than training did. Remove it: covey normalises observations itself (normalize_obs=True)"
)
_REWARDS = (
    "scales rewards by running statistics, so the returns that are logged and scored would not be the env's. "
    "Remove it, and pass connectors=[covey.connectors.NormalizeRewards()]"
)


def objection(env: Any) -> str | None:
    """To the outermost such wrapper of Gymnasium, `gym` or Stable-Baselines3. One that is frozen is a fixed map."""
    for layer in layers(env):
        own, kinds = getattr(layer, "__dict__", {}), kind_of(layer)
        if not own.get("training" if "VecNormalize" in kinds else "_update_running_mean", True):
            continue
        observations = "obs_rms" in own and own.get("norm_obs", True)
        rewards = own.keys() & {"return_rms", "ret_rms"} and own.get("norm_reward", True)
        if faults := [_OBSERVATIONS] * bool(observations) + [_REWARDS] * bool(rewards):
            usual = "NormalizeObservation" if observations else "NormalizeReward"  # Only its attributes are at hand.
            return f"{type(layer).__name__ if looks_like_env(layer) else usual} {'. It also '.join(faults)}"
    return None
