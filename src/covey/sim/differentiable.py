"""The engine's back end for gradients.

The kernels know only the storage buffer. Here `views` holds tracked copies of its views: ordinary tensors with the same
values, which carry autograd history. The engine keeps the two in step. Every value still comes from the fast kernels.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from covey.sim.autograd import Precomputed, follows_from_steps, is_spent
from covey.sim.engine import Engine
from covey.sim.kernels.backward import MOTION, BackwardPass
from covey.sim.plan import Plan
from covey.sim.state import BODY_FIELDS, JOINTS, LASTING
from covey.util import nested

_GEOMETRY = ("pos", "angle", "size", "active", "layout")
_PHYSICS = (*(name for name in BODY_FIELDS if name != "prev_pos"), "constants", "layout", "lock_angle")

Key = tuple[str, str]
"""A view's owner and name."""


class DifferentiableEngine(Engine):
    differentiable = copies_always = True

    def __init__(self, plan: Plan, num_envs: int, device: torch.device) -> None:
        super().__init__(plan, num_envs, device)
        self._in_buffer = {(owner, name): view for owner, named in self.views.items() for name, view in named.items()}
        self._pushed: dict[Key, tuple[Tensor, int]] = {}  # the copy and version whose values the buffer has
        self._settled: dict[Key, tuple[Tensor, int]] = {}  # likewise, as the library last left them
        self._inherited: dict[Key, tuple[Tensor, int]] = {}  # likewise, before the reset hook ran
        self._visits: set[None] = set()  # not empty if a backward pass has gone through a copy
        self.reload()

    # Giving results their gradients.

    def launch(self, kernel: Any, *fixed: Any) -> Callable[..., None]:
        launch = super().launch(kernel, *fixed)

        def run(*varying: Any) -> None:
            self.flush()
            launch(*varying)

        return run

    def _with_gradient(self, run: Callable[..., Tensor], slope: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *inputs: slope(self, run(*inputs), *inputs)

    def whole(self, name: str) -> Tensor:
        """A field of all the teams, with its history."""
        if name == "layout":
            self.flush()
            return self.fields[name].clone()
        if name in self.views[JOINTS]:
            return self.views[JOINTS][name].clone()
        parts = [self.views[team][name] for team in self.teams]
        if name == "size":
            parts = [torch.nn.functional.pad(part, (0, 2 - part.shape[-1]), value=1.0) for part in parts]
        return torch.cat(parts, 1).flatten(1) if name == "constants" else torch.cat(parts, 1)

    def replayed(self, value: Tensor, kernel: str, *fixed: Any, **varying: Tensor) -> Tensor:
        """`value`, with the gradient of ``kernel(state, *fixed, *varying, out)`` from `adjoints`."""
        inputs = {name: self.whole(name) for name in _GEOMETRY} | varying
        names = tuple(varying)

        def replay(run: BackwardPass, saved: Mapping[str, Tensor], grads: Sequence[Tensor]) -> None:
            run.query(kernel, *fixed, *(saved[name] for name in names), grad=grads[0])

        return self._track(replay, [value], inputs)[0]

    def _physics(self) -> Callable[[], None]:
        launch, model = super()._physics(), self.model

        def replay(run: BackwardPass, _saved: Any, grads: Sequence[Tensor]) -> None:
            run.physics(model.physics, model.physics_form, model.by_body, grads)

        def simulate() -> None:
            inputs = {name: self.whole(name) for name in _PHYSICS}
            launch()
            outputs = self._track(replay, [self.fields[name] for name in MOTION], inputs)
            for name, output in zip(MOTION, outputs, strict=True):
                for team, plan in self.plan.teams.items():
                    self._set((team, name), output[:, plan.bodies].clone())

        return simulate

    def _track(self, replay: Any, values: Sequence[Tensor], inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        return Precomputed.apply(replay, self.model, values, tuple(inputs), *inputs.values())  # type: ignore[no-untyped-call,no-any-return]

    # Changing the state.

    @property
    def steps(self) -> Tensor:
        return super().steps.clone()

    def write(self, views: dict[str, Tensor], name: str, value: Tensor) -> None:
        views[name] = self.unshared(value)

    def writes(self) -> list[Any]:
        return [self.placements, *((id(x), x._version) for views in self.views.values() for x in views.values())]

    def clear(self) -> None:
        super().clear()
        self._pull(key for key in self._in_buffer if not self._lasts(key))

    def note_positions(self) -> None:
        for team in self.teams:
            self.write(self.views[team], "prev_pos", self.views[team]["pos"])

    def command(self, team: str, commands: Tensor, *, noting: bool) -> None:
        if noting:
            self.note_positions()
        views, agent = self.views[team], self.plan.teams[team].agent
        assert agent is not None
        if agent.script is None:
            commands = commands.where(self.alive(team)[..., None], 0.0)
        if agent.dynamics.drive != "force":
            self.write(views, "command", torch.nn.functional.pad(commands, (0, 3 - commands.shape[-1])))
            return
        self.write(views, "force", commands[..., :2])
        if commands.shape[-1] == 3:
            self.write(views, "torque", commands[..., 2])

    def copy_from(self, other: Self) -> None:
        """It also takes the `other` world's history of what outlasts an episode."""
        super().copy_from(other)
        self.reload()
        with torch.enable_grad():
            for key, copy in other._copies():
                if self._lasts(key):
                    self._set(key, copy.clone())
        self._inherited = dict(self._pushed)

    def adopt(self, where: Tensor, other: Self) -> None:
        """The `other` world then forgets its history."""
        super().adopt(where, other)
        self._blend(where, {key: copy for key, copy in other._copies() if not _is(other._inherited[key], copy)})
        other.reload()
        other._inherited = other._settled = {}
        self.renew()

    def hold(self, where: Tensor) -> Callable[[], None]:
        put_back = super().hold(where)
        with torch.enable_grad():
            copies = {key: copy.clone() for key, copy in self._copies()} if where.any() else {}

        def release() -> None:
            self.flush()
            self._blend(where, copies)
            put_back()

        return release

    # Keeping the copies and the buffer in step.

    def begin(self) -> None:
        """Let go of a history that a backward pass has freed. What the user has assigned since then stays."""
        if torch.is_inference_mode_enabled():
            raise ValueError("a differentiable env cannot run in inference mode: use torch.no_grad()")
        if self._visits:
            self._visits.clear()
            untouched = {key: copy for key, copy in self._copies() if _is(self._settled[key], copy)}
            sound: set[Any] = set()
            spent = {key: copy.grad_fn for key, copy in untouched.items() if is_spent(copy.grad_fn, sound)}
            # A mass that was worked out from a parameter stays so, and torch then says that its history is gone.
            self._pull([key for key, node in spent.items() if not self._lasts(key) or follows_from_steps(node)])

    def renew(self) -> None:
        """Clone the copies, so that editing one in place cannot spoil a value that autograd has saved."""
        self.flush()
        visits = self._visits  # A hook must not keep the engine alive.
        for key, copy in self._copies():
            if not self._lasts(key):
                self._set(key, copy := copy.clone())
                if copy.grad_fn is not None:
                    copy.grad_fn.register_prehook(lambda _: visits.add(None))
        self._settled = dict(self._pushed)

    def flush(self) -> None:
        for key, copy in self._copies():
            if not _is(self._pushed[key], copy):
                self._in_buffer[key].copy_(copy.detach())
                self._pushed[key] = copy, copy._version

    def reload(self) -> None:
        self._pull(self._in_buffer)

    def placed(self, teams: Sequence[str], where: Tensor | None) -> None:
        before = [self.views[team]["pos"] for team in teams]
        self._pull((team, "pos") for team in teams)
        if where is not None:
            for team, old, moved in zip(teams, before, where.split([*map(self.count, teams)], 1), strict=True):
                self.views[team]["pos"] = self.views[team]["pos"].where(moved[..., None].clone(), old)

    def _pull(self, keys: Iterable[Key]) -> None:
        """Take copies from the buffer, with no history."""
        for key in keys:
            self._set(key, self._in_buffer[key].clone(memory_format=torch.contiguous_format))

    @torch.enable_grad()
    def _blend(self, where: Tensor, copies: Mapping[Key, Tensor]) -> None:
        """After the envs `where` of the buffer got the values of these `copies`."""
        everywhere = bool(where.all())
        for (owner, name), new in copies.items():
            self._set((owner, name), new if everywhere else nested.select(where, new, self.views[owner][name]))

    def _copies(self) -> Iterator[tuple[Key, Tensor]]:
        return ((key, self.views[key[0]][key[1]]) for key in self._in_buffer)

    def _set(self, key: Key, copy: Tensor) -> None:
        self.views[key[0]][key[1]] = copy
        self._pushed[key] = copy, copy._version

    def _lasts(self, key: Key) -> bool:
        return key[0] in self.plan.teams and key[1] in LASTING


def _is(mark: tuple[Tensor, int], copy: Tensor) -> bool:
    return mark[0] is copy and mark[1] == copy._version
