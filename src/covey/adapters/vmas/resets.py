"""Restarting some envs of a VMAS world, and leaving the others as they were."""

from typing import Any

import torch
from torch import Tensor

from covey.adapters.vmas.library import overridden


def restart(scenario: Any, where: Tensor) -> None:
    """Start new episodes in the envs `where` (bool ``[env]``).

    A scenario's state can be any Python object, so only its own hook can reset one env. When all restart, the
    hook runs once for the batch: that is far quicker, and some scenarios draw shared things only then.
    """
    world = scenario.world
    if where.all():
        scenario.env_reset_world_at(None)
        return
    # Moving a body lays its rods anew in every env, and not only in its own.
    parts = [(rod.state, name) for rod in world.landmarks if rod.is_joint for name in ("pos", "rot")]
    parts += [(joint, "fixed_rotation") for joint in world.joints if isinstance(joint.fixed_rotation, Tensor)]
    before = [getattr(owner, name).clone() for owner, name in parts]
    indices = where.nonzero().flatten()
    if _can_clear_together(scenario):
        world.reset(indices)
        for index in indices.tolist():
            scenario.reset_world_at(index)
    else:
        for index in indices.tolist():
            scenario.env_reset_world_at(index)
    for (owner, name), old in zip(parts, before, strict=True):
        setattr(owner, name, torch.where(where[:, None], getattr(owner, name), old))


def _can_clear_together(scenario: Any) -> bool:
    """VMAS's own code for zeroing bodies takes many indices at once. Anyone else's may expect one."""
    world = scenario.world
    steps = [(scenario, "env_reset_world_at"), (world, "reset")]
    steps += [(part, "_reset") for entity in world.entities for part in (entity, entity.state)]
    steps += [(agent.dynamics, "reset") for agent in world.agents]
    return not any(overridden(owner, [method]) for owner, method in steps)
