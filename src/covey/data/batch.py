"""The one record that networks and losses read."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from covey.compiler.native import TILE
from covey.data import returns
from covey.data.sequences import scan
from covey.util import nested
from covey.util.nested import Nested

_FEWEST_TILES = 4  # in a minibatch, for its size to be rounded to whole ones
BY_NAME = ("info", "reward_terms")
"""The columns that are mappings from the env's own names."""


class Batch:
    """Named columns that share their leading axes. A row is one moment of one env, for all agents.

    A rollout leads with ``[time, env, agent]``, and a minibatch with ``[row, agent]``. A column is worked out when it
    is first read, so those that an algorithm does not use cost nothing.
    """

    obs: Nested
    """After the connectors, and nested like the space that they declare."""
    mask: Nested
    """True where an action is legal; None if all are."""
    alive: Tensor
    """False for an agent that has not joined yet, or has left."""
    acting: Tensor
    """True for a living agent whose turn it is."""
    memory: Tensor | None
    """The actor's recurrent state, before it saw this observation."""
    first: Tensor
    """In replayed sequences: an agent's episode begins here, so its memory is cleared."""
    position: Tensor | None
    """m: ``[..., agent, 2]``, if the algorithm has a `link_range`."""
    links: Tensor | None
    """Bool ``[..., agent, agent]``, if those were given in place of positions."""
    extras: dict[str, Nested]
    """What the connectors have stored."""
    action: list[Tensor]
    """One tensor for each action head, as the actor's distribution takes them. Choices are counted from 0."""
    reward: Tensor
    """After the connectors. From a replay buffer, the discounted sum over up to `n_step` turns."""
    info: Mapping[str, Tensor]
    """The numbers in the env's info. Each is shaped like `reward`, and from a replay buffer, summed like it."""
    reward_terms: Mapping[str, Tensor]
    """The named parts of the env's reward, with their weights. They are shaped and summed likewise."""
    terminated: Tensor
    """In a rollout: the agent's episode really ended in this step, so no value is bootstrapped."""
    truncated: Tensor
    """In a rollout: the agent's episode was cut short in this step."""
    done: Tensor
    """In a rollout: the env's episode ended in this step. It is the same for all agents, living or not."""
    discount: Tensor
    """From a replay buffer: the weight of the value of `next`. It is 0 if the agent was terminated."""
    valid: Tensor
    """The agent took a turn whose outcome is known. Losses are averaged over these samples."""
    next: "Batch"
    """What the agents saw afterwards. At a time limit it is the last observation; after a termination, undefined."""
    state: Tensor | None
    """``[..., feature]``, if the algorithm is `centralized`: the env's state, or else what all `others` observe."""
    others: "dict[str, Batch]"
    """The other policies and the opponents, at the same moments."""
    time: int
    """The rows are this many steps in a row, time first, of each of several sequences."""
    evaluate: "Callable[[Callable[[Batch], Tensor], Batch], Tensor]"
    """In a rollout: what calls a network on rows for `with_advantages`, compiled if the run is."""

    def __init__(self, source: Callable[[str], Any] | None = None, /, **columns: Any) -> None:
        """`source` gives any other column by its name, or raises an AttributeError."""
        self.__dict__ = columns
        self._source = source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._source is None:
            advice = "`prepare` may add one, with `batch.replace`"
            if name in BY_NAME:
                advice = "Only a batch that has a `reward` has it, and only if the algorithm's own code names it"
            raise AttributeError(f"this batch has no column {name!r}. {advice}")
        column = self.__dict__[name] = self._source(name)
        return column

    @property
    def parts(self) -> "list[Batch]":
        """One for each policy that is being trained, in the order of `Networks.actors`. A lone one is this batch.

        Several share its `state`, `others` and `time`, but not the columns that were added to it.
        """
        parts = self.__dict__.get("parts") or self.__getattr__("parts")
        return [self] if len(parts) == 1 else [Batch(functools.partial(_of_part, self, part)) for part in parts]

    @property
    def next_obs(self) -> Nested:
        return self.next.obs

    def replace(self, **columns: Any) -> "Batch":
        """This batch with some columns added or replaced. Their tensors must have the same leading axes."""
        return _Extended(self, columns)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """This batch with `change` applied to every tensor, such as ``lambda x: x[rows]``."""
        return Batch(functools.partial(_changed, self, change))

    def minibatches(
        self, size: int | None = None, generator: torch.Generator | None = None, *, sequence_length: int = 32
    ) -> Iterator["Batch"]:
        """One shuffled pass over a rollout, in minibatches of about `size` rows, or else in one.

        If the actor has a memory, a minibatch is made of sequences of up to `sequence_length` steps.
        """
        (steps, envs), device = self.valid.shape[:2], self.valid.device
        length = min(sequence_length, steps) if any(part.memory is not None for part in self.parts) else 1
        flat = self.map(_join_time).replace(time=length)
        if length == 1 and (size is None or size >= steps * envs):
            yield flat
            return
        starts = torch.arange(0, steps, length, device=device).clamp_max(steps - length)  # The last may overlap.
        times = torch.arange(length, device=device)[:, None] + starts
        rows = (times[..., None] * envs + torch.arange(envs, device=device)).flatten(1)  # [time, sequence]
        order = _permutation(rows.shape[1], generator, device)
        count = min(max(1, round(rows.numel() / (size or rows.numel()))), len(order))
        # A kernel takes as long for a tile of rows as for a part of one.
        unit = TILE if length == 1 and len(order) >= _FEWEST_TILES * TILE * count else 1
        units, shuffled = -(-len(order) // unit), rows.index_select(1, order)
        for k in range(count):
            chosen = shuffled[:, k * units // count * unit : (k + 1) * units // count * unit]
            yield Selection(flat, chosen.flatten(), steps * envs)

    def with_advantages(self, value: Callable[["Batch"], Tensor], gamma: float, gae_lambda: float) -> "Batch":
        """A rollout with the columns `value` and `advantage` (GAE), which follow each agent's own turns.

        `value` gives ``[row, agent]`` for a batch of rows. Turns whose outcome is not in yet are no longer `valid`.
        """
        evaluate: Callable[..., Tensor] = getattr(self, "evaluate", operator.call)
        values = evaluate(value, self.map(_join_time)).view_as(self.reward)
        end_value = self.end_values(value)
        advantage, valid = returns.advantages(
            value=values,
            reward=self.reward,
            acting=self.acting,
            ended=self.terminated | self.truncated,
            end_value=end_value,
            last_value=end_value[-1],
            last_acting=self.next.acting[-1],
            gamma=gamma,
            gae_lambda=gae_lambda,
        )
        return self.replace(value=values, advantage=advantage, valid=valid)

    def end_values(self, value: Callable[["Batch"], Tensor]) -> Tensor:
        """``[time, env, agent]``: the `value` of a rollout's `next`, and 0 after a termination.

        It is worked out only in the last step, and in those that truncate an agent. Elsewhere it is undefined.
        """
        evaluate: Callable[..., Tensor] = getattr(self, "evaluate", operator.call)
        order = bootstrapped(self.truncated).flatten().cumsum(0)
        most = getattr(self, "bootstraps", len(order))  # The storage may know that fewer rows are bootstrapped.
        wanted = torch.arange(1, 1 + most, device=order.device)
        rows = torch.searchsorted(order, wanted).clamp_max(len(order) - 1)
        values = evaluate(value, Selection(self.next.map(_join_time), rows, len(order)))
        return values.index_select(0, (order - 1).clamp_min(0)).view_as(self.reward).masked_fill(self.terminated, 0)

    def lambda_return(self, reward: Tensor, discount: Tensor, value: Tensor, valid: Tensor, td_lambda: float) -> Tensor:
        """For replayed sequences, given the `value` of each row's `next`. All four tensors are ``[row, ...]``.

        These are Peng and Williams's (1996) lambda returns. A trace stops at a row that is not `valid`.
        """
        target = reward + discount * value
        counts = torch.ones_like(target).where(valid, 0.0)
        follows = scan(counts, torch.zeros_like(counts), self.time, reverse=True) > 0  # a valid row
        weight = (td_lambda * discount).where(follows, 0.0)
        target = target - weight * value
        return target + weight * scan(target.where(valid, 0.0), weight.where(valid, 0.0), self.time, reverse=True)


class Selection(Batch):
    """Some rows of a `whole` batch of that `length`. Compiled code reads them where they lie, with no copying."""

    def __init__(self, whole: Batch, rows: Tensor | slice, length: int, /, **columns: Any) -> None:
        """`rows` is contiguous, and within the batch."""
        pick = operator.itemgetter(rows) if isinstance(rows, slice) else lambda x: x.index_select(0, rows)
        super().__init__(functools.partial(_changed, whole, pick), **columns)
        self._whole, self._rows, self._length = whole, rows, length

    def replace(self, **columns: Any) -> Batch:
        return Selection(self._whole, self._rows, self._length, **_columns_of(self) | columns)


class _Extended(Batch):
    def __init__(self, base: Batch, columns: dict[str, Any]) -> None:
        super().__init__(functools.partial(getattr, base), **columns)
        self._base, self._added = base, columns


def bootstrapped(truncated: Tensor) -> Tensor:
    """``[time, env]``: where a value of `next` is needed. A life that was cut short goes on in principle."""
    cut = truncated[:-1].any(-1)
    return torch.cat([cut, cut.new_ones(1, cut.shape[1])])


def selection_of(batch: Batch) -> tuple[Tensor | int, int, int]:
    """For a `Selection`: its rows or the first of them, how many, and how many the whole has. Otherwise zeros."""
    if not isinstance(batch, Selection):
        return 0, 0, 0
    if isinstance(rows := batch._rows, slice):
        return rows.start, rows.stop - rows.start, batch._length
    return rows, rows.shape[0], batch._length


def stored_column(batch: Batch, name: str, default: Any) -> tuple[Any, bool]:
    """A column, and whether it is that of the whole batch from which this one was selected."""
    if isinstance(batch, Selection) and name not in vars(batch):
        return getattr(batch._whole, name, default), True
    return getattr(batch, name, default), False


def added_columns(base: Batch, batch: Batch) -> dict[str, Any] | None:
    """What `replace` has made of `base` to give `batch`; or None, if it was not made in that way."""
    columns: dict[str, Any] = {}
    while batch is not base:
        if not isinstance(batch, _Extended):
            return None
        batch, columns = batch._base, batch._added | columns
    return columns


def own_columns(batch: Batch) -> dict[str, Any] | None:
    """All of them; or None, if it may work out more."""
    return _columns_of(batch) if batch._source is None else None


def joined(columns: list[Tensor]) -> Tensor:
    """A column ``[..., agent]`` from each of a batch's `parts`, side by side."""
    return columns[0] if len(columns) == 1 else torch.cat(columns, -1)


def _columns_of(batch: Batch) -> dict[str, Any]:
    return {name: column for name, column in vars(batch).items() if name[0] != "_"}


def _changed(batch: Batch, change: Callable[[Tensor], Tensor], name: str) -> Any:
    def visit(part: Any) -> Any:
        return change(part) if isinstance(part, Tensor) else part.map(change) if isinstance(part, Batch) else part

    return nested.apply(visit, getattr(batch, name))


def _of_part(whole: Batch, part: Batch, name: str) -> Any:
    return getattr(whole if name in ("state", "others", "time") else part, name)


def _permutation(size: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    if device.type == "cuda":  # This way is known to replay in a graph.
        return torch.rand(size, generator=generator, device=device).argsort()
    return torch.randperm(size, generator=generator, device=device)


def _join_time(column: Tensor) -> Tensor:
    return column.flatten(0, 1)
