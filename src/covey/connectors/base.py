"""What a connector is."""

import inspect
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

from torch import Tensor, nn

from covey.core import spaces
from covey.core.images import ImageLayout, layout_of
from covey.core.spaces import Space
from covey.util.moments import Moments
from covey.util.nested import Nested, Tensors

Samples: TypeAlias = list[tuple[Moments, Tensor, Tensor]]
"""Updates that are due: running moments, with the arguments of their `update`."""


@dataclass(kw_only=True)
class Flow:
    """One step's trip from the env to the policy and back. Tensors lead with ``[env, agent]``.

    Connectors assign new values to its fields. They must not change a tensor in place.
    """

    obs: Nested
    """As the connectors before this one have left it."""
    mask: Nested
    """True where an action is legal; None if all are."""
    acting: Tensor
    """True for a living agent whose turn it is."""
    training: bool = False
    """Running statistics may take this step in. False in evaluation, and whenever a step is only looked at."""
    extras: dict[str, Nested] = field(default_factory=dict)
    """Values that connectors store. They are still here on the way back, and reach the learner's batch."""
    memory: Tensors = field(default_factory=dict)
    """What this connector declared with `remember`. A new value is kept only for agents that go on to act."""
    action: Nested = None
    """On the way back."""
    prev_action: Nested = None
    """If a connector `uses_previous`: the agent's last action as `spaces.features`; zeros at its first turn."""
    prev_reward: Tensor | None = None
    """Likewise: all that it has earned since."""
    _samples: Samples | None = field(default=None, init=False, repr=False)


@dataclass(kw_only=True)
class Experience:
    """Steps that are about to be learned from, ``[time, env, agent, ...]``. A connector may replace `reward`."""

    obs: Nested
    """As the policy saw it; likewise `mask` and `action`."""
    mask: Nested
    action: Nested
    extras: dict[str, Nested]
    """What connectors have stored on the way to the policy."""
    acting: Tensor
    reward: Tensor
    ended: Tensor
    """The agent was terminated or truncated in that step."""


def take_in(flow: Flow, moments: Moments, samples: Tensor, where: Tensor) -> None:
    """Update the `moments`; or if the flow has a list for that, leave it until after the rollout."""
    moments.update(samples, where) if flow._samples is None else flow._samples.append((moments, samples, where))


def flow_of(obs: Nested, mask: Nested, acting: Tensor, samples: Samples | None) -> Flow:
    """It is one of training if there is a list of `samples`."""
    flow = Flow(obs=obs, mask=mask, acting=acting, training=samples is not None)
    flow._samples = samples
    return flow


class Connector(nn.Module):
    """Override only what you need. Observations pass through a list of connectors in order, actions in reverse.

    Each policy gets its own copy. Its buffers are saved, as are the arguments that it was built with.
    """

    uses_previous: ClassVar[bool] = False
    """Whether it reads `Flow.prev_action` and `Flow.prev_reward`."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        connector = super().__new__(cls)
        vars(connector).update(_built_with=(arguments, keywords), _initial={}, _stacks=True)
        return connector

    def observation_space(self, space: Space, action_space: Space) -> Space:
        """Given one agent's spaces on the env's side, declare the observations that `to_policy` gives.

        It is called once, before anything else: so build what depends on the spaces here.
        """
        return space

    def action_space(self, space: Space) -> Space:
        """Given the actions on the env's side, declare those that `to_env` takes."""
        return space

    def to_policy(self, flow: Flow) -> None:
        """Change `flow.obs`, `flow.mask`, `flow.extras` or `flow.memory`."""

    def to_env(self, flow: Flow) -> None:
        """Change `flow.action` or `flow.memory`."""

    def to_learner(self, batch: Experience) -> None:
        """Read the batch before each update, and perhaps change `batch.reward`."""

    def undo_action(self, action: Nested) -> tuple[Nested, Tensor | float]:
        """For `Policy.log_prob`: the inverse of `to_env`, and the log of that inverse's Jacobian determinant."""
        return action, 0.0

    def undo_value(self, value: Tensor) -> Tensor:
        """For `Policy.inspect`: from a return in the units that `to_learner` gives, to one in the env's."""
        return value

    def remember(self, name: str, initial: Tensor) -> None:
        """Declare ``flow.memory[name]``. Each agent's starts each of its episodes as `initial`."""
        vars(self)["_initial"][name] = initial


def initial_memory(connector: Connector) -> Tensors:
    """What it has declared with `remember`."""
    initial: Tensors = vars(connector)["_initial"]
    return initial


def ignore_stacks(connector: Connector) -> None:
    """Have it take a stack of images for plain numbers."""
    vars(connector)["_stacks"] = False


def image_layout(connector: Connector, leaf: spaces.Leaf) -> ImageLayout | None:
    """None unless it is to treat `leaf` as an image."""
    return layout_of(leaf) if vars(connector)["_stacks"] or len(leaf.shape or ()) <= 3 else None


def arguments_of(connector: Connector) -> dict[str, Any]:
    arguments, keywords = vars(connector)["_built_with"]
    if type(connector).__init__ is nn.Module.__init__:
        return {}
    bound = inspect.signature(type(connector).__init__).bind(connector, *arguments, **keywords)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def map_leaves(space: Space, value: Nested, change: Any) -> Nested:
    """`value`, with ``change(index, part)`` in place of each leaf's part."""
    return spaces.nest(space, [change(i, part) for i, part in enumerate(spaces.split(space, value, "obs"))])
