"""The range of a Box action: where it is worth exploring, and how to stay inside it in any dtype."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

_HUGE = 2.0**24  # Beyond this, float32 cannot count by ones.
_LEAST_STEPS = 256  # of float32 in a unit, for it to resolve that unit
_TAME = 1e18  # Float32 can square this.
_MOST = torch.finfo(torch.float32).max
_CPU = torch.device("cpu")


class Range:
    """Each entry of a Box, flat. Lengths are float64 and count from `origin`, so no bound costs them any precision.

    An end is open if it is infinite, or unless `literal`, so far away that it must stand for that.
    """

    @np.errstate(all="ignore")
    def __init__(self, box: Box, *, literal: bool = False) -> None:
        self.whole = box.dtype.kind != "f"
        self.low, self.high = _widened(box.low.ravel()), _widened(box.high.ravel())
        if not self.whole:  # Between the largest float and infinity, there is nothing.
            most = np.finfo(box.dtype.name).max
            self.low, self.high = (
                np.where(self.high == -most, self.high, self.low),
                np.where(self.low == most, self.low, self.high),
            )
        self.origin = np.minimum(np.maximum(self.low, 0), self.high)
        """The member that is nearest to 0."""
        self.below, self.above = (_length(end - self.origin) for end in (self.low, self.high))
        self.open_below, self.open_above = (
            np.isinf(length) if literal else _is_open(box, end, length, self.origin)
            for end, length in ((self.low, self.below), (self.high, self.above))
        )
        self.closed, self.fixed = ~(self.open_below | self.open_above), self.low == self.high
        usual = 2.0 if self.whole else np.maximum(1.0, 64.0 * np.abs(np.spacing(self.origin.astype(box.dtype))))
        self.unit = np.where(self.closed, self.above / 2 - self.below / 2 + self.whole / 2, usual)
        """Half the width; or with an open end, the size of a sensible step."""
        inside = np.minimum(np.maximum(self.below + self.unit, 0), self.above - self.unit)
        self.centre = np.where(self.closed, self.above / 2 + self.below / 2, inside)
        """The middle; or with an open end, 0 or else a unit inside the other end."""
        middle = np.abs(self.origin + self.centre).astype(np.float32)
        resolved = (np.spacing(middle) * _LEAST_STEPS <= self.unit) & (self.unit > 1 / _TAME) & (self.unit < _TAME)
        self.suits_float32 = bool(((resolved | self.fixed) & (middle < _TAME)).all())
        exact = self.suits_float32 and (self.low.astype(np.float32) == self.low)[self.fixed].all()
        self.dtype = torch.int64 if self.whole else torch.float32 if exact or box.dtype.itemsize <= 4 else torch.float64
        """Of the tensors that hold its actions."""


class Scale(NamedTuple):
    """How a network's numbers, of about -1 to 1, become an action. Each field has the shape of the Box."""

    centre: np.ndarray
    half: np.ndarray
    bounded: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, box: Box, *, literal: bool) -> "Scale":
        """It spans the likely part of the range. A `literal` one spans any finite width, and else changes nothing."""
        low, high, extent = box.low.astype(np.float32).ravel(), box.high.astype(np.float32).ravel(), Range(box)
        bounded = np.isfinite(low) & np.isfinite(high) & (extent.closed | literal)
        scaled = bounded & (high > low)
        centre = np.where(scaled, high / 2 + low / 2, 0 if literal else extent.origin + extent.centre)
        half = np.where(scaled, high / 2 - low / 2, 1 if literal else np.maximum(extent.unit, 1))
        return cls(*(part.reshape(box.shape) for part in (centre.astype(np.float32), half.astype(np.float32), bounded)))


