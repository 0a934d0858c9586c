"""Gradients through the simulator.

The kernels know only the storage buffer. In a differentiable world, hooks are given tracked copies of its views:
ordinary tensors with the same values, which carry autograd history. `AutogradBridge` keeps the two in step.
Every value still comes from the fast kernels; a backward pass replays them, from their saved inputs, as
differentiable ones.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.sim.kernels.backward import MOTION, BackwardPass
from covey.sim.model import PackedPlan
from covey.sim.plan import Plan
from covey.sim.state import BODY_FIELDS, JOINTS, LASTING, Views
from covey.util.torch_mode import standard_mode

GEOMETRY = ("pos", "angle", "size", "active", "layout")
_PHYSICS = (*(name for name in BODY_FIELDS if name != "prev_pos"), "constants", "layout", "lock_angle")

Key = tuple[str, str]


class AutogradBridge:
    def __init__(self, views: Views, fields: Mapping[str, Tensor], plan: Plan, model: PackedPlan) -> None:
        """From now on `views` holds the tracked copies."""
        self.model = model
        self._copies = views
        self._fields = fields
        self._teams = plan.teams
        self._views = {(owner, name): view for owner, named in views.items() for name, view in named.items()}
        self._pushed: dict[Key, tuple[Tensor, int]] = {}  # the copy and version whose values the buffer has
        self._settled: dict[Key, tuple[Tensor, int]] = {}  # likewise, as the library last left them
        self._inherited: dict[Key, tuple[Tensor, int]] = {}  # likewise, before the reset hook ran
        self._visits: set[None] = set()  # not empty if a backward pass has gone through a copy
        self.pull()

    def push(self) -> None:
        """Bring the buffer up to date with the copies."""
        for key, copy in self._each():
            if not _is(self._pushed[key], copy):
                self._views[key].copy_(copy.detach())
                self._pushed[key] = copy, copy._version

    def pull(self, keys: Iterable[Key] | None = None, *, lasting: bool = True) -> None:
        """Take copies from the buffer, with no history."""
        for key in self._views if keys is None else keys:
            if lasting or not self._lasts(key):
                self._set(key, self._views[key].clone(memory_format=torch.contiguous_format))

    def renew(self) -> None:
        """Clone the copies, so that editing one in place cannot spoil a value that autograd has saved."""
        self.push()
        for key, copy in self._each():
            if not self._lasts(key):
                self._set(key, copy := copy.clone())
                if copy.grad_fn is not None:
                    copy.grad_fn.register_prehook(functools.partial(_note, self._visits))
        self._settled = dict(self._pushed)

    def drop_spent_history(self) -> None:
        """Let go of a history that a backward pass has freed. What the user has assigned since then stays."""
        if torch.is_inference_mode_enabled():
            raise ValueError("a differentiable env cannot run in inference mode: use torch.no_grad()")
        if self._visits:
            self._visits.clear()
            untouched = {key: copy for key, copy in self._each() if _is(self._settled[key], copy)}
            sound: set[Any] = set()
            self.pull([key for key, copy in untouched.items() if _is_spent(copy.grad_fn, sound)], lasting=False)

    def inherit(self, other: "AutogradBridge") -> None:
        """After the buffer was copied from the `other` world's: take its history of what outlasts an episode."""
        self.pull()
        with torch.enable_grad():
            for key, copy in other._each():
                if self._lasts(key):
                    self._set(key, copy.clone())
        self._inherited = dict(self._pushed)

    def adopt(self, where: Tensor, other: "AutogradBridge") -> None:
        """After the envs `where` were copied from the `other` world, which then forgets its history."""
        changed = {key: copy for key, copy in other._each() if not _is(other._inherited[key], copy)}
        self.blend(where, changed)
        other.pull()
        other._inherited = other._settled = {}

    @torch.enable_grad()
    def saved(self) -> dict[Key, Tensor]:
        return {key: copy.clone() for key, copy in self._each()}

    @torch.enable_grad()
    def blend(self, where: Tensor, copies: Mapping[Key, Tensor]) -> None:
        """After the envs `where` of the buffer got the values of these `copies`."""
        everywhere = bool(where.all())
        for (owner, name), new in copies.items():
            rows = where.reshape(-1, *[1] * (new.ndim - 1))
            self._set((owner, name), new if everywhere else torch.where(rows, new, self._copies[owner][name]))

    def whole(self, name: str) -> Tensor:
        """A field of all the teams, with its history."""
        if name == "layout":
            self.push()
            return self._fields[name].clone()
        if name in self._copies[JOINTS]:
            return self._copies[JOINTS][name].clone()
        parts = [self._copies[team][name] for team in self._teams]
        if name == "size":
            parts = [torch.nn.functional.pad(part, (0, 2 - part.shape[-1]), value=1.0) for part in parts]
        return torch.cat(parts, 1).flatten(1) if name == "constants" else torch.cat(parts, 1)

    def simulate(self, launch: Callable[[], None]) -> None:
        inputs, model = {name: self.whole(name) for name in _PHYSICS}, self.model
        launch()

        def replay(run: BackwardPass, _saved: Any, grads: Sequence[Tensor]) -> None:
            run.physics(model.physics, model.physics_form, model.by_body, grads)

        outputs = self._track(replay, [self._fields[name] for name in MOTION], inputs)
        for name, output in zip(MOTION, outputs, strict=True):
            for team, plan in self._teams.items():
                self._set((team, name), output[:, plan.bodies].clone())

    def replayed(self, value: Tensor, kernel: str, *fixed: Any, **varying: Tensor) -> Tensor:
        """`value`, with the gradient of ``kernel(state, *fixed, *varying, out)`` from `adjoints`."""
        inputs = {name: self.whole(name) for name in GEOMETRY} | varying
        names = tuple(varying)

        def replay(run: BackwardPass, saved: Mapping[str, Tensor], grads: Sequence[Tensor]) -> None:
            run.query(kernel, *fixed, *(saved[name] for name in names), grad=grads[0])

        return self._track(replay, [value], inputs)[0]

    def _track(self, replay: Any, values: Sequence[Tensor], inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return _Precomputed.apply(replay, self.model, values, tuple(inputs), *inputs.values())  # type: ignore[no-untyped-call,no-any-return]

    def _each(self) -> Iterator[tuple[Key, Tensor]]:
        return ((key, self._copies[key[0]][key[1]]) for key in self._views)

    def _set(self, key: Key, copy: Tensor) -> None:
        self._copies[key[0]][key[1]] = copy
        self._pushed[key] = copy, copy._version

    def _lasts(self, key: Key) -> bool:
        return key[0] in self._teams and key[1] in LASTING


def carried(value: Tensor, formula: Tensor) -> Tensor:
    """`value`, with the gradient of a `formula` for it."""
    return value + (formula - formula.detach()) if formula.requires_grad else value


class _Precomputed(torch.autograd.Function):
    """Values that a fast kernel has already computed. It keeps tensors only where a backward pass frees them."""

    @staticmethod
    def forward(
        ctx: Any, replay: Any, model: PackedPlan, values: Sequence[Tensor], names: Sequence[str], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.replay, ctx.model, ctx.names = replay, model, names
        ctx.save_for_backward(*inputs)
        return tuple(value.clone() for value in values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @standard_mode()
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = {name: tensor.detach() for name, tensor in zip(ctx.names, ctx.saved_tensors, strict=True)}
        run = BackwardPass(saved, ctx.model.layouts, ctx.model.form)
        ctx.replay(run, saved, grads)
        return None, None, None, None, *run.backward()


def _is(mark: tuple[Tensor, int], copy: Tensor) -> bool:
    return mark[0] is copy and mark[1] == copy._version


def _note(visits: set[None], _grads: Any) -> None:
    visits.add(None)


def _is_spent(start: Any, sound: set[Any]) -> bool:
    """Whether a backward pass from this node would reach one that has freed its tensors. `sound` ones do not."""
    seen, waiting = set(), collections.deque([start])
    while waiting:
        node = waiting.popleft()
        if node is None or node in sound or node in seen:
            continue
        seen.add(node)
        try:
            for name in dir(node):
                if name.startswith("_saved_") or name == "saved_tensors":
                    getattr(node, name)
        except RuntimeError:
            return True
        waiting += [earlier for earlier, _ in node.next_functions]
    sound |= seen
    return False
