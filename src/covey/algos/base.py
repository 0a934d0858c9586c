"""What an algorithm is: its settings, its networks, and pure losses over one batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor, nn

from covey.core.images import ImageAxes
from covey.data.batch import Batch
from covey.nn.actors import Actor, StochasticActor
from covey.nn.communication import CommunicationKind
from covey.nn.layers import Activation
from covey.nn.task import Task
from covey.util.options import Checked, Scheduled, fields, option

Terms: TypeAlias = dict[str, Tensor]
"""By name: ``[row, agent]``; or ``[row]`` for a whole team; or a single number."""


class Networks(nn.Module):
    """The actors that one learner trains, and whatever `Algorithm.build` adds to them, such as ``nets.critic``.

    A learner has one policy, unless its algorithm is `joint`.
    """

    def __init__(
        self, tasks: Mapping[str, Task], actors: Mapping[str, Actor], teams: Tensor, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.names, self.tasks = list(tasks), list(tasks.values())
        self.actors: Any = nn.ModuleList(actors[name] for name in tasks)
        """One for each of its policies, as are `names` and `tasks`."""
        self.teammates = {name: actors[name] for task in self.tasks for name in task.teammates}
        """The actors of the other policies on its side, which other learners train."""
        self.teams = teams
        """``[agent, side]``, over the agents of all its policies: 1 where the agent is on that side, else 0."""
        self.generator = generator
        """Draw random numbers from this, so that a run repeats and resumes exactly."""
        self.progress = 0.0
        """From 0 to 1 over the run."""
        self._lone = [actors[name] for name in tasks]  # Indexing a ModuleList is slow.

    def __getattr__(self, name: str) -> Any:  # What `build` adds may be of any type.
        return super().__getattr__(name)

    @property
    def actor(self) -> Any:
        """The network that acts. A `joint` algorithm with several policies uses `actors` instead."""
        return self._lone[self._only("actors")]

    @property
    def task(self) -> Task:
        """The policy's spaces, agents and settings, from which the networks in `covey.nn` are built."""
        return self.tasks[self._only("tasks")]

    def _only(self, plural: str) -> int:
        if len(self.names) > 1:
            raise ValueError(f"the policies {self.names} learn together, so use nets.{plural}, which has one for each")
        return 0


@dataclass(frozen=True)
class Phase:
    """One optimiser's step. For each minibatch, an algorithm's phases run in their order, unless it is `sequential`."""

    loss: Callable[[Networks, Batch], Terms | tuple[Terms, dict[str, Any]]]
    """As `Algorithm.loss`. It may also return a dict of columns, which the later phases get without gradients."""
    parameters: Sequence[nn.Module | nn.Parameter]
    """What it trains."""
    _: KW_ONLY
    period: int = 1
    """It runs for one minibatch in this many."""
    lr: float | None = None
    """By default the algorithm's."""
    prepare: Callable[[Networks, Batch], Batch] | None = None
    """As `Algorithm.prepare`, but for each minibatch, after the earlier phases have had their step."""


