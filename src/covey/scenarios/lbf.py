"""Level-based foraging, with the rules and the task names of lbforaging 2.0."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor

from covey.scenarios.cells import centres, draw_cells, view_of
from covey.scenarios.cooperative import Cooperative
from covey.scenarios.family import Family
from covey.sim import Blueprint, Canvas, World, option

MOVES = torch.tensor([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1], [0, 0]])  # [action, 2], as (row, column)
LOAD = 5

Levels: TypeAlias = int | tuple[int, ...]


@dataclass(kw_only=True)
class LevelBasedForaging(Cooperative):
    """Players collect a food by loading it together, from the cells beside it, if their levels add up to its level.

    Actions: wait, north, south, west, east and load. Observation: row, column and level of each food in sight, of the
    player itself, and of the others in sight. The rules are those of lbforaging 2.0.
    """

    max_steps: ClassVar[int] = 50

    players: int = option(2, "how many", least=1)
    field_size: tuple[int, int] = option((8, 8), "rows and columns", least=3)
    max_num_food: int = option(2, "how many foods, if there is room for them", least=1)
    min_player_level: Levels = option(1, "one number, or one for each player", least=1)
    max_player_level: Levels = option(2, "one number, or one for each player", least=1)
    min_food_level: Levels = option(1, "one number, or one for each food", least=1)
    max_food_level: Levels | None = option(None, "likewise; by default the three lowest players' levels added", least=1)
    force_coop: bool = option(False, "each food has its highest level")
    sight: int | None = option(None, "cells to each side; by default the field's longer side", least=0)
    normalize_reward: bool = option(True, "collecting all the food pays the team 1")
    penalty: float = option(0.0, "taken from each player that fails to load a food")
    grid_observation: bool = option(False, "observe an image: the players' levels, the foods' levels, and free cells")
    observe_agent_levels: bool = option(True, "otherwise an observation has only where the players are")

    @property
    def reach(self) -> int:
        """Cells that a player sees to each side."""
        return max(self.field_size) if self.sight is None else self.sight

    def build(self, world: Blueprint) -> None:
        super().build(world)
        self.check_options()
        world.configure(view=view_of(*self.field_size), dt=0.2)
        world.add_agents("agents", self.players, action_space=spaces.Discrete(6))
        world.remember("at", (self.players, 2), dtype=torch.int32)  # row, column
        world.remember("level", self.players, dtype=torch.int32)
        world.remember("food_at", (self.max_num_food, 2), dtype=torch.int32)  # sorted by row, and then by column
        world.remember("food", self.max_num_food, dtype=torch.int32)  # its level, or 0 if it is gone
        world.remember("spawned", dtype=torch.int32)  # the sum of those levels at the start
        world.remember("earned", self.players)  # in the latest step

    def check_options(self) -> None:
        if self.players > self.field_size[0] * self.field_size[1]:
            raise ValueError(f"{self.players} players do not fit on a field of size {self.field_size}")
        for kind, (low, high) in {"player": self.player_levels(), "food": self.food_levels()}.items():
            if high and any(least > most for least, most in zip(low, high, strict=True)):
                raise ValueError(f"min_{kind}_level must not be above max_{kind}_level, got {low} and {high}")
        weakest = sum(sorted(self.player_levels()[0])[:3])
        if self.max_food_level is None and not self.force_coop and max(self.food_levels()[0]) > weakest:
            raise ValueError(f"without a max_food_level, min_food_level can be at most {weakest}, the weakest team's")

    def player_levels(self) -> tuple[list[int], list[int]]:
        """The lowest and the highest of each."""
        low, high = self.min_player_level, self.max_player_level
        return each("min_player_level", low, self.players), each("max_player_level", high, self.players)

    def food_levels(self) -> tuple[list[int], list[int]]:
        """Likewise. The highest are left out if they follow from the players'."""
        low, high, count = self.min_food_level, self.max_food_level, self.max_num_food
        return each("min_food_level", low, count), [] if high is None else each("max_food_level", high, count)

    def reset(self, world: World) -> None:
        memory, (rows, columns) = world.memory, self.field_size
        cells = torch.arange(rows * columns, dtype=torch.int32, device=world.device)
        free = torch.ones(world.num_envs, rows * columns, dtype=torch.bool, device=world.device)
        draws, players, foods, placed = world.uniform(self.players + self.max_num_food).unbind(1), [], [], []
        for draw in draws[: self.players]:
            players.append(pick(free, draw))
            free = free & (cells != players[-1])
        free = free.unflatten(1, (rows, columns))[:, 1:-1, 1:-1].flatten(1)  # No food lies on the border.
        inner_row, inner_column = cells[: free.shape[1]] // (columns - 2), cells[: free.shape[1]] % (columns - 2)
        for draw in draws[self.players :]:
            placed.append(free.any(-1, keepdim=True))
            foods.append(pick(free, draw))
            apart = (inner_row - foods[-1] // (columns - 2)).abs() + (inner_column - foods[-1] % (columns - 2)).abs()
            free = free & (apart > 2)  # So no player can be beside two foods.
        cell = torch.cat(players, 1)
        memory["at"] = torch.stack([cell // columns, cell % columns], -1)
        memory["level"] = draw_levels(world, *shuffled(world, *self.player_levels()))
        cell, order = torch.cat(foods, 1).sort(stable=True)
        memory["food_at"] = 1 + torch.stack([cell // (columns - 2), cell % (columns - 2)], -1)
        memory["food"] = (self.draw_food_levels(world) * torch.cat(placed, 1)).gather(1, order)
        memory["spawned"] = memory["food"].sum(-1)

    def draw_food_levels(self, world: World) -> Tensor:
        """``[env, food]``"""
        if self.max_food_level is None:
            (low,) = shuffled(world, self.food_levels()[0])
            high = world.memory["level"].sort(stable=True).values[:, :3].sum(-1, keepdim=True).expand_as(low)
        else:
            low, high = shuffled(world, *self.food_levels())
        return high if self.force_coop else draw_levels(world, low, high)

    def advance(self, world: World, actions: Any) -> None:
        memory = world.memory
        at, food, level = memory["at"], memory["food"], memory["level"][..., None]
        target = at + MOVES.to(world.device, torch.int32)[actions]
        on_food = ((steps_between(target, memory["food_at"]) == 0) & (food[:, None] > 0)).any(-1)
        target = target.where((self.is_inside(target) & ~on_food)[..., None], at)
        # All who want one cell stay. That is settled once, so a player can step onto one who had to stay.
        memory["at"] = target.where((steps_between(target, target) == 0).sum(-1, keepdim=True) == 1, at)

        beside = (steps_between(memory["at"], memory["food_at"]) == 1) & (food[:, None] > 0)  # [env, player, food]
        loads = beside & (actions == LOAD)[..., None]
        strength = (loads * level).sum(1)  # [env, food]
        collected = strength >= food
        worth = (food * collected).float()
        if self.normalize_reward:
            worth = worth / (strength * memory["spawned"][:, None]).clamp_min(1)
        failed = (loads & ~collected[:, None]).any(-1)
        memory["earned"] = (loads * level * worth[:, None]).sum(-1) - self.penalty * failed
        memory["food"] = food * ~collected

    def is_inside(self, cells: Tensor) -> Tensor:
        """Bool ``[...]``, for `cells` ``[..., 2]``."""
        return ((cells >= 0) & (cells < torch.tensor(self.field_size, dtype=torch.int32, device=cells.device))).all(-1)

    def reward(self, world: World) -> Tensor:
        return world.memory["earned"]

    def terminated(self, world: World) -> Tensor:
        return (world.memory["food"] == 0).all(-1)

    success = terminated

    def observe(self, world: World) -> Tensor:
        if self.grid_observation:
            return self.image(world)
        memory, sight = world.memory, self.reach
        at, food_at, food = memory["at"], memory["food_at"][:, None], memory["food"][:, None]
        corner = (at - sight).clamp_min(0)[:, :, None]  # [env, player, 1, 2]: the first cell of the field in sight
        sees_food = ((food_at - at[:, :, None]).abs() <= sight).all(-1) & (food > 0)
        everyone = range(self.players)
        order = torch.tensor([[me, *(k for k in everyone if k != me)] for me in everyone], device=world.device)
        others = at[:, order] - corner
        # Players are seen in a full square from that corner, which near the top or the left reaches beyond `sight`.
        sees_player = ((others >= 0) & (others <= 2 * sight)).all(-1)
        players = listed(others, memory["level"][:, order], sees_player)
        return world.join(listed(food_at - corner, food, sees_food), players[..., : 2 + self.observe_agent_levels])

    def image(self, world: World) -> Tensor:
        """``[env, player, 3, row, column]``: the square around each player."""
        memory, side = world.memory, 2 * self.reach + 1
        at, corner = memory["at"], memory["at"] - self.reach

        def layer(cells: Tensor, values: Tensor) -> Tensor:
            place = (cells[:, None] - corner[:, :, None]).long()  # [env, player, item, 2]
            shown = values[:, None].float() * ((place >= 0) & (place < side)).all(-1)
            row, column = place.clamp(0, side - 1).unbind(-1)
            empty = torch.zeros(world.num_envs, self.players, side * side, device=world.device)
            return torch.unflatten(empty.scatter_add(2, row * side + column, shown), 2, (side, side))

        numbers, span = torch.arange(self.players, device=world.device), torch.arange(side, device=world.device)
        hidden = ((steps_between(at, at) == 0) & (numbers[:, None] < numbers)).any(-1)  # by a later player on its cell
        players = layer(at, ~hidden * (memory["level"] if self.observe_agent_levels else 1))
        foods = layer(memory["food_at"], memory["food"])
        rows, columns = (
            (corner[..., axis, None] + span >= 0) & (corner[..., axis, None] + span < size)
            for axis, size in enumerate(self.field_size)
        )
        free = rows[..., None] & columns[:, :, None] & (players + foods == 0)
        return torch.stack([players, foods, free.float()], 2)

    def draw(self, world: World, canvas: Canvas) -> None:
        memory = {key: value[0] for key, value in world.memory.items()}
        left = memory["food"] > 0
        draw_cells(canvas, torch.ones(self.field_size).nonzero(), (0.93, 0.93, 0.95), 0.95)
        draw_cells(canvas, memory["food_at"][left], "yellow", 0.7)
        canvas.disc(centres(memory["at"]), 0.4, torch.arange(self.players) % 6)
        canvas.text(centres(memory["food_at"][left]), memory["food"][left].tolist())
        canvas.text(centres(memory["at"]), memory["level"].tolist(), "white")


def each(name: str, levels: Levels, count: int) -> list[int]:
    if isinstance(levels, int):
        return [levels] * count
    if len(levels) != count:
        raise ValueError(f"{name} must be one number or {count}, got {levels}")
    return list(levels)


def shuffled(world: World, *lists: list[int]) -> list[Tensor]:
    """Each as ``[env, item]``, in one order that is drawn for each env."""
    order = world.permutation(len(lists[0]))
    return [torch.tensor(values, device=world.device)[order] for values in lists]


def draw_levels(world: World, low: Tensor, high: Tensor) -> Tensor:
    """``[env, item]``: uniform from `low` to `high`, with both included."""
    return (low + (world.uniform(low.shape[1]) * (high - low + 1)).long()).minimum(high)


def pick(free: Tensor, draw: Tensor) -> Tensor:
    """``[env, 1]``: the place of a true entry of `free` ``[env, cell]``, chosen by a uniform `draw` ``[env]``."""
    so_far = free.cumsum(-1, dtype=torch.int32)
    count = so_far[:, -1:]
    return (so_far <= (draw[:, None] * count).int().minimum(count - 1)).sum(-1, keepdim=True, dtype=torch.int32)


def steps_between(a: Tensor, b: Tensor) -> Tensor:
    """``[env, a, b]``: rows plus columns, between cells ``[env, a, 2]`` and ``[env, b, 2]``."""
    return (a[:, :, None] - b[:, None]).abs().sum(-1, dtype=torch.int32)


def listed(cells: Tensor, levels: Tensor, seen: Tensor) -> Tensor:
    """``[env, player, slot, 3]``: cell and level of each item that is `seen`, in order; and then -1, -1, 0."""
    slots = torch.arange(1, seen.shape[-1] + 1, dtype=torch.int32, device=seen.device)
    fills = (seen.cumsum(-1, dtype=torch.int32) * seen)[:, :, None] == slots[:, None]  # [env, player, slot, item]
    row, column, level = ((fills * x[:, :, None]).sum(-1, dtype=torch.int32) for x in (*(cells + 1).unbind(-1), levels))
    return torch.stack([row - 1, column - 1, level], -1)


_NAME = re.compile(
    r"(?P<grid>grid-)?(?:(?P<sight>\d+)s-)?(?P<rows>\d+)x(?P<columns>\d+)-(?P<players>\d+)p-(?P<foods>\d+)f"
    r"(?P<coop>-coop)?(?P<ind>-ind)?(?P<pen>-pen)?"
)


def find(task: str) -> LevelBasedForaging | None:
    """The task of a name such as ``8x8-2p-2f-coop``, ``2s-10x10-3p-3f`` or ``grid-3s-15x15-4p-5f``."""
    if not (name := _NAME.fullmatch(task)):
        return None
    return LevelBasedForaging(
        players=int(name["players"]),
        field_size=(int(name["rows"]), int(name["columns"])),
        max_num_food=int(name["foods"]),
        max_food_level=1 if name["ind"] else None,
        force_coop=bool(name["coop"]),
        sight=int(name["sight"]) if name["sight"] else None,
        penalty=0.1 if name["pen"] else 0.0,
        grid_observation=bool(name["grid"]),
    )


FAMILY = Family(
    "Level-based foraging: players join forces to collect food.",
    (
        "8x8-2p-2f-coop",
        "2s-8x8-2p-2f-coop",
        "10x10-3p-3f",
        "2s-10x10-3p-3f",
        "15x15-3p-5f",
        "15x15-4p-3f",
        "15x15-4p-5f",
    ),
    find,
)
