from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.sim import Blueprint, Canvas, Disc, Radio, Scenario, World, dynamics, option


@dataclass(kw_only=True)
class SimpleCrypto(Scenario):
    """Alice tells Bob a secret while Eve listens. Only the first two share a key.

    An action is a message: Bob's and Eve's are their guesses. Observation: for Alice, the secret and the key; for
    Bob, the key and her message; for Eve, her message. Only the time limit ends an episode.
    """

    dim_c: int = option(4, "how many bits in the secret and the key, and channels in a message", least=1, most=1000)

    def build(self, world: Blueprint) -> None:
        for name, pos, color in (
            ("eve", (0, -0.5), "red"),
            ("bob", (0.6, 0.3), "blue"),
            ("alice", (-0.6, 0.3), "green"),
        ):
            still: dict[str, Any] = {"dynamics": dynamics.Static(), "movable": False, "collide": False}
            world.add_agents(name, 1, Disc(0.1), pos=pos, radio=Radio(self.dim_c), color=color, **still)
        world.set_sides(["eve"], ["bob", "alice"])
        world.remember("secret", (1, self.dim_c))
        world.remember("key", (1, self.dim_c))

    def reset(self, world: World) -> None:
        world.memory["secret"], world.memory["key"] = world.integers(2, 1, self.dim_c, below=2).unbind(1)

    def observe(self, world: World) -> dict[str, Tensor]:
        return {
            "eve": world.join(world.hear("eve", "alice")),
            "bob": world.join(world.memory["key"], world.hear("bob", "alice")),
            "alice": world.join(world.memory["secret"], world.memory["key"]),
        }

    def reward(self, world: World) -> dict[str, Tensor]:
        eve, bob = (self.error(world, name) for name in ("eve", "bob"))
        return {"eve": -eve, "bob": eve - bob, "alice": eve - bob}

    def error(self, world: World, name: str) -> Tensor:
        """``[env, 1]``: the squared error of a guess. Silence is no guess."""
        guess = world[name].memory["message"]
        return (guess - world.memory["secret"]).square().sum(-1) * guess.any(-1)

    def draw(self, world: World, canvas: Canvas) -> None:
        for name in world.teams:
            canvas.text(world[name].pos - torch.tensor([0, 0.18]), name.capitalize())
        canvas.text((0, 0.8), "secret " + "".join(f"{bit:.0f}" for bit in world.memory["secret"].flatten()[:32]))
