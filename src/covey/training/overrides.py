"""Others who choose the actions of a learning policy's agents in training: earlier snapshots of it, or an expert."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from covey.core.step import Step
from covey.policy.mapping import PolicyMapping
from covey.policy.runner import PolicyRunner, View
from covey.training.league import League
from covey.training.reward_probe import Side
from covey.util import nested
from covey.util.nested import Nested, Tensors

_NONE = -1


class ActionOverrides:
    """As it stands, there are none."""

    runners: Sequence[PolicyRunner] = ()
    """Their own. The collector gives them rewards, and clears and saves their memories."""

    def choose(
        self, step: Step, runner: PolicyRunner, view: View, values: list[Tensor], generator: torch.Generator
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
        self._actions = actions

    def choose(
        self, step: Step, runner: PolicyRunner, view: View, values: list[Tensor], generator: torch.Generator
    ) -> tuple[list[Tensor], None]:
        action = runner.rules.checked(self._actions()[runner.group.name], step[runner.group.name].acting)
        chosen, _ = runner.module.values_of(runner.share(action), view.flow.acting)
        acting = view.flow.acting  # An agent that waits keeps its own choice, which is sure to be possible.
        return [nested.select(acting, new.to(old.dtype), old) for new, old in zip(chosen, values, strict=True)], None


class SnapshotOpponents(ActionOverrides):
    """In a `share` of the episodes, the policy keeps one side, and a snapshot from the `league` plays the rest.

    Each snapshot in play costs a pass through its networks at every step. So there are only two: one takes the new
    episodes, until the other has finished all of its own and can be replaced.
    """

    def __init__(self, mapping: PolicyMapping, league: League, sides: Sequence[Side], share: float, envs: int) -> None:
        self._league, self._share, self._sides, device = league, share, len(sides), mapping.device
        self._slots = [PolicyMapping(mapping.config, device) for _ in range(2)]
        self._current = 0
        self._slot = torch.full((envs,), _NONE, device=device)  # [env]: which plays there
        self._kept = torch.zeros(envs, dtype=torch.long, device=device)  # [env]: the policy's side
        side_of = {agent: k for k, side in enumerate(sides) for agent in side}
        self._copies: dict[tuple[str, int], tuple[Tensor, list[PolicyRunner]]] = {}
        for runner, *copies in zip(mapping.all_runners, *(slot.all_runners for slot in self._slots), strict=True):
            if runner.player in mapping.learning.values():
                own = [side_of[runner.group.name, i] for i in runner.columns or range(runner.group.size)]
                self._copies[_key(runner)] = torch.tensor(own, device=device), copies
        self.runners = [copy for _, copies in self._copies.values() for copy in copies]

    def choose(
        self, step: Step, runner: PolicyRunner, view: View, values: list[Tensor], generator: torch.Generator
    ) -> tuple[list[Tensor], Tensor]:
        sides, copies = self._copies[_key(runner)]
        frame, against = runner.share_of(step[runner.group.name]), sides != self._kept[:, None]
        for slot, copy in enumerate(copies):
            if ((theirs := against & (self._slot == slot)[:, None]) & frame.acting).any():
                seen = copy.see(frame, masked=self._slots[slot].config.use_masks)
                chosen, memory = copy.module.actor.act(seen.batch, generator)
                copy.reply(seen, chosen, memory)
                values = [nested.select(theirs, new, old) for new, old in zip(chosen, values, strict=True)]
        return values, against & (self._slot != _NONE)[:, None]

    def restart(self, done: Tensor, generator: torch.Generator) -> None:
        if not (self._league.snapshots and done.any()):
            return
        self._slot, device = self._slot.masked_fill(done, _NONE), done.device
        if not (self._slot == 1 - self._current).any():
            self._current, priorities = 1 - self._current, self._league.priorities()
            drawn = torch.multinomial(torch.tensor([*priorities.values()], device=device), 1, generator=generator)
            self._slots[self._current].load_weights(self._league.snapshots[[*priorities][int(drawn)]], {})
        chosen = done & (torch.rand(len(done), generator=generator, device=device) < self._share)
        self._slot = self._slot.masked_fill(chosen, self._current)
        self._kept = torch.randint(self._sides, done.shape, generator=generator, device=device).where(done, self._kept)

    def state(self) -> Tensors:
        games = {"current": torch.tensor(self._current), "slot": self._slot, "kept": self._kept}
        return nested.flatten(games | {"weights": [slot.weights() for slot in self._slots]})

    def restore(self, saved: Tensors) -> None:
        self._current, self._slot, self._kept = int(saved["current"]), saved["slot"], saved["kept"]
        for i, slot in enumerate(self._slots):
            slot.load_weights(nested.under(f"weights/{i}", saved), {})


def _key(runner: PolicyRunner) -> tuple[str, int]:
    return runner.group.name, (runner.columns or [0])[0]