class Bounds:
    """A `Range` for tensors ``[..., *shape]``. A place is a number of units from the centre."""

    def __init__(self, box: Box, device: torch.device = _CPU, *, literal: bool = False) -> None:
        self.range = extent = Range(box, literal=literal)
        self._shape, self._device, dtype = box.shape, device, extent.dtype
        low, high = _inward(box, extent)
        self._low, self._high = self.tensor(low, dtype), self.tensor(high, dtype)
        uniform = np.unique(low).size == np.unique(high).size == 1
        self._scalars = (low[0].item(), high[0].item()) if uniform else None
        self._real = torch.float64 if extent.whole else dtype
        self._centre = self.tensor(extent.centre if extent.whole else extent.origin + extent.centre, self._real)
        self._unit = self.tensor(extent.unit, self._real)
        if extent.whole:
            self._origin = self.tensor(extent.origin, dtype)
            self._reach = self.tensor(extent.below, self._real), self.tensor(extent.above, self._real)
        self._is_plain = dtype == torch.float32 and extent.suits_float32 and bool(extent.closed.all())

    def tensor(self, entries: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(entries.reshape(self._shape)).to(dtype).to(self._device)

    def clamp(self, value: Tensor) -> Tensor:
        """The nearest member."""
        if value.dtype != self.range.dtype:
            if self.range.whole and value.is_floating_point():
                return self._counted(value.double() - self._origin.double())
            value = value.to(self.range.dtype)
            value = value.clamp(-_MOST, _MOST) if value.dtype == torch.float32 else value  # It may have overflowed.
        # Scalar bounds are several times faster than tensors broadcast along a short axis.
        return value.clamp(*self._scalars) if self._scalars else value.clamp(self._low, self._high)

    def at(self, place: Tensor) -> Tensor:
        """The value there. A whole number is a member, and any other is not clamped."""
        value = self._centre.to(place.device) + self._unit.to(place.device) * place.to(self._real)
        return self._counted(value) if self.range.whole else value

    def place_of(self, value: Tensor) -> Tensor:
        """The inverse of `at`, as float32. It is 0 for an entry of no width."""
        centre, unit = self._centre.to(value.device), self._unit.to(value.device)
        if self.range.whole:
            value = (value.double() if value.is_floating_point() else value.long()) - self._origin.to(value.device)
        return ((value.to(self._real) - centre) / unit).where(unit > 0, 0.0).float()

    @np.errstate(all="ignore")
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of the lowest and highest members, flat. An open end is infinite."""
        extent = self.range
        low = np.where(extent.open_below, -np.inf, (extent.below - extent.centre) / extent.unit)
        high = np.where(extent.open_above, np.inf, (extent.above - extent.centre) / extent.unit)
        return np.where(extent.closed, -1.0, low), np.where(extent.closed, 1.0, high)

    def draw(self, noise: Tensor) -> Tensor:
        """Members, from uniform `noise`. With an open end they are normal, and reflected at the other end."""
        if self._is_plain:
            return self.clamp(torch.lerp(self._low, self._high, noise))
        low, high = map(self.tensor, self.ends())
        normal = torch.special.ndtri(noise.clamp_min(1e-7))
        place = (2 * noise - 1).where(self.tensor(self.range.closed, torch.bool), normal)
        place = place.where(place >= low, 2 * low - place).where(place <= high, 2 * high - place)
        return self.clamp(self.at(place))

    def _counted(self, length: Tensor) -> Tensor:
        below, above = (end.to(length.device) for end in self._reach)
        return self._origin.to(length.device) + length.round().clamp(below, above).long()


def _widened(bound: np.ndarray) -> np.ndarray:
    if bound.dtype.kind == "f":
        return bound.astype(np.float64)
    return (np.minimum(bound, np.uint64(2**63 - 1)) if bound.dtype == np.uint64 else bound).astype(np.int64)


def _length(exact: np.ndarray) -> np.ndarray:
    """As float64, and never longer than it was."""
    length = exact.astype(np.float64)
    return length if exact.dtype.kind == "f" else np.where(np.abs(length) > 2**53, np.nextafter(length, 0), length)


def _is_open(box: Box, end: np.ndarray, length: np.ndarray, origin: np.ndarray) -> np.ndarray:
    far, offset = np.abs(length), np.abs(origin.astype(np.float64))
    is_open: np.ndarray = np.isinf(far) | ((far > _HUGE) & (far > 1000 * offset))
    if box.dtype.kind in "fi" and box.dtype.itemsize > 1:  # Gymnasium itself writes an integer's infinity like this.
        limits: Any = np.finfo(box.dtype) if box.dtype.kind == "f" else np.iinfo(box.dtype)
        is_open |= ((end == limits.min) | (end == limits.max)) & (far > offset)
    return is_open


@np.errstate(all="ignore")
def _inward(box: Box, extent: Range) -> tuple[np.ndarray, np.ndarray]:
    """The bounds in `extent.dtype`, rounded so that all that lies between them is in the Box."""
    if extent.dtype != torch.float32:
        return extent.low, extent.high
    low, high = extent.low.astype(np.float32), extent.high.astype(np.float32)
    low = np.where(np.isfinite(low) & (low < extent.low), np.nextafter(low, np.float32(np.inf)), low)
    high = np.where(np.isfinite(high) & (high > extent.high), np.nextafter(high, np.float32(-np.inf)), high)
    most = np.float32(np.finfo(np.float16).max if box.dtype == np.float16 else np.inf)
    return np.maximum(low, -most), np.minimum(high, most)
