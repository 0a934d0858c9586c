"""SMAX: JaxMARL's battles after the StarCraft Multi-Agent Challenge, against its scripted enemy."""

from typing import Any

from covey.scenarios.family import Family
from covey.scenarios.smax.battle import Battle
from covey.scenarios.smax.units import HYDRALISK, STALKER, ZEALOT


def _fixed(allies: list[int], enemies: list[int]) -> dict[str, Any]:
    return {"num_allies": len(allies), "num_enemies": len(enemies), "unit_types": (*allies, *enemies)}


def _marines(allies: int, enemies: int) -> dict[str, Any]:
    return {"num_allies": allies, "num_enemies": enemies}


def _drawn(units: int) -> dict[str, Any]:
    return _marines(units, units) | {"smacv2_position_generation": True, "smacv2_unit_type_generation": True}


_2S3Z, _3S5Z = [STALKER] * 2 + [ZEALOT] * 3, [STALKER] * 3 + [ZEALOT] * 5
MAPS: dict[str, dict[str, Any]] = {
    "3m": _marines(3, 3),
    "8m": _marines(8, 8),
    "25m": _marines(25, 25),
    "5m_vs_6m": _marines(5, 6),
    "10m_vs_11m": _marines(10, 11),
    "27m_vs_30m": _marines(27, 30),
    "2s3z": _fixed(_2S3Z, _2S3Z),
    "3s5z": _fixed(_3S5Z, _3S5Z),
    "3s5z_vs_3s6z": _fixed(_3S5Z, [*_3S5Z, ZEALOT]),
    "3s_vs_5z": _fixed([STALKER] * 3, [ZEALOT] * 5),
    "6h_vs_8z": _fixed([HYDRALISK] * 6, [ZEALOT] * 8),
    "smacv2_5_units": _drawn(5),
    "smacv2_10_units": _drawn(10),
    "smacv2_20_units": _drawn(20),
}

FAMILY = Family(
    "JaxMARL's SMAX: a team of units fights a scripted one.",
    tuple(MAPS),
    lambda task: Battle(**MAPS[task]) if task in MAPS else None,
)
