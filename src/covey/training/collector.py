"""Playing the training envs into a rollout. A step is two functions of rows, with the env's own step between them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.algos import settings
from covey.algos.compilation import Compilation
from covey.connectors.base import Samples
from covey.core.env import Env, locate
from covey.core.step import Step, heads_of
from covey.core.stepping import Buffers, Stepper, as_step, mean_numbers, require_finite_step, stepper_for
from covey.data.batch import Batch
from covey.data.rollout import Rollout
from covey.parallel import process_group
from covey.policy.critics import Critics, is_central
from covey.policy.mapping import PolicyMapping
from covey.policy.module import PolicyModule
from covey.policy.observer import side_by_side
from covey.policy.runner import PolicyRunner, View, gather, locate_for, someone_waits, turns_error
from covey.training import stagger
from covey.training.episode_totals import learning_agents, starting_totals, tally, with_room
from covey.training.overrides import ActionOverrides, Moment
from covey.training.posthumous import PosthumousCredit
from covey.training.recent_episodes import RecentEpisodes
from covey.training.step_numbers import StepNumbers, by_policy
from covey.training.storage import ReplayStorage, RolloutStorage
from covey.util import members, nested
from covey.util.moments import Moments
from covey.util.nested import Nested, Tensors
from covey.util.tracing import is_tracing

_OF_A_STEP = ("step", "acting", "act", "storing", "settle", "summary")  # the parts that use a stepper's tensors


class Collector:
    def __init__(
        self, env: Env, first: Step, mapping: PolicyMapping, critics: Critics, compilation: Compilation
    ) -> None:
        """It keeps its agents' memories, for the runners of `mapping`."""
        self._env, self._mapping, self._observer, self._compilation = env, mapping, critics.observer, compilation
        self._overrides = ActionOverrides()
        players = [each.player for runner in mapping.all_runners for each in runner.members]
        self._has_scripts = any(not isinstance(player, PolicyModule | None) for player in players)
        self._explore = {
            name: functools.partial(compilation.algorithm.explore, nets, actor)
            for nets in critics.networks
            for name, actor in zip(nets.names, nets.actors, strict=True)
        }
        self._generator, self._owners = critics.networks[0].generator, [mapping.all_modules, self._observer]
        algorithm, group = critics.algorithm, process_group.current()
        turns = settings.rollout_turns(algorithm, mapping.config.num_envs)
        self.horizon = turns * (per_turn := group.lead(lambda: env.steps_per_round))
        """How many steps of the envs make a round."""
        self._forget = forget = functools.partial(compilation.forget, *_OF_A_STEP)
        self._rollout, self._replays = Rollout(self.horizon, env.device, compilation.forget), algorithm.replays
        common = compilation, self._observer, self._rollout, self._observer.observe(first, mapping.all_runners)[0]
        self._posthumous = PosthumousCredit(*common, critics.networks, per_turn)
        self._has_team = sum(each.size for each in env.groups.values()) > 1  # A lone agent's death ends its episode.
        self.storage = (ReplayStorage if self._replays else RolloutStorage)(*common, self._posthumous)
        self._numbers = StepNumbers(env, [algorithm, *critics.networks] if compilation.own_code else [], forget)
        self._check_turns(first, 0)
        with members.current().paused():
            self.recent = RecentEpisodes(env, group.size, learning_agents(mapping))
        self.recents = [self.recent]
        """In a batch of runs, these are set to its members' own."""
        self._stagger = stagger.Stagger(env, self.horizon)
        self._memories = Buffers(forget, _blank_memories(mapping.all_runners, first))
        self._totals, self._stepper = Buffers(forget, starting_totals(first)), self._starting_at(first)
        self._moments: dict[int, Moments] = {}  # that take samples, by their ids
        self._outcome: Nested = None  # the stepper's tensors, for which the totals have room

    @torch.no_grad()
    def use(self, overrides: ActionOverrides) -> None:
        """Before any step is played or restored."""
        self._overrides, first = overrides, self._stepper.latest
        self._owners += [runner.module for runner in overrides.runners]
        self._memories.assign(_blank_memories([*self._mapping.all_runners, *overrides.runners], first))
        for runner in overrides.runners:  # Connectors are checked as they first run, which a trace must not do.
            runner.copy().see(runner.share_of(first[runner.group.name]))

    @torch.no_grad()
    def collect(self, steps: int, moments: Sequence[Moments] = ()) -> None:
        """Step every env that many times, and read back once.

        Running moments take in the rollout afterwards; or after each step, if they are given here as new `moments`.
        """
        self._stepper = stepper = stepper_for(self._stepper, static=not self._why_python())
        stepper.begin()
        self._overrides.begin()
        if stepper.is_static:  # After a fault, it plays again from here through the public step, for the error.
            rest = [self._memories.value, self._stagger.tensors, [[*each.buffers()] for each in moments]]
            rest.append(self._overrides.tensors)
            start, drawn = nested.apply(torch.clone, [self._totals.value, rest]), self._generator.get_state()
        elif members.current().count > 1:
            raise RuntimeError(self._why_python() or stepper.reason or "the env's step is not static")
        reads = self._play(steps, gradually=bool(moments))  # for each member of a batch of runs
        members.require_sound(faulty := [bool(read["flags"][0]) or not stepper.is_sound(read["env"]) for read in reads])
        if stepper.is_static and any(faulty):
            stepper.undo()
            self._totals.assign(start[0])
            nested.assign(rest, start[1])
            self._generator.set_state(drawn)
            self._compilation.flags.zero_()
            self._stepper = stepper = self._starting_at(stepper.latest)
            reads = self._play(steps, gradually=bool(moments))
        stepper.accept(steps)
        for recent, read in zip(self.recents, reads, strict=True):
            recent.add(read["episodes"], stepper.numbers, read["running"], steps)
        staggers = self._stagger.is_active
        if staggers and not self._stagger.review([read["stagger"] for read in reads]) and not self._compilation.native:
            stepper.cut.zero_()
            self._forget()
        if self._has_team:
            self._posthumous.review([read["posthumous"] for read in reads])
        self._steps, self._statuses, self._is_taken_in = steps, [read["storage"] for read in reads], bool(moments)

    @torch.no_grad()
    def close(self) -> None:
        """Hand the rollout on, to the running moments and the storage."""
        if self._moments and not self._is_taken_in:
            self._compilation.run("moments", functools.partial(self._take_in, 0, self._steps))
        self.storage.close(self._steps, self._statuses)

    def state(self) -> dict[str, Nested]:
        """With it and the state of `recent`, the run continues bit for bit, if the env can take snapshots."""
        state: dict[str, Nested] = {"replay": self.storage.state(), "posthumous": self._posthumous.state()}
        if self._env.has_snapshots:
            state |= {"env": self._env.snapshot(), "episodes": self._totals.value, "stagger": self._stagger.state()}
            state["memory"] = self._memories.value
            state["substitutes"] = self._overrides.state()  # as checkpoints call them
        return state

    def restore(self, saved: Mapping[str, Tensor], seed: int | None) -> None:
        """If the episodes that were under way are lost, new ones begin from `seed`, unless that is None."""

        def part(name: str) -> Tensors:
            return {key: value.to(self._env.device, copy=True) for key, value in nested.under(name, saved).items()}

        self.storage.restore(nested.under("replay", saved), same_episodes=self._env.has_snapshots)
        self._posthumous.restore(nested.under("posthumous", saved), same_episodes=self._env.has_snapshots)
        self.recent.restore(nested.under("recent", saved))
        if self._env.has_snapshots:
            self._stepper = self._starting_at(self._env.restore(nested.under("env", saved)))
            self._totals.assign(self._totals.value | part("episodes"))
            self._stagger.restore(part("stagger"))
            self._overrides.restore(part("substitutes"))
            self._memories.assign([own | part(f"memory/{i}") for i, own in enumerate(self._memories.value)])
        elif seed is not None:
            self._stepper = self._starting_at(self._env.reset(seed=seed))
            self._totals.assign(starting_totals(self._stepper.latest))
        self._compilation.forget()

    def _play(self, steps: int, *, gradually: bool) -> list[Any]:
        """It gives each member's `_summary`, as arrays."""
        stepper, done, at_random = self._stepper, 0, min(self.storage.random_steps, steps)
        if reason := self._why_python() or stepper.reason:
            self._compilation.rule_out("step", reason)
        while done < steps:
            explores = done >= at_random
            times = 1 if gradually or not stepper.is_static else (steps if explores else at_random) - done
            if stepper.is_static:
                self._compilation.run("step", functools.partial(self._step, explores), self._owners, times=times)
            else:
                self._step_in_python(explores, done)
            if gradually:
                self._take_in(done, done + 1)
            done += times
        return nested.unpack(*self._compilation.run("summary", functools.partial(self._summary, steps)))

    def _step(self, explores: bool) -> None:
        self._compilation.run("acting", self._acting(explores), self._owners)
        self._stepper.step(cutting=True)
        self._compilation.run("storing", self._store, self._owners)

    def _step_in_python(self, explores: bool, time: int) -> None:
        """The same, with each error raised at once."""
        compilation, act = self._compilation, self._acting(explores)
        self._check_turns(self._stepper.latest, time)
        act() if self._why_python() else compilation.run("acting", act, self._owners)
        compilation.check(act)
        self._stepper.step(cutting=self._stagger.is_active)
        self._numbers.take(self._stepper.latest)
        compilation.run("storing", self._store, self._owners)
        compilation.check(self._store)

    def _acting(self, explores: bool) -> Callable[[], None]:
        """A method's recording is found sooner than a partial's."""
        return self._act if explores else functools.partial(self._act, explores=False)

    def _act(self, explores: bool = True) -> None:
        stepper, totals = self._stepper, self._totals.value  # Those gain a key for each reward, which it need not see.
        given = self._carried(length=totals["length"], playing=totals["playing"], episodes=self._overrides.episodes)
        if self._why_python():
            found = self._decide(explores, given, stepper.latest)
        else:
            decide = functools.partial(self._decide, explores)
            found = self._compilation.call("act", decide, given, self._owners, rows=explores, optional=True)
        self._rollout.write("before", found["before"])
        self._memories.assign(found["memories"])
        stepper.actions.assign(found["actions"])
        if "cut" in found:
            stepper.cut.copy_(found["cut"])

    def _store(self) -> None:
        if (outcome := self._stepper.outcome.value) is not self._outcome:  # It may have new terms of the reward.
            self._totals.assign(with_room(self._totals.value, as_step(self._stepper.now.value, outcome)))
            self._outcome = outcome
        given = self._carried(outcome=outcome, totals=self._totals.value, numbers=self._numbers.latest_info.value)
        settle = functools.partial(self._settle, not self._stepper.is_static)
        found = self._compilation.call("settle", settle, given, self._owners, optional=True)
        self._rollout.write("after", found["after"])
        nested.assign([self._memories.value, self._totals.value, given.stagger], found["carried"])
        self._rollout.cursor.add_(1)
        self._overrides.restart(outcome["done"], self._generator)

    def _carried(self, **more: Nested) -> Batch:
        carried = {"memories": self._memories.value} | more
        staggers = self._stagger.is_active or self._compilation.native  # It costs a kernel less than a new trace would.
        return Batch(now=self._stepper.now.value, stagger=self._stagger.tensors if staggers else {}, **carried)

    def _decide(self, explores: bool, given: Batch, step: Step | None = None) -> dict[str, Any]:
        """The actions, with what is to be kept of this moment. Those who need Python get the real `step`."""
        step, everyone, samples = step or as_step(self._lent(given.now)), self._runners(given), Samples()
        runners = everyone[: len(self._mapping.all_runners)]
        moment = Moment(step, everyone[len(runners) :], given.episodes, self._generator)
        batches, views = self._observer.observe(step, runners, samples)
        replies, added = dict[PolicyRunner, Nested](), dict[str, dict[str, Any]]()
        for name, module in self._mapping.learning.items():
            batch, own = batches[name], [runners[i] for i in self._observer.runners[name]]
            if explores:
                columns = dict(self._compilation.call(f"{name}/explore", self._explore[name], batch))
                chosen = columns["action"], columns.pop("next_memory", None)
            else:
                columns, chosen = {}, module.actor.act_at_random(batch, self._generator)
            played = []
            for runner, (values, memory) in zip(own, _split(chosen, [views[r] for r in own]), strict=True):
                played.append(self._overrides.choose(moment, runner, views[runner], values))
                replies[runner] = runner.reply(views[runner], played[-1][0], memory)
            action, opponents = side_by_side(played)
            added[name] = ({} if self._replays else columns) | {"action": list(action)}
            if opponents is not None and not self._replays:  # Only a replay buffer can learn from another's turns.
                added[name]["acting"] = batch.acting & ~opponents
        for runner in runners:
            if runner not in replies:  # An opponent that always played alike would be too easy to exploit.
                frame = runner.share_of(step.frames[runner.group.name])
                replies[runner] = runner.play(frame, self._generator, deterministic=False, step=step, training=True)
        for name in [name for name in batches if name not in added]:
            (runner,), shape = [runners[i] for i in self._observer.runners[name]], batches[name].alive.shape
            added[name] = {"action": heads_of(runner.group).read(replies[runner], shape, self._env.device, "action")}
        actions = {}
        for name, frame in step.frames.items():
            own = [runner for runner in runners if runner.group.name == name]
            actions[name] = own[0].rules.canonical(gather(own, [replies[r] for r in own]), frame.alive.shape)
        self._moments.update((id(moments), moments) for moments, _, _ in samples)
        length = given.stagger and given.length + given.playing
        return ({"cut": stagger.due(given.stagger, length)} if given.stagger else {}) | {
            "before": self._kept(batches, added) | {"samples": [(id(moments), *rest) for moments, *rest in samples]},
            "memories": [runner.memory for runner in everyone],
            "actions": actions,
        }

    def _settle(self, checks: bool, given: Batch) -> dict[str, Any]:
        """What is to be kept of a step's outcome, and what is carried on. It `checks` what the stepper does not."""
        outcome, runners = self._lent(given.outcome), self._runners(given)
        step = as_step(given.now, outcome)
        if checks:
            require_finite_step(step)
        frames = [runner.share_of(step.frames[runner.group.name]) for runner in runners]
        for runner, frame in zip(runners, frames, strict=True):
            runner.earn(frame)
        after = self._kept(self._observer.observe(_finite(step.final), runners)[0], {})  # Before the memories clear.
        for runner, frame in zip(runners, frames, strict=True):
            runner.forget(frame.terminated | frame.truncated, step.done) if runner.memory else None
        earned = [{"reward": f.reward, "terminated": f.terminated, "truncated": f.truncated} for f in frames]
        after["earned"] = {name: side_by_side([earned[i] for i in at]) for name, at in self._observer.runners.items()}
        if self._numbers.columns:
            info = given.numbers if checks else {key.removeprefix("info/"): x for key, x in outcome["numbers"].items()}
            own = {name: [runners[i] for i in at] for name, at in self._observer.runners.items()}
            after["numbers"] = by_policy(self._numbers.columns, step, info, given.totals, own)
        totals, so_far = tally(given.totals, step)
        so_far |= {"logged_for": stagger.logged_for(given.stagger, so_far["length"])} if given.stagger else {}
        after |= {"done": step.done, "cut": outcome["cut"], "episodes": so_far | mean_numbers(outcome)}
        if self._has_team:
            cut_short = functools.reduce(torch.bitwise_or, (frame.truncated.any(1) for frame in step.frames.values()))
            after["timed_out"] = step.done & cut_short
        staggered = given.stagger and stagger.after(given.stagger, so_far["length"], step.done, outcome["cut"])
        return {"after": after, "carried": [[runner.memory for runner in runners], totals, staggered]}

    def _runners(self, given: Batch) -> list[PolicyRunner]:
        """The mapping's, and then those of the overrides."""
        runners = [runner.copy() for runner in (*self._mapping.all_runners, *self._overrides.runners)]
        for runner, memory in zip(runners, given.memories, strict=True):
            runner.memory = dict(self._lent(memory))
        return runners

    def _lent(self, value: Nested) -> Nested:
        """A copy, if the user's code might keep it past this step."""
        return nested.apply(torch.clone, value) if self._compilation.own_code and not is_tracing() else value

    def _kept(self, batches: Mapping[str, Batch], added: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        policies = {
            name: {column: getattr(batch, column) for column in self.storage.columns} | added.get(name, {})
            for name, batch in batches.items()
        }
        return {"policies": policies, "state": next(iter(batches.values())).state}

    def _summary(self, steps: int) -> tuple[Tensor, Nested]:
        after = self._rollout.read("after", slice(steps))
        found = {
            "episodes": self.recent.latest(after["episodes"], after["done"] & ~after["cut"]),
            "running": self._totals.value,
            "stagger": self._stagger.tensors,
            "storage": self.storage.status(steps),
            "posthumous": self._posthumous.status(steps) if self._has_team else None,
            "env": self._stepper.status(),
            "flags": self._compilation.flags,
        }
        self._rollout.cursor.zero_()
        return nested.pack(found)

    def _take_in(self, start: int, stop: int) -> None:
        for key, samples, where in self._rollout.read("before", slice(start, stop))["samples"]:
            self._moments[key].update(samples, where)

    def _starting_at(self, latest: Step) -> Stepper:
        locate_for(self._mapping.all_runners, latest)
        if self._compilation.algorithm.link_range is not None:
            locate(latest)
        return Stepper(self._env, latest, self._forget)

    def _why_python(self) -> str | None:
        """Why acting cannot be a function of rows, if it cannot."""
        return self._overrides.reason or ("a heuristic or a script plays some agents" if self._has_scripts else None)

    def _check_turns(self, step: Step, time: int) -> None:
        algorithm = self._compilation.algorithm
        for name, module in self._mapping.learning.items():
            for runner in map(self._mapping.all_runners.__getitem__, self._observer.runners[name]):
                if someone_waits(runner.share_of(step.frames[runner.group.name])):
                    if module.teamwork:
                        raise turns_error(module.teamwork)
                    if self._replays and any(map(is_central, self._mapping.learning.values())):
                        advice = ". For turns, use dqn, sac, td3, ddpg, ppo, mappo, a2c, pg or dreamer"
                        central = algorithm.centralized or algorithm.joint
                        raise turns_error(algorithm.name if central else "a critic_encoder", advice * central)
                    self.storage.note_turns(time)


def _blank_memories(runners: Sequence[PolicyRunner], step: Step) -> list[Tensors]:
    return [runner.blank(runner.share(step[runner.group.name].alive).shape) for runner in runners]


def _finite(final: Any) -> Any:
    """That `Step`, changed to have only finite numbers. After a life, an env may show anything."""

    def finite(part: Tensor) -> Tensor:
        return part.nan_to_num(0, 0, 0) if part.is_floating_point() else part

    for frame in final.frames.values():
        frame.obs, frame.position = nested.apply(finite, frame.obs), nested.apply(finite, frame.position)
    final.state = nested.apply(finite, final.state)
    return final


def _split(value: Any, views: list[View]) -> list[Any]:
    """The inverse of `side_by_side`."""
    if len(views) == 1:
        return [value]
    sizes = [view.flow.acting.shape[1] for view in views]
    return [nested.apply(lambda x, i=i: x.split(sizes, 1)[i], value) for i in range(len(views))]
