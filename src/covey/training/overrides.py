"""Others who choose the actions of a learning policy's agents in training: earlier snapshots of it, or an expert."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey.algos.compilation import Compilation
from covey.core.step import Step
from covey.policy.mapping import PolicyMapping
from covey.policy.runner import PolicyRunner, View
from covey.training.league import League
from covey.training.reward_probe import Side
from covey.training.snapshot_slots import SnapshotSlots
from covey.util import nested
from covey.util.nested import Nested, Tensors

_NONE = -1


class Moment(NamedTuple):
    """What overrides choose from. In a kernel, its tensors are stand-ins."""

    step: Step
    runners: Sequence[PolicyRunner]
    """Copies of their `runners`, with the memories of this step."""
    episodes: Tensors
    """Their `episodes`."""
    generator: torch.Generator


class ActionOverrides:
    """As it stands, there are none. `choose` is a function of rows, and `restart` is part of a section of the round."""

    def __init__(self) -> None:
        self.reason: str | None = None
        """Why those two need Python instead, if they do."""
        self.runners: Sequence[PolicyRunner] = ()
        """Their own. The collector keeps their memories."""
        self.episodes: Tensors = {}
        """What holds for each env's episode, ``[env]``."""
        self.tensors: Nested = None
        """All that `restart` changes."""

    def begin(self) -> None:
        """A rollout is about to be played."""

    def choose(
        self, moment: Moment, runner: PolicyRunner, view: View, values: list[Tensor]
    ) -> tuple[list[Tensor], Tensor | None]:
        """What to play in place of the runner's `values`; and ``[env, agent]``, where that is an opponent's choice."""
        return values, None

    def restart(self, done: Tensor, generator: torch.Generator) -> None:
        """New episodes begin in those envs."""

    def state(self) -> Tensors:
        return {}

    def restore(self, saved: Tensors) -> None:
        pass


class Expert(ActionOverrides):
    def __init__(self, actions: Callable[[], Mapping[str, Nested]]) -> None:
        """`actions` gives every group's for the latest step."""
        super().__init__()
        self._actions, self.reason = actions, "an expert chooses some actions"

    def choose(
        self, moment: Moment, runner: PolicyRunner, view: View, values: list[Tensor]
    ) -> tuple[list[Tensor], None]:
        action = runner.rules.checked(self._actions()[runner.group.name], moment.step[runner.group.name].acting)
        chosen, _ = runner.module.values_of(runner.share(action), view.flow.acting)
        acting = view.flow.acting  # An agent that waits keeps its own choice, which is sure to be possible.
        return [nested.select(acting, new.to(old.dtype), old) for new, old in zip(chosen, values, strict=True)], None


class SnapshotOpponents(ActionOverrides):
    """In a `share` of the episodes, the policy keeps one side, and a snapshot from the `league` plays the rest.

    Each snapshot in play costs a pass through its networks at every step. So there are only two slots: one takes the
    new episodes, until the other has finished all of its own and can be given another snapshot.
    """

    def __init__(
        self,
        mapping: PolicyMapping,
        league: League,
        sides: Sequence[Side],
        share: float,
        envs: int,
        compilation: Compilation,
    ) -> None:
        super().__init__()
        self._league, self._share, self._sides, self._compilation = league, share, len(sides), compilation
        device, self._slots = mapping.device, SnapshotSlots(mapping.config, mapping.device, 2)
        self._current = torch.zeros((), dtype=torch.long, device=device)  # the slot that takes new episodes
        self._slot = torch.full((envs,), _NONE, device=device)
        self._kept = torch.zeros_like(self._slot)
        self.episodes = {"slot": self._slot, "kept": self._kept}  # which plays there, and the policy's side
        self.reason, self.tensors = self._slots.reason, [self.episodes, self._current, self._slots.tensors]
        side_of = {agent: k for k, side in enumerate(sides) for agent in side}
        self._copies: dict[str, tuple[Tensor, range]] = {}  # each agent's side, and the places among the `runners`
        self._masked, runners = mapping.config.use_masks, list[PolicyRunner]()
        for runner, *copies in zip(*(each.all_runners for each in (mapping, *self._slots.mappings)), strict=True):
            if runner.player in mapping.learning.values():
                own = [side_of[runner.group.name, i] for i in runner.columns or range(runner.group.size)]
                places = range(len(runners), len(runners) + len(copies))
                self._copies[_first_agent(runner)] = torch.tensor(own, device=device), places
                runners += copies
        self.runners = runners

    def begin(self) -> None:
        self._slots.offer(self._league.snapshots, self._league.priorities())

    def choose(
        self, moment: Moment, runner: PolicyRunner, view: View, values: list[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        (sides, places), playing = self._copies[name := _first_agent(runner)], moment.episodes["slot"][:, None]
        frame, against = runner.share_of(moment.step[runner.group.name]), sides != moment.episodes["kept"][:, None]
        for slot, copy in enumerate(map(moment.runners.__getitem__, places)):
            seen = copy.see(frame, masked=self._masked)
            act = functools.partial(copy.module.actor.act, generator=moment.generator)
            chosen, memory = self._compilation.call(f"{name}/snapshot_{slot}", act, seen.batch, optional=True)
            copy.reply(seen, chosen, memory)
            theirs = against & (playing == slot)
            values = [nested.select(theirs, new, old) for new, old in zip(chosen, values, strict=True)]
        return values, against & (playing != _NONE)

    def restart(self, done: Tensor, generator: torch.Generator) -> None:
        done, other = done & self._slots.has_snapshots, 1 - self._current
        self._slot.masked_fill_(done, _NONE)
        swaps = done.any() & (self._slot != other).all()
        self._slots.draw(other, swaps, generator)
        self._current.copy_(other.where(swaps, self._current))
        chosen = done & (torch.rand(len(done), generator=generator, device=done.device) < self._share)
        self._slot.copy_(self._current.where(chosen, self._slot))
        side = torch.randint(self._sides, done.shape, generator=generator, device=done.device)
        self._kept.copy_(side.where(done, self._kept))

    def state(self) -> Tensors:
        weights = [each.weights() for each in self._slots.mappings]
        return nested.flatten({"current": self._current, **self.episodes, "weights": weights})

    def restore(self, saved: Tensors) -> None:
        nested.assign([self._current, self._slot, self._kept], [saved["current"], saved["slot"], saved["kept"]])
        self._slots.restore([nested.under(f"weights/{i}", saved) for i in range(len(self._slots.mappings))])


def _first_agent(runner: PolicyRunner) -> str:
    return runner.group.names[(runner.columns or [0])[0]]
