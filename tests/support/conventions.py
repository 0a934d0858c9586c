"""A game of conventions, in which every pairing's score is known, and policies that keep a given one."""

from dataclasses import dataclass

import gymnasium
import torch

import covey
from covey import connectors
from covey.policy.facade import mapping_of


@dataclass(kw_only=True)
class Meeting(covey.Scenario):
    """At each step, everyone names one of four places. Each earns 1 if all agree, and `tip` times agent 0's place.

    Agents see the time, and the place that agent 1 last named, from 1 up. An episode may end early.
    """

    n_agents: int = 2
    tip: float = 0.0
    ending: float = 0.0
    max_steps = 4

    def build(self, world):
        world.add_agents("agents", self.n_agents, action_space=gymnasium.spaces.Discrete(4))
        world.remember("places", (self.n_agents,), dtype=torch.long)

    def reset(self, world):
        world.memory["places"] = torch.full_like(world.memory["places"], -1)

    def advance(self, world, actions):
        world.memory["places"] = actions.clone()

    def observe(self, world):
        seen = torch.cat([world.steps[:, None].float(), world.memory["places"][:, 1:2] + 1.0], 1)
        return seen[:, None].expand(-1, self.n_agents, -1)

    def reward(self, world):
        places = world.memory["places"]
        return (places == places[:, :1]).all(1).float() + self.tip * places[:, 0]

    def terminated(self, world):
        return world.uniform(1)[:, 0] < self.ending

    def heuristic(self, world):
        return torch.full((world.num_envs, self.n_agents), 3)


class Walk(covey.Connector):
    """It replaces the policy's action by `start`, and moves on by `stride` at each step that it remembers."""

    def __init__(self, start, stride=0):
        super().__init__()
        self.start, self.stride = start, stride
        self.remember("steps", torch.zeros(()))

    def to_env(self, flow):
        flow.action = (self.start + self.stride * flow.memory["steps"]).long() % 4
        flow.memory["steps"] = flow.memory["steps"] + 1


def untrained(env=Meeting, **keywords):
    settings = {"hidden": (8,), "rollout_steps": 2, **keywords.pop("algo_args", {})}
    return covey.train(env, "ppo", steps=8, num_envs=4, algo_args=settings, verbose=False, **keywords)


def keeping(place, **keywords):
    """A network that is sure of that place."""
    policy = untrained(**keywords)
    for module in mapping_of(policy).learning.values():
        *_, bias = (weight for name, weight in module.actor.named_parameters() if name.endswith("bias"))
        with torch.no_grad():
            bias[..., place] += 100
    return policy


def erratic(seed):
    """A network whose random weights leave it no doubt, and whose places depend on all that it remembers."""
    history = [connectors.Previous(reward=False), connectors.Flatten(), connectors.FrameStack(2)]
    policy = untrained(connectors=history, algo_args={"memory": "gru", "memory_units": 4})
    weights = [*mapping_of(policy).learning["agents"].actor.parameters()]
    with torch.no_grad():
        for weight in weights:
            weight.normal_(generator=torch.Generator().manual_seed(seed))
        weights[-2] *= 1000
    return policy


def naming(place):
    """The same, as a script."""

    def script(frame):
        return torch.full(frame.acting.shape, place)

    script.__name__ = f"names_{place}"
    return script
