"""What the world model predicts from its state, besides rewards and endings: the observation and the mask."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from covey.algos.dreamer.agent import squashed
from covey.algos.dreamer.rssm import ModelState, Size, StateMLP
from covey.core import heads, spaces
from covey.core.images import ImageLayout, layout_of
from covey.nn.action_layers import Tables
from covey.nn.encoders import pixel_scale
from covey.util.nested import Nested

_SEED_SIDE, _SEED_CHANNELS = 8, 32  # An image grows from a map no larger than this, doubling at each layer.


class Decoder(nn.Module):
    """Numbers and pixels have a squared error, and choices and bits a cross-entropy."""

    def __init__(self, space: spaces.Space, size: Size) -> None:
        super().__init__()
        self._space, self._leaves = space, [leaf for _, leaf in spaces.leaves(space)]
        images = {i: ConvDecoder(layout) for i, leaf in enumerate(self._leaves) if (layout := layout_of(leaf))}
        self.images = nn.ModuleDict({str(i): image for i, image in images.items()})
        self._sizes = [
            images[i].inputs if i in images else spaces.feature_count(leaf) for i, leaf in enumerate(self._leaves)
        ]
        self.head = StateMLP(size, sum(self._sizes))

    def loss(self, state: ModelState, obs: Nested) -> Tensor:
        """``[batch]``, summed over all of the observation."""
        terms = []
        parts = zip(
            self._leaves, self.head(state).split(self._sizes, -1), spaces.split(self._space, obs, "obs"), strict=True
        )
        for i, (leaf, guess, part) in enumerate(parts):
            truth = spaces.features(leaf, squashed(leaf, part))
            if str(i) in self.images:
                guess, truth = self.images[str(i)](guess).flatten(1), truth * pixel_scale(leaf)
            if isinstance(leaf, MultiBinary):
                terms.append(nn.functional.binary_cross_entropy_with_logits(guess, truth, reduction="none"))
            elif isinstance(leaf, Discrete | MultiDiscrete):
                sizes = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec).tolist()
                terms.append(-truth * torch.cat([each.log_softmax(-1) for each in guess.split(sizes, -1)], -1))
            else:
                terms.append((guess - truth).square())
        return torch.stack([term.sum(-1) for term in terms]).sum(0)


class ConvDecoder(nn.Module):
    """From ``[batch, inputs]`` to an image, by transposed convolutions."""

    def __init__(self, layout: ImageLayout) -> None:
        super().__init__()
        self._layout, self._sides = layout, layout.sides
        doublings = max(1, math.ceil(math.log2(max(self._sides) / _SEED_SIDE)))
        self._seed = (_SEED_CHANNELS, *(math.ceil(side / 2**doublings) for side in self._sides))
        self.inputs = math.prod(self._seed)
        self.layers, width = nn.Sequential(), _SEED_CHANNELS
        for outputs in [*[_SEED_CHANNELS // 2] * (doublings - 1), layout.channels]:
            self.layers.extend([nn.SiLU(), nn.ConvTranspose2d(width, outputs, 4, stride=2, padding=1)])
            width = outputs

    def forward(self, seed: Tensor) -> Tensor:
        image: Tensor = self.layers(seed.unflatten(1, self._seed))[..., : self._sides[0], : self._sides[1]]
        return self._layout.from_planes(image)


class MaskHead(nn.Module):
    """A Bernoulli variable for each choice of each head that is `masked`.

    The model has never seen an illegal action, so an actor that could imagine one would exploit whatever it invents.
    """

    def __init__(self, actions: heads.Heads, masked: Sequence[bool], size: Size) -> None:
        super().__init__()
        self._actions, self._masked = actions, masked
        self._tables = Tables(actions)
        self.head = StateMLP(size, self._tables.size)

    def loss(self, state: ModelState, mask: Nested) -> Tensor:
        """``[batch]``"""
        logits = self.head(state)
        truth = self._pack(self._actions.masks(mask), logits)
        return nn.functional.binary_cross_entropy_with_logits(logits, truth, reduction="none").sum(-1)

    def errors(self, state: ModelState, mask: Nested, weight: Tensor) -> dict[str, Tensor]:
        """The shares of illegal choices that are taken for legal, and the reverse."""
        logits = self.head(state)
        truth, guess = (self._pack(each, logits) for each in (self._actions.masks(mask), self._legal(logits)))
        return {
            "false_legal": (weight @ (guess * (1 - truth)).sum(-1)) / (weight @ (1 - truth).sum(-1)).clamp_min(1e-9),
            "false_illegal": (weight @ (truth * (1 - guess)).sum(-1)) / (weight @ truth.sum(-1)).clamp_min(1e-9),
        }

    def forward(self, state: ModelState) -> Nested:
        """A mask. Where it would be empty, the likeliest choice is legal."""
        return self._actions.join_masks(self._legal(self.head(state)))

    def _legal(self, logits: Tensor) -> list[Tensor | None]:
        tables = iter(self._tables(logits))
        each = [next(tables) if head.n else None for head in self._actions]
        return [
            table >= table.amax(-1, keepdim=True).clamp_max(0) if masked and table is not None else None
            for table, masked in zip(each, self._masked, strict=True)
        ]

    def _pack(self, masks: list[Tensor | None], like: Tensor) -> Tensor:
        usable = [None if mask is None else heads.Head.fall_back(mask) for mask in masks]
        return self._tables.pack(usable, like.shape[:-1]).float()
