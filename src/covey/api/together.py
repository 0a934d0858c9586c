"""Training runs as one batch where they can be, and otherwise in smaller ones, or alone."""

import contextlib
import copy
import dataclasses
import functools
import gc
import json
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from covey.api import envs
from covey.api.choices import Choices
from covey.api.env_resolution import SIM_KEYWORDS, ResolvedEnv, resolve_env
from covey.api.train_options import TrainOptions
from covey.api.training import opened_to_train, prepare_run, train_with, trained_policy
from covey.core.env import Env
from covey.policy.facade import Policy
from covey.training.loop import RoundWatcher
from covey.training.run import Run
from covey.training.stopping import StopRequests
from covey.training.together import fit_together
from covey.util import members, references
from covey.util.exhaustion import is_out_of_memory
from covey.util.members import PartingError
from covey.util.torch_mode import standard_mode


class Ending(NamedTuple):
    place: int
    """Among the runs that were given."""
    outcome: Policy | Exception
    together: int = 1
    """How many were in its last batch."""
    reason: str | None = None
    """Why it left the first, if that may be news."""


def can_join(env: ResolvedEnv, given: TrainOptions) -> bool:
    """Whether such a run may be in a batch, as far as its keywords tell."""
    has_own_loop = given.self_play or given.wandb or given.ray or (given.workers or 1) > 1
    return env.is_compilable and given.compile is not False and given.use_masks and not has_own_loop


def train_together(
    env: ResolvedEnv, runs: Sequence[TrainOptions], peers: int, *, hand_back: bool = False
) -> Iterator[Ending]:
    """Each run as it ends. They differ only in their seeds, folders, callbacks and floats among `algo_args`.

    Those that part go on from their checkpoints. With `hand_back`, one that is left alone ends with a `PartingError`
    instead. `peers` is as for `Choices`.
    """
    pending: list[tuple[list[int], str | None]] = [([*range(len(runs))], None)]
    while pending:
        places, reason = pending.pop()
        if hand_back and len(places) == 1 < len(runs):
            yield Ending(places[0], PartingError(reason or "", ()))
            continue
        if len(places) < len(runs):  # The batch before it has cycles. Warp and graphs cannot use torch's cache.
            gc.collect()
            torch.cuda.empty_cache()
        try:
            policies = _as_one(env, [runs[place] for place in places], peers)
        except Exception as error:
            if len(places) == 1:
                yield Ending(places[0], error)
                continue
            groups: dict[Hashable, list[int]] = {}
            for place, label in zip(places, _labels(error, [runs[place] for place in places]), strict=True):
                groups.setdefault(label, []).append(place)
            news = None if is_out_of_memory(error) or isinstance(error, _EagerError) else str(error)
            pending += [(group, reason or news) for group in reversed(groups.values())]
        else:
            yield from (Ending(place, each, len(places), reason) for place, each in zip(places, policies, strict=True))


class _EagerError(PartingError):
    def __init__(self) -> None:
        super().__init__("they are too short to be compiled, and in eager torch a batch is slower", ())


def _labels(error: Exception, runs: Sequence[TrainOptions]) -> Sequence[Hashable]:
    """Equal for those that are to try again together. They are never all equal."""
    if isinstance(error, PartingError) and len(error.labels) == len(runs) and len(set(error.labels)) > 1:
        return error.labels
    if is_out_of_memory(error):
        return [2 * place // len(runs) for place in range(len(runs))]
    settings = [json.dumps(references.to_data(dict(each.algo_args or {}))) for each in runs]
    return settings if len(set(settings)) > 1 and not isinstance(error, _EagerError) else range(len(runs))


@standard_mode(gradients=True)
def _as_one(env: ResolvedEnv, runs: Sequence[TrainOptions], peers: int) -> list[Policy]:
    if len(runs) == 1:
        return [train_with(env, runs[0], peers)]
    with StopRequests() as stop, contextlib.ExitStack() as stack:

        def choose(given: TrainOptions) -> Choices:
            return Choices(env, given, None if given.out is None else Run(given.out).config_to_resume(), peers)

        choices = members.for_each(choose, runs)
        members.agreed(((each.num_envs, repr(each.env.args)) for each in choices), "their envs")
        lone, arena, states = stack.enter_context(opened_to_train(choices[0], runs[0].device)), None, []

        def begin(own: Choices) -> RoundWatcher:
            """They take turns with one env, and evaluate in one."""
            nonlocal arena
            run = None if own.given.out is None else Run(own.given.out)
            checkpointer, arena = prepare_run(stack, own, lone, run, arena)
            if not checkpointer.trainer.config.compiled:
                raise _EagerError
            stack.enter_context((checkpointer := dataclasses.replace(checkpointer, runs=len(runs))).claimed())
            watcher, trainer = RoundWatcher(checkpointer, (), own.given.callbacks), checkpointer.trainer
            states.append(trainer.state())
            if trainer.curriculum is not None:
                lone.set_options(trainer.curriculum.original)
            return watcher

        watchers = members.for_each(begin, choices)
        stop.listen(alone=True)
        try:
            fit_together(watchers, states, functools.partial(_another, lone, env.args.get("compile", "auto")), stop)
        except Exception as error:
            if stop.made:  # Smaller batches would know nothing of it.
                raise KeyboardInterrupt from error
            raise
    return [trained_policy(watcher.checkpointer, own) for watcher, own in zip(watchers, choices, strict=True)]


def _another(env: Any, compile: Any) -> contextlib.AbstractContextManager[Env]:
    """With a scenario of its own, since a curriculum changes that."""
    source = resolve_env(copy.copy(env.scenario), {name: getattr(env, name) for name in SIM_KEYWORDS})
    source = resolve_env(source, {} if source.has_option("compile") else {"compile": compile})
    return envs.opened(source, num_envs=env.num_envs, seed=0, device=env.device)
