"""One round of training, for every algorithm and device: play, store, learn.

It is a static program. Its tensors are allocated once, and Python decides nothing from their values, but for two reads:
one after playing, and one after learning. So `Compilation` can record each section, and replay it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from covey.algos.compilation import Compilation
from covey.algos.learner import Learner, Source
from covey.compiler.numbers import value_of
from covey.training.collector import Collector
from covey.util import members
from covey.util.moments import Moments


@dataclass
class Round:
    compilation: Compilation
    collector: Collector
    learners: Sequence[Learner]
    moments: Sequence[Moments]
    """All the running moments that training moves."""

    def play(self, steps: int, *, first: bool) -> None:
        """Each step: act, step the envs, and write to the rollout. Then read the faults and the finished episodes."""
        self.collector.collect(steps, self.moments if first else ())

    def learn(
        self, seeded: Callable[[str], contextlib.AbstractContextManager[None]], *, report: bool
    ) -> list[dict[str, float]]:
        """With `report`, it gives each member's figures. `seeded` lends torch's global generator to a part, by name."""
        algorithm, flags, storage = self.compilation.algorithm, self.compilation.flags, self.collector.storage
        with seeded("rollout"):
            self.collector.close()  # Moments take it in. Connectors review its rewards, or a replay buffer keeps it.
        sources, outcomes = [storage.sources(learner.nets) for learner in self.learners], []
        drawn = (generator := self.learners[0].nets.generator).get_state()
        try:
            for i, learner in enumerate(self.learners):
                with seeded(f"learner {i}"):
                    outcomes += learner.update(algorithm, sources[i], report=report)  # Draw, prepare, descend.
        except Exception:
            if (
                not members.current().read(flags).any()
            ):  # Otherwise Python has met the leavings of a kernel that failed.
                raise
        variances = [each.variance.sum().float().to(flags.device)[None] for each in self.moments]
        rows = members.current().read(torch.cat([flags, *variances, *outcomes])).tolist()
        members.require_sound([bool(row[0]) for row in rows])
        if rows[0][0]:
            generator.set_state(drawn)
            self.compilation.explain(functools.partial(self._rehearse, sources))
        return members.for_each(lambda member: self._figures(member, iter(rows[member][1:])), range(len(rows)))

    def _figures(self, member: int, numbers: Iterator[float]) -> dict[str, float]:
        if not all(math.isfinite(next(numbers)) for _ in self.moments):
            raise FloatingPointError("a variance has overflowed. Check the env for huge observations and rewards")
        lr = members.value_for(member, value_of(self.compilation.algorithm.lr))
        return {name: value for each in self.learners for name, value in each.figures(lr, numbers).items()}

    def _rehearse(self, sources: Sequence[Sequence[Source]]) -> None:
        """In Python, and with no step, to raise the error that a kernel has only flagged."""
        self.collector.close()
        for learner, own in zip(self.learners, sources, strict=True):
            learner.rehearse(self.compilation.algorithm, own)
