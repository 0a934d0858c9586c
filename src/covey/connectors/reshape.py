"""Connectors that change the form of an observation."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from covey.connectors.base import Connector, Flow, map_leaves
from covey.core import spaces
from covey.core.spaces import Space
from covey.util import options
from covey.util.nested import Path, label
from covey.util.tracing import finds


class OneHot(Connector):
    """Turns every Discrete and MultiDiscrete part, or just the part `key`, into floats that are 0 or 1.

    With `depths`, that part is an integer Box with one depth for each channel on its last axis: MiniGrid's
    ``[7, 7, 3]`` image, with ``depths=(11, 6, 3)``, becomes ``[7, 7, 20]``. The output is declared as
    MultiBinary, so it is never normalised.
    """

    def __init__(self, key: str | Sequence[str | int] | None = None, *, depths: Sequence[int] | None = None) -> None:
        super().__init__()
        self._path: Path = () if key is None else (key,) if isinstance(key, str | int) else tuple(key)
        self._depths: tuple[int, ...] | None = options.read("depths", depths, tuple[int, ...] | None, least=1)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        self._space = space
        self._leaves = list(spaces.leaves(space))
        wanted = Discrete | MultiDiscrete if self._depths is None else Box
        self._chosen = {
            i
            for i, (path, leaf) in enumerate(self._leaves)
            if path[: len(self._path)] == self._path and isinstance(leaf, wanted)
        }
        if not self._chosen:
            kind = "Discrete or MultiDiscrete (for a Box, give depths)" if self._depths is None else "Box"
            raise ValueError(f"OneHot finds no {kind} at {label('obs', self._path)}, in {space}")
        return spaces.rebuild(
            space, [self._output(*both) if i in self._chosen else both[1] for i, both in enumerate(self._leaves)]
        )

    def to_policy(self, flow: Flow) -> None:
        flow.obs = map_leaves(
            self._space, flow.obs, lambda i, part: self._encode(i, part) if i in self._chosen else part
        )

    def _output(self, path: Path, leaf: spaces.Leaf) -> Space:
        if self._depths is None:
            return MultiBinary(spaces.feature_count(leaf))
        if not leaf.shape or leaf.shape[-1] != len(self._depths):
            raise ValueError(f"OneHot has {len(self._depths)} depths, but {label('obs', path)} has shape {leaf.shape}")
        return MultiBinary([*leaf.shape[:-1], sum(self._depths)])

    def _encode(self, i: int, part: Tensor) -> Tensor:
        path, leaf = self._leaves[i]
        if self._depths is None:
            return spaces.features(leaf, part)
        index = part.long()
        bad = (index < 0) | (index >= torch.tensor(self._depths, device=part.device))
        if finds(bad):
            raise ValueError(
                f"{label('obs', path)} holds {index[bad][0].item()}, beyond OneHot's depths {self._depths}"
            )
        return spaces.one_hot(index, np.array(self._depths))


class Flatten(Connector):
    """Joins the whole observation into one vector. Choices become one-hot."""

    def observation_space(self, space: Space, action_space: Space) -> Space:
        self._space = space
        return spaces.flat_space(space)

    def to_policy(self, flow: Flow) -> None:
        flow.obs = spaces.features(self._space, flow.obs)
