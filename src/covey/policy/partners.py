"""Playing agents for whom a partner is drawn from a list, for each episode."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.core.step import Frame, Group
from covey.policy.runner import Partners, PolicyRunner, gather
from covey.util import nested
from covey.util.nested import Nested, Tensors

_DRAWN = "partner"  # the memory ``[env, agent]`` that has the partner's place in the list
_UNDRAWN = -1


class _Part(NamedTuple):
    """One player of one partner."""

    key: str
    """Its memories are under this."""
    runner: PolicyRunner
    picker: PolicyRunner
    """It only picks that runner's agents out of those that the list plays."""


class PartnerRunner(PolicyRunner):
    """Every partner acts in every env, and the drawn one's action is kept. So Python decides nothing from the draw.

    The draw is a memory, as are the partners' own. Whatever carries a runner's memories also carries these.
    """

    def __init__(self, group: Group, columns: Sequence[int] | None, player: Partners, device: torch.device) -> None:
        super().__init__(group, columns, player, device)
        self._partners: list[list[_Part]] = []
        for place, lineup in enumerate(player.lineups):
            own, parts = list(columns or lineup), list[_Part]()
            for i, each in enumerate(distinct := {id(lineup[c]): lineup[c] for c in own}.values()):
                at = [k for k, column in enumerate(own) if lineup[column] is each] if len(distinct) > 1 else None
                runner = PolicyRunner(group, columns if at is None else [own[k] for k in at], each, device)
                parts.append(_Part(f"{place}.{i}", runner, PolicyRunner(group, at, None, device)))
            self._partners.append(parts)

    @property
    def members(self) -> list[PolicyRunner]:
        return [part.runner for parts in self._partners for part in parts]

    def blank(self, batch: Sequence[int]) -> Tensors:
        found = {_DRAWN: torch.full(tuple(batch), _UNDRAWN, device=self._device)}
        for key, runner, picker in (part for parts in self._partners for part in parts):
            found |= _named(key, runner.blank(picker.share(found[_DRAWN]).shape))
        return found

    def earn(self, frame: Frame) -> None:
        for part in (part for parts in self._partners for part in parts):
            with self._remembering(part) as runner:
                runner.earn(part.picker.share_of(frame))

    def forget(self, where: Tensor, restarted: Tensor | None) -> None:
        for part in (part for parts in self._partners for part in parts):
            with self._remembering(part) as runner:
                runner.forget(where if where.shape[1] == 1 else part.picker.share(where), restarted)
        if restarted is not None and len(restarted) == len(drawn := self.memory[_DRAWN]):
            self.memory[_DRAWN] = drawn.masked_fill(restarted[:, None], _UNDRAWN)

    def play(self, frame: Frame, generator: torch.Generator, *, previous: Tensors | None = None, **how: Any) -> Nested:
        """To each partner, the agents are alive only in the envs for which it was drawn."""
        batch, count = frame.acting.shape, len(self._partners)
        if not self.memory or self.memory[_DRAWN].shape != batch:
            self.memory = self.blank(batch)
        fresh = (
            (torch.rand((batch[0], 1), generator=generator, device=self._device) * count).long().clamp(max=count - 1)
        )
        drawn = self.memory[_DRAWN] = torch.where(self.memory[_DRAWN] == _UNDRAWN, fresh, self.memory[_DRAWN])
        action = None
        for place, parts in enumerate(self._partners):
            theirs, replies = drawn == place, []
            own = replace(frame, alive=frame.alive & theirs, acting=frame.acting & theirs)
            for part in parts:
                with self._remembering(part) as runner:
                    told = part.picker.share(previous)
                    replies.append(runner.play(part.picker.share_of(own), generator, previous=told, **how))
            reply = self.rules.canonical(gather([part.picker for part in parts], replies), batch)
            action = reply if action is None else _chosen(theirs, reply, action)
        return action

    @contextlib.contextmanager
    def _remembering(self, part: _Part) -> Iterator[PolicyRunner]:
        """A copy of its runner, with its memories. They are taken back afterwards."""
        runner = part.runner.copy()
        runner.memory = nested.under(part.key, self.memory)
        yield runner
        self.memory |= _named(part.key, runner.memory)


def _named(key: str, memory: Tensors) -> Tensors:
    return {f"{key}/{name}": value for name, value in memory.items()}


def _chosen(where: Tensor, new: Nested, old: Nested) -> Nested:
    return nested.apply(lambda ours, others: nested.select(where, ours, others), new, old)
