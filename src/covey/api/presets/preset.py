"""What a preset holds, and what an algorithm takes from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from covey.algos import ALGORITHMS, Algorithm
from covey.algos.off_policy import OffPolicy
from covey.algos.policy_gradient import PG, PPO
from covey.connectors import Connector
from covey.util import options

Settings = Mapping[str, Any]
PresetName = Literal["default", "best", "none"]

FOR_EVERY_ALGORITHM = ("gamma", "share_weights", "agent_ids")
"""The settings that follow from the task, rather than from tuning one algorithm for it."""

_ADAPTED_NUM_ENVS = 50  # Each of another library's envs costs Python time.
_ADAPTED_NUM_ENVS_IN_PPO = 25  # Its rollouts are as large with fewer, and then longer.
_REPLAYING_NUM_ENVS = (100, 16)  # Each step is learned from many times.
_MODELLING_STEPS, _MODELLING_NUM_ENVS = 50_000, (16, 16)
_GPU_FACTOR, _GPU_NUM_ENVS = 8, 4000  # at most


@dataclass(frozen=True, kw_only=True)
class Preset:
    algo: str = "ppo"
    steps: int = 500_000
    num_envs: int = 250  # It divides the round numbers that people give for steps.
    settings: Settings = field(default_factory=dict)
    """They replace the defaults of whichever algorithm is named, if it has options of those names.

    They were tuned for policy gradients, so an algorithm of another family, or a wholly new one, takes only those in
    `FOR_EVERY_ALGORITHM`.
    """
    cases: Sequence[tuple[Settings, Settings]] = ()
    """(when, then): further settings for when the algorithm's name and the env's options are these."""
    connectors: Sequence[Connector] = ()
    """For an algorithm given by name, unless the user has connectors of their own."""
    fading: Mapping[str, float] = field(default_factory=dict)
    """Options of the scenario that training starts with, and lowers to 0 over its first half. Scores lack them."""
    max_steps: int | None = None
    """The length of an episode, if the scenario's own is too short to finish the task."""
    best: "Preset | None" = None
    """One that scores higher. Its policy may be called in another way: with separate weights, or communication."""

    def for_gpu(self) -> "Preset":
        """The same rounds and gradient steps, each on more envs: a small batch leaves a GPU waiting for launches."""
        factor = max(1, min(_GPU_FACTOR, _GPU_NUM_ENVS // self.num_envs))

        def scaled(settings: Settings) -> Settings:
            found = dict(settings)
            for key in {"lr", "entropy_coef", "novelty_coef"} & found.keys():
                if isinstance(schedule := found[key], tuple):
                    found[key] = tuple((factor * steps, value) for steps, value in schedule)
            return found | ({"minibatch_size": factor * found["minibatch_size"]} if "minibatch_size" in found else {})

        cases = [(when, scaled(then)) for when, then in self.cases]
        sizes: dict[str, Any] = {"steps": factor * self.steps, "num_envs": factor * self.num_envs}
        return replace(self, **sizes, settings=scaled(self.settings), cases=cases)

    def budget(self, kind: type[Algorithm]) -> tuple[int, tuple[int, int]]:
        """The usual steps; and the usual number of envs, for a scenario and for another library's env."""
        if kind.models:
            return _MODELLING_STEPS, _MODELLING_NUM_ENVS
        adapted = _ADAPTED_NUM_ENVS_IN_PPO if issubclass(kind, PPO) else _ADAPTED_NUM_ENVS
        return self.steps, _REPLAYING_NUM_ENVS if kind.replays else (self.num_envs, adapted)

    def settings_for(self, kind: type[Algorithm], env_args: Settings) -> dict[str, Any]:
        """A subclass gets those of the algorithm that it is built on, but for any whose default it has changed."""
        stock = ALGORITHMS.get(kind.name)
        takes_all = stock and issubclass(kind, PG)
        tuned = {key: value for key, value in self.settings.items() if takes_all or key in FOR_EVERY_ALGORITHM}
        for when, then in self.cases:
            if when.items() <= {**env_args, "algo": kind.name}.items():
                tuned |= then
        known, inherited = options.fields(kind), options.fields(stock or (OffPolicy if kind.replays else Algorithm))
        return {key: value for key, value in tuned.items() if key in known and known[key] is inherited.get(key)}
