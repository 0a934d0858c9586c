"""Tasks that agents can solve only by speaking. A word is heard in the step after it is chosen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.mpe.task import Discs, MpeTask, MpeTeamTask, goal_positions, length, offsets, one_hot
from covey.sim import Blueprint, Canvas, World, option


class MpeTellingTask(MpeTeamTask):
    """Each agent of the first group knows which of three landmarks another must go to."""

    def landmarks(self) -> dict[str, Discs]:
        return {"landmarks": Discs(3)}

    def build(self, world: Blueprint) -> None:
        super().build(world)
        world.remember("goal", next(iter(self.agents().values())).number, dtype=torch.long)

    def reset(self, world: World) -> None:
        super().reset(world)
        world.memory["goal"] = world.integers(world.memory["goal"].shape[1], below=3)

    def goers(self, world: World) -> Tensor:
        """m, ``[env, goal, 2]``: the position of the agent that must go to each goal."""
        raise NotImplementedError

    def draw(self, world: World, canvas: Canvas) -> None:
        super().draw(world, canvas)
        canvas.line(self.goers(world)[0], goal_positions(world)[0], "green", opacity=0.5)


@dataclass(kw_only=True)
class MpeReference(MpeTellingTask):
    """Two agents tell each other which landmark to go to.

    Observation: velocity, the offsets to the landmarks, the colour of the other's goal, and the other's word.
    Each loses the other's distance from its goal, mixed with the mean of both.
    """

    local_ratio: float = option(0.5, "the weight of an agent's own term; the rest is the mean's", least=0, most=1)

    def agents(self) -> dict[str, Discs]:
        return {"agents": Discs(2, color="each", words=10)}

    def goers(self, world: World) -> Tensor:
        return world["agents"].pos.flip(1)

    def observe(self, world: World) -> dict[str, Tensor]:
        me, color = world["agents"], 0.25 + 0.5 * one_hot(world.memory["goal"], 3)
        heard = world.memory["agents_said"].flip(1)
        return self.by_group(world, me.vel, offsets(me.pos, world["landmarks"].pos), color, heard)

    def reward(self, world: World) -> Tensor:
        gaps = length(goal_positions(world) - self.goers(world))
        return -self.local_ratio * gaps - (1 - self.local_ratio) * gaps.mean(1, keepdim=True)


@dataclass(kw_only=True)
class MpeSpeakerListener(MpeTellingTask):
    """A speaker that cannot move tells a listener which landmark to go to.

    The speaker observes the goal's colour. The listener observes its velocity, the offsets to the landmarks, and the
    speaker's word. Both lose the square of the listener's distance from the goal.
    """

    def agents(self) -> dict[str, Discs]:
        return {"speaker": Discs(1, 0.075, "orange", thrust=0, words=3), "listener": Discs(1, 0.075, "blue")}

    def goers(self, world: World) -> Tensor:
        return world["listener"].pos

    def observe(self, world: World) -> dict[str, Tensor]:
        me = world["listener"]
        return {
            "speaker": 0.15 + 0.5 * one_hot(world.memory["goal"], 3),
            "listener": world.join(me.vel, offsets(me.pos, world["landmarks"].pos), world.memory["speaker_said"]),
        }

    def reward(self, world: World) -> dict[str, Tensor]:
        return dict.fromkeys(self.agents(), -(goal_positions(world) - self.goers(world)).square().sum(-1))


@dataclass(kw_only=True)
class MpeCrypto(MpeTask):
    """Alice tells Bob one bit, with a key that they share, so that Eve cannot tell it too.

    Alice observes the bit and the key; Bob, the key and her word; and Eve, her word. Eve loses the squared error of
    her own word. Alice and Bob gain that, and lose Bob's.
    """

    def agents(self) -> dict[str, Discs]:
        colors = {"eve": "red", "bob": "blue", "alice": "green"}
        return {name: Discs(1, color=color, thrust=0, words=4) for name, color in colors.items()}

    def landmarks(self) -> dict[str, Discs]:
        return {}

    def build(self, world: Blueprint) -> None:
        super().build(world)
        world.set_sides(["eve"], ["bob", "alice"])
        for name in ("goal", "key"):
            world.remember(name, 1, dtype=torch.long)

    def reset(self, world: World) -> None:
        super().reset(world)
        for name in ("goal", "key"):
            world.memory[name] = world.integers(1, below=2)

    def observe(self, world: World) -> dict[str, Tensor]:
        goal, key, heard = one_hot(world.memory["goal"], 4), one_hot(world.memory["key"], 4), world.memory["alice_said"]
        return {"eve": world.join(heard), "bob": world.join(key, heard), "alice": world.join(goal, key)}

    def error(self, world: World, name: str) -> Tensor:
        """``[env]``. One that says nothing makes none."""
        said = world.memory[f"{name}_said"][:, 0]
        return (said - one_hot(world.memory["goal"][:, 0], 4)).square().sum(1) * (said != 0).any(1)

    def reward(self, world: World) -> dict[str, Tensor]:
        eve, bob = self.error(world, "eve"), self.error(world, "bob")
        return {"eve": -eve, "bob": eve - bob, "alice": eve - bob}
