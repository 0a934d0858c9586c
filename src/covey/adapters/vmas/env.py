"""A VMAS scenario run as an `Env`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from covey.adapters.vmas import library, resets, sensing
from covey.adapters.vmas.agents import VmasAgents
from covey.adapters.vmas.mirror_world import VmasFallbacks
from covey.adapters.vmas.physics import Physics
from covey.adapters.vmas.picture import picture_of
from covey.core.env import Env, Phase
from covey.core.infos import batched_numbers, numbers_among
from covey.core.picture import Picture
from covey.core.step import Frame, Step, moved
from covey.util import options
from covey.util.copying import Copyable
from covey.util.nested import Nested
from covey.util.resources import require_memory
from covey.util.seeds import GLOBAL_GENERATORS, SeparateStreams

_LEAST_BYTES_PER_ENV = 1024  # of the smallest world, with its mirror and its observations
_HOOKS = ("pre_step", "post_step", "reward", "observation", "info", "done")


class BridgedEnv(Env, Copyable):
    """Besides the `Env` contract, it has `max_steps`, and VMAS's own `scenario` and `world` objects.

    ``step.info[name]`` has what the scenario's `info` returned for the agent that VMAS calls `name`.
    """

    def __init__(
        self,
        source: Any,
        scenario_options: Mapping[str, Any],
        *,
        num_envs: int,
        seed: int,
        device: torch.device,
        max_steps: int = 100,
        continuous_actions: bool = True,
        multidiscrete_actions: bool = False,
        groups: Any = None,
        differentiable: bool = False,
        **keywords: Any,
    ) -> None:
        self.max_steps: int = options.read("max_steps", max_steps, int, least=1, most=2**31 - 1)
        self.continuous_actions: bool = options.read("continuous_actions", continuous_actions, bool)
        self.differentiable = options.read("differentiable", differentiable, bool)
        multidiscrete = options.read("multidiscrete_actions", multidiscrete_actions, bool)
        if multidiscrete and self.continuous_actions:
            raise ValueError("multidiscrete_actions needs continuous_actions=False")
        self._sim_device = torch.device("cpu") if device.type == "mps" else device  # Warp cannot use an Apple GPU.
        require_memory(num_envs * _LEAST_BYTES_PER_ENV, f"num_envs={num_envs:,}", self._sim_device)
        if device.type == "cuda":
            torch.cuda.init()  # Until then it has no generator to seed.
        self._streams, self._fallbacks = SeparateStreams(seed), VmasFallbacks()
        with self._running_hooks():
            self.scenario = library.build_scenario(source, num_envs, self._sim_device, scenario_options)
            self.world = self.scenario.world
            if self.differentiable:
                self._fallbacks.add("physics", "it needs gradients, which the bridge's kernels do not carry")
            else:
                sensing.replace_lidar(self.world, self._fallbacks)
                sensing.replace_distances(self.world)
            self.scenario.env_reset_world_at(None)  # Observations, and some filters, need an episode.
            self._agents = VmasAgents(
                self.scenario,
                continuous=self.continuous_actions,
                multidiscrete=multidiscrete,
                groups=groups,
                detach=not self.differentiable,
            )
            self._physics = Physics(self.scenario, self._fallbacks)
            self._steps, self._episodes = torch.zeros(2, num_envs, dtype=torch.long, device=self._sim_device)
        self.dt = float(self.world.dt)
        self.sides = self._agents.sides()
        super().__init__(self._agents.groups, num_envs=num_envs, seed=seed, device=device, **keywords)
        self._reseed(seed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_physics": None}  # It holds kernels, and no state of its own.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._physics = Physics(self.scenario, self._fallbacks)

    def detach(self) -> None:
        if self.differentiable:
            self.world.zero_grad()
            self._last = self._last and moved(self._last, self.device, detached=True)

    def step_limit(self) -> int:
        return self.max_steps

    def episode_info(self, info: Mapping[str, Any], index: Tensor) -> dict[str, Tensor]:
        found: dict[str, list[Tensor]] = {}
        for own in info.values():
            for name, values in batched_numbers(own, index, self.num_envs).items():
                found.setdefault(name, []).append(values)
        return {name: torch.stack(each).mean(0) for name, each in found.items()}

    def step_numbers(self, info: Mapping[str, Any]) -> dict[str, Tensor]:
        ids, found = [id_ for group in self.groups.values() for id_ in group.ids], dict[str, Tensor]()
        for column, id_ in enumerate(ids):
            for name, values in numbers_among(info.get(str(id_)), self.num_envs).items():
                if name not in found:
                    found[name] = torch.zeros(self.num_envs, len(ids), device=self.device)
                found[name][:, column] = values.detach().flatten()
        return found

    def timed_phases(self) -> list[Phase]:
        return [
            *super().timed_phases(),
            (self._physics, "step", "physics"),
            (self.scenario, "env_process_action", "scenario: process_action"),
            *((self.scenario, hook, f"scenario: {hook}") for hook in _HOOKS),
        ]

    def picture(self, index: int) -> Picture:
        names = {id_: name for group in self.groups.values() for id_, name in zip(group.ids, group.names, strict=True)}
        with torch.inference_mode(False):  # VMAS makes some tensors on first use, and hooks write to them later.
            episode, step = int(self._episodes[index]), int(self._steps[index])
            return picture_of(self.scenario, index, names, episode=episode, step=step)

    def _advance(self, actions: Mapping[str, Nested]) -> tuple[Step, bool]:
        scenario, agents = self.scenario, self._agents
        with self._running_hooks():
            agents.act(actions)
            for agent in self.world.agents:
                scenario.env_process_action(agent)
            scenario.pre_step()
            self._physics.step()
            scenario.post_step()
            self._steps += 1
            # Hooks pass results on to each other, so this is VMAS's order.
            rewards, obs, info = agents.rewards(), agents.observations(), agents.infos()
            terminated = agents.per_env(scenario.done(), "the scenario's done").bool()
        done = terminated | (self._steps >= self.max_steps)
        truncated = done & ~terminated
        frames = {}
        for name, reward in rewards.items():
            alive = torch.ones_like(reward, dtype=torch.bool)
            frames[name] = Frame(
                obs=obs[name],
                mask=None,
                alive=alive,
                acting=alive,
                reward=reward,
                terminated=terminated[:, None] & alive,
                truncated=truncated[:, None] & alive,
            )
        return self._handed_out(Step(frames, done, info=info)), bool(done.any())

    def _restart(self, where: Tensor, *, asked: bool) -> Step:
        with self._running_hooks():
            where = where.to(self._sim_device, copy=True)
            resets.restart(self.scenario, where)
            self._steps.masked_fill_(where, 0)
            self._episodes += where
            return self._see()

    def _look(self) -> Step:
        with self._running_hooks():
            return self._see()

    def _see(self) -> Step:
        obs = self._agents.observations()
        frames = {}
        for name, group in self.groups.items():
            alive = torch.ones(self.num_envs, group.size, dtype=torch.bool, device=self._sim_device)
            frames[name] = Frame.start(obs[name], None, alive, alive)
        return self._handed_out(Step(frames, torch.zeros(self.num_envs, dtype=torch.bool, device=self._sim_device)))

    def _reseed(self, seed: int) -> None:
        self._streams = SeparateStreams(seed ^ (self.index_offset << 12))  # Unshifted, its draws are VMAS's own.

    def _handed_out(self, step: Step) -> Step:
        return step if self._sim_device is self.device else moved(step, self.device)

    @contextlib.contextmanager
    def _running_hooks(self) -> Iterator[None]:
        """With the env's own random streams, and outside inference mode: what hooks keep must stay writable."""
        gradients = torch.is_grad_enabled() or not self.differentiable
        with GLOBAL_GENERATORS, self._streams.in_use(), torch.inference_mode(False), torch.set_grad_enabled(gradients):
            yield
