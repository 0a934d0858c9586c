"""Training several runs as one batch. One more `Trainer` plays and learns for them all, on a `MemberAxis`.

Each member keeps its own trainer, which plays no round. It gives the batch its state at the start, and is handed that
back to be evaluated and saved. So its files are those of an ordinary run.
"""

import contextlib
import copy
import functools
import numbers
import operator
import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from covey.algos import compilation
from covey.compiler.member_axis import MemberAxis
from covey.compiler.purity import same
from covey.core.env import Env
from covey.fused.noise import MemberNoise
from covey.policy.config import RunConfig, differences
from covey.training.loop import RoundWatcher
from covey.training.stopping import StopRequests
from covey.training.trainer import Trainer
from covey.util import members, options
from covey.util.members import PartingError, PerMember
from covey.util.nested import Tensors

_ON_HOST = ("recent/", "counters", "env/counters", "curriculum")
"""The parts of a trainer's state that Python holds, and so each member keeps for itself."""
_POLICIES = operator.attrgetter("mapping.all_modules")


def fit_together(
    watchers: Sequence[RoundWatcher],
    states: list[Tensors],
    open_env: Callable[[], AbstractContextManager[Env]],
    stop: StopRequests,
) -> None:
    """As `fit`. `states` has each trainer's `state`, and is emptied. It raises `PartingError`, or any error."""
    members.agreed(((each.trainer.steps, each.is_over) for each in watchers), "how far they have come")
    if watchers[0].is_over:
        return
    running, interrupted = dict(enumerate(watchers)), False

    def take_in(before: int, member: int) -> None:
        if member in running:
            batch.hand_progress(member)
            if running[member].needs_weights(before):
                batch.hand_weights(member)
            running[member].take_in(before)

    with ExitStack() as stack:
        batch = _TrainerBatch([each.trainer for each in watchers], states, stack, open_env)
        while running and not interrupted:
            before = batch.advance(watchers[0].intervals)
            members.for_each(functools.partial(take_in, before), range(len(watchers)))
            due = (interrupted := stop.made) or any(watcher.checkpointer.is_due for watcher in running.values())
            for member, watcher in [*running.items()]:
                if due or watcher.is_over:
                    batch.hand_state(member)
                    watcher.checkpointer.save()
                if watcher.is_over:
                    del running[member]
            batch.follow_curricula(running)
    if interrupted:
        raise KeyboardInterrupt


