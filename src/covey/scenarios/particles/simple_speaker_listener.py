from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.scenarios.particles.parts import add_goals, offsets, scatter_and_choose_goals, shade
from covey.scenarios.parts import steer
from covey.sim import Blueprint, Disc, Radio, Scenario, World, dynamics, option


@dataclass(kw_only=True)
class SimpleSpeakerListener(Scenario):
    """A speaker that cannot move knows the goal, and a listener that cannot see it must get there.

    The speaker's action is a message of 3 channels, and it observes the goal's colour. The listener observes its
    velocity, the offsets to three landmarks, and the message.
    All start within +/- 1 m. Only the time limit ends an episode.
    """

    mute: bool = option(False, "no message arrives: a control, to show what talking is worth")

    def build(self, world: Blueprint) -> None:
        radio = Radio(3, loss=float(self.mute))
        world.add_agents(
            "speaker", 1, Disc(0.075), dynamics=dynamics.Static(), radio=radio, movable=False, collide=False
        )
        world.add_agents("listener", 1, Disc(0.075), collide=False)
        world.set_sides(["speaker", "listener"])
        world.add_bodies("landmarks", 3, Disc(0.04), collide=False, color="black")
        add_goals(world, 1, 0.04, "orange")

    def reset(self, world: World) -> None:
        scatter_and_choose_goals(world, "speaker", "listener")

    def observe(self, world: World) -> dict[str, Tensor]:
        seen = world["listener"].vel, *offsets(world, "listener", "landmarks"), world.hear("listener", "speaker")
        return {"speaker": shade(world.memory["goal"], 0.15, 0.65), "listener": world.join(*seen)}

    def reward(self, world: World) -> dict[str, Any]:
        terms = {"distance": (-2, world.distance("listener", "goals"))}
        return {"speaker": terms, "listener": terms}

    def heuristic(self, world: World) -> dict[str, Tensor]:
        """Say the landmark's number, and go where told."""
        told = world.hear("listener", "speaker").mT * world.offset("listener", "landmarks", all_pairs=True)
        word = torch.nn.functional.one_hot(world.memory["goal"], 3).float()
        return {"speaker": word, "listener": steer(world["listener"], told.sum(2))}
