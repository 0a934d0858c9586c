"""The info and the reward terms of each step, as a number for each agent. They are kept only if they may be read."""

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from covey.algos import Algorithm
from covey.compiler.purity import is_watched
from covey.core.env import Env
from covey.core.infos import by_group
from covey.core.step import Step
from covey.core.stepping import Buffers
from covey.data.batch import BY_NAME
from covey.policy.observer import side_by_side
from covey.policy.runner import PolicyRunner
from covey.util import reachable
from covey.util.nested import Nested, Tensors


class StepNumbers:
    def __init__(self, env: Env, readers: Sequence[Any], on_allocation: Callable[[], None]) -> None:
        """`readers` are the algorithm and its networks."""
        mentioned = _mentioned_by(readers)
        self.columns = tuple(name for name in BY_NAME if name in mentioned)
        """Those that are kept."""
        self.latest_info = Buffers(on_allocation, {})
        """After a step in Python: the numbers of its info, with zeros for those that only earlier steps had."""
        self._env = env

    def take(self, step: Step) -> None:
        """A step that the env has just made in Python."""
        if "info" in self.columns:
            found = {name: x.detach().float() for name, x in self._env.step_numbers(step.info).items()}
            lacking = {name: torch.zeros_like(x) for name, x in self.latest_info.value.items() if name not in found}
            self.latest_info.assign(found | lacking)


def by_policy(
    columns: Sequence[str], step: Step, info: Tensors, totals: Iterable[str], runners: Mapping[str, list[PolicyRunner]]
) -> Nested:
    """By policy, column and key: ``[env, agent]``. All policies have the same keys, with zeros for those of others.

    `info` has the step's numbers. `totals` are the names of an episode's, which recall every term that has been met.
    """
    groups: dict[str, Mapping[str, Mapping[str, Any]]] = {
        "info": by_group(info, {name: frame.alive.shape[1] for name, frame in step.frames.items()}),
        "reward_terms": {name: frame.reward_terms for name, frame in step.frames.items()},
    }
    keys = {
        "info": {key for own in groups["info"].values() for key in own},
        "reward_terms": {key for name in totals if (key := name.partition("/reward/")[2])},
    }

    def share(runner: PolicyRunner) -> Nested:
        name = runner.group.name
        zeros = torch.zeros_like(step.frames[name].reward)
        own = {each: {key: groups[each][name].get(key, zeros) for key in sorted(keys[each])} for each in columns}
        return runner.share(own)

    return {name: side_by_side([*map(share, own)]) for name, own in runners.items()}


def _mentioned_by(roots: Sequence[Any]) -> set[str]:
    """The names and strings in the code that they lead to, other than that of covey and of what it is built on."""
    found = set[str]()

    def visit(thing: Any) -> Sequence[Any]:
        kind = type(thing)  # A proxy may raise anything for `isinstance`.
        if kind is types.FunctionType:
            reached = [*reachable.held_by(thing), vars(thing).get("__wrapped__")]
            if is_watched(code := thing.__code__):
                found.update(names := reachable.names_in(code), reachable.texts_in(code))
                reached += _looked_up(names, thing.__globals__)
            return reached
        if kind is reachable.CACHED_FUNCTION:
            return [thing.__wrapped__]
        if issubclass(kind, type):
            return [*thing.__bases__, *vars(thing).values()]
        if issubclass(kind, reachable.HOLDERS):
            return reachable.parts_of(thing)
        methods = (each for base in kind.__mro__ for each in vars(base).values())
        if issubclass(kind, nn.Module | Algorithm) or any(map(_is_own_function, methods)):
            return [kind, *getattr(thing, "__dict__", {}).values()]
        return []

    reachable.walk(roots, visit)
    return found


def _looked_up(names: set[str], scope: Mapping[str, Any]) -> list[Any]:
    """What those names stand for, there and in the modules that they lead to."""
    found: list[Any] = []

    def visit(namespace: Mapping[str, Any]) -> list[Any]:
        found.extend(values := [namespace[name] for name in names if name in namespace])
        return [vars(each) for each in values if type(each) is types.ModuleType]

    reachable.walk([scope], visit)
    return found


def _is_own_function(thing: Any) -> bool:
    return type(thing) is types.FunctionType and is_watched(thing.__code__)
