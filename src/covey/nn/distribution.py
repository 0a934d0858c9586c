"""The one distribution over actions: a masked categorical or a Gaussian for each head of any action space.

Illegal choices are removed by selection, never by adding a penalty, and everything stays in log space.
So their probability and gradient are exactly zero, whatever the logits are.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from covey.core.heads import Head, Heads
from covey.fused.launching import is_allowed
from covey.fused.terms import of_choice, with_kernel
from covey.util.nested import Nested

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_FLATTEST = math.log(0.85)  # With this log deviation, the tanh of a normal variable is close to uniform.
_EDGE = 1 - 1e-6  # Beyond this, float32 cannot undo a tanh.
_QUANTILES = 128  # They give a deviation to within 1%.


class Gaussian(NamedTuple):
    """Independent normal variables: in the env's own units, unless they are squashed into its range."""

    mean: Tensor  # [..., *shape]
    log_std: Tensor  # broadcasts to the mean
    squash: tuple[Tensor, Tensor] | None = None  # a centre and half a range: the value is then centre + half * tanh

    def normal(self, noise: Tensor) -> Tensor:
        """The draw of the normal variable that standard normal `noise` stands for."""
        return torch.addcmul(self.mean, noise, self.log_std.exp())

    def value_of(self, normal: Tensor) -> Tensor:
        return normal if self.squash is None else torch.addcmul(*self.squash, normal.tanh())

    def std(self) -> Tensor:
        """Of the value. A squashed one has no formula, so it is taken over evenly spaced quantiles."""
        if self.squash is None:
            return self.log_std.exp().expand_as(self.mean)
        noise = math.sqrt(2) * torch.linspace(-1, 1, 2 * _QUANTILES + 1, device=self.mean.device)[1::2].erfinv()
        values = (self.mean[..., None] + self.log_std.exp()[..., None] * noise).tanh()
        return self.squash[1] * (values - values.mean(-1, keepdim=True)).square().mean(-1).sqrt()

    def log_prob(self, value: Tensor) -> Tensor:
        if self.squash is None:
            return self.log_density(value)
        centre, half = self.squash
        share = (value - centre) / half
        inside = self.log_density(share.clamp(-_EDGE, _EDGE).atanh()) - half.log()
        return inside.where(share.abs() <= 2 - _EDGE, -math.inf)

    def log_density(self, normal: Tensor) -> Tensor:
        """Of that draw of the normal variable; or if it is squashed, of its tanh (Haarnoja et al. 2018, eq. 21)."""
        formula = "log_density" if self.squash is None else "squashed_log_density"
        return with_kernel(formula, _log_density, normal, self.mean, self.log_std, setting=self.squash is not None)


