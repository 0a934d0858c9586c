"""Where the units start, ``[env, unit, 2]`` with the allies first, before they are pushed apart."""

import torch
from torch import Tensor

from covey.sim import World

SPREAD = 2.0  # map units each way, around the centre of a group
CORNERS = ((0.0, 0.0), (0.0, 1.0), (1.0, 0.0), (1.0, 1.0))


def face_to_face(world: World, allies: int, enemies: int, size: Tensor) -> Tensor:
    """Each team in the middle of its half of the map, whose width and height are `size`."""
    centres = size.new_tensor([(0.25, 0.5)] * allies + [(0.75, 0.5)] * enemies) * size
    return centres + world.uniform(allies + enemies, 2, low=-SPREAD, high=SPREAD)


def mirrored(world: World, allies: int, enemies: int, size: Tensor) -> Tensor:
    """Allies anywhere in the western half, and each enemy opposite one, for as long as there are any."""
    west = world.uniform(max(allies, enemies), 2) * size * size.new_tensor([0.5, 1.0])
    east = torch.stack([size[0] - west[..., 0], west[..., 1]], -1)
    return torch.cat([west[:, :allies], east[:, :enemies]], 1)


def surrounded(world: World, allies: int, enemies: int, size: Tensor) -> Tensor:
    """One team in the centre, and the other split at random between four spots on the diagonals."""
    units = allies + enemies
    spots = torch.lerp(size.new_tensor(CORNERS) * size, size / 2, world.uniform(4, 1))  # [env, spot, 2]
    around = spots.gather(1, world.integers(units, 1, below=4).expand(-1, -1, 2))
    inside = (world.uniform(1) < 0.5) == (torch.arange(units, device=world.device) < allies)  # [env, unit]
    return torch.where(inside[..., None], size / 2, around) + world.uniform(units, 2, low=-SPREAD, high=SPREAD)


def smacv2(world: World, allies: int, enemies: int, size: Tensor) -> Tensor:
    """Surrounded or mirrored, at even odds."""
    is_surrounded = world.uniform(1, 1) < 0.5
    return surrounded(world, allies, enemies, size).where(is_surrounded, mirrored(world, allies, enemies, size))
