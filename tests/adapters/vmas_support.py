"""A scenario to vary, and a way to step the bridge and real VMAS from the same states."""

import enum
import types

import torch
import vmas
from vmas.simulator.core import Agent, Box, Landmark, Line, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.sensors import Lidar
from vmas.simulator.utils import LINE_MIN_DIST, ScenarioUtils

import covey
from tests.support import peer

TOLERANCES = {"pos": peer.POSITION, "vel": peer.VELOCITY, "obs": peer.OBSERVATION, "reward": peer.REWARD}
# For 99% of transitions, where rounding is magnified, as by a nearly closed pin. Agents observe their velocity.
MAGNIFIED = {"pos": 1e-5, "vel": 5e-4, "obs": 5e-4, "reward": peer.REWARD}


class Yard(BaseScenario):
    """Two robots, a ball and a wall, close enough to meet. It ends when the first robot is past `finish`."""

    world_kind, agent_kind, lidar_kind, ball_kind = World, Agent, Lidar, Sphere

    def make_world(self, batch_dim, device, **kwargs):
        self.finish = kwargs.pop("finish", 100.0)
        ScenarioUtils.check_kwargs_consumed(kwargs)
        assert self.finish > -1
        world = self.world_kind(batch_dim, device, substeps=2)
        for i in range(2):
            lidar = self.lidar_kind(world, n_rays=5, max_range=0.3, entity_filter=lambda e: e.name == "wall")
            world.add_agent(self.agent_kind(f"robot_{i}", shape=Sphere(0.1), sensors=[lidar]))
        self.ball = Landmark("ball", shape=self.ball_kind(0.1), movable=True, color=(1.0, 0.0, 0.0))
        self.wall = Landmark("wall", shape=Line(3.0))
        world.add_landmark(self.ball)
        world.add_landmark(self.wall)
        return world

    def reset_world_at(self, env_index=None):
        bodies = [*self.world.agents, self.ball]
        ScenarioUtils.spawn_entities_randomly(bodies, self.world, env_index, 0.15, (-0.25, 0.25), (-0.25, 0.25))
        self.wall.set_pos(torch.tensor([0.0, -0.33]), env_index)

    def observation(self, agent):
        return torch.cat([agent.state.pos, agent.state.vel, agent.sensors[0].measure()], -1)

    def reward(self, agent):
        return agent.state.pos[:, 0] + agent.state.force[:, 1]

    def done(self):
        return self.world.agents[0].state.pos[:, 0] > self.finish


def yard(**members):
    return type("Scenario", (Yard,), members)