@dataclass(frozen=True, kw_only=True)
class Algorithm(Checked):
    """A learning method: a frozen dataclass whose fields are its options. Subclass it, and write `loss`.

    For each rollout, the library calls `prepare`, then runs the `phases` on each of the `minibatches`. In those
    methods, an option that has a schedule reads as its current value.
    """

    name: ClassVar[str]
    """A built-in algorithm's, which its subclasses inherit. Otherwise, by default, the name of the class."""
    centralized: ClassVar[Any] = False
    """Whether its batches have a `state`."""
    joint: ClassVar[bool] = False
    """Whether one learner trains all the policies of a side, rather than one learner each."""
    sequential: ClassVar[bool] = False
    """Whether each of its `phases` has all the `minibatches` of a batch, before the next phase has any."""
    continuous: ClassVar[bool] = True
    """Whether it can choose Box actions. If not, a scenario gets discrete ones."""
    squashes: ClassVar[bool] = False
    """Whether its Box actions need a finite range of some width. If so, it is given one in place of any other."""
    replays: ClassVar[bool] = False
    """Whether it learns from a replay buffer."""
    models: ClassVar[bool] = False
    """Whether it learns a model of the env, and so needs few steps and much time for each."""

    normalize_obs: bool = option(True, "scale observations by their running mean and deviation")
    agent_ids: bool = option(False, "each agent's networks also see a one-hot of its place in its group")
    image_axes: ImageAxes | None = option(None, "channels_last, channels_first, or flat for no CNN; None by the shape")
    lr: Scheduled = option(3e-3, "Adam's learning rate, or a schedule for it", above=0)
    gamma: float = option(0.99, "the discount factor, for each of an agent's turns", least=0, most=1)
    rollout_steps: int | None = option(None, "turns per agent between updates; None for 16, or 2,048 in all", least=1)
    max_grad_norm: float | None = option(1.0, "longer gradients are scaled down to this", above=0)
    communication: CommunicationKind | None = option(None, "attention or gnn: a policy's agents learn to send messages")
    message_units: int = option(32, "the width of a learned message", least=1, most=4096)
    link_range: float | None = option(None, "m: how far learned messages reach; None for any distance", above=0)

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "name") or ("name" not in vars(cls) and cls.name == _named_after(cls)):
            cls.name = cls.__name__

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        algorithm = super().__new__(cls)
        vars(algorithm)["_keywords"] = frozenset(keywords)
        return algorithm

    def actor(self, task: Task) -> Actor:
        """The network that acts for one policy: one of those in `covey.nn`."""
        return StochasticActor(task)

    def build(self, nets: Networks) -> None:
        """Add what only training needs, as attributes of `nets`. Modules and parameters are saved and trained."""

    def explore(self, nets: Networks, actor: Any, batch: Batch) -> dict[str, Any]:
        """Act during training, for ``[env, agent]``: the `action`, and with a recurrent actor, the `next_memory`.

        Any further entries become columns of the rollout.
        """
        action, memory = actor.act(batch, nets.generator)
        return {"action": action, "next_memory": memory}

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        """Add what needs the whole batch and no gradients, such as advantages or targets."""
        return batch

    def minibatches(self, nets: Networks, batch: Batch) -> Iterable[Batch]:
        """Yield a minibatch for each gradient step. By default, the whole rollout is one."""
        return batch.minibatches(None, nets.generator)

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        """The terms to minimise for a minibatch, each per sample and with its coefficient applied.

        The library averages each over the `valid` samples, and logs it under its name. It must not change anything.
        With several phases, this is the loss of the one that trains the actor.
        """
        raise ValueError(f"{type(self).__name__} must define loss(self, nets, batch)")

    def phases(self, nets: Networks) -> dict[str, Phase]:
        """Each `Phase`, by name. It is called for each batch; the names and parameters must stay the same.

        Here, `nets.generator` gives every worker the same numbers, so that they agree on a random order.
        """
        return {"loss": Phase(self.loss, [nets])}

    def diagnostics(self, nets: Networks, batch: Batch) -> Terms:
        """Like `loss`, but only logged. It is called before an update's last step, when a row of metrics is due."""
        return {}

    def estimate(self, nets: Networks, batch: Batch) -> dict[str, Any]:
        """For `Policy.inspect`: the `value` ``[row, agent]`` in units of return, if it has a critic."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Layered(Algorithm):
    """An algorithm whose networks are those of `covey.nn`, and all have the same layers."""

    lr_decay: bool = option(True, "lower lr linearly to 0 over the run, unless it has a schedule")
    hidden: tuple[int, ...] = option((64, 64), "the widths of each network's layers", least=1)
    activation: Activation = option("relu", "relu, tanh, elu or silu")
    share_weights: bool = option(True, "parameter sharing: a policy's agents use one network, not one each")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise ValueError("hidden must have at least one layer, got ()")


def layers_of(algorithm: Layered) -> dict[str, Any]:
    """The keywords that all of those networks take."""
    return {"hidden": algorithm.hidden, "activation": algorithm.activation, "share_weights": algorithm.share_weights}


def _named_after(kind: type[Algorithm]) -> str:
    """The name of the class from which `kind` has its `name`."""
    return next(base for base in kind.__mro__ if "name" in vars(base)).__name__


def keywords_of(algorithm: Algorithm) -> frozenset[str]:
    """The options that were named when it was made. If all were, as `replace` does, those that differ from defaults."""
    keywords: frozenset[str] = vars(algorithm)["_keywords"]
    if keywords < (known := fields(algorithm)).keys():
        return keywords
    return frozenset(name for name, field in known.items() if getattr(algorithm, name) != field.default)
