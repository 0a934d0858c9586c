"""covey's lidar and distances, in place of VMAS's."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covey.adapters.vmas import library
from covey.adapters.vmas.mirror_world import SHAPES, MirrorWorld, UnsupportedError, VmasFallbacks, number, outline_of
from covey.sim import queries
from covey.sim.blueprint import Blueprint
from covey.sim.kernels import lidar
from covey.sim.kernels.launch import struct
from covey.sim.plan import Plan

_KEPT_MIRRORS = 32
_DISTANCE_METHODS = ("get_distance", "get_distance_from_point", "is_overlapping")
_BOXES = ("box", "hollow")
_JUST_BELOW_ZERO = -1e-30  # m. Between a box and a disc, VMAS gives -1 for any overlap.


def replace_lidar(world: Any, fallbacks: VmasFallbacks) -> None:
    sensors = [each for agent in world.agents for each in agent.sensors if "Lidar" in library.lineage(each.__class__)]
    if method := library.overridden(world, [name for name in dir(world) if name.lstrip("_").startswith("cast_ray")]):
        fallbacks.add("lidar", f"its world overrides {method}")
    elif odd := next((sensor for sensor in sensors if library.overridden(sensor, ["measure"])), None):
        fallbacks.add("lidar", f"{type(odd).__name__} overrides measure")
    else:
        query = _RayQuery(world, fallbacks)
        world.cast_ray, world.cast_rays = query.cast_ray, query.cast_rays
        for sensor in sensors:
            sensor.measure = functools.partial(query.measure, sensor)


def replace_distances(world: Any) -> None:
    """The answers stay VMAS's, so nothing is announced where they are left to it."""
    if not library.overridden(world, _DISTANCE_METHODS):
        query = _DistanceQuery(world)
        world.get_distance, world.is_overlapping = query.get_distance, query.is_overlapping


class _Query:
    """Keeps a mirror for each recent kind of question."""

    def __init__(self, world: Any) -> None:
        self._world = world
        self._kept: dict[tuple[Any, ...], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}  # A scenario may copy its world, and launches cannot be copied.

    def _prepared(self, make: Callable[..., Any], *key: Any) -> Any:
        if key not in self._kept:
            if len(self._kept) == _KEPT_MIRRORS:
                del self._kept[next(iter(self._kept))]
            with torch.inference_mode(False):
                self._kept[key] = make(*key)
        return self._kept[key]

    def _mirror(self, teams: dict[str, tuple[str, int]]) -> MirrorWorld:
        """`teams` has each one's kind of shape, and its number of bodies."""
        blueprint = Blueprint(plan := Plan())
        for name, (kind, count) in teams.items():
            blueprint.add_bodies(name, count, SHAPES[kind])
        return MirrorWorld(plan, self._world.batch_dim, self._world.device)