class Pair:
    """`theirs` is real VMAS, and `ours` the bridge. `scenario` is a name or a class."""

    def __init__(self, scenario, num_envs, **keywords):
        named = isinstance(scenario, str)
        self.theirs = vmas.make_env(scenario if named else scenario(), num_envs, seed=0, **keywords)
        self.ours = covey.make(f"vmas:{scenario}" if named else scenario, num_envs, max_steps=10**6, **keywords)
        self.ours.reset()
        self._steps = 0
        self._mended = torch.zeros(num_envs, dtype=torch.bool)
        self._collides, self.theirs.world.collides = self.theirs.world.collides, self._note_missed_contacts

    def require_parity(self, steps, *, magnified=False):
        """It leaves out the few transitions that one of VMAS's mended defects touches."""
        held, half, found = self.ours.sample_actions(), self.ours.num_envs // 2, []
        for _ in range(steps):  # Half of the envs get fresh actions, and half keep their first.
            fresh = self.ours.sample_actions()
            found.append(self._step({name: torch.cat([fresh[name][:half], held[name][half:]]) for name in held}))
        errors = {name: torch.cat([each[name] for each in found]) for name in found[0]}
        left_out, magnified = errors.pop("mended"), magnified or bool(self.theirs.world.joints)
        assert left_out.float().mean() <= peer.MOST_LEFT_OUT
        assert not errors["done"][~left_out].any()
        for name, tolerance in (MAGNIFIED if magnified else TOLERANCES).items():
            assert errors[name][~left_out].quantile(0.99 if magnified else 1.0) < tolerance, name

    def _step(self, actions):
        """For each kind of value, the largest difference in each env."""
        theirs, ours = self.theirs, self.ours
        _copy(theirs.scenario, ours.scenario, {})
        self._steps += 1
        theirs.seed(self._steps)
        ours._reseed(self._steps)
        self._mended = torch.zeros_like(self._mended)
        step, _ = ours._advance(actions)  # As in VMAS, finished envs go on.
        columns = {id_: (name, k) for name, group in ours.groups.items() for k, id_ in enumerate(group.ids)}
        columns = [columns[agent.name] for agent in theirs.agents]
        obs, rewards, done, _ = theirs.step([actions[name][:, k].clone() for name, k in columns])

        readings = [sensor._last_measurement for agent in ours.world.agents for sensor in agent.sensors]
        from_inside = [(reading == 0).all(1) for reading in readings if reading is not None]
        expected, found = peer.state_of(theirs.world.entities), peer.state_of(ours.world.entities)
        # Turning is compared by how it moves the body's rim.
        rim = torch.tensor([float(entity.shape.circumscribed_radius()) for entity in theirs.world.entities])
        return {
            "pos": _largest([found["pos"], rim * found["angle"]], [expected["pos"], rim * expected["angle"]]),
            "vel": _largest([found["vel"], rim * found["spin"]], [expected["vel"], rim * expected["spin"]]),
            "obs": _largest([step[name].obs[:, k] for name, k in columns], obs),
            "reward": _largest([step[name].reward[:, k] for name, k in columns], rewards),
            "done": step.done != done,
            "mended": torch.stack([self._mended, *from_inside]).any(0),
        }

    def _note_missed_contacts(self, a, b):
        """VMAS's broad phase forgets the skin of lines and boxes. This only watches it."""
        counted = self._collides(a, b)
        skinned = isinstance(a.shape, Line | Box) or isinstance(b.shape, Line | Box)
        moves = a.movable or a.rotatable or b.movable or b.rotatable
        if not counted and skinned and moves and a.collides(b) and b.collides(a):
            reach = a.shape.circumscribed_radius() + b.shape.circumscribed_radius()
            if 0 < (a.state.pos - b.state.pos).norm(dim=-1).min() - reach <= LINE_MIN_DIST:
                self._mended |= self.theirs.world.get_distance(a, b) <= 0
        return counted


def _copy(source, target, seen):
    """`target`, made to hold all that `source` does: the bodies' state, and whatever else the hooks remember."""
    if id(source) in seen:
        return seen[id(source)][1]
    if isinstance(source, torch.Tensor):
        seen[id(source)] = source, source.clone()
        return seen[id(source)][1]
    if _is_plain(source):
        return source
    if callable(source) or isinstance(source, types.ModuleType) or type(source).__name__ != type(target).__name__:
        return target
    seen[id(source)] = source, target
    if isinstance(source, list):
        target[:] = [_copy(a, b, seen) for a, b in zip(source, target, strict=True)]
    elif isinstance(source, dict):
        keys = {getattr(key, "name", key): key for key in target}  # Some are keyed by entity.
        for key, value in source.items():
            ours = keys.get(getattr(key, "name", key), key)
            if ours in target or (isinstance(key, str) and _is_plain(value)):
                target[ours] = _copy(value, target.get(ours), seen)
    elif hasattr(source, "__dict__"):
        _copy(vars(source), vars(target), seen)
    return target


def _is_plain(value):
    return isinstance(value, torch.Tensor | int | float | str | enum.Enum | None)


def _largest(found, expected):
    pairs = zip(found, expected, strict=True)
    return torch.cat([(a - b.view_as(a)).abs().reshape(len(a), -1) for a, b in pairs], 1).amax(1)
