"""A whole step in one native call: check the actions, step every env, and restart those that have finished."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from covey.compiler.executable import SECOND_ADDRESS
from covey.compiler.kernel import Binding, Kernel
from covey.compiler.reads import Reads
from covey.core.actions import ActionRules
from covey.core.step import Frame, Step
from covey.sim.engine import Engine
from covey.sim.segment import Segment, bound
from covey.sim.stages import Values
from covey.util import nested
from covey.util.nested import Nested

REFUSED, STEP_FAILED, RESTART_FAILED = 1, 2, 3
"""What the engine's first flag then holds."""
_QUIET_STEPS = 32  # After so many in which no env has restarted, none is expected to.


class Chain:
    """The step writes what the agents see twice: for `Step.final`, and for the restart to write over.

    While restarts are rare it writes once, and `following` makes up for that.
    """

    def __init__(
        self,
        step: Segment,
        restart: Segment,
        engine: Engine,
        rules: Mapping[str, ActionRules],
        actions: Mapping[str, Nested],
        last: Step,
    ) -> None:
        """`actions` are checked ones, for the step after the `last`. It raises `Refusal` or `BuildError`."""

        def screen(_: Engine, given: Mapping[str, Any]) -> Values:
            return {"actions": {name: rules[name].checked(*given[name]) for name in rules}}

        self._rules, self.step, self.restart = rules, step, restart
        given = {name: with_limits(actions[name], last[name]) for name in rules}
        self.reads = Reads([step.reads, restart.reads])
        gate = bound("checking actions", screen, engine, given, REFUSED)
        stepping, restarting = step.bind(STEP_FAILED), restart.bind(RESTART_FAILED, some_envs=True)
        self._bindings = gate, stepping, restarting
        gate.call.lead(stepping.call)
        stepping.call.lead(restarting.call, row_by_row=True)
        gate.call.build()
        self.launch = gate.call.run

        self.screened = gate.new_results()
        """What the step is given."""
        stepping.point(nested.tensors(self.screened))
        slots = iter(gate.kernel.inputs)
        self._inputs = {  # In the order in which a dict is flattened.
            name: [(next(slots), leaf.dtype, leaf.shape, leaf.device) for leaf in nested.tensors(given[name])]
            for name in sorted(rules)
        }
        self._plain = {name for name, parts in given.items() if len(parts) == 1 and isinstance(parts[0], Tensor)}
        stepped, restarted = _slots_by_path(step.kernel), _slots_by_path(restart.kernel)
        self._paired_slots = [(stepped[path] + SECOND_ADDRESS, at) for path, at in restarted.items()]
        self._following: Values = {}  # If no env restarts, it is not handed out, and serves the next step.
        self._in_inference_mode = False
        self._quiet_steps = 0  # since `_following` was made

    @staticmethod
    def fits(step: Segment, restart: Segment) -> bool:
        """Whether the agents see the same kinds of tensor at an episode's start as later."""
        return all(step.forms[name] == form for name, form in restart.forms.items())

    def run(self, actions: Mapping[str, Nested], last: Step) -> Values | None:
        """What the step gives, unless the engine then has a fault; or None, for actions of an unusual form."""
        gate, step, restart = self._bindings
        inputs = []  # They must outlive the call.
        for name, expected in self._inputs.items():
            if name not in actions:
                return None
            action, (_, _, shape, device) = actions[name], expected[0]
            is_plain = name in self._plain and type(action) is Tensor and action.shape == shape
            leaves = [action] if is_plain and action.device == device else self._leaves(name, action, last[name])
            for (at, dtype, _, _), leaf in zip(expected, leaves):  # noqa: B905 (strict is slow)
                if leaf.dtype is not dtype:
                    return None
                inputs.append(leaf := leaf.contiguous())
                gate.call.slots[at] = leaf.data_ptr()
        results: Values = step.new_results()
        if not self._following or self._in_inference_mode != torch.is_inference_mode_enabled():
            self._following = restart.new_results()
            self._in_inference_mode = torch.is_inference_mode_enabled()
            self._quiet_steps = 0
            self.write_twice(step, restart)
        elif self._quiet_steps == _QUIET_STEPS:
            for second, _ in self._paired_slots:
                step.call.slots[second] = 0
        self._quiet_steps += 1
        restart.call.header.where = results["done"].data_ptr()
        self.launch()
        return results

    def write_twice(self, step: Binding, restart: Binding) -> None:
        """Have a call of the step also fill the results of that call of the restart."""
        for second, at in self._paired_slots:
            step.call.slots[second] = restart.call.slots[at]

    def following(self, results: Values, merge: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Values:
        """What the agents see after the restart, from the `results` of `run` and the env's way to `merge` rows."""
        following, self._following = self._following, {}
        if self._quiet_steps <= _QUIET_STEPS or len(index := results["done"].nonzero()[:, 0]) == len(results["done"]):
            return following
        merged: Values = nested.apply(functools.partial(merge, index), following, {k: results[k] for k in following})
        return merged

    def _leaves(self, name: str, action: Nested, frame: Frame) -> list[Any]:
        return nested.tensors(with_limits(self._rules[name].canonical(action, frame.acting.shape), frame))


def _slots_by_path(kernel: Kernel) -> dict[Any, int]:
    paths = kernel.structure.paths()
    return {paths[output.place]: output.slot for output in kernel.outputs}


def with_limits(action: Nested, frame: Frame) -> tuple[Nested, ...]:
    return (action,) if frame.mask is None else (action, frame.acting, frame.mask)
