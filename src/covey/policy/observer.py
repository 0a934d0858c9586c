"""From a `Step` to what the learners see: a batch for each policy and opponent, and each learner's view of them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.connectors import NormalizeObs
from covey.connectors.base import Samples, flow_of, ignore_stacks
from covey.connectors.pipeline import Pipeline
from covey.core import spaces
from covey.core.env import locate
from covey.core.heads import Heads
from covey.core.step import Step, heads_of
from covey.data.batch import Batch
from covey.data.named_columns import NamedColumns
from covey.policy.config import RunConfig
from covey.policy.runner import PolicyRunner, View
from covey.util import nested
from covey.util.nested import Nested

_OF_ONE_POLICY = ("obs", "mask", "action", "memory", "extras", "position", "links")


class Observer(nn.Module):
    """Its weights are the running moments of the env's state, and of what the opponents observe."""

    def __init__(
        self, config: RunConfig, runners: Sequence[PolicyRunner], names: Sequence[str], state_space: spaces.Space | None
    ) -> None:
        """`names` has that of the policy of each of the `runners`."""
        super().__init__()
        algorithm, self._masked = config.algo, config.use_masks
        self._central, self._locates = algorithm.centralized, algorithm.link_range is not None
        self._state_space = state_space if self._central else None
        self.state = _normalizer() if self._state_space is not None and algorithm.normalize_obs else None
        if self.state is not None and state_space is not None:
            self.state.observation_space(state_space, state_space)
        self.runners: dict[str, list[int]] = {}
        """For each learning policy, and then each opponent in each group: the indices of its runners."""
        self.pipelines: dict[str, Pipeline] = {}
        self.heads: dict[str, Heads] = {}
        self.agents: dict[str, int] = {}
        self.opponents = nn.ModuleList()
        self.learning = [name for name, spec in config.policies.items() if spec.learns]
        for name in self.learning:
            self.runners[name] = [i for i, played in enumerate(names) if played == name]
            module = runners[self.runners[name][0]].module
            self._add(name, module.pipeline, module.task.heads, module.task.agents)
        # A replay buffer is large, so it keeps the opponents only for a critic that reads them.
        if config.critics_see_opponents and (self._central or not algorithm.replays):
            for i, (runner, played) in enumerate(zip(runners, names, strict=True)):
                if played not in self.learning:
                    group, columns = runner.group, runner.columns or range(runner.group.size)
                    connectors = [_normalizer()] if algorithm.normalize_obs else []
                    self.opponents.append(pipeline := Pipeline(connectors, group.observation_space, group.action_space))
                    self.runners[name := f"opponent/{group.names[columns[0]]}"] = [i]
                    self._add(name, pipeline, heads_of(group), len(columns))

    def state_features(self, own: Sequence[str]) -> int:
        """The width of `Batch.state`, for a learner of the policies `own`."""
        if self._state_space is not None or not self._central:
            return 0 if self._state_space is None else spaces.feature_count(self._state_space)
        others = [name for name in self.runners if name not in own]
        return sum(self.agents[name] * spaces.feature_count(self.pipelines[name].observation_space) for name in others)

    def observe(
        self, step: Step, runners: Sequence[PolicyRunner], samples: Samples | None = None
    ) -> tuple[dict[str, Batch], dict[PolicyRunner, View]]:
        """A batch ``[env, agent]`` for each name, and the views from which the learning runners can reply.

        In training, `samples` gains those of the running moments.
        """
        if self._locates:
            locate(step)
        batches, views, state = {}, {}, self._env_state(step, samples)
        for name, indices in self.runners.items():
            parts = []
            for runner in map(runners.__getitem__, indices):
                frame = runner.share_of(step.frames[runner.group.name])
                if name in self.learning:
                    view = views[runner] = runner.see(frame, samples=samples, masked=self._masked)
                    batch, stored = view.batch, view.replay_input
                else:
                    flow = flow_of(frame.obs, frame.mask, frame.acting, samples)
                    stored = self.pipelines[name].to_policy(flow, {})
                    batch = Batch(obs=flow.obs, mask=flow.mask, alive=frame.alive, acting=frame.acting, extras={})
                    batch.memory = batch.position = batch.links = None
                parts.append(batch)
                vars(batch)["replay_input"] = stored
            batches[name] = parts[0] if len(parts) == 1 else Batch(functools.partial(_joined_column, parts))
            batches[name].state = state
        return batches, views

    def view(self, batches: Mapping[str, Batch], own: Sequence[str]) -> Batch:
        """`batches` as one, from the side of a learner of the policies `own`."""
        return Batch(functools.partial(self._column, batches, own))

    def _column(self, batches: Mapping[str, Batch], own: Sequence[str], name: str) -> Any:
        parts = [batches[policy] for policy in own]
        if name == "parts":
            return parts
        if name == "others":
            return {policy: batch for policy, batch in batches.items() if policy not in own}
        if name == "next":
            return self.view({policy: batch.next for policy, batch in batches.items()}, own)
        if name == "state":
            if self._state_space is not None or not self._central or len(batches) == len(own):
                return None if self._state_space is None else parts[0].state
            return torch.cat([self._features(policy, batches[policy]) for policy in batches if policy not in own], -1)
        if len(parts) == 1 or name == "time":
            return getattr(parts[0], name)
        if name in _OF_ONE_POLICY:
            raise ValueError(f"the policies {list(own)} learn together, so each has its own {name} in batch.parts")
        columns = [getattr(part, name) for part in parts]
        return NamedColumns.joined(columns) if isinstance(columns[0], NamedColumns) else torch.cat(columns, -1)

    def _add(self, name: str, pipeline: Pipeline, heads: Heads, agents: int) -> None:
        self.pipelines[name], self.heads[name], self.agents[name] = pipeline, heads, agents

    def _features(self, name: str, batch: Batch) -> Tensor:
        return (spaces.features(self.pipelines[name].observation_space, batch.obs) * batch.alive[..., None]).flatten(-2)

    def _env_state(self, step: Step, samples: Samples | None) -> Tensor | None:
        if self._state_space is None:
            return None
        flow = flow_of(step.state, None, torch.ones_like(next(iter(step.values())).alive[:, 0]), samples)
        if self.state is not None:
            self.state.to_policy(flow)
        return spaces.features(self._state_space, flow.obs)


def side_by_side(parts: Sequence[Nested]) -> Nested:
    """A policy's agents are those of its runners, in their order."""
    if len(parts) == 1:
        return parts[0]
    try:
        return nested.apply(lambda *each: torch.cat(each, 1), *parts)
    except (ValueError, TypeError):
        raise ValueError("groups that share a policy must all have masks, or all have none") from None


def _normalizer() -> NormalizeObs:
    """For what a critic reads as one vector."""
    ignore_stacks(normalizer := NormalizeObs())
    return normalizer


def _joined_column(parts: Sequence[Batch], name: str) -> Any:
    return side_by_side([getattr(part, name) for part in parts])
