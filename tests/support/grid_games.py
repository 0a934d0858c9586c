"""Grid and card games, written as a user would: with indexing, scatter, sorting and windows."""

from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch.nn import functional

import covey

MOVES = torch.tensor([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1], [0, 0]])  # The last action uses what is there.


def add_players(world, count, actions):
    world.add_agents("agents", count, covey.Disc(), collide=False, action_space=spaces.Discrete(actions))


@dataclass
class Foraging(covey.Scenario):
    """Agents eat the food that they step on. Each sees a window around itself, and where the nearest food lies."""

    size: int = 16
    agents: int = 4
    foods: int = 12
    sight: int = 3
    max_steps = 50

    def build(self, world):
        add_players(world, self.agents, 5)
        world.remember("at", (self.agents, 2), dtype=torch.int64)
        world.remember("food", (self.size, self.size))
        world.remember("sites", (self.foods, 2), dtype=torch.int64)
        world.remember("eaten", self.agents)

    def reset(self, world):
        cells = world.permutation(self.size**2)[:, : self.agents + self.foods]
        places = torch.stack([cells // self.size, cells % self.size], -1)
        world.memory["at"], world.memory["sites"] = places[:, : self.agents], places[:, self.agents :]
        levels = 1.0 + world.integers(self.foods, below=3)
        world.memory["food"].flatten(1).scatter_(1, cells[:, self.agents :], levels)

    def advance(self, world, actions):
        at, food = world.memory["at"], world.memory["food"]
        at.copy_((at + MOVES[actions]).clamp(0, self.size - 1))
        env, (y, x) = torch.arange(world.num_envs)[:, None], at.unbind(-1)
        world.memory["eaten"] = food[env, y, x]
        food[env, y, x] = 0.0

    def observe(self, world):
        at, food, sites = (world.memory[name] for name in ("at", "food", "sites"))
        env, (y, x) = torch.arange(world.num_envs)[:, None], at.unbind(-1)
        crowd = torch.zeros_like(food).index_put_((env, y, x), torch.tensor(1.0), accumulate=True)
        grid = functional.pad(torch.stack([food, crowd, torch.ones_like(food)], -1), (0, 0, *[self.sight] * 4))
        span = torch.arange(2 * self.sight + 1)
        window = grid[env[..., None, None], y[..., None, None] + span[:, None], x[..., None, None] + span]
        offsets = sites[:, None] - at[:, :, None]  # [env, agent, food, 2]
        gone = food[env, sites[..., 0], sites[..., 1]] == 0
        nearest = (offsets.abs().sum(-1) + 99 * gone[:, None]).topk(2, largest=False).indices
        return world.join(window, offsets.gather(2, nearest[..., None].expand(-1, -1, -1, 2)))

    def reward(self, world):
        return world.memory["eaten"]

    def terminated(self, world):
        return world.memory["food"].sum((1, 2)) == 0


FLOOR, COUNTER, ONIONS, PLATES, POT, HATCH = range(6)
NOTHING, ONION, PLATE, SOUP = range(4)
ROOM = torch.tensor(
    [
        [" XOPSH".index(cell) for cell in row]
        for row in ("XXXXXXXXX", "O XHXOX H", "X   S   X", "X   S   X", "XXXPXPXXX")
    ]
).flatten()


class Kitchen(covey.Scenario):
    """Two cooks bring three onions to a pot, and the soup to a hatch. Each sees 26 planes of the 5 x 9 cells."""

    max_steps = 400

    def build(self, world):
        add_players(world, 2, 6)
        for name in ("cell", "facing", "held"):
            world.remember(name, 2, dtype=torch.int64)
        for name in ("item", "onions", "timer"):
            world.remember(name, 45, dtype=torch.int64)
        world.remember("served")

    def reset(self, world):
        world.memory["cell"] = (world.uniform(45) + (ROOM != FLOOR)).argsort()[:, :2]
        world.memory["facing"] = world.integers(2, below=4)
        world.memory["held"] = world.integers(2, below=4)

    def advance(self, world, actions):
        memory, strides = world.memory, MOVES[:, 0] * 9 + MOVES[:, 1]
        cell, held = memory["cell"], memory["held"]
        goal = cell + strides[actions]
        goal = goal.where(ROOM[goal] == FLOOR, cell)
        cell.copy_(cell.where(goal == goal.flip(1), goal))
        memory["facing"] = torch.where((actions > 0) & (actions < 5), actions - 1, memory["facing"])
        memory["served"] = 0
        for cook in range(2):
            ahead = (cell[:, cook] + strides[memory["facing"][:, cook] + 1])[:, None]
            kind, hand = ROOM[ahead].where(actions[:, cook, None] == 5, FLOOR), held[:, cook, None].clone()
            item, onions, timer = (memory[name].gather(1, ahead) for name in ("item", "onions", "timer"))
            adds = (kind == POT) & (hand == ONION) & (onions < 3)
            ladles = (kind == POT) & (hand == PLATE) & (timer >= 20)
            serves = (kind == HATCH) & (hand == SOUP)
            memory["item"].scatter_(1, ahead, hand.where(kind == COUNTER, item))
            memory["onions"].scatter_add_(1, ahead, adds.long() - 3 * ladles)
            hand = item.where(kind == COUNTER, hand).masked_fill(adds | serves, NOTHING).masked_fill(ladles, SOUP)
            fetches = (hand == NOTHING) & ((kind == ONIONS) | (kind == PLATES))
            held[:, cook] = torch.where(fetches, kind - ONIONS + ONION, hand)[:, 0]
            memory["served"] += serves[:, 0]
        memory["timer"] = (memory["timer"] + 1) * (memory["onions"] == 3)

    def observe(self, world):
        memory, envs = world.memory, world.num_envs
        planes = torch.zeros(envs, 2, 45, 26)
        planes[..., 10:16] = functional.one_hot(ROOM, 6)
        planes[..., 16:20].scatter_(3, memory["item"][:, None, :, None].expand(-1, 2, -1, -1), 1.0)
        planes[..., 20], planes[..., 21] = memory["onions"][:, None], memory["timer"][:, None] / 20
        planes[..., 25] = (world.steps > 360)[:, None, None]
        flat = planes.view(envs, 2, -1)
        for other in range(2):
            cell, facing, held = (memory[name].roll(other, 1) for name in ("cell", "facing", "held"))
            channels = torch.stack([torch.full_like(cell, other), 2 + 4 * other + facing], -1)
            flat.scatter_(2, 26 * cell[..., None] + channels, 1.0)
            flat.scatter_add_(2, (26 * cell + 21 + held)[..., None], (held > 0).float()[..., None])
        return planes.view(envs, 2, 5, 9, 26)

    def reward(self, world):
        return 20 * world.memory["served"]


@dataclass
class Trails(covey.Scenario):
    """Agents wear paths into a large field, and mark them. Each sees only the cells next to it."""

    size: int = 100
    dtype: torch.dtype = torch.uint8

    def build(self, world):
        add_players(world, 3, 5)
        world.remember("at", (3, 2), dtype=torch.int64)
        world.remember("wear", (self.size, self.size), dtype=self.dtype)

    def reset(self, world):
        world.memory["at"] = world.integers(3, 2, below=2)

    def advance(self, world, actions):
        at, wear, env = world.memory["at"], world.memory["wear"], torch.arange(world.num_envs)[:, None]
        wear.index_put_((env, *at.unbind(-1)), torch.tensor(100).to(self.dtype), accumulate=True)
        at.copy_((at + MOVES[actions]) % self.size)
        wear[env, at[..., 0], at[..., 1]] = wear[env, at[..., 1], at[..., 0]] + (actions > 2)

    def observe(self, world):
        y, x = ((world.memory["at"][:, :, None] + MOVES[:5]) % self.size).unbind(-1)
        return world.memory["wear"].flatten(1).gather(1, (y * self.size + x).flatten(1)).view_as(x).float()

    def reward(self, world):
        return -self.observe(world)[..., 0]


RANKS = torch.tensor([0, 0, 0, 1, 1, 2, 2, 3, 3, 4])  # of the ten cards of a colour


class Fireworks(covey.Scenario):
    """Players lay 50 shuffled cards on a pile for each colour, in order. Each sees only the others' hands."""

    players, hand = 3, 5
    max_steps = 30

    def build(self, world):
        add_players(world, self.players, self.hand)
        for name, shape in {"deck": 50, "hands": (self.players, self.hand), "piles": 5, "drawn": ()}.items():
            world.remember(name, shape, dtype=torch.int64)
        world.remember("discards", 25)
        world.remember("laid")

    def reset(self, world):
        order, dealt = world.permutation(50), self.players * self.hand
        world.memory["deck"] = deck = order // 10 * 5 + RANKS[order % 10]
        world.memory["hands"] = deck[:, :dealt].view(-1, self.players, self.hand).sort().values
        world.memory["drawn"] = dealt

    def advance(self, world, actions):
        memory, env, player = world.memory, torch.arange(world.num_envs), world.steps.long() % self.players
        slot = actions[env, player]
        card = memory["hands"][env, player, slot]
        fits = memory["piles"][env, card // 5] == card % 5
        memory["piles"][env, card // 5] += fits
        memory["discards"].scatter_add_(1, card[:, None], (~fits)[:, None].float())
        memory["hands"][env, player, slot] = memory["deck"][env, memory["drawn"]]
        memory["hands"] = memory["hands"].sort().values
        memory["drawn"] += 1
        memory["laid"] = fits

    def observe(self, world):
        memory = world.memory
        hands = functional.one_hot(memory["hands"], 25)
        others = [hands.roll(-seat, 1) for seat in range(1, self.players)]
        lost = memory["discards"].view(-1, 5, 5).cumsum(-1)
        return world.join(*others, functional.one_hot(memory["piles"], 6)[:, None], lost[:, None])

    def reward(self, world):
        return world.memory["laid"]
