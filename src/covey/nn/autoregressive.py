"""An actor whose agents choose one after another, each knowing what those before it chose."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from covey.core import spaces
from covey.data.batch import Batch
from covey.nn.action_layers import ActionLayer, Unpacker
from covey.nn.actors import Actor
from covey.nn.distribution import ActionDistribution
from covey.nn.layers import Activation
from covey.nn.task import MakeModule, Task
from covey.nn.team_encoder import TeamEncoder
from covey.util import nested


class AutoregressiveActor(Actor):
    """An actor for the policy-gradient family, whose agents choose in their order, within one step of the env.

    `decoder(features, action_features)` is given two widths, and makes a module. Its `forward(features, previous,
    alive)` gets tensors that lead with ``[row, agent]``, where `previous` is the action of the agent before, with
    choices one-hot. It gives ``[row, agent, feature]``, in which no agent may depend on a later one's `previous`.
    covey adds the last layer, and the masks. `team_encoder` is the default for that keyword of `covey.train`.
    """

    is_autoregressive = True

    def __init__(
        self,
        task: Task,
        decoder: Callable[[int, int], nn.Module],
        *,
        team_encoder: MakeModule | None = None,
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        initial_std: float = 0.6,
    ) -> None:
        super().__init__(task, share_weights=True)
        self.team_encoder = TeamEncoder(task, task.team_encoder or team_encoder)
        self.encoder = self.team_encoder.per_agent(hidden, activation, 1)
        self._widths = self.encoder.first.features, spaces.feature_count(task.action_space)
        self.decoder = decoder(*self._widths)
        self.action = ActionLayer(task.heads, _checked_width(self.decoder, task.agents, *self._widths), initial_std)
        self._unpack = Unpacker(task.heads, task.device)

    def features(self, batch: Batch) -> Tensor:
        """``[row, agent, feature]``: what the decoder is given of the observations. A critic may share it."""
        features: Tensor = self.encoder(self.team_encoder.forward(batch))
        return features

    def forward(self, batch: Batch) -> "AutoregressiveDistribution":
        features = self.features(batch)

        def given(action: Sequence[Tensor] | None) -> ActionDistribution:
            previous = features.new_zeros(*features.shape[:2], self._widths[1])
            if action is not None:
                own = spaces.features(self.heads.space, self.heads.join(action))
                previous = torch.cat([previous[:, :1], nested.select(batch.alive, own, previous)[:, :-1]], 1)
            outputs, log_std = self.action(self.decoder(features, previous, batch.alive))
            return self._unpack(outputs, log_std, batch.mask)

        return AutoregressiveDistribution(given, batch.alive)

    def step(self, batch: Batch) -> "tuple[AutoregressiveDistribution, None]":
        """As `StochasticActor.step`. It has no memory."""
        return self.forward(batch), None


class AutoregressiveDistribution:
    """Like an `ActionDistribution`, but each agent's part is conditional on the actions of those before it.

    To choose takes a pass of the decoder for each agent. To judge a given action takes one.
    """

    def __init__(self, given: Callable[[Sequence[Tensor] | None], ActionDistribution], alive: Tensor) -> None:
        self._decode, self._alive = given, alive
        self._latest: tuple[list[Tensor], bool, ActionDistribution] | None = None

    def given(self, action: Sequence[Tensor]) -> ActionDistribution:
        """Each agent's distribution, if those before it act so."""
        if self._latest is not None:
            known, had_gradients, distribution = self._latest
            if had_gradients == torch.is_grad_enabled() and all(a is b for a, b in zip(known, action, strict=True)):
                return distribution
        return self._remember(action, self._decode(action))

    def sample(self, generator: torch.Generator | None = None) -> list[Tensor]:
        return self._in_turn(lambda distribution: distribution.sample(generator))

    def mode(self) -> list[Tensor]:
        """The likeliest action of each agent in turn."""
        return self._in_turn(ActionDistribution.mode)

    def log_prob(self, values: Sequence[Tensor]) -> Tensor:
        """``[row, agent]``. Its sum over the agents is that of the joint action."""
        return self.given(values).log_prob(values)

    def entropy(self, values: Sequence[Tensor]) -> Tensor:
        return self.given(values).entropy(values)

    def miss(self, values: Sequence[Tensor]) -> Tensor:
        return self.given(values).miss(values)

    def probs(self) -> list[Tensor | None]:
        """If those before take their `mode`."""
        return self.given(self.mode()).probs()

    def mean_and_std(self) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Likewise."""
        return self.given(self.mode()).mean_and_std()

    def _in_turn(self, choose: Callable[[ActionDistribution], list[Tensor]]) -> list[Tensor]:
        """Each pass settles one more agent. What it gives the later ones is replaced before it counts."""
        action = choose(distribution := self._decode(None))
        for agent in range(1, agents := self._alive.shape[1]):
            undecided = (torch.arange(agents, device=self._alive.device) >= agent).expand_as(self._alive)
            chosen = choose(distribution := self._decode(action))
            action = [nested.select(undecided, new, old) for new, old in zip(chosen, action, strict=True)]
        self._remember(action, distribution)  # The last pass saw every action that any agent depends on.
        return action

    def _remember(self, action: Sequence[Tensor], distribution: ActionDistribution) -> ActionDistribution:
        self._latest = [*action], torch.is_grad_enabled(), distribution
        return distribution


@torch.no_grad()
def _checked_width(decoder: object, agents: int, features: int, action_features: int) -> int:
    """Of its output. One that looks ahead would learn from probabilities with which it never acted."""
    if not isinstance(decoder, nn.Module):
        raise ValueError(f"a decoder must make a torch.nn.Module from two widths, but it made {decoder!r}")
    shape, name = (agents + 1, agents), type(decoder).__name__  # Unequal, so that swapped axes show.
    seen, previous, other = (torch.randn(*shape, width) for width in (features, action_features, action_features))
    output = decoder.eval()(seen, previous, alive := torch.ones(shape, dtype=torch.bool))
    if not isinstance(output, Tensor) or output.ndim != 3 or output.shape[:2] != shape:
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"{name} must give [row, agent, feature]; for [row, agent] = {list(shape)} it gave {found}")
    later = torch.arange(agents) > torch.arange(agents + 1)[:, None]  # Row i changes those after agent i.
    changed = decoder(seen, nested.select(later, other, previous), alive)
    if not torch.allclose(changed[~later], output[~later], atol=1e-5):
        raise ValueError(
            f"{name} lets an agent depend on the `previous` of a later one, which is not chosen yet when it acts. "
            "Give its attention a causal mask"
        )
    return output.shape[2]
