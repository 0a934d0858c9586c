"""Descending an algorithm's losses. Every algorithm's gradient steps are taken here."""

import contextlib
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from covey.algos.base import Algorithm, Networks, Phase, Terms
from covey.algos.compilation import Compilation
from covey.algos.off_policy import OffPolicy
from covey.algos.optimizer import Optimizer
from covey.data.batch import Batch
from covey.nn.target import Target
from covey.parallel import process_group
from covey.util import members, nested
from covey.util.nested import Tensors

T = TypeVar("T")
Source: TypeAlias = Callable[[], Batch]
"""Makes a batch to learn from. It changes no Python state, so that it can be recorded with the steps that follow."""


class _Descent(NamedTuple):
    """A `Phase`, as far as it decides what is run."""

    name: str
    period: int
    prepare: Any
    loss: Any


class Learner:
    """The optimisers of some `Networks`."""

    def __init__(
        self, algorithm: Algorithm, nets: Networks, compilation: Compilation | None = None, owners: Sequence[Any] = ()
    ) -> None:
        """The `owners` have any of the user's code that makes its batches."""
        self.nets, self._label, self._owners = nets, type(algorithm).__name__, owners
        self._compilation = compilation or Compilation(algorithm, [nets], enabled=False)
        self._flags = self._compilation.flags if self._compilation.native else None
        self._prefix = "+".join(nets.names)
        self._targets = [module for module in nets.modules() if isinstance(module, Target)]
        self._optimizers: dict[str, Optimizer] = {}
        self._unchecked: set[str] = set()  # the phases that have not run yet in this process
        self._steps = 0  # minibatches so far
        self._shown: list[str] = []  # the names of the latest update's means
        self._seed = process_group.current().lead(nets.generator.initial_seed)
        self._common, self._diagnosing = (members.new_generator(nets.generator.device) for _ in range(2))
        self._values = functools.partial(self._call, "values")
        saved, taken = set(nets.parameters()), set[nn.Parameter]()
        for name, phase in self._phases(algorithm).items():
            trained = _parameters(phase.parameters)
            if not trained or not saved.issuperset(trained) or type(phase.period) is not int or phase.period < 1:
                raise ValueError(
                    f"the phase {name!r} of {self._label} needs a period of at least 1, and parameters to train, "
                    "all of which are attributes of nets"
                )
            shared = not taken.isdisjoint(trained)
            self._optimizers[name] = Optimizer(trained, algorithm.max_grad_norm, shared=shared, flags=self._flags)
            self._unchecked.add(name)
            taken.update(trained)
        if idle := [name for name, p in nets.named_parameters() if p.requires_grad and p.numel() and p not in taken]:
            warnings.warn(f"no phase of {self._label} trains nets.{idle[0]}", stacklevel=1)

    def update(self, algorithm: Algorithm, sources: Sequence[Source], *, report: bool) -> list[Tensor]:
        """Learn from each batch. It reads nothing back, but returns vectors whose numbers are for `figures`."""
        means: Tensors = {}
        for i, source in enumerate(sources):
            phases = self._phases(algorithm)
            for name, phase in phases.items():
                self._optimizers[name].lr.fill_(algorithm.lr if phase.lr is None else phase.lr)
            descents = tuple(_Descent(name, phase.period, phase.prepare, phase.loss) for name, phase in phases.items())
            offset = self._steps % math.lcm(*(descent.period for descent in descents))
            diagnose = report and i == len(sources) - 1
            if diagnose:  # What is logged must not change what is learned.
                self._diagnosing.manual_seed(members.mapped(operator.xor, self._seed, self._steps))
            learn = functools.partial(self._learn, report, diagnose, offset, source, descents, algorithm)
            if process_group.current().size > 1:
                self._compilation.rule_out(f"{self._prefix}/update", "the workers average their gradients within it")
            in_order = list(phases) == list(self._optimizers)  # Other orders may be too many to record.
            steps, found = self._compilation.run(f"{self._prefix}/update", learn, self._owners) if in_order else learn()
            self._steps, means = self._steps + steps, means | found
        self._shown = list(means)
        return [*(each.latest for each in self._optimizers.values()), *(mean[None] for mean in means.values())]

    def figures(self, lr: float, numbers: Iterator[float]) -> dict[str, float]:
        """Of the last steps, as ``<policy>/<name>``, if a report was asked for. It refuses a gradient with NaN."""
        for _, norm, loss in zip(self._optimizers, numbers, numbers, strict=False):
            if not math.isfinite(norm):
                raise FloatingPointError(
                    f"the loss ({loss:g}) has no finite gradient. Check the env for NaN or huge observations and "
                    "rewards, or lower lr"
                )
        figures, means = dict[str, float](), dict(zip(self._shown, numbers, strict=False))
        for policy in self.nets.names if means else ():
            figures |= {f"{policy}/lr": lr} | {k: v for k, v in means.items() if k.startswith(f"{policy}/")}
        return figures

    def rehearse(self, algorithm: Algorithm, sources: Sequence[Source]) -> None:
        """Work out the gradients as `update` does, but take no step. It is for the errors that this raises."""
        descents = [_Descent(name, 1, phase.prepare, phase.loss) for name, phase in self._phases(algorithm).items()]
        for source in sources:
            for turn, minibatch in self._schedule(algorithm, descents, self._prepared(algorithm, source())):
                for descent in turn:
                    *_, minibatch = self._differentiate(descent, minibatch)
                self._diagnostics(algorithm, minibatch)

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

    def _learn(
        self,
        report: bool,
        diagnose: bool,
        offset: int,
        source: Source,
        descents: Sequence[_Descent],
        algorithm: Algorithm,
    ) -> tuple[int, Tensors]:
        """From one batch, `offset` minibatches into the periods. It gives how many it had, and the means to report."""
        latest, stepped, steps = dict[str, tuple[Tensor, Batch]](), set[str](), 0
        schedule = self._schedule(algorithm, descents, self._prepared(algorithm, source()))
        ahead: Iterator[Any] = itertools.pairwise(itertools.chain(schedule, [None]))
        for (turn, minibatch), following in ahead:
            steps += 1
            due = [descent for descent in turn if (offset + steps) % descent.period == 0]
            for descent in due:
                differentiate = functools.partial(self._differentiate, descent)
                gradient, loss, terms, idle, minibatch = self._call(descent.name, differentiate, minibatch)
                if descent.name in self._unchecked:
                    self._warn_of(descent.name, idle)
                if report:
                    final = diagnose and following is None and descent is due[-1]
                    shown = (self._diagnostics(algorithm, minibatch) if final else {}) | terms
                    latest |= {key: (term, minibatch) for key, term in shown.items()}
                self._optimizers[descent.name].step(gradient, loss)
                stepped.add(descent.name)
        for target in self._targets:
            target.follow(steps, self._flags)
        if not latest:
            return steps, {}
        return steps, self._means(next(each for name, each in self._optimizers.items() if name in stepped), latest)

    def _schedule(
        self, algorithm: Algorithm, descents: Sequence[_Descent], batch: Batch
    ) -> Iterator[tuple[Sequence[_Descent], Batch]]:
        """Each minibatch, with the phases that learn from it."""
        for turn in [[descent] for descent in descents] if algorithm.sequential else [descents]:
            for minibatch in algorithm.minibatches(self.nets, batch):
                yield turn, minibatch

    def _phases(self, algorithm: Algorithm) -> dict[str, Phase]:
        """The workers average their gradients phase by phase, so all of them must draw the same order."""
        seed = members.mapped(operator.xor, self._seed, self._steps + 1)
        with _drawing_from(self._common.manual_seed(seed), self.nets):
            phases = algorithm.phases(self.nets)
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
        batch = batch.replace(evaluate=self._values)
        return self._compilation.call(f"{self._prefix}/prepare", prepare, batch, rows=False, optional=True)[0]

    def _prepare(self, algorithm: Algorithm, batch: Batch) -> tuple[Batch]:
        if not isinstance(prepared := algorithm.prepare(self.nets, batch), Batch):
            raise ValueError(f"{self._label}.prepare must return a batch, such as batch.replace(...)")
        return (prepared,)

    def _differentiate(self, descent: _Descent, batch: Batch) -> tuple[Tensor, Tensor, Terms, list[str], Batch]:
        """The gradient, the loss, its terms, which of those have no gradient, and the batch for the later phases."""
        phase, _, prepare, loss = descent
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
        # Given the weights as the gradients of the terms, torch would import sympy, which takes a second.
        first, *rest = ((term * weights.of(term)).sum() for term in terms.values())
        total, terms = sum(rest, first), {name: term.detach() for name, term in terms.items()}
        return optimizer.gradient(total), total.detach(), terms, idle, batch

    @torch.no_grad()
    def _diagnostics(self, algorithm: Algorithm, batch: Batch) -> Terms:
        with _drawing_from(self._diagnosing, self.nets):
            return self._checked(algorithm.diagnostics(self.nets, batch), batch.valid, "diagnostics")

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

    def _means(self, first: Optimizer, terms: dict[str, tuple[Tensor, Batch]]) -> Tensors:
        """Each policy gets the mean over its own agents, of a term that has an agent axis."""
        means, start = dict[str, Tensor](), 0
        for policy, task in zip(self.nets.names, self.nets.tasks, strict=True):
            own, start = slice(start, start + task.agents), start + task.agents
            means[f"{policy}/grad_norm"] = first.latest[0]
            for name, (term, batch) in terms.items():
                valid = batch.valid
                term, valid = (term[:, own], valid[:, own]) if term.shape == valid.shape else (term, valid)
                weight = _Weights(valid).of(term)
                means[f"{policy}/{name}"] = (
                    (term.float().where(weight > 0, 0.0) * weight).sum().float().to(valid.device)
                )
        return means


class _Weights:
    """With which a term's sum is its mean over the `valid` samples, or over the rows that have any."""

    def __init__(self, valid: Tensor) -> None:
        self._valid, self._known = valid, dict[bool, Tensor]()

    def of(self, term: Tensor) -> Tensor:
        if not term.ndim:
            return torch.ones_like(term)
        if (by_sample := term.shape == self._valid.shape) not in self._known:
            counted = self._valid if by_sample else self._valid.any(-1)
            self._known[by_sample] = counted / counted.sum().clamp_min(1)
        return self._known[True] if by_sample else self._known[False].view_as(term)


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator, nets: Networks) -> Iterator[None]:
    own, vars(nets)["generator"] = nets.generator, generator  # Setting a module's attribute is slow.
    try:
        yield
    finally:
        vars(nets)["generator"] = own


def _parameters(parts: Sequence[nn.Module | nn.Parameter]) -> list[nn.Parameter]:
    every = (p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part]))
    return [p for p in dict.fromkeys(every) if p.requires_grad and p.numel()]
