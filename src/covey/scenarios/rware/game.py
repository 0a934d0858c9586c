"""The warehouse's options and rules, and what its robots see."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from covey.scenarios.cells import centres, draw_cells, view_of
from covey.scenarios.cooperative import Cooperative
from covey.scenarios.rware.floor import Floor, read_floor, standard_layout
from covey.scenarios.rware.traffic import who_moves
from covey.sim import Blueprint, Canvas, World, option

NOOP, FORWARD, LEFT, RIGHT, TOGGLE_LOAD = range(5)
AHEAD = torch.tensor([[-1, 0], [1, 0], [0, -1], [0, 1]])  # [facing, 2]: up, down, left and right, as (row, column)
TURNED = torch.tensor([[0, 0, 2, 3, 0], [1, 1, 3, 2, 1], [2, 2, 1, 0, 2], [3, 3, 0, 1, 3]])  # [facing, action]

ImageLayer: TypeAlias = Literal["shelves", "requests", "agents", "agent_direction", "agent_load", "goals", "accessible"]


class Surroundings(NamedTuple):
    """What is on the cells that the robots sense. All are ``[env, robot, cell]``."""

    row: Tensor
    column: Tensor
    inside: Tensor
    occupied: Tensor
    robot: Tensor
    """Which one stands there, if it is `occupied`."""
    facing: Tensor
    """0 where there is no robot."""
    loaded: Tensor
    has_shelf: Tensor
    requested: Tensor


@dataclass(kw_only=True)
class RobotWarehouse(Cooperative):
    """Robots carry requested shelves to a goal, and must put each back on an empty place before they take another.

    Actions: wait, forward, turn left, turn right, and lift or put down. Observation: column, row, whether loaded,
    facing (4) and whether on a highway; then for each cell in range: a robot, its facing (4) and message, a shelf, and
    whether that is requested. The rules are those of rware 2.0.
    """

    max_steps: ClassVar[int] = 500

    shelf_rows: int = option(1, "how many rows of blocks of shelves", least=1)
    shelf_columns: int = option(3, "how many columns of blocks; an odd number", least=1)
    column_height: int = option(8, "cells along a block, which is two wide", least=1)
    layout: str | None = option(None, "in place of those three, lines of x (shelf), . (highway) and g (goal)")
    n_agents: int = option(2, "how many robots", least=1)
    request_queue_size: int = option(2, "how many shelves are requested at a time", least=0)
    reward_type: Literal["individual", "global", "two_stage"] = option(
        "individual", "a delivery pays 1 to its robot; or 1 to each; or 0.5, and 0.5 when the shelf is put down"
    )
    max_inactivity_steps: int | None = option(None, "so many steps without a delivery end the episode", least=1)
    msg_bits: int = option(0, "how many bits a robot shows to those that sense it", least=0)
    sensor_range: int = option(1, "cells to each side", least=0)
    observation_type: Literal["flattened", "dict", "image", "image_dict"] = option("flattened", "an observation's form")
    image_observation_layers: tuple[ImageLayer, ...] = option(
        ("shelves", "requests", "agents", "goals", "accessible"), "an image's channels"
    )
    image_observation_directional: bool = option(True, "an image turns with its robot, so that ahead is up")
    normalised_coordinates: bool = option(False, "a robot's column and row run from 0 to 1")

    @property
    def floor(self) -> Floor:
        if self.layout is not None:
            return read_floor(self.layout)
        return read_floor(standard_layout(self.shelf_rows, self.shelf_columns, self.column_height))

    def build(self, world: Blueprint) -> None:
        super().build(world)
        floor, robots = self.floor, self.n_agents
        if robots > floor.rows * floor.columns:
            raise ValueError(f"{robots} robots do not fit on {floor.rows} x {floor.columns} cells")
        if self.request_queue_size >= floor.shelf_count:
            raise ValueError(
                f"request_queue_size must be less than the {floor.shelf_count} shelves, got {self.request_queue_size}"
            )
        if not self.image_observation_layers:
            raise ValueError("image_observation_layers needs at least one layer")
        actions = spaces.MultiDiscrete([5] + [2] * self.msg_bits) if self.msg_bits else spaces.Discrete(5)
        world.configure(view=view_of(floor.rows, floor.columns), dt=0.1)
        world.add_agents("agents", robots, action_space=actions)
        world.remember("at", (robots, 2), dtype=torch.int64)  # row, column
        world.remember("facing", robots, dtype=torch.int64)
        # These three hold the numbers of shelves, or 0 for none.
        world.remember("standing", floor.shelves.numel(), dtype=torch.int32, initial=floor.shelves.flatten())
        world.remember("load", robots, dtype=torch.int32)
        world.remember("requests", max(self.request_queue_size, 1), dtype=torch.int32)
        world.remember("has_delivered", robots, dtype=torch.bool)  # the shelf that it carries
        world.remember("idle", dtype=torch.int32)  # steps since the last delivery
        world.remember("earned", robots)  # in the latest step
        if self.msg_bits:
            world.remember("message", (robots, self.msg_bits))

    def reset(self, world: World) -> None:
        floor, memory = self.floor, world.memory
        cell = world.permutation(floor.rows * floor.columns)[:, : self.n_agents]
        memory["at"] = torch.stack([cell // floor.columns, cell % floor.columns], -1)
        memory["facing"] = world.integers(self.n_agents, below=4)
        if self.request_queue_size:
            memory["requests"] = 1 + world.permutation(floor.shelf_count)[:, : self.request_queue_size]

    def advance(self, world: World, actions: Any) -> None:
        memory = world.memory
        if self.msg_bits:
            actions, memory["message"] = actions[..., 0], actions[..., 1:]
        self.drive(world, actions == FORWARD)
        memory["facing"] = TURNED.to(world.device)[memory["facing"], actions]
        returned = self.toggle_loads(world, actions == TOGGLE_LOAD) & memory["has_delivered"]
        delivered = self.deliver(world)
        memory["has_delivered"] = (memory["has_delivered"] & ~returned) | delivered
        memory["idle"] = (memory["idle"] + 1) * ~delivered.any(-1)
        if self.reward_type == "two_stage":
            memory["earned"] = 0.5 * (delivered | returned)
        else:
            memory["earned"] = delivered.sum(-1, keepdim=True) if self.reward_type == "global" else delivered

    def drive(self, world: World, forward: Tensor) -> None:
        """Move the robots that go `forward` and can. A loaded one cannot pass under a standing shelf."""
        memory, at = world.memory, world.memory["at"]
        ahead = at + AHEAD.to(world.device)[memory["facing"]]
        cell, next_cell = self.number(*at.unbind(-1)), self.number(*ahead.unbind(-1))
        blocked = (memory["load"] > 0) & (memory["standing"].gather(1, next_cell) > 0)
        moves = who_moves(cell, next_cell.where(forward & ~blocked, cell), self.precedence(world))
        memory["at"] = ahead.where(moves[..., None], at)

    def precedence(self, world: World) -> Tensor:
        """``[robot]``: of two equally long queues for a cell, the one whose last robot has the lower number moves."""
        return self.n_agents - torch.arange(self.n_agents, device=world.device)

    def toggle_loads(self, world: World, toggles: Tensor) -> Tensor:
        """Lift shelves, and put them down, but not on a highway. Bool ``[env, robot]``: it put one down."""
        memory, cell = world.memory, self.number(*world.memory["at"].unbind(-1))
        load, standing = memory["load"], memory["standing"].gather(1, cell)
        swaps = toggles & ~self.on_highway(world)
        puts_down = swaps & (load > 0)
        memory["standing"].scatter_(1, cell, load.where(swaps, standing))
        memory["load"] = standing.where(swaps, load)
        return puts_down

    def deliver(self, world: World) -> Tensor:
        """Replace the request for each shelf that is on a goal. Bool ``[env, robot]``: it delivered one."""
        memory, delivered = world.memory, torch.zeros_like(world.memory["has_delivered"])
        if not self.request_queue_size:
            return delivered
        draws, places = self.draw_requests(world), torch.arange(self.request_queue_size, device=world.device)
        for goal, (row, column) in enumerate(self.floor.goals):
            requests, on_goal = memory["requests"], (memory["at"][..., 0] == row) & (memory["at"][..., 1] == column)
            met = requests == (memory["load"] * on_goal).sum(-1, keepdim=True)  # [env, request]
            drawn = 1 + draws[:, goal, None]
            skipped = (requests.sort(stable=True).values - places <= drawn).sum(-1, keepdim=True)
            delivered = delivered | (on_goal & met.any(-1, keepdim=True))
            memory["requests"] = torch.where(met, drawn + skipped, requests)
        return delivered

    def draw_requests(self, world: World) -> Tensor:
        """``[env, goal]``: which of the shelves that are not requested, counted from 0, follows a delivery there."""
        return world.integers(len(self.floor.goals), below=self.floor.shelf_count - self.request_queue_size)

    def reward(self, world: World) -> Tensor:
        return world.memory["earned"]

    def terminated(self, world: World) -> Tensor | None:
        return None if self.max_inactivity_steps is None else world.memory["idle"] >= self.max_inactivity_steps

    def observe(self, world: World) -> Any:
        memory, floor = world.memory, self.floor
        facing = functional.one_hot(memory["facing"], 4).float()
        loaded, on_highway = (memory["load"] > 0).float()[..., None], self.on_highway(world).float()[..., None]
        if self.observation_type == "image":
            return self.image(world)
        if self.observation_type == "image_dict":
            return {"features": world.join(facing, on_highway, loaded), "image": self.image(world)}
        location = memory["at"].flip(-1).float()
        if self.normalised_coordinates:
            location = location / torch.tensor([max(floor.columns - 1, 1), max(floor.rows - 1, 1)], device=world.device)
        own = {"location": location, "carrying_shelf": loaded, "direction": facing, "on_highway": on_highway}
        sensed = self.sensor_readings(world)
        if self.observation_type == "flattened":
            return world.join(*own.values(), torch.cat([*sensed.values()], -1))
        cells = range((2 * self.sensor_range + 1) ** 2)
        return {"self": own, "sensors": tuple({key: part[:, :, k] for key, part in sensed.items()} for k in cells)}

    def sensor_readings(self, world: World) -> dict[str, Tensor]:
        """Each is ``[env, robot, cell, feature]``."""
        near = self.surroundings(world, turned=False)
        parts = {"has_agent": near.occupied[..., None], "direction": functional.one_hot(near.facing, 4)}
        if self.msg_bits:
            speaker = near.robot.flatten(1)[..., None].expand(-1, -1, self.msg_bits)
            heard = world.memory["message"].gather(1, speaker).unflatten(1, near.robot.shape[1:])
            parts["local_message"] = heard * near.occupied[..., None]
        parts |= {"has_shelf": near.has_shelf[..., None], "shelf_requested": near.requested[..., None]}
        return {key: part.float() for key, part in parts.items()}

    def image(self, world: World) -> Tensor:
        """``[env, robot, layer, row, column]``"""
        near, side = self.surroundings(world, turned=self.image_observation_directional), 2 * self.sensor_range + 1
        goals = torch.tensor(self.floor.goals, device=world.device)
        layers = {
            "shelves": near.has_shelf,
            "requests": near.requested,
            "agents": near.occupied,
            "agent_direction": near.facing + near.occupied,
            "agent_load": near.loaded,
            "goals": ((near.row[..., None] == goals[:, 0]) & (near.column[..., None] == goals[:, 1])).any(-1),
            "accessible": near.inside & ~near.occupied,
        }
        chosen = [layers[name].float() for name in self.image_observation_layers]
        return torch.unflatten(torch.stack(chosen, 2), 3, (side, side))

    def surroundings(self, world: World, *, turned: bool) -> Surroundings:
        """The square around each robot, row by row. If it is `turned`, its first row is the one furthest ahead."""
        memory, floor, side = world.memory, self.floor, 2 * self.sensor_range + 1
        square = torch.arange(side * side, device=world.device)
        down, right = square // side - self.sensor_range, square % side - self.sensor_range
        if turned:
            along_rows, along_columns = AHEAD.to(world.device)[memory["facing"]].split(1, -1)
            down, right = right * along_columns - down * along_rows, -right * along_rows - down * along_columns
        row, column = memory["at"][..., :1] + down, memory["at"][..., 1:] + right
        inside = (row >= 0) & (row < floor.rows) & (column >= 0) & (column < floor.columns)
        cell = self.number(row, column).flatten(1)
        robots = torch.arange(1, self.n_agents + 1, dtype=torch.int32, device=world.device).expand(world.num_envs, -1)
        grid = torch.zeros_like(memory["standing"]).scatter(1, self.number(*memory["at"].unbind(-1)), robots)
        found, standing = (x.gather(1, cell).view_as(row) * inside for x in (grid, memory["standing"]))
        occupied, robot = found > 0, (found - 1).clamp_min(0).long()
        facing, load = (memory[key].gather(1, robot.flatten(1)).view_as(row) * occupied for key in ("facing", "load"))
        shelf = standing + load
        by_number = torch.zeros(world.num_envs, 1 + floor.shelf_count, dtype=torch.bool, device=world.device)
        by_number = by_number.scatter(1, memory["requests"].long(), True)
        requested = (shelf > 0) & by_number.gather(1, shelf.flatten(1)).view_as(row)
        return Surroundings(row, column, inside, occupied, robot, facing, load > 0, shelf > 0, requested)

    def number(self, row: Tensor, column: Tensor) -> Tensor:
        """Of a cell, counted row by row; or if it lies beyond the floor, of the nearest one."""
        floor = self.floor
        return row.clamp(0, floor.rows - 1) * floor.columns + column.clamp(0, floor.columns - 1)

    def on_highway(self, world: World) -> Tensor:
        """Bool ``[env, robot]``"""
        return self.floor.shelves.to(world.device)[world.memory["at"].unbind(-1)] == 0

    def draw(self, world: World, canvas: Canvas) -> None:
        floor, memory = self.floor, {key: value[0] for key, value in world.memory.items()}
        at, robots = memory["at"], torch.arange(self.n_agents)
        shelves = memory["standing"].view_as(floor.shelves).index_put(at.unbind(-1), memory["load"], accumulate=True)
        requested = (shelves > 0) & torch.isin(shelves, memory["requests"])
        draw_cells(canvas, (floor.shelves == 0).nonzero(), (0.95, 0.95, 0.96))
        draw_cells(canvas, (floor.shelves > 0).nonzero(), (0.88, 0.88, 0.9))
        draw_cells(canvas, torch.tensor(floor.goals), "black")
        draw_cells(canvas, ((shelves > 0) & ~requested).nonzero(), "grey", 0.86)
        draw_cells(canvas, requested.nonzero(), "yellow", 0.86)
        canvas.disc(centres(at[memory["load"] > 0]), 0.4, "black")
        canvas.disc(centres(at), 0.32, robots % 6)
        canvas.line(centres(at), centres(at + 0.32 * AHEAD[memory["facing"]]), "white", width=3)
