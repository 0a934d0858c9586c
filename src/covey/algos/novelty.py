"""A bonus for novelty: counts of hashed observations (Tang et al. 2017)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from covey.core import spaces
from covey.data.batch import Batch, joined
from covey.nn.task import Task
from covey.parallel import process_group
from covey.util.moments import moments_of

_BITS = 16


class VisitCounts(nn.Module):
    """How often one policy's agents have been in each of the cells into which random planes cut their observations."""

    normals: Tensor
    offsets: Tensor
    counts: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self._space, features = task.observation_space, spaces.feature_count(task.observation_space)
        self.register_buffer("normals", torch.randn(features, _BITS) / math.sqrt(features))
        self.register_buffer("offsets", torch.rand(_BITS) * 2 - 1)
        self.register_buffer("counts", torch.zeros(2**_BITS, dtype=torch.long))

    def visit(self, rollout: Batch) -> Tensor:
        """Count where its turns led. It gives ``[time, env, agent]``: the counts of those cells."""
        sides = spaces.features(self._space, rollout.next.obs) @ self.normals > self.offsets  # [..., plane]
        cell = (sides * 2 ** torch.arange(_BITS, device=sides.device)).sum(-1)
        visits = torch.zeros_like(self.counts, dtype=torch.float32)
        visits.index_add_(0, cell.flatten(), _counted(rollout).flatten().float())
        workers = process_group.current()
        self.counts.add_((workers.average(visits) * workers.size).round().long())
        return self.counts[cell]


def novelty(tables: Iterable[VisitCounts], rollout: Batch) -> Tensor:
    """``[time, env, agent]``: one over the root of each count, less the mean of that, so that it does not pay to last.

    There is a table of `VisitCounts` for each of the rollout's `parts`.
    """
    counts = joined([table.visit(part) for table, part in zip(tables, rollout.parts, strict=True)])
    bonus, counted = counts.clamp_min(1).float().rsqrt(), _counted(rollout)
    return (bonus - moments_of(bonus, counted)[1].float().to(bonus.device)).where(counted, 0.0)


def _counted(rollout: Batch) -> Tensor:
    """After a termination there is no observation."""
    return rollout.acting & ~rollout.terminated