class _RayQuery(_Query):
    """The signatures are VMAS's. Angles are in radians, and readings in metres."""

    def __init__(self, world: Any, fallbacks: VmasFallbacks) -> None:
        super().__init__(world)
        self._fallbacks = fallbacks

    def measure(self, sensor: Any, vectorized: bool = True) -> Any:
        fan, agent = sensor._angles, sensor.agent  # [env, ray]
        if (self._world.cast_ray, self._world.cast_rays) != (self.cast_ray, self.cast_rays):
            self._fallbacks.add("lidar", "a hook has replaced its world's cast_ray or cast_rays")
        readings = None
        if not fan.requires_grad and torch.equal(fan, fan[:1].expand_as(fan)):
            readings = self._cast(agent, agent.state.rot, fan[0], sensor._max_range, sensor.entity_filter)
        if readings is None:
            return type(sensor).measure(sensor, vectorized)
        sensor._last_measurement = readings
        return readings

    def cast_rays(self, entity: Any, angles: Tensor, max_range: Any, entity_filter: Any = lambda _: False) -> Any:
        readings = self._cast(entity, angles, angles.new_zeros(1), max_range, entity_filter)
        if readings is None:
            return type(self._world).cast_rays(self._world, entity, angles, max_range, entity_filter)
        return readings

    def cast_ray(self, entity: Any, angles: Tensor, max_range: Any, entity_filter: Any = lambda _: False) -> Any:
        readings = self._cast(entity, angles[:, None], angles.new_zeros(1), max_range, entity_filter)
        if readings is None:
            return type(self._world).cast_ray(self._world, entity, angles, max_range, entity_filter)
        return readings[:, 0]

    def _cast(self, carrier: Any, headings: Tensor, fan: Tensor, reach: Any, sees: Any) -> Tensor | None:
        """``[env, heading * ray]``: the `fan` ``[ray]`` about each of `headings` ``[env, heading]``; or None."""
        if "lidar" in self._fallbacks:
            return None
        try:
            seen = [(outline_of(each), each) for each in self._world.entities if each is not carrier and sees(each)]
            seen.sort(key=lambda item: item[0])
            kinds = tuple(kind for (kind, _), _ in seen)
            mirror, directions, scan = self._prepared(self._scanner, kinds, len(fan), number(reach, "a lidar's range"))
            for body, (outline, entity) in enumerate(seen):
                mirror.place(body, entity, outline)
            mirror.write("pos", len(seen), carrier.state.pos, carrier)
            directions.copy_(torch.stack([fan.cos(), fan.sin()]))
            readings = []
            for heading in headings.split(1, 1):
                mirror.write("angle", len(seen), heading, carrier)
                readings.append(scan())
        except UnsupportedError as reason:
            self._fallbacks.add("lidar", reason)
            return None
        return readings[0] if len(readings) == 1 else torch.cat(readings, 1)

    def _scanner(
        self, kinds: tuple[str, ...], rays: int, reach: float
    ) -> tuple[MirrorWorld, Tensor, Callable[[], Tensor]]:
        seen = {kind: (kind, len(list(run))) for kind, run in itertools.groupby(kinds)}
        mirror = self._mirror(seen | {"carrier": ("disc", 1)})
        engine, directions = mirror.engine, torch.zeros(2, rays, device=mirror.engine.device)
        beams = struct(lidar.Beams, {"directions": directions, "reach": reach, "offset": 0.0, "proximity": False})
        mounts, no_hits = engine.allocator((1, 2))().zero_(), engine.allocator((0,), torch.int32)()
        fixed = engine.model.team("carrier"), engine.model.teams(seen), beams, mounts, no_hits
        return mirror, directions, engine.query(lidar.scan, (rays,), *fixed)


class _DistanceQuery(_Query):
    """The signatures are VMAS's, and so are the answers, even where `World.clearance` would mend them."""

    def get_distance(self, entity_a: Any, entity_b: Any, env_index: int | None = None) -> Any:
        distance = self._distance(entity_a, entity_b)
        if distance is None:
            return type(self._world).get_distance(self._world, entity_a, entity_b, env_index)
        return distance if env_index is None else distance[env_index]

    def is_overlapping(self, entity_a: Any, entity_b: Any, env_index: int | None = None) -> Any:
        distance = self._distance(entity_a, entity_b)
        if distance is None:
            return type(self._world).is_overlapping(self._world, entity_a, entity_b, env_index)
        return (distance if env_index is None else distance[env_index]) < 0

    def _distance(self, a: Any, b: Any) -> Tensor | None:
        """``[env]`` m; or None to leave it to VMAS, which is as quick for two discs."""
        try:
            of_a, of_b = outline_of(a), outline_of(b)
            kinds = of_a[0], of_b[0]
            if kinds == ("disc", "disc"):
                return None
            mirror, measure = self._prepared(self._clearance, *kinds)
            mirror.place(0, a, of_a)
            mirror.place(1, b, of_b)
        except UnsupportedError:
            return None
        distance: Tensor = measure().view(-1)
        if "disc" in kinds and "line" not in kinds:
            return torch.threshold_(distance, _JUST_BELOW_ZERO, -1.0)
        return distance

    def _clearance(self, a: str, b: str) -> tuple[MirrorWorld, Callable[[], Tensor]]:
        # To VMAS, any box is solid when it meets a disc, and only an outline otherwise.
        box = "box" if "disc" in (a, b) else "hollow"
        mirror = self._mirror({name: (box if kind in _BOXES else kind, 1) for name, kind in (("a", a), ("b", b))})
        return mirror, queries.clearance(mirror.engine, "a", "b", False)
