"""Descending an algorithm's losses. Every algorithm's gradient steps are taken here."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from covey.algos.base import Algorithm, Networks, Phase, Terms
from covey.algos.compilation import Compilation
from covey.algos.off_policy import OffPolicy
from covey.algos.optimizer import Optimizer
from covey.core import nested
from covey.core.nested import Tensors
from covey.data.batch import Batch
from covey.nn.target import Target
from covey.parallel import process_group

T = TypeVar("T")


class Learner:
    """The optimisers of some `Networks`."""

    def __init__(self, algorithm: Algorithm, nets: Networks, compilation: Compilation | None = None) -> None:
        self.nets, self._label = nets, type(algorithm).__name__
        self._compilation = compilation or Compilation(algorithm, [nets], enabled=False)
        self._prefix = "+".join(nets.names)
        self._targets = [module for module in nets.modules() if isinstance(module, Target)]
        self._optimizers: dict[str, Optimizer] = {}
        self._unchecked: set[str] = set()  # the phases that have not run yet in this process
        self._steps = 0  # minibatches so far
        self._seed = process_group.current().lead(nets.generator.initial_seed)
        self._common = torch.Generator(nets.generator.device)
        saved, taken = set(nets.parameters()), set[nn.Parameter]()
        for name, phase in self._phases(algorithm).items():
            trained = _parameters(phase.parameters)
            if not trained or not saved.issuperset(trained) or type(phase.period) is not int or phase.period < 1:
                raise ValueError(
                    f"the phase {name!r} of {self._label} needs a period of at least 1, and parameters to train, "
                    "all of which are attributes of nets"
                )
            shared, compiled = not taken.isdisjoint(trained), self._compilation.enabled
            self._optimizers[name] = Optimizer(trained, algorithm.max_grad_norm, shared=shared, compiled=compiled)
            self._unchecked.add(name)
            taken.update(trained)
        if idle := [name for name, p in nets.named_parameters() if p.requires_grad and p.numel() and p not in taken]:
            warnings.warn(f"no phase of {self._label} trains nets.{idle[0]}", stacklevel=1)

    def update(self, algorithm: Algorithm, batches: Iterable[Batch], *, report: bool) -> dict[str, float]:
        """Learn from each batch. With `report`, return the figures of the last steps, as ``<policy>/<name>``."""
        latest, norms = dict[str, tuple[Tensor, Batch]](), dict[str, float]()
        for batch, is_last_batch in _marking_last(batches):
            prepared = self._prepared(algorithm, batch)
            before = self._steps
            for (phases, minibatch), is_last in _marking_last(self._schedule(algorithm, prepared)):
                self._steps += 1
                due = [(name, phase) for name, phase in phases.items() if self._steps % phase.period == 0]
                for name, phase in due:
                    differentiate = functools.partial(self._differentiate, name, phase.prepare, phase.loss)
                    gradient, terms, idle, minibatch = self._call(name, differentiate, minibatch)
                    if name in self._unchecked:
                        self._warn_of(name, idle)
                    if report:
                        final = is_last_batch and is_last and name == due[-1][0]
                        shown = (self._diagnostics(algorithm, minibatch) if final else {}) | terms
                        latest |= {key: (term, minibatch) for key, term in shown.items()}
                    norms[name] = self._optimizers[name].step(gradient, algorithm.lr if phase.lr is None else phase.lr)
                    if not math.isfinite(norms[name]):
                        raise _not_finite(terms, minibatch.valid)
            for target in self._targets:
                target.follow(self._steps - before, compiled=self._compilation.enabled)
        if not latest:
            return {}
        common = {"lr": algorithm.lr, "grad_norm": next(norms[name] for name in self._optimizers if name in norms)}
        return self._figures(common, latest)

    def adopt_weights(self) -> None:
        """The trained weights have just been replaced by another run's."""
        for target in self._targets:
            target.follow()

    def state(self) -> Tensors:
        """What a checkpoint needs beside the networks."""
        optimizers = {name: dict(optimizer.state_dict()) for name, optimizer in self._optimizers.items()}
        return nested.flatten({"phases": optimizers, "steps": torch.tensor(self._steps)})

    def restore(self, saved: Tensors) -> None:
        saved = nested.unflatten(saved, like=self.state())
        self._steps = int(saved["steps"])
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(nested.under(f"phases/{name}", saved))

    def _schedule(self, algorithm: Algorithm, batch: Batch) -> Iterator[tuple[dict[str, Phase], Batch]]:
        """Each minibatch, with the phases that learn from it."""
        phases = self._phases(algorithm)
        for turn in [{name: phase} for name, phase in phases.items()] if algorithm.sequential else [phases]:
            for minibatch in algorithm.minibatches(self.nets, batch):
                yield turn, minibatch

    def _phases(self, algorithm: Algorithm) -> dict[str, Phase]:
        """The workers average their gradients phase by phase, so all of them must draw the same order."""
        own, self.nets.generator = self.nets.generator, self._common.manual_seed(self._seed ^ (self._steps + 1))
        try:
            phases = algorithm.phases(self.nets)
        finally:
            self.nets.generator = own
        if not isinstance(phases, dict) or not phases or not all(isinstance(p, Phase) for p in phases.values()):
            raise ValueError(f"{self._label}.phases must return a dict of covey.Phase objects by name, got {phases!r}")
        if self._optimizers and phases.keys() != self._optimizers.keys():
            raise ValueError(
                f"{self._label}.phases must always have the same names, {list(self._optimizers)}, got {list(phases)}. "
                "To run one less often, give it a period"
            )
        return phases

    def _call(self, part: str, function: Callable[[Batch], T], batch: Batch) -> T:
        return self._compilation.call(f"{self._prefix}/{part}", function, batch)

    @torch.no_grad()
    def _prepared(self, algorithm: Algorithm, batch: Batch) -> Batch:
        """Replayed transitions are rows, so that is compiled whole. Of a rollout, only the values are."""
        prepare = functools.partial(self._prepare, algorithm)
        if isinstance(algorithm, OffPolicy):
            return self._call("prepare", prepare, batch)[0]
        return prepare(batch.replace(evaluate=functools.partial(self._call, "values")))[0]

    def _prepare(self, algorithm: Algorithm, batch: Batch) -> tuple[Batch]:
        if not isinstance(prepared := algorithm.prepare(self.nets, batch), Batch):
            raise ValueError(f"{self._label}.prepare must return a batch, such as batch.replace(...)")
        return (prepared,)

    def _differentiate(
        self, phase: str, prepare: Any, loss: Any, batch: Batch
    ) -> tuple[Tensor, Terms, list[str], Batch]:
        """A phase's gradient, its terms, which of those have no gradient, and the batch as the later phases get it."""
        if prepare is not None:
            with torch.no_grad():
                batch = prepare(self.nets, batch)
        terms = loss(self.nets, batch)
        if isinstance(terms, tuple):
            terms, columns = terms
            batch = batch.replace(**{name: nested.apply(Tensor.detach, column) for name, column in columns.items()})
        terms = self._checked(terms, batch.valid, getattr(loss, "__name__", "loss"))
        optimizer, weights = self._optimizers[phase], _Weights(batch.valid)
        idle = [name for name, term in terms.items() if phase in self._unchecked and not optimizer.is_reached_by(term)]
        if len(idle) == len(terms):
            raise ValueError(f"no term of {self._label}'s phase {phase!r} has a gradient for what it trains")
        moving = [term for term in terms.values() if term.requires_grad]
        gradient = optimizer.gradient(moving, [weights.of(term) for term in moving])
        return gradient, {name: term.detach() for name, term in terms.items()}, idle, batch

    @torch.no_grad()
    def _diagnostics(self, algorithm: Algorithm, batch: Batch) -> Terms:
        state = self.nets.generator.get_state()  # What is logged must not change what is learned.
        with torch.random.fork_rng(devices=[], enabled=type(algorithm).__module__.partition(".")[0] != "covey"):
            figures = algorithm.diagnostics(self.nets, batch)
        self.nets.generator.set_state(state)
        return self._checked(figures, batch.valid, "diagnostics")

    def _checked(self, terms: Any, valid: Tensor, method: str) -> Terms:
        if not isinstance(terms, dict):
            raise ValueError(
                f"{self._label}.{method} must return a dict of tensors by name, got {type(terms).__name__}"
            )
        rows = len(valid)
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.shape not in (valid.shape, (rows,), (rows, 1), ()):
                found = list(term.shape) if isinstance(term, Tensor) else f"a {type(term).__name__}"
                raise ValueError(
                    f"{self._label}.{method}: {name!r} must be a tensor with a number for each sample, [row, agent] = "
                    f"{list(valid.shape)}, or for each row, or a single number; got {found}"
                )
        return terms

    def _warn_of(self, phase: str, idle: Sequence[str]) -> None:
        self._unchecked.remove(phase)
        for name in idle:
            warnings.warn(
                f"the term {name!r} has no gradient for what the phase {phase!r} of {self._label} trains, so it is "
                "only logged. If that is meant, return it from diagnostics",
                stacklevel=1,
            )

    def _figures(self, common: dict[str, float], terms: dict[str, tuple[Tensor, Batch]]) -> dict[str, float]:
        """Each policy gets the mean over its own agents, of a term that has an agent axis."""
        figures, start = dict[str, float](), 0
        for policy, task in zip(self.nets.names, self.nets.tasks, strict=True):
            own, start = slice(start, start + task.agents), start + task.agents
            figures |= {f"{policy}/{name}": value for name, value in common.items()}
            for name, (term, batch) in terms.items():
                valid = batch.valid
                term, valid = (term[:, own], valid[:, own]) if term.shape == valid.shape else (term, valid)
                weight = _Weights(valid).of(term)
                figures[f"{policy}/{name}"] = (term.float().where(weight > 0, 0.0) * weight).sum().item()
        return figures


