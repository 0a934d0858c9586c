"""How another library's observation differs from covey's: it may hold the mask, text, and parts of varying length."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from covey.core.padding import Padding, padded
from covey.util.nested import Path

TOO_FAR = 2**22
"""From here on, float32 is coarser than 0.25. A value that cannot be centred before it is rounded is refused."""


@dataclass(frozen=True, kw_only=True)
class RawForm:
    """Adapters apply it to every observation. A policy keeps it, to take observations as their env gives them."""

    mask_key: str | None = None
    mask_is_used: bool = True
    """False if the mask under `mask_key` is stripped, but another source was chosen."""
    inner_key: str | None = None
    """The observation proper, if that is all that is left beside the mask."""
    dropped: tuple[Path, ...] = ()
    """Within the observation proper."""
    inverted: bool = False
    """The env's masks are true where an action is illegal."""
    paddings: tuple[Padding, ...] = ()
    """Within the observation proper."""
    origins: tuple[list[float] | None, ...] = field(default=(), compare=False)
    """For each leaf that is far from zero, a value near it. A new policy takes them over, so they are not saved."""

    def to_json(self) -> dict[str, Any]:
        data = {name: value for name, value in vars(self).items() if name not in ("paddings", "origins")}
        return data | ({"paddings": [each.to_json() for each in self.paddings]} if self.paddings else {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RawForm":
        dropped, paddings = map(tuple, data["dropped"]), map(Padding.from_json, data.get("paddings", ()))
        return cls(**{**data, "dropped": tuple(dropped), "paddings": tuple(paddings)})

    def strip(self, obs: Any) -> Any:
        """The observation proper. One that is already stripped passes unchanged."""
        if isinstance(obs, Mapping):
            if self.inner_key is not None and self.inner_key in obs:
                obs = obs[self.inner_key]
            elif self.mask_key is not None:
                obs = {key: part for key, part in obs.items() if key != self.mask_key}
        obs = padded(obs, self.paddings)
        return self._drop(obs, ()) if self.dropped else obs

    def mask_in(self, obs: Any) -> Any:
        return obs.get(self.mask_key) if self.mask_is_used and isinstance(obs, Mapping) else None

    def _drop(self, value: Any, path: Path) -> Any:
        if not any(dropped[: len(path)] == path for dropped in self.dropped):
            return value
        if isinstance(value, Mapping):
            return {k: self._drop(v, (*path, k)) for k, v in value.items() if (*path, k) not in self.dropped}
        if isinstance(value, tuple | list):
            return tuple(self._drop(v, (*path, i)) for i, v in enumerate(value) if (*path, i) not in self.dropped)
        return value
