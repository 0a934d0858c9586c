"""What the training loop needs from an algorithm: settings that build an actor and its learner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from covey.core.experience import Experience
from covey.core.heads import Heads
from covey.core.nested import Nested, Tensors
from covey.core.options import Checked, option
from covey.core.spaces import Space

_TOTALS = ("minibatch_size", "buffer_size", "warmup_steps", "imagined_starts")


@dataclass(frozen=True)
class Task:
    """The problem that one actor faces."""

    observation_space: Space
    """After the connectors."""
    heads: Heads
    agents: int
    device: torch.device
    encoder: Callable[[Space], nn.Module] | None
    """Makes the user's own first layers."""
    review: Callable[[Experience], None] | None
    """Shows each batch to the connectors that want it, before it is learned from."""
    replay: Callable[[Sequence[tuple[Any, Tensor]]], tuple[Nested, dict[str, Nested]]]
    """Gives `Inputs.obs` and `extras`, from a turn's `Inputs.source` and those of the `history` turns before it."""
    history: int


class Inputs(NamedTuple):
    """What a team has to go on at one moment. Every tensor leads with ``[env, agent]``, but for `state`."""

    obs: Nested
    mask: Nested
    alive: Tensor
    acting: Tensor
    memory: Tensor | None
    """The actor's, before it saw this observation."""
    extras: dict[str, Nested]
    state: Tensor | None = None
    """``[env, feature]``: the rest of the env, if the algorithm is `centralized` and there is any."""
    source: Nested = None
    """If the algorithm `replays`: the observation before normalising and stacking."""


class Outcome(NamedTuple):
    """What came of a team's actions, ``[env, agent]``."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    final: Inputs | None
    """What the agents saw before their envs restarted. It is there if a life was truncated, or with replay, ended."""


class Actor(nn.Module, ABC):
    """The part of an algorithm that acts. It is all that a loaded policy keeps."""

    copies: int
    """1 if the team shares its weights, or else the number of agents."""
    memory_size: int
    """Of each agent's memory, which starts an episode as zeros; 0 if it has none."""

    @abstractmethod
    def act(
        self, obs: Nested, mask: Nested, memory: Tensor | None, generator: torch.Generator | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """One legal value per action head, drawn with `generator` or else the best; and the next memory."""

    @abstractmethod
    def log_prob(self, obs: Nested, mask: Nested, memory: Tensor | None, values: Sequence[Tensor]) -> Tensor:
        """``[env, agent]``: how likely `act` is to draw `values`."""


class Learner(nn.Module, ABC):
    """Trains an actor. The loop calls `act` then `record` up to `horizon` times, and then `update`.

    Between one `update` and the next `act`, `state_dict` must hold all that it needs to go on.
    """

    horizon: int

    @abstractmethod
    def act(self, inputs: Inputs) -> tuple[list[Tensor], Tensor | None]:
        """As `Actor.act`, but exploring."""

    @abstractmethod
    def record(self, outcome: Outcome) -> None: ...

    @abstractmethod
    def update(self, following: Inputs, progress: float) -> dict[str, float]:
        """Learn, and return figures to log. `progress` runs from 0 to 1 over the whole of training."""

    def adopt_weights(self) -> None:
        """The trained weights have just been replaced by another run's."""

    def experience(self) -> Tensors:
        """What a checkpoint needs beyond `state_dict`, and another run would not start from. Its size may vary."""
        return {}

    def recall(self, saved: Tensors, *, same_episodes: bool) -> None:
        """Take `experience` back. The episodes that were under way may have been lost."""


@dataclass(frozen=True, kw_only=True)
class Algorithm(Checked, ABC):
    """An algorithm's settings."""

    name: ClassVar[str]
    replays: ClassVar[bool] = False
    """Whether its learner keeps old steps."""
    models: ClassVar[bool] = False
    """Whether it learns a model of the env, and so needs few steps and much time for each."""
    continuous: ClassVar[bool] = True
    """Whether it can choose Box actions."""

    normalize_obs: bool = option(True, "scale observations by their running mean and deviation")

    @property
    def centralized(self) -> bool:
        """Whether the learner wants `Inputs.state`."""
        return False

    def _idle(self) -> dict[str, str]:
        """The options that have no effect as things are, and what each would need."""
        return {}

    def shared_by(self, workers: int) -> Self:
        """The settings of one of that many workers. Those that count steps are totals, so each gets its share."""
        totals = {name: getattr(self, name, None) for name in _TOTALS}
        try:
            return replace(self, **{name: -(-total // workers) for name, total in totals.items() if total})
        except ValueError as error:
            raise ValueError(f"each of {workers} workers has only its share of the settings, and so: {error}") from None

    @abstractmethod
    def actor(self, task: Task) -> Actor: ...

    @abstractmethod
    def learner(self, task: Task, actor: Actor, example: Inputs, generator: torch.Generator) -> Learner:
        """A learner for `actor`, whose inputs will be shaped like `example`."""
