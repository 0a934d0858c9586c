from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from covey.scenarios.cells import centres, draw_cells, view_of
from covey.sim import Blueprint, Canvas, Scenario, World

ROWS, COLUMNS, RUN = 6, 7, 4


@dataclass(kw_only=True)
class ConnectFour(Scenario):
    """Two players take turns to drop a piece into one of 7 columns. Four in a line earn 1, and cost the other 1.

    It is PettingZoo's connect_four_v3. Action: a column that is not full. Observation: ``[row, column, 2]``, top row
    first, with a player's own pieces and then the other's.
    """

    max_steps: ClassVar[int] = ROWS * COLUMNS

    def build(self, world: Blueprint) -> None:
        world.configure(view=view_of(ROWS, COLUMNS), dt=0.5)
        world.add_agents(
            "agents", 2, action_space=Discrete(COLUMNS), observation_space=Box(0, 1, (ROWS, COLUMNS, 2), np.int8)
        )
        world.set_sides(["agents_0"], ["agents_1"])
        world.remember("pieces", (2, ROWS, COLUMNS), dtype=torch.bool)  # of each player
        world.remember("to_move", 2, dtype=torch.bool, initial=[True, False])
        world.remember("won", 2, dtype=torch.bool)

    def reset(self, world: World) -> None:
        """The board is empty, as `build` declared it."""

    def acting(self, world: World) -> Tensor:
        return world.memory["to_move"]

    def action_mask(self, world: World) -> Tensor:
        return world.memory["to_move"][..., None] & _open_columns(world)[:, None]

    def advance(self, world: World, actions: Tensor) -> None:
        pieces, to_move = world.memory["pieces"], world.memory["to_move"]
        taken = pieces.any(1)
        supported = torch.cat([taken[:, 1:], torch.ones_like(taken[:, :1])], 1)
        chosen = to_move[..., None] & (actions[..., None] == torch.arange(COLUMNS, device=world.device))
        pieces |= (supported & ~taken)[:, None] & chosen[:, :, None]
        world.memory["won"] = to_move & _has_run(pieces[:, 0].where(to_move[:, :1, None], pieces[:, 1]))[:, None]
        world.memory["to_move"] = ~to_move

    def observe(self, world: World) -> Tensor:
        pieces = world.memory["pieces"]
        return torch.stack([pieces, pieces.flip(1)], -1).to(torch.int8)

    def reward(self, world: World) -> Tensor:
        won = world.memory["won"].float()
        return won - won.flip(1)

    def terminated(self, world: World) -> Tensor:
        return world.memory["won"].any(1) | ~_open_columns(world).any(1)

    def draw(self, world: World, canvas: Canvas) -> None:
        cells = torch.cartesian_prod(torch.arange(ROWS), torch.arange(COLUMNS))
        draw_cells(canvas, cells, "blue")
        canvas.disc(centres(cells), 0.4, "white")
        for pieces, color in zip(world.memory["pieces"][0], ("red", "yellow"), strict=True):
            canvas.disc(centres(pieces.nonzero()), 0.4, color)


def _open_columns(world: World) -> Tensor:
    """Bool ``[env, column]``."""
    return ~world.memory["pieces"][:, :, 0].any(1)


def _has_run(board: Tensor) -> Tensor:
    """Bool ``[env]``: one player's pieces, bool ``[env, row, column]``, have four in a line."""
    found = []
    for down, right, pieces in ((0, 1, board), (1, 0, board), (1, 1, board), (1, 1, board.flip(2))):
        for _ in range(RUN - 1):  # A piece stays if the next one along the line is there too.
            pieces = pieces[:, down:, right:] & pieces[:, : pieces.shape[1] - down, : pieces.shape[2] - right]
        found.append(pieces.flatten(1).any(1))
    return torch.stack(found, 1).any(1)