class ActionDistribution:
    """A distribution over one value per head. The batch axes ``...`` are usually ``[env, agent]``.

    `parts` has a `Gaussian` for each Box head, and logits ``[..., *shape, n]`` for each other one.
    A conditional head has a row of logits for each choice of its parent: ``[..., n_parent, n]``.
    """

    def __init__(self, heads: Heads, parts: Sequence[Tensor | Gaussian], mask: Nested) -> None:
        self._heads = list(zip(heads, parts, heads.masks(mask), strict=True))
        self._layout, self._mask = heads, mask
        self._known: dict[tuple[object, ...], tuple[Tensor, Tensor | None]] = {}

    def sample(self, generator: torch.Generator | None = None) -> list[Tensor]:
        def draw(part: Gaussian) -> Tensor:
            noise = torch.randn(part.mean.shape, generator=generator, device=part.mean.device)
            return part.value_of(part.normal(noise))

        return self._choose(draw, lambda logits: _perturbed(logits, generator))  # The Gumbel-max trick.

    def gumbel_softmax(self, generator: torch.Generator | None, temperature: float) -> "ActionDistribution":
        """A draw with gradients (Jang et al. 2017): its `probs` are the relaxed one-hot choices, 0 where illegal."""
        parts = [p if isinstance(p, Gaussian) else _perturbed(p, generator) / temperature for _, p, _ in self._heads]
        return ActionDistribution(self._layout, parts, self._mask)

    def mode(self) -> list[Tensor]:
        """The likeliest value of each head in turn."""
        return self._choose(lambda part: part.value_of(part.mean), lambda logits: logits)

    def log_prob(self, values: Sequence[Tensor]) -> Tensor:
        """``[...]``: minus infinity for an illegal action. A Box gives its density, before any clamping."""
        return self._summed(values, lambda _, part, value: part.log_prob(value))

    def miss(self, values: Sequence[Tensor]) -> Tensor:
        """``[...]``: the cross-entropy of the choices, plus the squared error of each Box's mean, in half ranges."""

        def closeness(head: Head, part: Gaussian, value: Tensor) -> Tensor:
            return -((part.value_of(part.mean) - value) / range_of(head, value.device)[1].clamp_min(1e-30)).square()

        return -self._summed(values, closeness)

    def entropy(self, values: Sequence[Tensor]) -> Tensor:
        """``[...]``, over legal choices only. A conditional head's is given its parent's value in `values`."""
        terms = []
        for head, part, mask in self._heads:
            if isinstance(part, Gaussian):
                term = (part.log_std + (0.5 + _HALF_LOG_2PI)).expand_as(part.mean)
            elif (fused := _by_kernel(head, part, mask)) is not None:
                term = fused
            else:
                log_p, legal = self._log_probs(head, part, mask, values)
                term = -(log_p.exp() * (log_p if legal is None else log_p.where(legal, 0.0))).sum(-1)
            terms.append(_total(term, head))
        return sum(terms[1:], terms[0])

    def probs(self) -> list[Tensor | None]:
        """For each head, shaped like its mask: the chance of each choice. None for a Box.

        A conditional head gives the chance of each pair of its parent's choice and its own.
        """
        joints = {i: joint for i, _, joint, _, _ in self._joint_probs()}
        return [joints.get(i) for i in range(len(self._heads))]

    def mean_and_std(self) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """For each head: a Box's deterministic value and its deviation, before any clamping. None for a choice."""
        parts = [part if isinstance(part, Gaussian) else None for _, part, _ in self._heads]
        return [part and part.value_of(part.mean) for part in parts], [part and part.std() for part in parts]

    def draw_boxes(self, noise: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """For squashed Boxes, with gradients: a draw of each between -1 and 1, and their log-density ``[...]``.

        `noise` is standard normal, and has a tensor for each Box.
        """
        values, density = [], None
        boxes = ((head, part) for head, part, _ in self._heads if isinstance(part, Gaussian))
        for (head, part), draw in zip(boxes, noise, strict=True):
            normal = part.normal(draw)
            values.append(normal.tanh())
            term = _total(part.log_density(normal), head)
            density = term if density is None else density + term
        return values, density

    def expect(self, tables: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """Exactly, over all the choices: the mean of the sum of `tables`, and the entropy. Both are ``[...]``.

        There is a table for each head that is not a Box, shaped like its logits but perhaps with more axes in front.
        """
        part, rest = self._heads[0][1], iter(tables)
        mean = entropy = (part.mean if isinstance(part, Gaussian) else part).new_zeros(())
        for _, head, joint, log_p, legal in self._joint_probs():
            axes = tuple(range(-1 - len(head.shape) - (head.parent is not None), 0))
            entropy = entropy - (joint * (log_p if legal is None else log_p.where(legal, 0.0))).sum(axes)
            if tables:
                table = next(rest)
                mean = mean + (joint * (table if legal is None else table.where(legal, 0.0))).sum(axes)
        return mean, entropy

    def _summed(self, values: Sequence[Tensor], of_box: Callable[[Head, Gaussian, Tensor], Tensor]) -> Tensor:
        """``[...]``, over the heads: the log-probability of each choice, and that term of each Box."""
        terms = []
        for (head, part, mask), value in zip(self._heads, values, strict=True):
            if isinstance(part, Gaussian):
                term = of_box(head, part, value)
            elif (fused := _by_kernel(head, part, mask, value)) is not None:
                term = fused
            else:
                term = self._log_probs(head, part, mask, values)[0].gather(-1, value[..., None])[..., 0]
            terms.append(_total(term, head))
        return sum(terms[1:], terms[0])

    def _joint_probs(self) -> Iterator[tuple[int, Head, Tensor, Tensor, Tensor | None]]:
        """For each choice head: its index, itself, its `probs`, its log-probabilities given its parent, its mask."""
        chances: dict[int, Tensor] = {}
        for i, (head, logits, mask) in enumerate(self._heads):
            if isinstance(logits, Gaussian):
                continue
            legal = None if mask is None else Head.fall_back(mask)
            log_p = (logits if legal is None else logits.where(legal, -math.inf)).log_softmax(-1)
            joint = log_p.exp() if head.parent is None else log_p.exp() * chances[head.parent][..., None]
            chances[i] = joint if head.parent is None else joint.sum(-2)
            yield i, head, joint, log_p, legal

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
                scores = score(logits)
                if legal is not None:  # Even a score of minus infinity beats illegal.
                    scores = scores.clamp_min(torch.finfo(scores.dtype).min).where(legal, -math.inf)
                values.append(scores.argmax(-1))
        return values


def uniform(heads: Heads, mask: Nested, like: Tensor) -> ActionDistribution:
    """Each head's legal choices are equally likely, for the batch of `like`. A Box is about uniform over its scale."""
    parts: list[Tensor | Gaussian] = []
    for head in heads:
        zeros = torch.zeros(*like.shape, *(heads.mask_shape(head) if head.n else head.shape), device=like.device)
        parts.append(zeros if head.box is None else Gaussian(zeros, zeros + _FLATTEST, range_of(head, like.device)))
    return ActionDistribution(heads, parts, mask)


def mix_uniform(logits: Tensor, legal: Tensor | None, share: float) -> Tensor:
    """Logits with which that `share` of the probability is spread evenly over the legal choices."""
    if legal is None:
        return (logits.softmax(-1) * (1 - share) + share / logits.shape[-1]).log()
    legal = Head.fall_back(legal)
    return (logits.where(legal, -math.inf).softmax(-1) * (1 - share) + share / legal.sum(-1, keepdim=True)).log()


def range_of(head: Head, device: torch.device) -> tuple[Tensor, Tensor]:
    """The centre and half the width, which map [-1, 1] onto a Box; or with an open end, onto a likely part of it."""
    assert head.scale is not None
    return torch.tensor(head.scale.centre, device=device), torch.tensor(head.scale.half, device=device)


def _log_density(normal: Tensor, mean: Tensor, log_std: Tensor, is_squashed: bool) -> Tensor:
    density = -0.5 * ((normal - mean) * (-log_std).exp()).square() - (log_std + _HALF_LOG_2PI)
    if not is_squashed:
        return density
    return density - 2 * (math.log(2) - normal - nn.functional.softplus(-2 * normal))  # log(1 - tanh^2), stably


def _by_kernel(head: Head, logits: Tensor, mask: Tensor | None, chosen: Tensor | None = None) -> Tensor | None:
    return of_choice(logits, mask, chosen) if head.parent is None and is_allowed() else None


def _perturbed(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    """With Gumbel noise added."""
    uniform = torch.rand(logits.shape, generator=generator, device=logits.device)
    return logits - (-uniform.clamp_min_(1e-12).log_()).log_()


def _options(head: Head, logits: Tensor, mask: Tensor | None, chosen: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """A head's logits and legal choices. An agent that is not acting may have none: it gets choice 0."""
    legal = head.row(mask, chosen) if mask is not None else None
    return head.row(logits, chosen), None if legal is None else Head.fall_back(legal)


def _total(term: Tensor, head: Head) -> Tensor:
    return term.sum(tuple(range(-len(head.shape), 0))) if head.shape else term
