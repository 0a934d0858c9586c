"""Playing the training envs, and storing what happens."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from covey.algos import settings
from covey.algos.compilation import Compilation
from covey.algos.off_policy import Replaying
from covey.core import host, nested
from covey.core.env import Env, cut_short, steps_per_round
from covey.core.nested import Nested, Tensors
from covey.core.step import Step, heads_of
from covey.data.batch import Batch
from covey.parallel import process_group
from covey.policy.critics import Critics, is_central
from covey.policy.mapping import PolicyMapping, require_finite
from covey.policy.observer import side_by_side
from covey.policy.runner import PolicyRunner, View, gather, locate_for, require_no_turns
from covey.training.episodes import Episodes, RecentEpisodes, learning_agents
from covey.training.stagger import Stagger
from covey.training.storage import ReplayStorage, RolloutStorage, Storage
from covey.training.substitutes import Substitutes


class Collector:
    def __init__(
        self, env: Env, first: Step, mapping: PolicyMapping, critics: Critics, compilation: Compilation
    ) -> None:
        """It keeps its agents' memories in `mapping`, which must be its own."""
        self._env, self._step, self._mapping, self._observer = env, first, mapping, critics.observer
        self._compilation = compilation
        self.substitutes = Substitutes()
        self._explore = {
            name: functools.partial(compilation.algorithm.explore, nets, actor)
            for nets in critics.networks
            for name, actor in zip(nets.names, nets.actors, strict=True)
        }
        self._generator = critics.networks[0].generator
        self._runners = {
            name: [mapping.all_runners[i] for i in places] for name, places in self._observer.runners.items()
        }
        algorithm, group = critics.algorithm, process_group.current()
        turns = settings.rollout_turns(algorithm, mapping.config.num_envs)
        self.horizon = turns * group.lead(lambda: steps_per_round(env))
        """How many steps of the envs make a round."""
        example, self._replays = self.look()[0], algorithm.replays
        self.storage: Storage
        if isinstance(algorithm, Replaying):
            central = any(map(is_central, mapping.learning.values()))
            self.storage = ReplayStorage(algorithm, self._observer, example, allows_turns=not central)
        else:
            self.storage = RolloutStorage(algorithm, self._observer, example, self.horizon)
        self._check(example)
        self._episodes = Episodes(env, first, learning_agents(mapping))
        self.recent = RecentEpisodes(env, group.size, self._episodes.figures)
        self._stagger = Stagger(env, self.horizon)

    def look(self) -> tuple[dict[str, Batch], dict[PolicyRunner, View]]:
        """What the agents see now."""
        return self._observer.observe(self._step, self._mapping.all_runners)

    @torch.no_grad()
    def collect(self, steps: int) -> None:
        """Step every env that many times."""
        for _ in range(steps):
            self._advance()

    @torch.no_grad()
    def close_round(self) -> None:
        self.storage.close({} if self._replays else self.look()[0])

    def state(self) -> dict[str, Nested]:
        """With it, the run continues bit for bit, if the env can take snapshots."""
        state: dict[str, Nested] = {"replay": self.storage.state(), "recent": self.recent.figures}
        if self._env.has_snapshots:
            state |= {"env": self._env.snapshot(), "episodes": self._episodes.state(), "stagger": self._stagger.state()}
            state["memory"] = [runner.memory for runner in self._remembering]
            state["substitutes"] = self.substitutes.state()
        return state

    def restore(self, saved: Mapping[str, Tensor], seed: int | None) -> None:
        """If the episodes that were under way are lost, new ones begin from `seed`, unless that is None."""

        def part(name: str) -> Tensors:
            return {key: value.to(self._env.device, copy=True) for key, value in nested.under(name, saved).items()}

        self.storage.restore(nested.under("replay", saved), same_episodes=self._env.has_snapshots)
        self.recent.figures = {
            name: rows.to(torch.float64, copy=True) for name, rows in nested.under("recent", saved).items()
        }
        if self._env.has_snapshots:
            self._step = self._env.restore(nested.under("env", saved))
            self._episodes.restore(nested.under("episodes", saved))
            self._stagger.restore(part("stagger"))
            self.substitutes.restore(part("substitutes"))
            for i, runner in enumerate(self._remembering):
                runner.memory = part(f"memory/{i}")
        elif seed is not None:
            self._step = self._env.reset(seed=seed)
            self._episodes = Episodes(self._env, self._step, learning_agents(self._mapping))

    @property
    def _remembering(self) -> list[PolicyRunner]:
        return [*self._mapping.all_runners, *self.substitutes.runners]

    def _advance(self) -> None:
        mapping, runners = self._mapping, self._mapping.all_runners
        for name, frame in self._step.frames.items():
            require_finite(frame.obs, f"group {name!r}: obs")
        batches, views = self._observer.observe(self._step, runners, training=True)
        self._check(batches)
        replies = self._act(batches, views)
        actions = {name: gather(own, [replies[runner] for runner in own]) for name, own in mapping.runners.items()}
        step = self._env.step(actions)
        if (cut := self._stagger.due(step.done, self._episodes.next_length)) is not None:
            step = cut_short(self._env, step, cut)
        self._step = step

        for name, frame in step.frames.items():
            require_finite(frame.reward, f"group {name!r}: reward")
        frames = {runner: runner.share_of(step.frames[runner.group.name]) for runner in self._remembering}
        for runner, frame in frames.items():
            runner.earn(frame)
        for name, batch in batches.items():
            outcomes = [(frames[r].reward, frames[r].terminated, frames[r].truncated) for r in self._runners[name]]
            batch.reward, batch.terminated, batch.truncated = side_by_side(outcomes)
        self.storage.add(batches, self._final(step), step.done)  # It reads the memories before they clear.
        for runner, frame in frames.items():
            if runner.memory and host.some(ended := frame.terminated | frame.truncated):
                runner.forget(ended)
        self.substitutes.restart(step.done, self._generator)
        self.recent.add(self._episodes.add(step, uncounted=cut))

    def _check(self, batches: Mapping[str, Batch]) -> None:
        for name, module in self._mapping.learning.items():
            if module.teamwork:
                require_no_turns(batches[name], module.teamwork)
        self.storage.check(batches)

    def _act(self, batches: Mapping[str, Batch], views: Mapping[PolicyRunner, View]) -> dict[PolicyRunner, Nested]:
        """Each runner's action for the env. The `batches` gain theirs."""
        replies: dict[PolicyRunner, Nested] = {}
        for name, module in self._mapping.learning.items():
            batch, runners = batches[name], self._runners[name]
            if self.storage.warm:
                columns = self._compilation.call(f"{name}/explore", self._explore[name], batch)
                chosen = columns["action"], columns.pop("next_memory", None)
                vars(batch).update(columns)
            else:
                chosen = module.actor.act_at_random(batch, self._generator)
            played = []
            for runner, (values, memory) in zip(runners, _split(chosen, [views[r] for r in runners]), strict=True):
                played.append(self.substitutes.choose(self._step, runner, views[runner], values, self._generator))
                replies[runner] = runner.reply(views[runner], played[-1][0], memory)
            batch.action, opponents = side_by_side(played)
            if opponents is not None and not self._replays:  # Only a replay buffer can learn from another's turns.
                batch.acting = batch.acting & ~opponents
        for runner in self._mapping.all_runners:
            if runner not in replies:  # An opponent that always played alike would be too easy to exploit.
                locate_for([runner], self._step)
                frame = runner.share_of(self._step.frames[runner.group.name])
                replies[runner] = runner.play(frame, self._generator, deterministic=False, step=self._step)
        for name in batches.keys() - self._mapping.learning.keys():
            (runner,), batch = self._runners[name], batches[name]
            batch.action = heads_of(runner.group).read(replies[runner], batch.alive.shape, self._env.device, "action")
        return replies

    def _final(self, step: Step) -> dict[str, Batch] | None:
        """What was seen before any env restarted, if a life was truncated; or with replay, if anything ended."""
        if not (self._replays and step.final is not None) and not any(
            host.some(each.truncated) or (self._replays and host.some(each.terminated)) for each in step.frames.values()
        ):
            return None
        for name, last in (step.final or step).items():
            require_finite(last.obs, f"group {name!r}: the last obs of a truncated life", step[name].truncated)
        return self._observer.observe(step.final or step, self._mapping.all_runners)[0]


def _split(value: Any, views: list[View]) -> list[Any]:
    """The inverse of `side_by_side`."""
    if len(views) == 1:
        return [value]
    sizes = [view.flow.acting.shape[1] for view in views]
    return [nested.apply(lambda x, i=i: x.split(sizes, 1)[i], value) for i in range(len(views))]
