"""The one distribution over actions: a masked categorical or a Gaussian for each head of any action space.

Illegal choices are removed by selection, never by adding a penalty, and everything stays in log space.
So their probability and gradient are exactly zero, whatever the logits are.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from covey.core.actions import Bounds
from covey.core.heads import Head, Heads
from covey.core.nested import Nested

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Gaussian(NamedTuple):
    """Independent normal variables, in the env's own units."""

    mean: Tensor  # [..., *shape]
    log_std: Tensor  # broadcasts to the mean

    def noise(self, generator: torch.Generator | None) -> Tensor:
        return torch.randn(self.mean.shape, generator=generator, device=self.mean.device)


class ActionDistribution:
    """A distribution over one value per head. The batch axes ``...`` are usually ``[env, agent]``.

    `parts` has a `Gaussian` for each Box head, and logits ``[..., *shape, n]`` for each other one.
    A conditional head has a row of logits for each choice of its parent: ``[..., n_parent, n]``.
    """

    def __init__(self, heads: Heads, parts: Sequence[Tensor | Gaussian], mask: Nested) -> None:
        self._heads = list(zip(heads, parts, heads.masks(mask), strict=True))
        self._known: dict[tuple[object, ...], tuple[Tensor, Tensor | None]] = {}

    def sample(self, generator: torch.Generator | None = None, noises: Sequence[Tensor] = ()) -> list[Tensor]:
        """`noises` may give the standard normal draws of each Box in turn."""
        given = list(noises)

        def draw(part: Gaussian) -> Tensor:
            noise = given.pop(0) if given else part.noise(generator)
            return torch.addcmul(part.mean, noise, part.log_std.exp())

        def perturb(logits: Tensor) -> Tensor:  # The Gumbel-max trick.
            uniform = torch.rand(logits.shape, generator=generator, device=logits.device)
            return logits - (-uniform.clamp_min_(1e-12).log_()).log_()

        return self._choose(draw, perturb)

    def mode(self) -> list[Tensor]:
        """The likeliest value of each head in turn."""
        return self._choose(lambda part: part.mean, lambda logits: logits)

    def log_prob(self, values: Sequence[Tensor]) -> Tensor:
        """``[...]``: minus infinity for an illegal action. A Box gives its density, before any clamping."""
        terms = []
        for (head, part, mask), value in zip(self._heads, values, strict=True):
            if isinstance(part, Gaussian):
                z = (value - part.mean) * (-part.log_std).exp()
                term = -0.5 * z.square() - (part.log_std + _HALF_LOG_2PI)
            else:
                term = self._log_probs(head, part, mask, values)[0].gather(-1, value[..., None])[..., 0]
            terms.append(_total(term, head))
        return sum(terms[1:], terms[0])

    def entropy(self, values: Sequence[Tensor]) -> Tensor:
        """``[...]``, over legal choices only. A conditional head's is given its parent's value in `values`."""
        terms = []
        for head, part, mask in self._heads:
            if isinstance(part, Gaussian):
                term = (part.log_std + (0.5 + _HALF_LOG_2PI)).expand_as(part.mean)
            else:
                log_p, legal = self._log_probs(head, part, mask, values)
                term = -(log_p.exp() * (log_p if legal is None else log_p.where(legal, 0.0))).sum(-1)
            terms.append(_total(term, head))
        return sum(terms[1:], terms[0])

    def _log_probs(
        self, head: Head, logits: Tensor, mask: Tensor | None, chosen: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Of every choice, and which are legal. A head with no parent works them out only once."""
        key = (head.path, torch.is_grad_enabled())
        if head.parent is not None or key not in self._known:
            logits, legal = _options(head, logits, mask, chosen)
            self._known[key] = (logits if legal is None else logits.where(legal, -math.inf)).log_softmax(-1), legal
        return self._known[key]

    def _choose(self, draw: Callable[[Gaussian], Tensor], score: Callable[[Tensor], Tensor]) -> list[Tensor]:
        values: list[Tensor] = []
        for head, part, mask in self._heads:
            if isinstance(part, Gaussian):
                values.append(draw(part))
            else:
                logits, legal = _options(head, part, mask, values)
                values.append(best_legal(score(logits), legal))
        return values


class ActionLayer(nn.Module):
    """From features to the `parts` of an `ActionDistribution`, packed along one axis.

    A Box is scaled to its range, and its log standard deviation is learned apart from the observation.
    """

    def __init__(self, heads: Heads, features: int, initial_std: float) -> None:
        super().__init__()
        self.linear = nn.Linear(features, sum(math.prod(shape) for shape in _shapes(heads)))
        nn.init.orthogonal_(self.linear.weight, 0.01)  # Start close to uniform.
        nn.init.zeros_(self.linear.bias)
        continuous = sum(math.prod(head.shape) for head in heads if head.box is not None)
        self.log_std = nn.Parameter(torch.full((continuous,), math.log(initial_std)))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.linear(features), self.log_std


class Unpacker:
    """Turns an `ActionLayer`'s outputs into an `ActionDistribution`."""

    def __init__(self, heads: Heads, device: torch.device) -> None:
        self._heads = heads
        self._shapes = _shapes(heads)
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._std_sizes = [0 if head.box is None else math.prod(head.shape) for head in heads]
        self._ranges = [None if head.box is None else _centre_and_half(head.box, device) for head in heads]

    def __call__(self, outputs: Tensor, log_std: Tensor, mask: Nested) -> ActionDistribution:
        parts: list[Tensor | Gaussian] = []
        pieces = zip(_split(outputs, self._sizes), _split(log_std, self._std_sizes), strict=True)
        for head, shape, scaling, (piece, spread) in zip(self._heads, self._shapes, self._ranges, pieces, strict=True):
            piece = _unflatten(piece, shape)
            if head.box is None:
                parts.append(piece)
            elif scaling is None:
                parts.append(Gaussian(piece, _unflatten(spread, shape)))
            else:
                centre, half = scaling
                parts.append(Gaussian(centre + half * piece, _unflatten(spread, shape) + half.log()))
        return ActionDistribution(self._heads, parts, mask)


def best_legal(scores: Tensor, legal: Tensor | None) -> Tensor:
    """The index of the highest legal score on the last axis. Even a score of minus infinity beats illegal."""
    if legal is not None:
        scores = scores.clamp_min(torch.finfo(scores.dtype).min).where(legal, -math.inf)
    return scores.argmax(-1)


def _options(head: Head, logits: Tensor, mask: Tensor | None, chosen: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """A head's logits and legal choices. An agent that is not acting may have none: it gets choice 0."""
    legal = head.row(mask, chosen) if mask is not None else None
    return head.row(logits, chosen), None if legal is None else Head.fall_back(legal)


def _total(term: Tensor, head: Head) -> Tensor:
    return term.sum(tuple(range(-len(head.shape), 0))) if head.shape else term


def _shapes(heads: Heads) -> list[tuple[int, ...]]:
    return [head.shape if head.box is not None else heads.mask_shape(head) for head in heads]


def _split(packed: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return packed.split(list(sizes), -1) if len(sizes) > 1 else [packed]


def _unflatten(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    return flat if len(shape) == 1 else flat.reshape((*flat.shape[:-1], *shape))


def _centre_and_half(box: Box, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """What maps [-1, 1] onto the box; None if that is the identity. Unbounded entries are left alone."""
    bounds = Bounds(box, device)
    scaled = bounds.finite & (bounds.high > bounds.low)
    centre = (bounds.high / 2 + bounds.low / 2).where(scaled, 0.0)
    half = (bounds.high / 2 - bounds.low / 2).where(scaled, 1.0)
    return (centre, half) if centre.any() or (half != 1).any() else None
