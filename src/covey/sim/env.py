"""A `Scenario` run as an `Env`."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from covey.core import nested, options, spaces
from covey.core.copying import Copyable
from covey.core.env import Env, Stage
from covey.core.infos import batched_numbers
from covey.core.nested import Nested
from covey.core.picture import Picture
from covey.core.resources import require_memory
from covey.core.sides import read_sides
from covey.core.step import Frame, Group, Step, moved
from covey.sim.actuators import Actuators
from covey.sim.blueprint import draw_up
from covey.sim.engine import Engine
from covey.sim.hooks import Hooks
from covey.sim.kernels import episode
from covey.sim.nursery import Nursery, start_episodes
from covey.sim.portrait import Portraitist
from covey.sim.scenario import Scenario
from covey.sim.world import World

_STATE_COPIES = 4  # the world, two in its nursery, and the kernels' scratch space
_OBSERVATION_COPIES = 5  # this step's, the last one's, the final one's, the nursery's, a hook's temporaries
_NATIVE = ("world", "_engine", "_nursery", "_finish", "_per_env", "_per_agent", "_never", "_portraitist")
"""The attributes that hold kernels or addresses, which a copy makes anew."""


class SimEnv(Env, Copyable):
    """Besides the `Env` contract, it has `scenario`, `max_steps`, and a `world` to read and edit."""

    has_snapshots = True

    @torch.inference_mode(False)  # The state must stay writable outside the caller's mode.
    def __init__(
        self,
        scenario: Scenario,
        *,
        num_envs: int,
        seed: int,
        device: torch.device,
        max_steps: int | None = None,
        continuous_actions: bool = True,
        differentiable: bool = False,
        auto_reset: bool = True,
        illegal: Literal["raise", "pass"] = "raise",
    ) -> None:
        self.scenario = scenario
        self._home = torch.device("cpu") if device.type == "mps" else device  # Warp cannot use an Apple GPU.
        self.differentiable = options.read("differentiable", differentiable, bool)
        limit = scenario.max_steps if max_steps is None else max_steps
        self.max_steps: int = options.read("max_steps", limit, int, least=1, most=2**31 - 1)
        self.continuous_actions: bool = options.read("continuous_actions", continuous_actions, bool)
        self._hooks = Hooks(scenario)
        self._plan = draw_up(scenario.build, self.max_steps, self.continuous_actions)
        self.dt = self._plan.settings.dt
        self._actuators = Actuators(self._plan, self._hooks, self._home)
        groups, state_space = self._rehearse(seed, num_envs)
        self.sides = None if self._plan.sides is None else read_sides(self._plan.sides, groups)
        super().__init__(
            groups,
            num_envs=num_envs,
            seed=seed,
            device=device,
            state_space=state_space,
            auto_reset=auto_reset,
            illegal=illegal,
        )
        self._start_engine()

    def __getstate__(self) -> tuple[dict[str, Any], Nested]:
        return {name: value for name, value in vars(self).items() if name not in _NATIVE}, self._state()

    def __setstate__(self, state: tuple[dict[str, Any], Nested]) -> None:
        attributes, fields = state
        vars(self).update(attributes)
        self._start_engine()
        self._load(fields)

    def _start_engine(self) -> None:
        groups = self.groups
        self.world = self._new_world(self.num_envs, self._seed)
        self._engine = engine = self.world._engine
        self._nursery = Nursery(self.world, self._new_world(self.num_envs, self._seed), self._hooks, self._see)
        edges = list(itertools.accumulate((group.size for group in groups.values()), initial=0))
        self._columns = dict(zip(groups, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        self._finish = engine.launch(episode.finish, engine.model.teams(groups), self.max_steps, engine.flags)
        self._per_env = engine.allocator((), torch.bool)
        self._per_agent = engine.allocator((edges[-1],), torch.bool)
        self._never = self._per_env().zero_()

    def detach(self) -> None:
        if tape := self._engine.tape:
            tape.push()
            tape.pull()
            tape.renew()
            self._last = self._last and moved(self._last, self.device, detached=True)

    def _step_limit(self) -> int:
        return self.max_steps

    def _numbers(self, info: Mapping[str, Any], index: Tensor) -> dict[str, Tensor]:
        own = {key: value for key, value in info.items() if key != "success"}
        if not own:
            return {}
        sizes = [group.size for group in self.groups.values()]
        return batched_numbers(own, index, self.num_envs, (*sizes, sum(sizes)))

    def _stages(self) -> list[Stage]:
        return [*super()._stages(), (self._engine, "simulate", "physics"), (self._hooks, "_run", None)]

    def _picture(self, index: int) -> Picture:
        return self._portraitist(index)

    @functools.cached_property
    @torch.inference_mode(False)
    def _portraitist(self) -> Portraitist:
        return Portraitist(self._engine, self._hooks)

    def _heuristic(self) -> Callable[[], Mapping[str, Nested]]:
        if not self._hooks.defines("heuristic"):
            raise ValueError(f"{type(self.scenario).__name__} has no heuristic")
        if not self.continuous_actions:
            raise ValueError("a heuristic gives continuous actions, but this env has continuous_actions=False")
        return lambda: self._hooks.heuristic(self.world)

    def _advance(self, actions: Mapping[str, Nested]) -> tuple[Step, bool]:
        world, engine, hooks, tape = self.world, self._engine, self._hooks, self._engine.tape
        if self._home is not self.device:
            actions = nested.apply(lambda part: part.to(self._home), actions)
        if tape:
            tape.drop_spent_history()
        engine.inspect()
        if self.auto_reset:
            self._move(world, actions)
        else:
            finished = self._current("step").done.to(self._home)
            before, twins = engine.buffer.clone(), tape.saved() if tape and finished.any() else {}
            self._move(world, actions)
            if tape:
                tape.push()
                tape.blend(finished, twins)
            engine.copy_envs(finished, before, engine.buffer)

        rewards = hooks.rewards(world)
        over = hooks.flags("terminated", world)
        done, lives = self._per_env(), (self._per_agent(), self._per_agent(), self._per_agent())
        self._finish(self._never if over is None else over, done, *lives)
        some_done, some_absent = engine.take_flags()
        obs, masks = hooks.observe(world), hooks.masks(world)

        frames = {}
        for name, columns in self._columns.items():
            alive, terminated, truncated = lives if len(obs) == 1 else (x[:, columns] for x in lives)
            reward, terms = rewards[name]
            if some_absent:
                took_part = self._current("step")[name].alive.to(self._home)
                reward = reward.where(took_part, 0.0)
                terms = {term: value.where(took_part, 0.0) for term, value in terms.items()}
            frames[name] = Frame(
                obs=obs[name],
                mask=masks[name],
                alive=alive,
                acting=alive,
                reward=reward,
                terminated=terminated,
                truncated=truncated,
                reward_terms=terms,
            )
        info = hooks.info(world)
        if hooks.defines("success"):
            success = hooks.flags("success", world) if some_done else None
            info["success"] = done if success is None else success & done
        step = Step(frames, done, state=hooks.state(world), info=info)
        if engine.tape:
            engine.tape.renew()
        return self._handed_out(step), bool(some_done)

    def _move(self, world: World, actions: Mapping[str, Nested], *, physics: bool = True) -> None:
        world._draws = 0
        inputs = self._actuators.apply(world, actions)
        self._hooks.call("before_step", world)
        if self._hooks.defines("advance"):
            self._hooks.with_actions("advance", world, inputs)
            world._engine.fields["steps"].add_(1)
        elif physics:
            world._engine.simulate()
            if self._plan.pins:  # A lock's torque is exponential, so it can overflow within an episode.
                world._engine.inspect(always=True)
        self._hooks.call("after_step", world)

    def _restart(self, where: Tensor, *, asked: bool) -> Step:
        self.world._draws = 0
        if self._engine.tape:
            self._engine.tape.drop_spent_history()
        return self._handed_out(self._nursery.deliver(where.to(self._home), afresh=asked))

    def _merge(self, where: Tensor, new: Tensor, old: Tensor) -> Tensor:
        return self._nursery.merge(where, new, old)

    def _look(self) -> Step:
        if tape := self._engine.tape:
            tape.drop_spent_history()
        step = self._see(self.world)
        if tape:
            tape.renew()
        return self._handed_out(step)

    def _handed_out(self, step: Step) -> Step:
        return step if self._home is self.device else moved(step, self.device)

    def _see(self, world: World) -> Step:
        obs, masks = self._hooks.observe(world), self._hooks.masks(world)
        frames = {}
        if world._engine.tape:
            world._engine.tape.push()
        world._engine.fields["alive"].copy_(world._engine.fields["active"])
        for name in self.groups:
            alive = world[name].active.clone(memory_format=torch.contiguous_format)
            frames[name] = Frame.start(obs[name], masks[name], alive, alive)
        return Step(frames, self._never.clone(), state=self._hooks.state(world))

    def _reseed(self, seed: int) -> None:
        self._engine.fields["seed"].fill_(seed)
        self._engine.fields["episode"].zero_()
        self._engine.fields["env_id"].copy_(torch.arange(self.num_envs) + self._offset)

    def _state(self) -> Nested:
        if self._engine.tape:
            self._engine.tape.push()
        return self._engine.fields

    def _load(self, state: Nested) -> None:
        for name, field in self._engine.fields.items():
            field.copy_(state[name])
        if self._engine.tape:
            self._engine.tape.pull()
        self.world._draws = 0

    def _new_world(self, num_envs: int, seed: int) -> World:
        engine = Engine(self._plan, num_envs, self._home, differentiable=self.differentiable)
        engine.fields["seed"].fill_(seed)
        return World(engine)

    def _rehearse(self, seed: int, num_envs: int) -> tuple[dict[str, Group], spaces.Space | None]:
        """Run the hooks on a tiny batch: this finds the spaces, and most mistakes, before anything is built."""
        counts = {team.count for team in self._plan.teams.values()}
        size = min(set(range(3, 4 + len(counts))) - counts)  # So that [env] cannot pass for [agent].
        world, hooks = self._new_world(size, seed), self._hooks
        world._engine.rehearsing = True
        attributes = dict(vars(self.scenario))
        start_episodes(world, hooks)
        groups = hooks.meet(world, self._actuators.spaces, functools.partial(self._move, world, physics=False))
        for name, value in vars(self.scenario).items():
            if isinstance(value, Tensor) and value.shape[:1] == (size,) and value is not attributes.get(name):
                raise ValueError(
                    f"{type(self.scenario).__name__} keeps per-env values in self.{name}, where resets cannot "
                    f"reach them. Call world.remember({name!r}, ...) in build, and use world.memory[{name!r}]"
                )
        state = hooks.state(world)
        seen = nested.size_in_bytes((hooks.observe(world), state)) // size
        per_env = _STATE_COPIES * world._engine.storage.env_bytes + _OBSERVATION_COPIES * seen
        require_memory(num_envs * per_env, f"num_envs={num_envs:,}", self._home)
        return groups, None if state is None else spaces.space_of(state, 1)