class _TrainerBatch:
    def __init__(
        self,
        trainers: Sequence[Trainer],
        states: list[Tensors],
        stack: ExitStack,
        open_env: Callable[[], AbstractContextManager[Env]],
    ) -> None:
        self._trainers, config, device = trainers, _combined([each.config for each in trainers]), trainers[0].env.device
        self._noise = MemberNoise()
        self._axis = MemberAxis(len(trainers), exact=compilation.has_kernels(device), noise=self._noise)
        self._counters = [state["env/counters"] for state in states]
        self._options: Mapping[str, Any] = {}
        self._found: dict[str, Tensors] = {}  # the batch's weights and state, since its latest round
        with members.using(self._axis):
            self._env = stack.enter_context(open_env())
        self.follow_curricula(dict.fromkeys(range(len(trainers))))
        saved = self._stacked([each.weights() | states.pop(0) for each in trainers])
        strict = trainers[0].compilation.uncompiled.strict
        with self._for_all():
            self._batch = Trainer(self._env, self._env.reset(), config, must_compile=strict)
            self._batch.restore(saved)
            if lost := saved.keys() - self._batch.weights().keys() - self._batch.state().keys():
                raise RuntimeError(f"a batch has no place for {min(lost)}")
        self._batch.collector.recents = [each.collector.recent for each in trainers]
        for member in range(len(trainers)):
            self._require_same(member, _POLICIES)
            self._require_same(member, operator.attrgetter("critics"))

    def advance(self, intervals: Sequence[int]) -> int:
        """One round. It gives the steps before that."""
        before, self._found = self._batch.steps, {}
        self._noise.begin_round(before)
        try:
            with self._for_all():
                self._batch.advance(intervals)
        except Exception:
            members.require_sound(self._axis.read(self._batch.compilation.flags)[:, 0].astype(bool).tolist())
            raise
        return before

    def follow_curricula(self, running: Mapping[int, Any]) -> None:
        """Give the envs the options that the curricula of those members have set."""
        stages = [
            each.curriculum.options for at, each in enumerate(self._trainers) if at in running and each.curriculum
        ]
        if any(stage != stages[0] for stage in stages):
            raise PartingError("their curricula differ", range(len(self._trainers)))
        if stages and stages[0] != self._options:
            self._options = dict(stages[0])
            with members.using(self._axis):
                self._env.set_options(self._options)

    def hand_progress(self, member: int) -> None:
        trainer = self._trainers[member]
        trainer.steps, trainer.figures = self._batch.steps, [self._batch.figures[member]]

    def hand_weights(self, member: int) -> None:
        self._trainers[member].load_weights(self._share(self._batch.weights, member))
        self._require_same(member, _POLICIES)

    def hand_state(self, member: int) -> None:
        trainer = self._trainers[member]
        own = {"env/counters": self._counters[member]} | trainer.host_state()
        shared = self._share(self._batch.weights, member) | self._share(self._batch.state, member)
        trainer.restore({name: x for name, x in shared.items() if not name.startswith(_ON_HOST)} | own)
        self._require_same(member, _POLICIES)

    @contextlib.contextmanager
    def _for_all(self) -> Iterator[None]:
        """Python runs once for all the members, so they would share what it draws."""
        before = _global_draws()
        with members.using(self._axis):
            yield
        if _global_draws() != before:
            raise PartingError("their code draws from `numpy.random` or `random`", range(len(self._trainers)))

    def _require_same(self, member: int, networks: Callable[[Trainer], nn.Module]) -> None:
        """No member is handed what a checkpoint lacks, but the user's code may have made that differently here."""
        if not self._batch.config.own_code():
            return
        ours, theirs = (_unsaved(networks(each)) for each in (self._batch, self._trainers[member]))
        for name in sorted(ours.keys() | theirs.keys()):
            found, own = members.value_for(member, ours.get(name)), theirs.get(name)
            if isinstance(found, Tensor) and isinstance(own, Tensor):
                found = self._axis.whole(found)[member]
                is_same = (found.shape, found.dtype) == (own.shape, own.dtype) and found.allclose(own, equal_nan=True)
            else:
                is_same = same(found, own)
            if not is_same:
                raise PartingError(f"{name} is not saved, and would differ from a lone run's", ())

    def _share(self, source: Callable[[], Tensors], member: int) -> Tensors:
        if source.__name__ not in self._found:
            with members.using(self._axis):
                self._found[source.__name__] = source()
        return {
            name: x.values[member] if isinstance(x, PerMember) else self._axis.whole(x)[member]
            for name, x in self._found[source.__name__].items()
        }

    def _stacked(self, saved: list[Tensors]) -> dict[str, Any]:
        """For `Trainer.restore`. A replay buffer that is less full than another is padded."""
        names = (tuple(sorted(name for name in each if not name.startswith(_ON_HOST))) for each in saved)
        found: dict[str, Any] = {name: saved[0][name] for name in ("counters", "env/counters")}
        for name in members.agreed(names, "what their checkpoints hold"):
            parts = [each.pop(name) for each in saved]
            if name == "generator":
                found[name] = PerMember(parts)
            else:
                whole = (
                    torch.nn.utils.rnn.pad_sequence(parts, batch_first=True) if parts[0].ndim else torch.stack(parts)
                )
                found[name] = self._axis.stacked(whole)
        return found


def _global_draws() -> tuple[Any, ...]:
    """It changes with any draw from Python's or numpy's global generator."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _unsaved(networks: nn.Module) -> dict[str, Any]:
    """The numbers, names and tensors that those modules have beside their `state_dict`."""
    found, saved = dict[str, Any](), {each.data_ptr() for each in networks.state_dict().values()}
    for path, module in networks.named_modules():
        for keys, leaf in zip(*optree.tree_flatten_with_path(vars(module))[:2], strict=True):
            is_value = isinstance(leaf, PerMember | numbers.Number | str)
            if leaf.data_ptr() not in saved if isinstance(leaf, Tensor) else is_value:
                found[".".join(map(str, (path, *keys)))] = leaf
    return found


def _combined(configs: Sequence[RunConfig]) -> RunConfig:
    """The first, with its seed and the floats that differ `PerMember`, also those that an algorithm has derived."""
    first, settings = configs[0], [vars(each.algo) | {"_keywords": None} for each in configs]
    floats = [name for name in settings[0] if all(type(each.get(name)) is float for each in settings)]
    varied = [name for name in floats if any(each[name] != settings[0][name] for each in settings)]

    def rest(config: RunConfig) -> tuple[str, ...]:
        found = differences(first.to_json(), config.to_json())
        return tuple(
            each for each in found if each.partition(" ")[0] != "seed" and not is_varied(each.partition(" ")[0])
        )

    def is_varied(path: str) -> bool:
        return any(path.startswith("policies.") and path.endswith(f".algo.{name}") for name in varied)

    members.agreed(map(rest, configs), "more than their seeds and floats")
    for name in sorted(set().union(*settings) - {*varied, *options.fields(first.algo)}):
        if not all(same(each.get(name), settings[0].get(name)) for each in settings):
            raise RuntimeError(f"their algorithms differ in {name}, which is no option")
    algorithm = copy.copy(first.algo)
    vars(algorithm).update({name: PerMember(each[name] for each in settings) for name in varied})
    policies = {
        name: replace(spec, algo=replace(spec.algo, algorithm=algorithm)) if spec.algo and spec.learns else spec
        for name, spec in first.policies.items()
    }
    seed: Any = PerMember(each.seed for each in configs)
    return replace(first, seed=seed, policies=policies)
