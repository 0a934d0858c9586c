"""A `Scenario` run as an `Env`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from covey.core.env import Env, Phase
from covey.core.infos import batched_numbers
from covey.core.picture import Picture
from covey.core.sides import read_sides
from covey.core.step import EnvRef, Frame, Step, moved, seeing
from covey.core.stepping import Stepper
from covey.sim import chain
from covey.sim.actuators import Actuators
from covey.sim.blueprint import draw_up
from covey.sim.differentiable import DifferentiableEngine
from covey.sim.engine import Engine
from covey.sim.hooks import Hooks
from covey.sim.kernels.types import CONSTANTS
from covey.sim.labels import labels_of, robots_of
from covey.sim.live_options import LiveOptions
from covey.sim.pictures import PictureMaker
from covey.sim.rebuilding import BuildWatch
from covey.sim.rehearsal import FoundSpaces, rehearse
from covey.sim.reset_pool import ResetPool
from covey.sim.rewards import Terms, earned
from covey.sim.scenario import Scenario
from covey.sim.sensors import Sensor
from covey.sim.stability import StabilityWatch, choose_substeps
from covey.sim.stage_runner import StageFallbacks, StageRunner
from covey.sim.stages import Stages, Values, acting_in, frames_in
from covey.sim.stepper import ChainStepper
from covey.sim.world import World
from covey.util import members, nested, options, seeds
from covey.util.copying import Copyable
from covey.util.nested import Nested
from covey.util.resources import require_memory
from covey.util.torch_mode import standard_mode

_STATE_COPIES = 4  # the world, two in its reset pool, and the kernels' scratch space
_OBSERVATION_COPIES = 5  # this step's, the last one's, the final one's, the reset pool's, a hook's temporaries
_STEPS_PER_MASS_CHECK = 256  # A hook may set masses.
_RARE_INSPECTIONS = 100  # A compiled env needs one only after a seed, a snapshot or an edit.
_TURN_SAMPLES = 16  # envs
_REPLAYING = "the step of a round"
_NATIVE = ("world", "_engine", "_stepping", "_looking", "_restarting", "_chain", "_pool", "_picture_maker")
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
        continuous_actions: bool | None = None,
        differentiable: bool = False,
        auto_reset: bool = True,
        illegal: Literal["raise", "pass"] = "raise",
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        self.scenario = scenario
        self._home = torch.device("cpu") if device.type == "mps" else device  # Warp cannot use an Apple GPU.
        self.differentiable = options.read("differentiable", differentiable, bool)
        limit = scenario.max_steps if max_steps is None else max_steps
        limit = options.read("max_steps", limit, int, least=1, most=2**31 - 1)
        continuous = scenario.continuous_actions if continuous_actions is None else continuous_actions
        self.continuous_actions: bool = options.read("continuous_actions", continuous, bool)
        self._hooks = Hooks(scenario)
        self._plan = draw_up(scenario.build, limit, self.continuous_actions, extensible=max_steps is None)
        self.max_steps: int = self._plan.max_steps
        if self.continuous_actions and self._plan.is_discrete_game:
            if continuous_actions is not None:
                raise ValueError(f"{type(scenario).__name__} has only discrete actions: leave out continuous_actions")
            self.continuous_actions = False
        has_physics = self._plan.embodied and not self._hooks.defines("advance")
        self._stability = StabilityWatch(self._plan) if has_physics else None
        if self._stability is not None:
            choose_substeps(self._plan)
        self.dt = self._plan.settings.dt
        self._actuators = Actuators(self._plan, self._hooks, self._home)
        self._stages = Stages(self._plan, self._hooks, self._actuators)
        self._compilation = StageFallbacks(compile, self._plan, differentiable=self.differentiable)
        self._live = LiveOptions(scenario, self._home)
        self._unfinished = False  # An error has cut a step or a reset short.
        groups, state_space, _ = self._rehearse(seed, num_envs)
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
        self._build = BuildWatch(scenario, self._plan)
        self._check_masses()

    def __getstate__(self) -> tuple[dict[str, Any], Nested]:
        return {name: value for name, value in vars(self).items() if name not in _NATIVE}, self._state()

    def __setstate__(self, state: tuple[dict[str, Any], Nested]) -> None:
        attributes, fields = state
        vars(self).update(attributes)
        self._start_engine()
        self._load(fields)
        self._unfinished = attributes["_unfinished"]
        self._last = self._last and self._hand_out(self._last)

    def _start_engine(self) -> None:
        self.world = self._new_world(self.num_envs, self._seed)
        self._engine = self.world._engine
        self._engine.inspections_by_torch = _RARE_INSPECTIONS * self._compilation.enabled
        self._stepped_at = -1  # the version of its state
        self._start_runners()
        self._source = EnvRef(self)

    def _start_runners(self) -> None:
        stages, self._varied = self._stages, len(self._plan.varied)
        vars(self).pop("_pool", None)
        step = stages.step(holding=not self.auto_reset, eager=self._compilation.reasons)
        self._stepping, self._looking, self._restarting = (
            StageRunner(each, self.world, self._compilation, self._owners(), self._live)
            for each in (step, stages.look(), stages.restart())
        )
        self._chain: chain.Chain | None = None

    @functools.cached_property
    @torch.inference_mode(False)
    def _pool(self) -> ResetPool:
        return ResetPool(self.world, self._new_world(self.num_envs, self._seed), self.scenario, self._restarting.stages)

    @functools.cached_property
    def steps_per_round(self) -> int:  # type: ignore[override]
        """Judged by how many agents have the first turn."""
        if not self._hooks.defines("acting"):
            return 1
        with torch.inference_mode(False), seeds.GLOBAL_GENERATORS, seeds.SeparateStreams(0, "turns").in_use():
            world = self._new_world(_TURN_SAMPLES, 0)
            seen = StageRunner(self._restarting.stages, world, self._compilation, self._owners(), self._live).run({})
        present, acting = (sum(int(each.sum()) for each in seen[key].values()) for key in ("alive", "acting"))
        return max(1, round(present / max(acting, 1)))

    def restore(self, snapshot: Mapping[str, Tensor]) -> Step:
        lacking = {  # In the first release's snapshots.
            "inner/constants": self._engine.storage.declared.expand(self.num_envs, -1),
            "inner/layout": torch.zeros(self.num_envs, 0, dtype=torch.int32),
        }
        added = "memory/collided"  # Two built-in scenarios have gained it.
        lacking |= {
            f"inner/{name}": torch.zeros_like(each) for name, each in self._engine.fields.items() if name == added
        }
        return super().restore({**lacking, **snapshot} if isinstance(snapshot, Mapping) else snapshot)

    def detach(self) -> None:
        if self.differentiable:
            self._engine.flush()
            self._engine.reload()
            self._engine.renew()
            self._last = self._last and self._hand_out(moved(self._last, self.device, detached=True))

    @property
    def limit_follows_build(self) -> bool:
        """Whether `max_steps` is worked out from the other options, such as a map. A run then does not keep it."""
        return self._plan.follows_build

    def step_limit(self) -> int:
        return self.max_steps

    def episode_info(self, info: Mapping[str, Any], index: Tensor) -> dict[str, Tensor]:
        own = {key: value for key, value in info.items() if key != "success"}
        if not own:
            return {}
        sizes = [group.size for group in self.groups.values()]
        return batched_numbers(own, index, self.num_envs, (*sizes, sum(sizes)))

    def timed_phases(self) -> list[Phase]:
        segments = [] if self._chain else self._stepping.segments
        return [
            *super().timed_phases(),
            *([(self._chain, "launch", "the compiled step")] if self._chain else []),
            *((each, "run", f"compiled: {', '.join(stage.name for stage in each.stages)}") for each in segments),
            (self._engine, "simulate", "physics"),
            (self._hooks, "_run", None),
        ]

    def compiled_parts(self) -> dict[str, str | None]:
        stages = *self._stepping.stages, *self._restarting.stages
        reasons = {stage.name: self._compilation.why_eager(stage.name) for stage in stages}
        if reasons["reset"] is None and any(reasons[stage.name] for stage in self._restarting.stages):
            reasons["reset"] = "it is compiled only together with the hooks that observe"
        return {name: reason for name, reason in reasons.items() if name not in ("holding", "note_alive", "counting")}

    def prefer_eager(self) -> None:
        self._compilation.decline("it is not worth the wait here")

    def picture(self, index: int) -> Picture:
        return self._picture_maker(index)

    @functools.cached_property
    @torch.inference_mode(False)
    def _picture_maker(self) -> PictureMaker:
        return PictureMaker(self._engine, self._hooks, compiled=self._compilation.enabled)

    def heuristic(self) -> Callable[[], Mapping[str, Nested]]:
        if not self._hooks.defines("heuristic"):
            raise ValueError(f"{type(self.scenario).__name__} has no heuristic")
        differs = self.scenario.continuous_actions and not self.continuous_actions
        if differs and not draw_up(self.scenario.build, self.max_steps, True).is_discrete_game:
            raise ValueError("a heuristic gives continuous actions, but this env has continuous_actions=False")
        return standard_mode()(lambda: self._hooks.heuristic(self.world))

    def _locate(self, step: Step) -> None:
        if not self._stages.locating:
            if bodiless := [name for name in self.groups if name not in self._plan.embodied]:
                raise ValueError(f"link_range needs positions, but the agents of {bodiless} have no body")
            self._stages.locating = True
            self._start_runners()
        for name, position in self._stages.positions(self.world)["positions"].items():
            step.frames[name].position = position.to(self.device)

    def _step(self, actions: Any, last: Step) -> Step:
        kernels = self._ready(last, check_masses=self._compilation.steps % _STEPS_PER_MASS_CHECK == 0)
        self._compilation.steps += 1
        if kernels is None or (step := self._step_at_once(kernels, actions, last)) is None:
            step = super()._step(actions, last)
        self._stepped_at = self._engine.buffer._version
        return step

    def static_stepper(self, previous: Stepper) -> Stepper | str:
        kernels = self._ready(last := self._current("step"), check_masses=False)
        if not self._refuse_illegal and any(frame.mask is not None for frame in last.values()):
            return "the env counts illegal actions"
        if kernels is None:
            reasons = [f"{name} is not compiled" for name, reason in self.compiled_parts().items() if reason]
            return f"the env's {next(iter(reasons), 'step is not one call')}"
        if isinstance(previous, ChainStepper) and previous.chain is kernels:
            return previous
        if _REPLAYING not in self._compilation.reasons:
            with self._compilation.linking(_REPLAYING):
                return ChainStepper(previous, kernels, self._engine, self._rules, self._example_actions(last))
        return f"{_REPLAYING} is not compiled, because {self._compilation.reasons[_REPLAYING]}"

    def _ready(self, last: Step, *, check_masses: bool) -> chain.Chain | None:
        """For a step after the `last`. It gives the step's kernels, if they are one call."""
        if self._unfinished:
            raise ValueError("an error left the envs in mid-step, so call env.reset() or env.restore(snapshot) first")
        self._keep_up()
        if check_masses or self._engine.buffer._version != self._stepped_at:  # The user has written to the world.
            self._check_masses()
        if self._chain is not None and self._chain.reads.change():
            self._chain = None
        if self._chain is None and self._compilation.enabled and self.auto_reset and self._home is self.device:
            self._chain = self._chained(last)
        if self._chain is not None:
            self._engine.inspect()
            self.world._draws = 0
        return self._chain

    def _example_actions(self, last: Step) -> dict[str, Nested]:
        generator = torch.Generator(self.device)
        return {name: rules.draw(last[name], generator) for name, rules in self._rules.items()}

    def _keep_up(self) -> None:
        """With what has been done to the scenario, and to the teams' constants."""
        self._build.check()
        if self._live and self._live.follow():
            self._start_runners()
        if len(self._plan.varied) != self._varied:
            self._engine.remodel()
            self._start_runners()

    def _check_masses(self) -> None:
        if self._stability is not None:
            self._engine.flush()
            self._stability.check(members.current().read(self._engine.fields["mass"].detach().amin(0)).min(0))

    def labels(self) -> dict[str, dict[str, Any]]:
        return labels_of(self.scenario, self._plan)

    def export_metadata(self) -> dict[str, Any]:
        known = super().export_metadata()
        return known | robots_of(self._plan, known["labels"])

    def set_options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if not values:
            return {}
        checked = options.build(type(self.scenario), options.values(self.scenario) | dict(values))
        before = {name: getattr(self.scenario, name) for name in values}
        options.assign(self.scenario, {name: getattr(checked, name) for name in values})
        try:
            self._build.check()
        except ValueError:
            options.assign(self.scenario, before)
            raise
        if self._compilation.enabled and self._live.follow(values):
            self._start_runners()
        for runner in (self._stepping, self._looking, self._restarting):
            runner.drop_stale()
        return before

    def _step_at_once(self, kernels: chain.Chain, actions: Any, last: Step) -> Step | None:
        """None, with nothing changed, if the actions need a closer look."""
        engine, actions = self._engine, self._by_group(actions)
        if (values := kernels.run(actions, last)) is None or (fault := engine.take_fault()) == chain.REFUSED:
            return None
        if fault:
            self._unfinished = True
            failed = self._stepping if fault == chain.STEP_FAILED else self._restarting
            failed.explain(failed.stages, kernels.screened)
        step, some_done = self._stepped(values, last)
        if not some_done:
            return step
        seen = kernels.following(values, self._merge)
        obs, masks, alive, at = seen["obs"], seen.get("masks"), seen["alive"], seen.get("positions")
        acting = acting_in(seen)
        frames = {
            name: seeing(frame, obs[name], masks and masks[name], alive[name], acting[name], at and at[name])
            for name, frame in step.frames.items()
        }
        return Step(frames, step.done, state=seen.get("state"), info=step.info, final=step, first=step.done)

    def _advance(self, actions: Mapping[str, Nested]) -> tuple[Step, bool]:
        engine, last = self._engine, self._current("step")
        if self._home is not self.device:
            actions = nested.apply(lambda part: part.to(self._home), actions)
        engine.begin()
        engine.inspect()
        engine.take_events()  # An error may have cut the last step short.
        self.world._draws = 0
        given = {"actions": actions} if self.auto_reset else {"actions": actions, "finished": last.done.to(self._home)}
        self._unfinished = True
        step, some_done = self._stepped(self._stepping.run(dict(given)), last)
        self._unfinished = False
        engine.renew()
        return self._on_device(step), some_done

    def _chained(self, last: Step) -> chain.Chain | None:
        if self._compilation.reasons or not (
            step := self._stepping.whole(given := {"actions": self._example_actions(last)})
        ):
            return None
        if not (restart := self._restarting.whole({})) or not chain.Chain.fits(step, restart):
            return None
        with self._compilation.linking("checking actions"):
            return chain.Chain(step, restart, self._engine, self._rules, given["actions"], last)
        return None

    def _stepped(self, values: Values, last: Step) -> tuple[Step, bool]:
        """From what the stages of a step gave. It also says whether any env is done."""
        some_done, some_absent = self._engine.take_events()
        masks, positions, acting, frames = values.get("masks"), values.get("positions"), acting_in(values), {}
        for name, given in values["rewards"].items():
            reward, weighted, _ = given
            terms: Mapping[str, Tensor] = Terms(weighted, reward.shape)
            if some_absent:
                reward, terms = earned(given, last[name].alive.to(self._home), values["joined"][name])
            frames[name] = Frame(
                obs=values["obs"][name],
                mask=masks and masks[name],
                alive=values["alive"][name],
                acting=acting[name],
                reward=reward,
                terminated=values["terminated"][name],
                truncated=values["truncated"][name],
                reward_terms=terms if weighted else {},
                position=positions and positions[name],
            )
        info = values.get("info", {})
        if "success" in values:
            info["success"] = values["success"]
        frames = frames if len(frames) == 1 else {name: frames[name] for name in self.groups}
        return Step(frames, values["done"], state=values.get("state"), info=info), bool(some_done)

    def _restart(self, where: Tensor, *, asked: bool) -> Step:
        if self._hooks.fault:
            raise ValueError(self._hooks.fault)
        if asked:
            self._keep_up()
            self._stepped_at = -1  # The hook may set masses.
        self.world._draws, where = 0, where.to(self._home)
        self._engine.begin()
        others_unfinished, self._unfinished = self._unfinished and not where.all(), True
        values = self._restarting.run_where(where) or self._pool.deliver(where, afresh=asked)
        self._unfinished = others_unfinished
        return self._seen(values)

    def _merge(self, index: Tensor, new: Tensor, old: Tensor) -> Tensor:
        if new.shape != old.shape or new.dtype != old.dtype:
            raise ValueError(
                f"{type(self.scenario).__name__} gave {old.dtype} {list(old.shape)} during an episode, "
                f"but {new.dtype} {list(new.shape)} at its start: they must be alike"
            )
        return super()._merge(index, new, old)

    def _look(self) -> Step:
        self._keep_up()
        self._engine.begin()
        step = self._seen(self._looking.run({}))
        self._engine.renew()
        return step

    def _seen(self, values: Values) -> Step:
        done = torch.zeros(self.num_envs, dtype=torch.bool, device=self._home)
        return self._on_device(Step(frames_in(values, self.groups), done, state=values.get("state")))

    def _on_device(self, step: Step) -> Step:
        return step if self._home is self.device else moved(step, self.device)

    def _reseed(self, seed: int) -> None:
        self._engine.fields["seed"].fill_(seed)
        self._engine.fields["episode"].zero_()
        self._engine.fields["env_id"].copy_(torch.arange(self.num_envs) + self.index_offset)

    def _state(self) -> Nested:
        self._engine.flush()
        return self._engine.fields

    def _load(self, state: Nested) -> None:
        for name, field in self._engine.fields.items():
            field.copy_(state[name])
        self._engine.reload()
        self.world._draws, self._unfinished = 0, False
        changed = (self._engine.fields["constants"] != self._engine.storage.declared).any(0).view(-1, len(CONSTANTS))
        owners = self._plan.owners
        self._plan.varied.update((owners[body].name, CONSTANTS[k]) for body, k in changed.nonzero().tolist())

    def _new_world(self, num_envs: int, seed: int) -> World:
        engine = (DifferentiableEngine if self.differentiable else Engine)(self._plan, num_envs, self._home)
        engine.fields["seed"].fill_(seed)
        return World(engine)

    def _rehearse(self, seed: int, num_envs: int) -> FoundSpaces:
        counts = {team.count for team in self._plan.teams.values()}
        size = min(set(range(3, 4 + len(counts))) - counts)  # So that [env] cannot pass for [agent].
        world, dry = self._new_world(size, seed), self._compilation.enabled
        found = rehearse(world, self._hooks, self._stages, self._actuators.spaces, self._owners(), dry=dry)
        per_env = _STATE_COPIES * world._engine.storage.env_bytes + _OBSERVATION_COPIES * found.seen_bytes
        require_memory(num_envs * per_env, f"num_envs={num_envs:,}", self._home)
        return found

    def _owners(self) -> list[Any]:
        """Of the user's code."""
        agents = [team.agent for team in self._plan.teams.values() if team.agent]
        owners = [self.scenario, *(agent.dynamics for agent in agents), *(agent.script for agent in agents)]
        sensors = [sensor for team in self._plan.teams.values() for sensor in team.sensors.values()]
        return [*owners, *(sensor for sensor in sensors if isinstance(sensor, Sensor))]
