"""Subtracting an origin from observations that are far from zero, before they are rounded to float32."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from covey.connectors.base import map_leaves
from covey.core import spaces
from covey.core.raw import TOO_FAR
from covey.core.step import Group
from covey.policy.specs import PolicySpec
from covey.util.nested import Nested, label


class Centering(nn.Module):
    """It comes before the connectors, which get observations in `space`: none of them is float64."""

    def __init__(self, space: spaces.Space, origins: Sequence[Sequence[float] | None]) -> None:
        super().__init__()
        self._given, parts = space, list[spaces.Space]()
        leaves = [leaf for _, leaf in spaces.leaves(space)]
        for i, (leaf, origin) in enumerate(zip(leaves, origins or [None] * len(leaves), strict=True)):
            if isinstance(leaf, Box) and origin is not None:
                shift = np.array(origin, np.float64 if leaf.dtype.kind == "f" else np.int64).reshape(leaf.shape)
                self.register_buffer(f"origin_{i}", torch.from_numpy(shift))
                with np.errstate(over="ignore"):
                    low, high = (np.asarray(end - shift.astype(float), np.float32) for end in (leaf.low, leaf.high))
                leaf = Box(low, high, leaf.shape)
            parts.append(leaf)
        self.space = spaces.with_narrow_floats(spaces.rebuild(space, parts))
        self._is_idle = self.space == space and not any(origins)

    def forward(self, obs: Nested) -> Nested:
        return obs if self._is_idle else map_leaves(self._given, obs, self._centered)

    def readings(self) -> list[str]:
        paths = [path for i, (path, _) in enumerate(spaces.leaves(self._given)) if hasattr(self, f"origin_{i}")]
        return [f"Centred: {label('obs', path)} is far from 0, so its first value is subtracted" for path in paths]

    def _centered(self, i: int, part: Tensor) -> Tensor:
        if (origin := getattr(self, f"origin_{i}", None)) is not None:
            return (part - origin).float()  # type: ignore[no-any-return]
        return part.float() if part.is_floating_point() else part


def origins_for(spec: PolicySpec, group: Group) -> Sequence[Sequence[float] | None]:
    """For a new policy. The user's own connectors may go by the env's values, so they get those as they are."""
    if not (own := [each.name for each in spec.connectors if each.code]):
        return group.raw.origins
    for (path, _), origin in zip(spaces.leaves(group.observation_space), group.raw.origins, strict=False):
        if origin and (size := max(map(abs, origin))) >= TOO_FAR:
            raise ValueError(
                f"{label('obs', path)} is about {size:g}, so it loses its detail when it is rounded to float32 for "
                f"{own[0]}. Subtract that in the env, as with gymnasium.wrappers.TransformObservation; or if float32 "
                "is fine enough, give float32 values in a float32 Box"
            )
    return ()
