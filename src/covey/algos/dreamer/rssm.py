"""The recurrent state-space model, and the networks that read its state."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from covey.algos.dreamer.maths import UNIFORM_MIX
from covey.nn.layers import linear

_SHARPNESS = 5.0  # Posteriors that start out decided put more of the observation in the latents, and less noise.


class Size(NamedTuple):
    state: int
    """The width of the recurrent state."""
    units: int
    """Of every hidden layer."""
    latents: int
    classes: int
    """Of each latent."""
    layers: int
    """Hidden ones, in the encoder and in each head."""


class ModelState(NamedTuple):
    recurrent: Tensor
    """``[..., state]``: all that came before this turn."""
    latent: Tensor
    """What this turn adds: one-hot floats ``[..., class * latent]``, or the indices of their ones ``[..., latent]``."""


class LatentLayer(nn.Module):
    """A linear layer over the latents. Where they need no gradient, it only adds up the rows that they pick."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size.classes * size.latents, size.units) / math.sqrt(size.latents))
        self._few = size.classes <= 8  # Then a product's gradient is quicker than sorting the rows.

    def forward(self, latent: Tensor) -> Tensor:
        if not latent.is_floating_point() and self._few and torch.is_grad_enabled():
            latent = self.weight.new_zeros(*latent.shape[:-1], len(self.weight)).scatter_(-1, latent, 1.0)
        if latent.is_floating_point():
            return latent @ self.weight
        rows = nn.functional.embedding_bag(latent.flatten(0, -2), self.weight, mode="sum")
        return rows.view(*latent.shape[:-1], -1)


class Tail(nn.Sequential):
    """The rest of a network, after its first linear layer. With a `gain` of 0, its outputs start as zeros."""

    def __init__(self, units: int, layers: int, outputs: int | None, gain: float = 1.0) -> None:
        super().__init__(nn.RMSNorm(units, eps=1e-4), nn.SiLU())
        for _ in range(layers - 1):
            self.extend([linear(units, units, 1.0), nn.RMSNorm(units, eps=1e-4), nn.SiLU()])
        if outputs is not None:
            self.append(linear(units, outputs, gain))


class StateMLP(nn.Module):
    """A network over the model's state."""

    def __init__(self, size: Size, outputs: int, gain: float = 1.0, *, of_the_past: bool = False) -> None:
        """One whose answer is `of_the_past` starts by heeding the recurrent state, which varies far less."""
        super().__init__()
        self.recurrent, self.latent = linear(size.state, size.units, 8.0 if of_the_past else 1.0), LatentLayer(size)
        self.latent.weight.data *= 0.05 if of_the_past else 1.0
        self.tail = Tail(size.units, size.layers, outputs, gain)

    def forward(self, state: ModelState) -> Tensor:
        outputs: Tensor = self.tail(self.recurrent(state.recurrent) + self.latent(state.latent))
        return outputs


class NormalizedGRU(nn.Module):
    """A GRU whose gates are normalised together, so that they cannot all saturate."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.gates, self.norm = linear(inputs + units, 3 * units, 1.0), nn.RMSNorm(3 * units, eps=1e-4)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        reset, candidate, update = self.norm(self.gates(torch.cat([inputs, state], -1))).chunk(3, -1)
        return torch.lerp(state, (reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())


class RSSM(nn.Module):
    """A life starts from a recurrent state of zeros. Classes come before latents, so that softmax is vectorised."""

    def __init__(self, size: Size, action_features: int) -> None:
        super().__init__()
        self.size, outputs = size, size.classes * size.latents
        self.latent = LatentLayer(size)
        # An action is normalised by itself, or the latents' noise would drown it.
        self.action = nn.Sequential(linear(action_features, size.units, 3.0), Tail(size.units, 1, None))
        self.input, self.cell = Tail(size.units, 1, None), NormalizedGRU(size.units, size.state)
        self.guess = nn.Sequential(linear(size.state, size.units, 1.0), Tail(size.units, 1, outputs))
        self.context, self.infer = linear(size.state, size.units, 1.0), Tail(size.units, 1, outputs, _SHARPNESS)

    def prior(self, recurrent: Tensor) -> Tensor:
        """``[..., class, latent]``: the chances of each latent's classes, before the turn is seen."""
        return self._chances(self.guess(recurrent))

    def posterior(self, recurrent: Tensor, seen: Tensor) -> Tensor:
        """Likewise, once it is. `seen` is ``[..., units]``."""
        return self._chances(self.infer(self.context(recurrent) + seen))

    def advance(self, state: ModelState, action: Tensor) -> Tensor:
        """The next recurrent state, after the action with those features."""
        return self._advance(state, self.action(action))

    def observe(
        self, seen: Tensor, action: Tensor, follows: Tensor, generator: torch.Generator
    ) -> tuple[ModelState, Tensor]:
        """The states and posteriors of turns ``[time, sequence, ...]``. A turn that `follows` none starts afresh."""
        recurrent, turns = seen.new_zeros(seen.shape[1], self.size.state), []
        for t, (evidence, pushed, keep) in enumerate(
            zip(seen, self.action(action), follows[..., None].float(), strict=True)
        ):
            recurrent = recurrent * keep
            chances = self.posterior(recurrent, evidence)
            flat = chances.flatten(1)  # Gradients pass straight through the draw, to the chances.
            hot = (-flat.detach()).scatter_add_(1, self.draw(chances.detach(), generator), torch.ones_like(flat))
            turns.append((recurrent, latent := flat + hot, chances))
            if t < len(seen) - 1:
                recurrent = self._advance(ModelState(recurrent, latent), pushed)
        recurrent, latent, chances = map(torch.stack, zip(*turns, strict=True))
        return ModelState(recurrent, latent), chances

    def draw(self, chances: Tensor, generator: torch.Generator | None) -> Tensor:
        """A `ModelState.latent` of indices. Without a generator, each latent takes its likeliest class."""
        if generator is None:
            classes = chances.argmax(-2)
        else:
            level = torch.rand(chances[..., :1, :].shape, generator=generator, device=chances.device)
            classes = (chances.cumsum(-2)[..., :-1, :] < level).sum(-2)
        return torch.arange(self.size.latents, device=chances.device).add(classes, alpha=self.size.latents)

    def _advance(self, state: ModelState, pushed: Tensor) -> Tensor:
        recurrent: Tensor = self.cell(self.input(self.latent(state.latent)) + pushed, state.recurrent)
        return recurrent

    def _chances(self, logits: Tensor) -> Tensor:
        chances: Tensor = logits.unflatten(-1, (self.size.classes, -1)).softmax(-2)
        return chances * (1 - UNIFORM_MIX) + UNIFORM_MIX / self.size.classes
