"""A kitchen on a grid, whose observation has the size of Overcooked's: 5 x 9 cells of 26 channels."""

import torch
from gymnasium.spaces import Discrete

import covey

ROWS, COLUMNS, CHANNELS = 5, 9, 26
MOVES = torch.tensor([[0, 0], [0, 1], [0, -1], [1, 0], [-1, 0]])
CELLS = torch.cartesian_prod(torch.arange(ROWS), torch.arange(COLUMNS)).view(ROWS, COLUMNS, 2)


class Kitchen(covey.Scenario):
    """Each of two cooks earns 1 for fetching an onion, and 1 for bringing it to the pot. Both lie anywhere."""

    def build(self, world):
        world.add_agents("cooks", 2, covey.Disc(), movable=False, collide=False, action_space=Discrete(len(MOVES)))
        world.remember("cells", (4, 2), dtype=torch.int64)  # of the cooks, the onions and the pot
        world.remember("carries", 2, dtype=torch.bool)
        world.remember("arrived", 2, dtype=torch.bool)

    def reset(self, world):
        world.memory["cells"] = torch.stack([world.integers(4, below=ROWS), world.integers(4, below=COLUMNS)], -1)

    def advance(self, world, actions):
        cooks, things = world.memory["cells"].split(2, 1)
        cooks = (cooks + MOVES[actions]).clamp(CELLS[0, 0], CELLS[-1, -1])
        wanted = torch.where(world.memory["carries"][..., None], things[:, 1:], things[:, :1])
        world.memory["arrived"] = (cooks == wanted).all(-1)
        world.memory["carries"] = world.memory["carries"] ^ world.memory["arrived"]
        world.memory["cells"] = torch.cat([cooks, things], 1)

    def observe(self, world):
        planes = (world.memory["cells"][:, None, None] == CELLS[:, :, None]).all(-1)  # [env, row, column, 4]
        views = torch.stack([planes, planes[..., [1, 0, 2, 3]]], 1)
        carries = world.memory["carries"][:, :, None, None, None].expand(-1, -1, ROWS, COLUMNS, 1)
        return torch.nn.functional.pad(torch.cat([views, carries], -1).float(), (0, CHANNELS - 5))

    def reward(self, world):
        return world.memory["arrived"].float()
