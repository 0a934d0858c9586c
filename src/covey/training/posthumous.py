"""Posthumous credit assignment: what an agent earns after its death is added to the reward of the step that killed it.

So every algorithm learns from it, and may treat a death as any other termination. What lies beyond the rollout, or
beyond a time limit, is estimated by a small critic. That is made only once a dead agent has been paid.

An agent that waits long for its next turn is treated alike at a rollout's end, or its turns would have no outcome.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.algos.base import Networks
from covey.algos.compilation import Compilation
from covey.algos.dqn import QLearning
from covey.algos.off_policy import OffPolicy
from covey.algos.optimizer import Optimizer
from covey.core import spaces
from covey.data.batch import Batch, joined
from covey.data.rollout import Rollout
from covey.data.sequences import discounted_sums, running_sums
from covey.nn.posthumous import PosthumousCritic
from covey.policy.observer import Observer
from covey.util import members, nested, seeds
from covey.util.nested import Nested, Tensors

_WIDEST = 256  # features of an observation, action or state. More are averaged down to so many.
_SAMPLES, _MOST_UPDATES, _RATE, _MAX_GRAD_NORM = 256, 8, 5e-3, 1.0


class PosthumousCredit:
    """Its tensors have the agents of all the learning policies, side by side."""

    def __init__(
        self,
        compilation: Compilation,
        observer: Observer,
        rollout: Rollout,
        example: Mapping[str, Batch],
        networks: Sequence[Networks],
        steps_per_turn: int,
    ) -> None:
        self._compilation, self._observer, self._rollout, self._example = compilation, observer, rollout, example
        self._generator, self._replays = networks[0].generator, compilation.algorithm.replays
        self._steps_per_turn = steps_per_turn
        self._gamma = compilation.algorithm.gamma ** (1 / steps_per_turn)  # for each step of the envs
        self._sizes = {name: observer.agents[name] for name in observer.learning}
        one_life = compilation.algorithm.joint and isinstance(compilation.algorithm, OffPolicy | QLearning)
        self._teammates = teammates(networks, self._sizes) if one_life else None
        nothing = joined([example[name].alive for name in observer.learning]).float() * 0  # [env, agent]
        self.tracks = False
        """Whether an agent has ever died before its episode was over, or waited long."""
        self._waits = False
        self._carried = {
            "dead": nothing.clone(),  # How often it has died in this episode.
            "since": nothing.clone(),  # steps since the latest time; or if agents wait long, since its last turn
            "expected": nothing.clone(),  # The value of the rest, as it has been credited.
            "paid": nothing.new_zeros((), dtype=torch.bool),  # Any agent has ever earned something after its death.
        }
        self._critics, self._optimizers = list[PosthumousCritic](), list[Optimizer]()
        self._inputs: list[Tensor] = []  # Each critic's, ``[env, agent, feature]``, after the last rollout.

    def status(self, steps: int) -> Nested:
        """To read after a rollout, for `review`."""
        seen, waits = self._rollout.read("after", slice(steps // 2, steps))["policies"], None
        if not self._replays and steps >= 2 * self._steps_per_turn:  # A replay buffer can wait for the outcome.
            waits = self._waiting(seen).all(0).any()
        return self._carried["paid"] if self.tracks else self.deaths(slice(steps)).any(), waits

    def review(self, statuses: Sequence[Any]) -> None:
        """Each member's `status`."""

        def needs(news: Any, waits: Any) -> tuple[bool, bool, bool]:
            estimates = self._critics or waits or (news and self.tracks)
            return bool(self.tracks or news or waits), bool(self._waits or waits), bool(estimates)

        after = members.agreed((needs(*status) for status in statuses), "when agents first die, or are paid after that")
        if after != (self.tracks, self._waits, bool(self._critics)):
            self.tracks, self._waits, estimates = after
            if estimates and not self._critics:
                self._build()
            self._compilation.forget()

    def deaths(self, steps: slice | int) -> Tensor:
        """Bool ``[..., env, agent]``: the ends of lives after which the episode goes on, at least in principle."""
        after = self._rollout.read("after", steps)
        died, done = self._joined(after["earned"], "terminated"), after["done"][..., None]
        truncated = self._joined(after["earned"], "truncated")
        if self._teammates is None:
            died = died | truncated & ~done
        else:  # A side that has one value has one life, which lasts while any of it does.
            lives = self._joined(after["policies"], "acting" if self._replays else "alive") & ~done | truncated
            died = self._by_side(died) & ~self._by_side(lives)
        found: Tensor = died & (~done | after["timed_out"][..., None])
        return found

    def credit(self, steps: int) -> Tensor:
        """Add to the rewards of the rollout's deaths. It gives what is owed to earlier ones, ``[env, agent]``."""
        before, after = (self._rollout.read(part, slice(steps)) for part in ("before", "after"))
        reward, died, carried = self._joined(after["earned"], "reward"), self.deaths(slice(steps)), self._carried
        done = after["done"][..., None].expand_as(died)
        # These have a moment before each step, and one after the last.
        goes_on = torch.cat([torch.ones_like(done[:1]), ~done])
        dead = running_sums(carried["dead"], died.float(), goes_on[:-1]) * goes_on
        absent = ~(died | self._has_turn(before["policies"]) if self._waits else died)
        since = running_sums(carried["since"], absent.float(), absent)
        inputs, value = self._estimate(before, after, since) if self._critics else ([], torch.zeros_like(reward))

        # What is earned after each step, and from each step on.
        stops = torch.cat([done[:-1], torch.ones_like(done[:1])])
        following = value.masked_fill(done & ~after["timed_out"][..., None], 0.0).where(stops, reward.roll(-1, 0))
        later = discounted_sums(following, self._gamma * ~stops)
        returns, was_dead = reward + self._gamma * later, dead[:-1] > 0
        owed: Tensor = (self._gamma ** (since[0] + 1) * (returns[0] - carried["expected"])).where(was_dead[0], 0.0)
        paid = carried["paid"] | (was_dead & (reward != 0)).any()
        nested.assign(carried, {"dead": dead[-1], "since": since[-1], "expected": later[-1], "paid": paid})

        counted, open_turns = was_dead, torch.zeros_like(died)
        if self._waits:
            counted = counted | self._waiting(before["policies"])
            open_turns[-1] = self._waiting(after["policies"])[-1] & ~done[-1]
        # Where those that have left are paid, that takes the place of the value of going on after a truncation.
        ending = open_turns if self._teammates is not None else died & paid | open_turns
        columns = returns, counted, died | open_turns, ending
        for i, name in enumerate(self._sizes):
            own, rows, credited, ends = (x.split([*self._sizes.values()], -1)[i] for x in columns)
            if inputs:
                self._fit(i, inputs[i][:-1], own, rows)
                self._inputs[i].copy_(inputs[i][-1])
            earned = after["earned"][name]
            earned["reward"].copy_(own.where(credited, earned["reward"]))
            earned["terminated"].logical_or_(ends)
            earned["truncated"].logical_and_(~ends)
        return owed

    def state(self) -> Tensors:
        if not self.tracks:
            return {}
        critics, optimizers = ([dict(each.state_dict()) for each in kind] for kind in (self._critics, self._optimizers))
        parts = {"carried": self._carried, "inputs": self._inputs, "critics": critics, "optimizers": optimizers}
        return nested.flatten(parts | {"waits": torch.tensor(self._waits)})

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:
        self.tracks, self._waits = bool(saved), bool(saved.get("waits"))
        if nested.under("critics", saved) and not self._critics:
            self._build()
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
        if not same_episodes:
            self._carried["dead"].zero_()

    def _build(self) -> None:
        device, state = self._generator.device, next(iter(self._example.values())).state
        widths = {name: min(spaces.feature_count(self._space(name)), _WIDEST) for name in self._example}
        context = sum(width + self._observer.agents[name] for name, width in widths.items())
        context += 0 if state is None else min(state.shape[-1], _WIDEST)
        with seeds.initializing(self._generator.initial_seed(), "posthumous"):
            for name, agents in self._sizes.items():
                features = widths[name] + min(spaces.feature_count(self._observer.heads[name].space), _WIDEST)
                self._critics.append(critic := PosthumousCritic(features + 2 + context, agents).to(device))
                self._optimizers.append(optimizer := Optimizer(critic.parameters(), _MAX_GRAD_NORM, local=True))
                optimizer.lr.fill_(_RATE)
                self._inputs.append(
                    torch.zeros(*self._example[name].alive.shape, features + 2 + context, device=device)
                )

    def _estimate(self, before: Nested, after: Nested, since: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each critic's inputs at all the moments, ``[time + 1, env, agent, feature]``; and the values after each step.

        A critic sees its agent's last turn, how long ago it died, and what the living see now.
        """
        context = [] if after["state"] is None else [_narrowed(after["state"])]
        for name in self._example:
            living = (columns := after["policies"][name])["acting"].float()
            share = living / living.sum(-1, keepdim=True).clamp_min(1)
            context += living, (self._seen(name, columns) * share[..., None]).sum(2)
        inputs, values = [], []
        for i, (name, steps) in enumerate(zip(self._sizes, since[1:].split([*self._sizes.values()], -1), strict=True)):
            columns, heads, critic = before["policies"][name], self._observer.heads[name], self._critics[i]
            action = _narrowed(spaces.features(heads.space, heads.join(columns["action"])))
            turn, acted = torch.cat([self._seen(name, columns), action], -1), columns["acting"][..., None]
            last_turn = running_sums(self._inputs[i][..., : turn.shape[-1]], turn * acted, ~acted)[1:]
            others = torch.cat(context, -1)[:, :, None].expand(*steps.shape, -1)
            now = torch.cat([last_turn, steps[..., None], steps[..., None].log1p(), others], -1)
            inputs.append(torch.cat([self._inputs[i][None], now]))
            values.append(critic.returns.denormalize(critic(now, torch.eye(steps.shape[-1], device=now.device))))
        return inputs, joined(values)

    def _fit(self, policy: int, inputs: Tensor, returns: Tensor, counted: Tensor) -> None:
        """To the `returns` ``[time, env, agent]`` that are `counted`."""
        critic, optimizer, (steps, _, agents) = self._critics[policy], self._optimizers[policy], returns.shape
        order = counted.flatten().cumsum(0)
        noise = torch.rand(min(steps, _MOST_UPDATES), _SAMPLES, generator=self._generator, device=order.device)
        rows = torch.searchsorted(order, (noise * order[-1]).long() + 1).clamp_max(len(order) - 1)
        seen, target, known = (x.flatten(0, 2)[rows] for x in (inputs, returns, counted))
        critic.inputs.update(seen, known)
        critic.returns.update(target, known)
        identity = torch.eye(agents, device=order.device)[rows % agents]
        for x, agent, y, weight in zip(seen, identity, critic.returns.normalize(target), known, strict=True):
            with torch.enable_grad():
                loss = (critic(x, agent) - y).where(weight, 0.0).square().mean()
                gradient = optimizer.gradient(loss)
            optimizer.step(gradient, loss.detach())

    def _space(self, name: str) -> spaces.Space:
        """Of the observations that the rollout keeps."""
        pipeline = self._observer.pipelines[name]
        return pipeline.replayed_space if self._replays else pipeline.observation_space

    def _seen(self, name: str, columns: Nested) -> Tensor:
        obs = columns["replay_input"].obs if self._replays else columns["obs"]
        return _narrowed(spaces.features(self._space(name), obs))

    def _waiting(self, policies: Nested) -> Tensor:
        return self._by_side(self._joined(policies, "alive")) & ~self._has_turn(policies)

    def _has_turn(self, policies: Nested) -> Tensor:
        return self._by_side(self._joined(policies, "acting"))

    def _by_side(self, flags: Tensor) -> Tensor:
        """In a side that has one value, what holds for any agent holds for all."""
        return flags if self._teammates is None else flags.float() @ self._teammates > 0

    def _joined(self, policies: Nested, column: str) -> Tensor:
        return joined([policies[name][column] for name in self._sizes])


def teammates(networks: Sequence[Networks], agents: Mapping[str, int]) -> Tensor:
    """``[agent, agent]``: 1 where both have one of those learners, and are on one side. `agents` counts by policy."""
    sides = functools.reduce(torch.block_diag, (nets.teams for nets in networks))
    sizes = {name: task.agents for nets in networks for name, task in zip(nets.names, nets.tasks, strict=True)}
    rows = dict(zip(sizes, sides.split([*sizes.values()]), strict=True))
    teams = torch.cat([rows.get(name, sides.new_zeros(count, sides.shape[1])) for name, count in agents.items()])
    return teams @ teams.T


def _narrowed(features: Tensor) -> Tensor:
    if features.shape[-1] <= _WIDEST:
        return features
    pooled: Tensor = nn.functional.adaptive_avg_pool1d(features.flatten(0, -2), _WIDEST)
    return pooled.view(*features.shape[:-1], _WIDEST)
