"""The presets of the field's benchmarks, for a task or its whole family. `benchmarks/game_scores.py` measures them."""

from covey.api.presets.preset import Preset

GAME_PRESETS = {family: Preset() for family in ("mpe", "lbf", "rware", "smax", "overcooked")}
