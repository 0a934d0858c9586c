"""covey's step, in place of VMAS's `World.step`."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from covey.adapters.vmas import library
from covey.adapters.vmas.layout import VmasLayout, plan_for, read_layout
from covey.adapters.vmas.mirror_world import MirrorWorld, UnsupportedError, VmasFallbacks, number, outline_of
from covey.util.reachable import names_in, texts_in

_KEPT_MIRRORS = 4  # for a scenario that switches between a few layouts
_STEP_METHODS = ("step", "collides", "update_env_forces", "_apply_", "_get_constraint_", "_integrate_")
_BY_PRODUCTS = {"forces_dict", "torques_dict"}  # VMAS's step leaves these on the world.


class Physics:
    def __init__(self, scenario: Any, fallbacks: VmasFallbacks) -> None:
        self._world = world = scenario.world
        self._fallbacks = fallbacks
        stock = next(base for base in type(world).__mro__ if library.is_stock(base))
        self._methods = [name for name in vars(stock) if name.startswith(_STEP_METHODS) or "_vectorized_" in name]
        self._mirror_for = functools.lru_cache(_KEPT_MIRRORS)(self._new_mirror)
        self._mirrored()  # A fallback is best announced as the env is made.
        for method in library.methods_of(type(scenario)) + library.methods_of(type(world)):
            if read := _BY_PRODUCTS & (names_in(method.__code__) | texts_in(method.__code__)):
                fallbacks.add("physics", f"{method.__name__} reads world.{min(read)}")

    def step(self) -> None:
        world, mirrored = self._world, self._mirrored()
        if mirrored is None:
            world.step()
            return
        mirror, entities = mirrored
        mirror.engine.simulate()
        for body, entity in enumerate(entities):
            if entity.movable:
                entity.state.pos, entity.state.vel = mirror.read("pos", body), mirror.read("vel", body)
            if entity.rotatable:
                entity.state.rot, entity.state.ang_vel = mirror.read("angle", body), mirror.read("spin", body)
        for agent in world.agents if world.dim_c else ():
            world._update_comm_state(agent)

    def _mirrored(self) -> tuple[MirrorWorld, list[Any]] | None:
        """A mirror that holds the world as it is now, with each body's entity; or None if VMAS must take the step."""
        if "physics" in self._fallbacks:
            return None
        world, entities = self._world, self._world.entities
        try:
            if method := library.overridden(world, self._methods):
                raise UnsupportedError(f"its world overrides {method}")
            layout = read_layout(world, entities)
            mirror, order = self._mirror_for(layout)
            entities = [entities[i] for i in order]
            self._write_bodies(mirror, entities)
            self._write_locks(mirror)
        except UnsupportedError as reason:
            self._fallbacks.add("physics", reason)
            return None
        return mirror, entities

    def _new_mirror(self, layout: VmasLayout) -> tuple[MirrorWorld, list[int]]:
        plan, order = plan_for(layout)
        return MirrorWorld(plan, self._world.batch_dim, self._world.device), order

    def _write_bodies(self, mirror: MirrorWorld, entities: Sequence[Any]) -> None:
        agents, gravity = set(self._world.agents), self._world._gravity  # m/s^2
        plain = gravity.shape == (2,) and not gravity.requires_grad
        shared = tuple(gravity.tolist()) if plain else gravity
        for body, entity in enumerate(entities):
            state, driven = entity.state, entity in agents
            mirror.place(body, entity, outline_of(entity), with_angle=True)  # A disc's turns its anchors.
            if entity.movable or entity.rotatable:
                mirror.write("mass", body, _mass_of(entity), entity)
            if entity.movable:
                if driven:  # Hooks can read the applied force afterwards, and VMAS shows them the limited one.
                    state.force = _limited(state.force, entity.max_f, entity.f_range)
                mirror.write("force", body, state.force if driven else 0.0, entity)
                mirror.write("vel", body, state.vel, entity)
                mirror.write("gravity", body, shared if entity.gravity is None else gravity + entity.gravity, entity)
            if entity.rotatable:
                if driven:
                    state.torque = _limited(state.torque, entity.max_t, entity.t_range)
                mirror.write("torque", body, state.torque if driven else 0.0, entity)
                mirror.write("spin", body, state.ang_vel, entity)

    def _write_locks(self, mirror: MirrorWorld) -> None:
        for pin, joint in enumerate(self._world.joints):
            if not joint.rotate:
                if joint.fixed_rotation is None:
                    ends = f"{joint.entity_a.name!r} and {joint.entity_b.name!r}"
                    raise ValueError(f"the joint between {ends} cannot rotate, so it needs a fixed_rotation")
                mirror.write("lock_angle", pin, joint.fixed_rotation, joint.entity_a)


def _mass_of(entity: Any) -> Tensor | float:
    """kg: one number, or ``[env, 1]``."""
    mass = entity.mass if isinstance(entity.mass, Tensor) else number(entity.mass, f"the mass of {entity.name!r}")
    if not (lightest := mass.min().item() if isinstance(mass, Tensor) else mass) > 0:
        raise ValueError(f"the mass of {entity.name!r} must be positive, got {lightest}")
    return mass


def _limited(load: Tensor, length: Any, each_axis: Any) -> Tensor:
    """A force or torque ``[env, axis]``, within those of the limits that are set."""
    if length is not None:
        load = load * (length / load.norm(dim=-1, keepdim=True).clamp_min(1e-30)).clamp_max(1.0)
    return load if each_axis is None else load.clamp(-each_axis, each_axis)
