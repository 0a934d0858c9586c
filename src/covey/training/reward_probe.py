"""What the rewards of some trial episodes show about who is together, and who is opposed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from covey.core.env import Env
from covey.core.step import Step

Agent: TypeAlias = tuple[str, int]
"""A group's name, and a column in it."""
Side: TypeAlias = list[Agent]

_MOST_ENVS, _MOST_STEPS = 64, 5000  # of the batch
_EPISODES, _ENV_STEPS = 500, 2000  # Either is enough.
_OPPOSED, _AT_ODDS = -0.95, -0.3  # correlations
_FEWEST_ROWS = 4  # for a correlation
_DEVIATIONS = 4  # A correlation counts only this many standard errors from 0.


@dataclass(frozen=True)
class Rewards:
    agents: list[Agent]
    steps: Tensor
    """``[step, agent]``: each reward, in the steps of all envs."""
    present: Tensor
    """``[step, agent]``: whether it was alive as that step began."""
    returns: Tensor
    """``[episode, agent]``, of those that ended."""
    successes: int
    """How many of those were a success."""

    @classmethod
    def of(cls, env: Env, act: Callable[[Step], Any], seed: int) -> Self:
        """It resets `env`, and plays for longer if few episodes have ended or no reward has varied."""
        step, count = env.reset(seed=seed), min(env.num_envs, _MOST_ENVS)
        rewards, present, returns = list[Tensor](), list[Tensor](), list[Tensor]()
        so_far, successes, varied = torch.zeros((), dtype=torch.float64), 0, False  # [env, agent]
        for steps in range(1, _MOST_STEPS + 1):
            present.append(torch.cat([frame.alive[:count] for frame in step.values()], 1).cpu())
            step = env.step(act(step))
            rewards.append(torch.cat([frame.reward[:count] for frame in step.values()], 1).detach().cpu().double())
            so_far, done = so_far + rewards[-1], step.done[:count].cpu()
            returns += so_far[done].unbind()
            successes += int(step.info["success"][:count].cpu()[done].sum()) if "success" in step.info else 0
            so_far = so_far.masked_fill(done[:, None], 0.0)
            varied = varied or bool((rewards[-1] != rewards[0][0]).any())
            lacking = (not varied) + (len(returns) < count)  # Each makes it play ten times as long.
            if len(returns) >= _EPISODES * 10**lacking or steps * count >= _ENV_STEPS * 10**lacking:
                break
        agents = [(name, i) for name, frame in step.items() for i in range(frame.alive.shape[1])]
        ended = torch.stack(returns) if returns else rewards[0][:0]
        return cls(agents, torch.cat(rewards), torch.cat(present), ended, successes)

    @property
    def are_constant_sum(self) -> bool:
        """Some agents win and some lose, but an episode's returns always add up alike."""
        return len(self.returns) > 1 and bool(self.returns.sum(1).std() < 1e-4 * self.returns.std(0).max())

    def vary(self, side: Side) -> bool:
        """If not, as with a cost for each step and a prize that nobody won, they show nothing."""
        own = self.steps[:, self._columns(side)]
        return bool((own != own[0]).any())

    def are_shared(self, first: Side, second: Side) -> bool:
        """Whether the two earn the same whenever both are there, and that varies."""
        means, there = [], torch.ones(len(self.steps), dtype=torch.bool)
        for columns in map(self._columns, (first, second)):
            present = self.present[:, columns]
            means.append((self.steps[:, columns] * present).sum(1) / present.sum(1).clamp_min(1))
            there &= present.any(1)
        ours, theirs = means[0][there], means[1][there]
        return bool((ours != ours[:1]).any()) and torch.allclose(ours, theirs, rtol=1e-5, atol=0)

    def are_opposed(self, sides: Sequence[Side]) -> bool:
        """Whether what one side gains the others lose, in each step and each episode, and each pair is at odds."""
        for rows in (self.steps, self.returns) if len(self.returns) >= _FEWEST_ROWS else (self.steps,):
            totals = self._totals(rows, sides)
            pairs = torch.corrcoef(totals.T).reshape(len(sides), -1).fill_diagonal_(-1)
            if not (_against_rest(totals) < _OPPOSED).all() or not (pairs < -0.5 / len(sides)).all():
                return False
        return True

    def are_at_odds(self, sides: Sequence[Side]) -> bool:
        """Whether any side tends to earn more when the others earn less: in an episode, or a step that all are in."""
        together = (self._totals(self.present, sides) > 0).all(1)
        for rows in (rows for rows in (self.steps[together], self.returns) if len(rows) >= _FEWEST_ROWS):
            lowest = _against_rest(self._totals(rows, sides)).min()
            if lowest < _AT_ODDS and lowest.atanh() * (len(rows) - 3) ** 0.5 < -_DEVIATIONS:  # Fisher's z
                return True
        return False

    def joined(self, sides: Sequence[Side]) -> list[Side]:
        """Those whose rewards are shared become one."""
        found: list[Side] = []
        for side in sides:
            if (mates := next((each for each in found if self.are_shared(each, side)), None)) is None:
                found.append(mates := [])
            mates += side
        return found

    def _columns(self, side: Side) -> list[int]:
        return [self.agents.index(agent) for agent in side]

    def _totals(self, rows: Tensor, sides: Sequence[Side]) -> Tensor:
        """``[row, side]``."""
        return torch.stack([rows[:, self._columns(side)].sum(1) for side in sides], 1)


def _against_rest(totals: Tensor) -> Tensor:
    """``[side]``: the correlation of each column with the sum of the others. It is 0 if either is constant."""
    own = totals - totals.mean(0)
    rest = own.sum(1, keepdim=True) - own
    varies = torch.stack([own, rest]).abs().amax(1).amin(0) > 1e-6 * totals.abs().max()
    return torch.cosine_similarity(own, rest, 0, eps=0).clamp(-1, 1).where(varies, 0.0)
