"""Tuned training settings, for the built-in scenarios and for other libraries' envs."""

from covey.api.presets.games import GAME_PRESETS
from covey.api.presets.preset import Preset, PresetName, Settings
from covey.api.presets.scenarios import PRESETS
from covey.scenarios import built_in

__all__ = ["PRESETS", "Preset", "PresetName", "Settings", "preset_for", "tuned_for"]


def tuned_for(env_name: str) -> Preset | None:
    """A built-in scenario's own preset, or else its family's."""
    if built_in(env_name) is None:
        return None
    return PRESETS.get(env_name) or GAME_PRESETS.get(env_name) or GAME_PRESETS[env_name.partition("/")[0]]


def preset_for(env_name: str, name: PresetName = "default") -> Preset:
    """The length of an episode is the task's, so it is the same for each `name`."""
    preset = tuned_for(env_name) or Preset()
    return Preset(max_steps=preset.max_steps) if name == "none" else (name == "best" and preset.best) or preset
