"""Tuned training settings, for the built-in scenarios and for other libraries' envs."""

from covey.api.presets.preset import Preset, PresetName, Settings
from covey.api.presets.scenarios import PRESETS

__all__ = ["PRESETS", "Preset", "PresetName", "Settings", "preset_for"]


def preset_for(env_name: str, name: PresetName = "default") -> Preset:
    """The length of an episode is the task's, so it is the same for each `name`."""
    preset = PRESETS.get(env_name, Preset())
    return Preset(max_steps=preset.max_steps) if name == "none" else (name == "best" and preset.best) or preset
