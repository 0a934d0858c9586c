"""What a robot's wheels tell it of its own motion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from covey.sim import queries
from covey.sim.bodies import Bodies
from covey.sim.engine import Engine
from covey.sim.variation import Varied, WithRanges, drawn, for_each_entry
from covey.util.options import option


@dataclass(frozen=True, kw_only=True)
class Odometry(WithRanges):
    """The body's own velocity, with errors: ``[env, body, 3]``, in m/s ahead, m/s to the left, and rad/s.

    A `DiffDrive` reads only the first and the last. A figure may be ``(low, high)``, to draw it for each agent and
    episode.
    """

    sees: ClassVar[None] = None

    speed_error: Varied = option(
        0.0, "the share by which speeds read too high, as with wheels of another size", above=-1
    )
    turn_error: Varied = option(0.0, "likewise, of the turn rate", above=-1)
    speed_noise: Varied = option(0.0, "m/s: the deviation of Gaussian noise", least=0)
    turn_noise: Varied = option(0.0, "rad/s: likewise", least=0)
    pose: bool = option(False, "read x, y and angle instead: the sum of those motions since the start, which drifts")

    def _held_shape(self) -> tuple[int, ...] | None:
        """The pose, and the step that it is of."""
        return (4,) if self.pose else None

    def _update(self, me: Bodies, name: str) -> None:
        steps, held = me._engine.steps[:, None, None].float().expand(-1, len(me), 1), me.memory[name]
        ahead, left, turn = (me._engine.plan.settings.dt * self._velocity(me, name)).unbind(-1)
        cos, sin = (held[..., 2] + turn / 2).cos(), (held[..., 2] + turn / 2).sin()
        motion = torch.stack([cos * ahead - sin * left, sin * ahead + cos * left, turn], -1)
        pose = held[..., :3] + motion * (steps > held[..., 3:])
        me.memory[name] = torch.cat([pose.where(steps > 0, torch.cat([me.pos, me.angle[..., None]], -1)), steps], -1)

    def _prepare(self, engine: Engine, team: str, name: str, identify: bool) -> Callable[[], Any]:
        if identify:
            raise ValueError(f"only a Lidar or Neighbors can identify what it finds, and {name!r} is neither")
        me = Bodies(engine, engine.plan.teams[team])
        if self.pose:
            return lambda: me.memory[name][..., :3].clone()
        return lambda: self._velocity(me, name)[..., :: 2 if _is_wheeled(me) else 1].contiguous()

    def _velocity(self, me: Bodies, name: str) -> Tensor:
        (x, y), cos, sin = me.vel.unbind(-1), me.angle.cos(), me.angle.sin()
        parts = []
        for key, true in ("speed", [cos * x + sin * y, cos * y - sin * x]), ("turn", [me.spin]):
            value = torch.stack(true, -1)
            error, noise = (
                for_each_entry(drawn(me._engine, me.name, f"{name} {key} {what}", getattr(self, f"{key}_{what}")))
                for what in ("error", "noise")
            )
            value = (1 + error) * value
            if getattr(self, f"{key}_noise"):
                value = value + noise * queries.noise(me._engine, value, f"{me.name} {name} {key}")
            parts.append(value)
        velocity = torch.cat(parts, -1)
        return velocity * velocity.new_tensor([1, 0, 1]) if _is_wheeled(me) else velocity


def _is_wheeled(me: Bodies) -> bool:
    return me._plan.agent is not None and me._plan.agent.dynamics.drive == "wheels"
