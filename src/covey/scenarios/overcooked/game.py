"""Overcooked's rules, observations and picture."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from covey.scenarios.cells import centres, draw_cells, view_of
from covey.scenarios.cooperative import Cooperative
from covey.scenarios.overcooked.layouts import COUNTER, FLOOR, HATCH, ONION_PILE, PLATE_PILE, POT, read_layout
from covey.sim import Blueprint, Canvas, World, option

UP, DOWN, RIGHT, LEFT, STAY, INTERACT = range(6)
ONION, PLATE, SOUP = range(6, 9)  # in a cook's hands, or as the kind of a counter on which one lies
NOTHING = COUNTER  # in a cook's hands, so that taking and putting down are both a swap
EMPTY, FULL, READY = 23, 20, 0  # A pot counts down: by 1 for each onion until it is full, and then for each step.
SOUP_REWARD = 20.0
ONION_BONUS, PLATE_BONUS, SOUP_BONUS = 3.0, 3.0, 5.0  # the shaped reward
URGENT = 40  # steps


@dataclass(kw_only=True)
class Overcooked(Cooperative):
    """Two cooks put three onions in a pot, wait 20 steps, and take the soup on a plate to a hatch. Each soup pays 20.

    Actions: up, down, right, left, stay, interact. Observation: JaxMARL's 26 planes, ``[row, column, plane]``.
    """

    max_steps: ClassVar[int] = 400

    layout: str = option("cramped_room", "a classic kitchen's name, or your own as text, with a line for each row")
    random_reset: bool = option(False, "start with the cooks anywhere, holding anything, and the pots at any stage")
    shaping: float = option(0.0, "the weight of the shaped reward, which team_return never counts", least=0)

    def __post_init__(self) -> None:
        read_layout(self.layout)

    def build(self, world: Blueprint) -> None:
        super().build(world)
        rows, columns, kinds, starts = read_layout(self.layout)
        world.configure(view=view_of(rows, columns), dt=0.15)
        world.add_agents("agents", 2, action_space=Discrete(6))
        world.remember("kinds", len(kinds), dtype=torch.int32, initial=kinds)
        world.remember("pots", len(kinds), dtype=torch.int32, initial=EMPTY)  # A cell with no pot stays EMPTY.
        world.remember("cell", 2, dtype=torch.int64, initial=starts)
        world.remember("facing", 2, dtype=torch.int64)
        world.remember("held", 2, dtype=torch.int32, initial=NOTHING)
        world.remember("served")  # soups, in the latest step
        world.remember("bonus", 2)  # the shaped reward of the latest step

    def reset(self, world: World) -> None:
        memory = world.memory
        memory["facing"] = world.integers(2, below=4)
        if self.random_reset:
            kinds, cells = memory["kinds"], memory["kinds"].shape[1]
            memory["cell"] = (world.uniform(cells) + 2 * (kinds != FLOOR)).argsort(stable=True)[:, :2]
            memory["pots"] = world.integers(cells, below=EMPTY + 1).where(kinds == POT, EMPTY)
            thing = ONION + world.integers(2, below=4)
            memory["held"] = thing.where(thing <= SOUP, NOTHING)

    def advance(self, world: World, actions: Tensor) -> None:
        memory, columns = world.memory, read_layout(self.layout).columns
        cell, moves = memory["cell"], actions < STAY
        memory["facing"] = actions.where(moves, memory["facing"])
        ahead = cell + torch.tensor([-columns, columns, 1, -1], device=world.device)[memory["facing"]]
        goal = ahead.where(moves & (memory["kinds"].gather(1, ahead) == FLOOR), cell)
        blocked = (goal == goal.flip(1)) | (goal == cell.flip(1)).all(1, keepdim=True)  # They meet, or would swap.
        memory["cell"] = cell.where(blocked, goal)
        memory["served"] = 0
        for cook in range(2):  # The second finds the kitchen as the first has left it.
            self._interact(world, cook, ahead[:, cook, None], actions[:, cook] == INTERACT)
        pots = memory["pots"]
        memory["pots"] = pots.where((pots > FULL) | (pots == READY), pots - 1)

    def _interact(self, world: World, cook: int, ahead: Tensor, interacts: Tensor) -> None:
        """`ahead` ``[env, 1]`` is the cell that this cook faces, and `interacts` is bool ``[env]``."""
        memory = world.memory
        kinds, pots, held = memory["kinds"], memory["pots"], memory["held"]
        kind, pot, hand = kinds.gather(1, ahead)[:, 0], pots.gather(1, ahead)[:, 0], held[:, cook]
        used, free = kind.where(interacts, FLOOR), hand == NOTHING
        adds = (used == POT) & (hand == ONION) & (pot > FULL)
        ladles = (used == POT) & (hand == PLATE) & (pot == READY)
        serves = (used == HATCH) & (hand == SOUP)
        swaps = (used == COUNTER) | (free & (used >= ONION))
        takes_onion, takes_plate = free & (used == ONION_PILE), free & (used == PLATE_PILE)
        needs_plate = ((held == PLATE).sum(1) < (pots != EMPTY).sum(1)) & ~(kinds == PLATE).any(1)
        memory["bonus"][:, cook] = ONION_BONUS * adds + SOUP_BONUS * ladles + PLATE_BONUS * (takes_plate & needs_plate)
        memory["served"] += serves
        kinds.scatter_(1, ahead, hand.where(swaps, kind)[:, None])
        pots.scatter_(1, ahead, (pot - adds.int()).masked_fill(ladles, EMPTY)[:, None])
        hand = kind.where(swaps, hand).masked_fill(adds | serves, NOTHING).masked_fill(ladles, SOUP)
        held[:, cook] = hand.masked_fill(takes_onion, ONION).masked_fill(takes_plate, PLATE)

    def observe(self, world: World) -> Tensor:
        memory, layout = world.memory, read_layout(self.layout)
        kinds, pots = memory["kinds"], memory["pots"]  # [env, cell]
        here = memory["cell"][..., None] == torch.arange(kinds.shape[1], device=world.device)  # [env, cook, cell]
        for cook in range(2):  # What a cook holds shows in its cell.
            kinds = memory["held"][:, cook, None].where(here[:, cook] & (memory["held"][:, cook, None] >= ONION), kinds)
        started, soup, tomato = pots < FULL, kinds == SOUP, torch.zeros_like(kinds)
        urgent = (world.max_steps - world.steps < URGENT)[:, None].expand_as(kinds)
        kitchen = [kinds == POT, kinds == COUNTER, kinds == ONION_PILE, tomato, kinds == PLATE_PILE, kinds == HATCH]
        kitchen += [(EMPTY - pots) * ~started, tomato, 3 * (started | soup), tomato, pots * started]
        kitchen += [(pots == READY) | soup, kinds == PLATE, kinds == ONION, tomato, urgent]
        faces = [here & (memory["facing"][..., None] == way) for way in range(4)]
        cooks = [here, here.flip(1), *faces, *(plane.flip(1) for plane in faces)]
        planes = [*cooks, *(plane[:, None].expand_as(here) for plane in kitchen)]
        return torch.unflatten(torch.stack([plane.float() for plane in planes], -1), 2, (layout.rows, layout.columns))

    def reward(self, world: World) -> dict[str, Tensor | tuple[float, Tensor]]:
        return {"soups": self.team_reward(world), "shaping": (self.shaping, world.memory["bonus"])}

    def team_reward(self, world: World) -> Tensor:
        return SOUP_REWARD * world.memory["served"]

    def draw(self, world: World, canvas: Canvas) -> None:
        kinds, pots, cell, facing, held = (world.memory[key][0] for key in ("kinds", "pots", "cell", "facing", "held"))
        layout = read_layout(self.layout)
        cells = torch.cartesian_prod(torch.arange(layout.rows), torch.arange(layout.columns))
        at = centres(cells)
        draw_cells(canvas, cells[kinds != FLOOR], "grey")
        draw_cells(canvas, cells[kinds == HATCH], "green", size=0.8)
        draw_cells(canvas, cells[kinds == POT], "black", size=0.8)
        heap = torch.tensor([[-0.18, -0.14], [0.18, -0.14], [0.0, 0.17]])  # m from a cell's centre
        canvas.disc(at[kinds == ONION_PILE][:, None] + heap, 0.16, "yellow")
        canvas.disc(at[kinds == PLATE_PILE][:, None] + heap, 0.16, "white")
        inside = (EMPTY - pots[:, None] > torch.arange(3)) & (pots[:, None] >= FULL)  # [cell, onion]
        canvas.disc((at[:, None] + heap)[inside], 0.13, "yellow")
        canvas.disc(at[pots < FULL], 0.32, "red")
        for pot in ((pots < FULL) & (pots > READY)).nonzero()[:, 0]:
            canvas.text(at[pot], int(pots[pot]), "white")
        hands = at[cell] + 0.28 * torch.tensor([[0, 1], [0, -1], [1, 0], [-1, 0]])[facing]
        canvas.disc(at[cell], 0.33, torch.arange(2))
        canvas.disc(hands, 0.1, "black")
        things, places = torch.cat([kinds, held]), torch.cat([at, hands])
        canvas.disc(places[things >= ONION], 0.22, "black")
        canvas.disc(places[things == ONION], 0.2, "yellow")
        canvas.disc(places[things >= PLATE], 0.2, "white")
        canvas.disc(places[things == SOUP], 0.14, "red")