class _Weights:
    """With which a term's sum is its mean over the `valid` samples, or over the rows that have any."""

    def __init__(self, valid: Tensor) -> None:
        self.valid = valid

    def of(self, term: Tensor) -> Tensor:
        if term.shape == self.valid.shape:
            return self._samples
        return self._rows.view_as(term) if term.ndim else torch.ones_like(term)

    @functools.cached_property
    def _samples(self) -> Tensor:
        return self.valid / self.valid.sum().clamp_min(1)

    @functools.cached_property
    def _rows(self) -> Tensor:
        counted = self.valid.any(-1)
        return counted / counted.sum().clamp_min(1)


def _not_finite(terms: Terms, valid: Tensor) -> FloatingPointError:
    loss = sum((term * _Weights(valid).of(term)).sum().item() for term in terms.values())
    return FloatingPointError(
        f"the loss ({loss:g}) has no finite gradient. Check the env for NaN or huge observations and rewards, "
        "or lower lr"
    )


def _parameters(parts: Sequence[nn.Module | nn.Parameter]) -> list[nn.Parameter]:
    every = (p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part]))
    return [p for p in dict.fromkeys(every) if p.requires_grad and p.numel()]


def _marking_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    rest = iter(items)
    following = next(rest, None)
    while (item := following) is not None:
        following = next(rest, None)
        yield item, following is None
