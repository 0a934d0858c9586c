"""The safety filter's arithmetic, in plain torch. A simulated robot and an exported policy both run this.

Each sector of a scan bounds how far the robot may travel towards it. A command passes if the motion that is already
under way, that command for one step, and then full braking keep within half of every such gap. Otherwise the nearest
command that does is taken; or if none does, the robot brakes, as the last command that passed had allowed for.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_SECTOR = math.radians(5)
_SHARE = 0.5  # of a gap. Another robot may take the other half.
_OVERRUN = 0.25  # of the margin. A robot at rest whose odometry shows a little motion must still be free to turn.
_PROJECTIONS = 5
_INSIDE = 1e-5  # m/s by which a projection overshoots, so that rounding cannot leave it outside


def cleaned(scan: Tensor, range_min: float, range_max: float) -> Tensor:
    """From ROS's readings to the simulator's: +inf becomes the full range, and all that is unknown becomes 0."""
    return torch.where((scan > 0) & (scan >= range_min), scan.clamp_max(range_max), 0.0)


def sector_minima(scan: Tensor, sectors: int) -> Tensor:
    """``[..., sector]``: the nearest reading among each one's rays; or 0, unless most of them are known.

    If the rays cannot be shared out evenly, neighbouring sectors have one in common.
    """
    size = -(-(count := scan.shape[-1]) // sectors)
    firsts = torch.arange(sectors, device=scan.device) * count // sectors
    rays = scan[..., firsts[:, None] + torch.arange(size, device=scan.device)]
    is_known = rays > 0
    return torch.where(is_known.float().sum(-1) > size / 2, torch.where(is_known, rays, math.inf).amin(-1), 0.0)


@dataclass(frozen=True, kw_only=True)
class SafetyRule:
    """One robot's figures, at their worst. They are plain data, so that a run can keep them."""

    wheeled: bool
    """Whether a command is a speed and a turn rate. Otherwise it is a velocity along x and y."""
    low: tuple[float, float]
    high: tuple[float, float]
    """The bounds of a command, in m/s and rad/s."""
    radius: float  # m
    margin: float  # m
    dt: float  # s
    braking_time: float
    """s from top speed to rest."""
    turn_acceleration: float | None  # rad/s^2
    delay: int
    """Steps before a command takes effect."""
    age: int
    """Steps since a scan was taken."""
    rays: int
    angle_min: float  # rad
    angle_increment: float  # rad
    range_min: float  # m
    range_max: float  # m
    offset_x: tuple[float, float]
    offset_y: tuple[float, float]
    """m: the least and the most from the robot's centre to its lidar."""

    @property
    def remembered(self) -> int:
        return self.delay + self.age

    def __call__(
        self, command: Tensor, scan: Tensor, velocity: Tensor, recent: Tensor, heading: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The safe command ``[..., 2]``, and the next `recent`.

        Args:
            command: ``[..., 2]``
            scan: ``[..., ray]`` m, as ROS or the simulator gives it.
            velocity: ``[..., 2]``, measured, in the terms of a command.
            recent: ``[..., remembered, 2]``: the last `delay` commands, and then the last `age` velocities.
            heading: ``[...]`` rad from a holonomic robot's x axis to the scan's, if they differ.
        """
        is_sound = (command.isfinite() & velocity.isfinite()).all(-1, keepdim=True)
        low, high = command.new_tensor(self.low), command.new_tensor(self.high)
        command = torch.where(is_sound, command, 0.0).maximum(low).minimum(high)
        velocity = torch.where(velocity.isfinite(), velocity, 0.0)
        motions = torch.cat([velocity[..., None, :], recent], -2) if self.remembered else velocity[..., None, :]
        angles, room = self._room(scan)
        if self.wheeled:
            safe, is_feasible = self._on_wheels(command, motions, angles, room)
        else:
            turned = angles if heading is None else angles + heading[..., None]
            safe, is_feasible = self._holonomic(command, motions, turned, room)
        safe = torch.where(is_feasible & is_sound, safe, 0.0)
        if self.remembered:
            commands = torch.cat([safe[..., None, :], recent], -2)[..., : self.delay, :]
            speeds = torch.cat([velocity[..., None, :], recent[..., self.delay :, :]], -2)[..., : self.age, :]
            recent = torch.cat([commands, speeds], -2)
        return safe, recent

    def _room(self, scan: Tensor) -> tuple[Tensor, Tensor]:
        """rad ``[sector]``, all the way round; and the metres ``[..., sector]`` that the robot may go towards each."""
        spacing = abs(self.angle_increment)
        count = max(round(math.tau / spacing), self.rays)
        scan = cleaned(scan, self.range_min, self.range_max)
        scan = torch.nn.functional.pad(scan, (0, count - self.rays)) if count > self.rays else scan
        # Of three rays, one may be dropped.
        sectors = -(-count // max(round(_SECTOR / spacing), 3 if 3 * spacing < 2 * _SECTOR else 1))
        size = -(-count // sectors)
        angles = [
            self.angle_min + self.angle_increment * (k * count // sectors + (size - 1) / 2) for k in range(sectors)
        ]
        behind = [
            min(x * math.cos(angle) for x in self.offset_x) + min(y * math.sin(angle) for y in self.offset_y)
            for angle in angles
        ]
        # A corner between two known rays is a little nearer than they say, and may lie in the next sector.
        nearest = (1 - spacing * size / 2) * sector_minima(scan, sectors)
        gaps = (nearest + scan.new_tensor([x - self.radius - self.margin for x in behind])).clamp_min(0)
        parallax = math.asin(
            math.hypot(*(max(map(abs, each)) for each in (self.offset_x, self.offset_y))) / self.radius
        )
        wide, each = 1 + math.ceil(parallax * sectors / math.tau), torch.arange(sectors, device=scan.device)
        beside = gaps[..., (each[:, None] + torch.arange(-wide, wide + 1, device=scan.device)) % sectors]
        return scan.new_tensor(angles), _SHARE * beside.amin(-1)

    def _speeds_allowed(self, speeds: Tensor, room: Tensor, lag: float) -> tuple[Tensor, Tensor]:
        """m/s towards each sector, given the `speeds` under way; and whether those leave room to stop, ``[..., 1]``.

        Changing speed and then braking adds at most `lag` seconds of travel at the higher speed.
        """
        left = room - self.remembered * self.dt * speeds
        spare = left - lag * speeds
        allowed = (spare / self.dt).minimum(left / (self.dt + lag)).clamp_min(0)
        return allowed, spare.amin(-1, keepdim=True) >= -_OVERRUN * self.margin

    def _on_wheels(self, command: Tensor, motions: Tensor, angles: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
        """Its heading stays within an arc until it is at rest. Turning on the spot is safe, so only speed is cut."""
        (speed, turn), span = command.split(1, -1), (self.remembered + 1) * self.dt + self.braking_time
        forward, left = motions.amax(-2).clamp_min(0).split(1, -1)
        backward, right = (-motions).amax(-2).clamp_min(0).split(1, -1)
        left, right = left.maximum(turn), right.maximum(-turn)
        if self.turn_acceleration is not None:
            now, gain = motions[..., 0, 1:], self.turn_acceleration * span
            left, right = left.minimum((gain + now).clamp_min(0)), right.minimum((gain - now).clamp_min(0))
        off = angles - span * (left - right) / 2
        off, half = (off - math.tau * (off / math.tau).round()).abs(), span * (left + right) / 2
        ahead, astern = ((each - half).clamp_min(0).cos().clamp_min(0) for each in (off, math.pi - off))
        allowed, is_feasible = self._speeds_allowed(forward * ahead + backward * astern, room, self.braking_time / 2)
        towards = speed.abs() * torch.where(speed > 0, ahead, astern)
        return torch.cat([speed * _share_allowed(towards, allowed), turn], -1), is_feasible

    def _holonomic(self, command: Tensor, motions: Tensor, angles: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
        """Each sector, and each bound of a command, allows a half-plane of velocities."""
        normals = torch.stack([angles.cos(), angles.sin()], -1).expand(*room.shape, 2)
        speeds = (normals[..., None, :] * motions[..., None, :, :]).sum(-1).amax(-1).clamp_min(0)
        allowed, is_feasible = self._speeds_allowed(speeds, room, 1.5 * self.braking_time)
        axes, bounds = command.new_tensor([(1, 0), (0, 1), (-1, 0), (0, -1)]), [*self.high, *(-x for x in self.low)]
        normals = torch.cat([normals, axes.expand(*room.shape[:-1], 4, 2)], -2)
        allowed = torch.cat([allowed, command.new_tensor(bounds).expand(*room.shape[:-1], 4)], -1)
        command = _projected(command, normals, allowed)
        return command * _share_allowed((normals * command[..., None, :]).sum(-1), allowed), is_feasible


def _projected(wanted: Tensor, normals: Tensor, allowed: Tensor) -> Tensor:
    """The nearest point ``[..., 2]`` within the half-planes ``[..., plane]``; or within those that matter most.

    The plane that is overstepped most joins those that count. The nearest point then lies on its edge.
    """
    point, counted = wanted, list[tuple[Tensor, Tensor]]()
    for _ in range(_PROJECTIONS):
        excess, worst = ((normals * point[..., None, :]).sum(-1) - allowed).max(-1, keepdim=True)
        normal = normals.gather(-2, worst[..., None].expand(*worst.shape, 2))[..., 0, :]
        limit, along = allowed.gather(-1, worst) - _INSIDE, torch.cat([-normal[..., 1:], normal[..., :1]], -1)
        nearest = wanted - ((normal * wanted).sum(-1, keepdim=True) - limit) * normal
        for other, its_limit in counted:
            slope, over = (other * along).sum(-1, keepdim=True), (other * nearest).sum(-1, keepdim=True) - its_limit
            crosses = slope.abs() > 1e-3
            nearest = nearest - torch.where(crosses, over.clamp_min(0), 0.0) / torch.where(crosses, slope, 1.0) * along
        point = torch.where(excess > 0, nearest, point)
        counted.append((normal, limit))
    return point


def _share_allowed(wanted: Tensor, allowed: Tensor) -> Tensor:
    """``[..., 1]``: the most by which all that is `wanted` can be multiplied, up to 1."""
    return torch.where(wanted > allowed, allowed / wanted.clamp_min(1e-9), 1.0).amin(-1, keepdim=True)
