"""What an exported file does around its policy: it reads real scans, and runs the env's safety filter."""

from collections.abc import Mapping
from typing import Any

import torch

from covey.core import safety
from covey.util.nested import Tensors

_RECENT = "recent_motion"


class Onboard:
    def __init__(self, metadata: Mapping[str, Any], group: str) -> None:
        """`metadata` is what a run has kept of its env."""
        self._lidars = metadata.get("lidars", {}).get(group, {})
        self._rule, self._filter = None, metadata.get("safety", {}).get(group)
        if self._filter is not None:
            if (labels := metadata["labels"][group].get("action")) is None:
                raise ValueError(
                    "the file would lack the env's safety filter, since the actions are not the filter's commands. "
                    "That needs continuous actions, and a scenario with no control hook"
                )
            self._rule, self._scale = safety.SafetyRule(**self._filter["rule"]), [each["scale"] for each in labels[:2]]

    def more_inputs(self, batch: tuple[int, ...], known: Tensors) -> Tensors:
        """An example of each that the filter needs, beside those that are `known`."""
        if self._rule is None:
            return {}
        shapes: dict[str, tuple[int, ...]] = {self._filter["scan"]: (self._rule.rays,), self._filter["velocity"]: (2,)}
        shapes |= {_RECENT: (self._rule.remembered, 2)} if self._rule.remembered else {}
        return {name: torch.zeros(*batch, *shape) for name, shape in shapes.items() if name not in known}

    def cleaned(self, inputs: Tensors) -> Tensors:
        lidars = self._lidars.items()
        return inputs | {
            name: safety.cleaned(inputs[name], each["range_min"], each["range_max"]) for name, each in lidars
        }

    def filtered(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The robot stops if any other input is not finite, whatever the network has made of that."""
        if self._rule is None:
            return outputs
        action = outputs["action"]
        scale, axes = action.new_tensor(self._scale), action.ndim - 1
        command = scale * action[..., :2]
        for each in inputs.values():
            if each.is_floating_point():
                command = torch.where(each[..., None].isfinite().flatten(axes).all(-1, keepdim=True), command, 0.0)
        scan, velocity = inputs[self._filter["scan"]], inputs[self._filter["velocity"]][..., :2]
        safe, recent = self._rule(command, scan, velocity, inputs.get(_RECENT, command))
        more = {f"next_{_RECENT}": recent} if self._rule.remembered else {}
        return outputs | {"action": torch.cat([safe / scale, action[..., 2:]], -1)} | more
