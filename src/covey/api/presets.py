"""Tuned training settings for the built-in scenarios. `benchmarks/learning.py` measures them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from covey.algos import ALGORITHMS, Algorithm
from covey.core import options


@dataclass(frozen=True, kw_only=True)
class Preset:
    algo: str = "ppo"
    steps: int = 500_000
    num_envs: int = 250  # It divides the round numbers that people give for steps.
    settings: Mapping[str, Any] = field(default_factory=dict)
    """They replace the defaults of whichever algorithm is named, if it has options of those names."""

    def algorithm(self, algo: str | Algorithm | None, overrides: Mapping[str, Any] | None = None) -> Algorithm:
        """A name gets this preset's settings, then `overrides`. A configured algorithm is taken as it is."""
        if isinstance(algo, Algorithm):
            if overrides:
                raise ValueError(f"algo_args go with an algorithm's name: put them in {type(algo).__name__}(...)")
            return algo
        if isinstance(algo, type) and issubclass(algo, Algorithm):
            algo = algo.name
        name = self.algo if algo is None else algo
        if not isinstance(name, str) or name.lower() not in ALGORITHMS:
            raise options.unknown("algorithm", name, ALGORITHMS)
        kind = ALGORITHMS[name.lower()]
        tuned = {key: value for key, value in self.settings.items() if key in options.fields(kind)}
        return options.build(kind, tuned | dict(overrides or {}))


_QUICK = {"lr": 6e-3, "epochs": 1, "rollout_steps": 8}

PRESETS = {
    "balance": Preset(algo="mappo", steps=1_000_000, settings={"gamma": 0.98, "epochs": 2}),
    "navigation": Preset(algo="mappo", steps=300_000, settings=_QUICK | {"gamma": 0.92, "gae_lambda": 0.8}),
    "simple_spread": Preset(algo="mappo", steps=1_000_000, settings=_QUICK | {"gamma": 0.95}),
}


def preset_for(env_name: str) -> Preset:
    return PRESETS.get(env_name, Preset())
