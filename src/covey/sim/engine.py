"""The state of a batch of worlds, and the kernels' view of it.

An `Engine` launches each kernel as it is asked for. Two other back ends derive from it: `DifferentiableEngine` also
keeps autograd's history, and `TracedEngine` only writes down what it is asked for, to compile that.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from covey.sim.kernels import episode, grid, physics, tensors, types
from covey.sim.kernels.devices import start_on
from covey.sim.kernels.forms import in_form
from covey.sim.kernels.launch import Launch, struct
from covey.sim.model import PackedPlan
from covey.sim.plan import Plan
from covey.sim.state import WorldState
from covey.util import members
from covey.util.resources import allocator

INSPECTED = ("mass", "size", "pos", "vel", "angle", "spin", "gravity", "layout")
_DIVERGED = "the simulation has diverged: lower contact_stiffness or raise substeps"


class Engine:
    """Everything under a `World` that scenarios do not see."""

    differentiable = False
    copies_always = False
    """Whether `views` are tracked copies or stand-ins, which lie in no buffer that `unshared` could look for."""
    rehearsing = False
    """This world only tries the scenario out, so it refuses what might fail later."""
    surely_fits = False
    """In a dry rehearsal: whether each scatter so far has so much room that it needs no launch to tell."""
    inspections_by_torch = 0
    """How many are left. Torch is slower at it than the kernel, which need not be built for a few."""

    placements = 0
    """How often a hook has had a kernel move bodies, which torch does not see."""

    def __init__(self, plan: Plan, num_envs: int, device: torch.device) -> None:
        start_on(device)
        self._attach(plan, WorldState(plan, num_envs, device), PackedPlan(plan, device))
        self.buffer = self.storage.buffer
        self._versioned = [self.buffer, *(self.fields[f"memory/{name}"] for name in plan.memory)]
        self._addresses = range(self.buffer.data_ptr(), self.buffer.data_ptr() + self.buffer.nbytes)
        self.flags = torch.zeros(episode.FLAGS, dtype=torch.int32, device=device)
        self._flags: Any = self.flags
        if device.type == "cpu" and members.current().count == 1:
            self._flags = self.flags.numpy().data  # It is quicker to read.
        scratch = self.allocator((grid.scratch_size(plan.num_bodies),), torch.int32)().contiguous()
        self._state = struct(types.State, self.kernel_state | {"scratch": scratch})
        self._inspected = -1

    def _attach(self, plan: Plan, storage: WorldState, model: PackedPlan) -> None:
        self.plan, self.storage, self.model = plan, storage, model
        self.teams, self.fields, self.views = tuple(plan.teams), storage.fields, storage.views(plan)
        self.num_envs, self.device = self.fields["steps"].shape[0], self.fields["steps"].device
        self._prepared: dict[Hashable, Any] = {}

    @property
    def kernel_state(self) -> dict[str, Any]:
        """The members of a `types.State`, but for its scratch space."""
        return self.fields | {"bodies": self.plan.num_bodies, "layouts": self.model.layouts}

    def prepared(self, *recipe: Any) -> Any:
        """``make(self, *key)`` for ``make, *key = recipe``, made once."""
        try:
            return self._prepared[recipe]
        except KeyError:
            pass
        with torch.inference_mode(False):
            self._prepared[recipe] = recipe[0](self, *recipe[1:])
        return self._prepared[recipe]

    def launch(self, kernel: Any, *fixed: Any) -> Callable[..., None]:
        """A launch of ``kernel(first, state, *fixed, ...)``."""
        form = self.model.physics_form if kernel is physics.simulate else self.model.form
        return Launch(in_form(kernel, form), self.num_envs, self.device, self._state, *fixed)

    def bare_launch(self, kernel: Any, *fixed: Any) -> Launch:
        """A launch of ``kernel(first, *fixed, ...)``."""
        return Launch(in_form(kernel), self.num_envs, self.device, *fixed)

    def query(
        self,
        kernel: Any,
        shape: Sequence[int],
        *fixed: Any,
        dtype: torch.dtype = torch.float32,
        slope: Callable[..., Tensor] | None = None,
    ) -> Callable[..., Tensor]:
        """A function of the kernel's remaining inputs that returns its output: a fresh ``[env, *shape]``.

        In a differentiable world, ``slope(engine, output, *inputs)`` gives that output its gradient.
        """
        launch, allocate = self.launch(kernel, *fixed), self.allocator(shape, dtype)

        def run(*inputs: Any) -> Tensor:
            out = allocate()
            launch(*inputs, out)
            return out

        return run if slope is None else self._with_gradient(run, slope)

    def _with_gradient(self, run: Callable[..., Tensor], slope: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return run

    def allocator(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
        """A function that makes uninitialised ``[env, *shape]`` tensors."""
        return allocator((self.num_envs, *shape), dtype, self.device)

    def unshared(self, value: Tensor) -> Tensor:
        """`value`, copied if it may be a view of the state."""
        shared = self.copies_always or self.holds(value)
        return value.clone(memory_format=torch.contiguous_format) if shared else value

    def holds(self, value: Tensor) -> bool:
        return value.data_ptr() in self._addresses

    def writes(self) -> list[Any]:
        """For each part of the state, a mark that changes whenever it is written to."""
        return [self.placements, *[part._version for part in self._versioned]]

    def copy_of_fields(self) -> dict[str, Tensor]:
        self.flush()
        return {name: field.clone() for name, field in self.fields.items()}

    def changed_since(self, copy: dict[str, Tensor]) -> str | None:
        """A field that differs from that `copy_of_fields`. Unlike `writes`, this also shows one through numpy."""
        now = self.copy_of_fields()
        return next((name for name, x in now.items() if not x.allclose(copy[name], 0, 0, equal_nan=True)), None)

    def count(self, team: str) -> int:
        return self.plan.team(team).count

    # Changing the state.

    @property
    def steps(self) -> Tensor:
        return self.fields["steps"]

    def alive(self, team: str) -> Tensor:
        """``[env, agent]``: those that were active as they were last observed."""
        return self.fields["alive"][:, self.plan.teams[team].bodies].clone()

    def write(self, views: dict[str, Tensor], name: str, value: Tensor) -> None:
        """`views` is one of `self.views`, and `value` has the right shape."""
        views[name].copy_(self.unshared(value.detach() if value.requires_grad else value))

    def vary(self, team: str, constant: str) -> None:
        """From now on, that team's bodies each have their own."""
        if (team, constant) not in self.plan.varied:
            self.plan.varied.add((team, constant))
            self.remodel()

    def remodel(self) -> None:
        """The plan has changed."""
        self.model = PackedPlan(self.plan, self.device)
        self._prepared.clear()
        vars(self).pop("simulate", None)

    def clear(self) -> None:
        """Put back everything that does not outlast an episode."""
        self.storage.clear()

    def note_positions(self) -> None:
        if self.plan.embodied:
            self.prepared(_noter)()

    def command(self, team: str, commands: Tensor, *, noting: bool) -> None:
        """Give a team its `commands`, ``[env, agent, 2 or 3]``; and if `noting`, first `note_positions`."""
        self.prepared(_commander, team, commands.shape[-1], noting)(commands.contiguous())

    @functools.cached_property
    def simulate(self) -> Callable[[], None]:
        """Call it to run one step of physics."""
        return self._physics()

    def _physics(self) -> Callable[[], None]:
        launch, pairs = self.prepared(_simulator)
        work = [self.allocator(shape)().zero_() for shape in physics.work_shapes(self.plan.num_bodies, pairs)]
        return functools.partial(launch, *work, self.allocator((0,), torch.int32)())

    def copy_from(self, other: Self) -> None:
        self.buffer.copy_(other.buffer)

    def adopt(self, where: Tensor, other: Self) -> None:
        """Copy the envs `where` from the `other` world."""
        self._copy_envs(where, other.buffer, self.buffer)

    def hold(self, where: Tensor) -> Callable[[], None]:
        """A function that puts the envs `where` back as they are now."""
        return functools.partial(self._copy_envs, where, self.buffer.clone(), self.buffer)

    @functools.cached_property
    def _copy_envs(self) -> Launch:
        return self.bare_launch(tensors.copy_envs, self.storage.spans())

    # Only a differentiable engine has anything to do at these moments.

    def begin(self) -> None:
        """A step, a reset or a look at the world begins."""

    def renew(self) -> None:
        """The user's code may next change `views` in place."""

    def flush(self) -> None:
        """`fields` are about to be read."""

    def reload(self) -> None:
        """`fields` have been overwritten."""

    def placed(self, teams: Sequence[str], where: Tensor | None) -> None:
        """A kernel has moved those bodies, ``[env, body]``, or all of those teams'."""

    # Learning what has happened.

    def finds(self, faults: Tensor) -> bool:
        """Whether any is true. The caller then raises an error."""
        return bool(faults.any())

    def take_fault(self) -> int:
        """What the latest kernel made the first of the `flags`. It is lowered again."""
        if fault := self._flags[episode.FAULT]:
            fault, self._flags[episode.FAULT] = int(fault), 0
        return int(fault)

    def some_done(self) -> bool:
        """Whether an episode may have ended in this step."""
        return bool(self._flags[episode.SOME_DONE])

    def take_events(self) -> tuple[int, int]:
        """Whether some episode has ended in this step, and whether some agent took no part. It lowers the `flags`."""
        _, done, absent, unsound = self._flags.tolist()
        if done or absent or unsound:
            self._flags[episode.SOME_DONE] = self._flags[episode.SOME_ABSENT] = self._flags[episode.UNSOUND] = 0
            self._inspected = -1 if unsound else self._inspected
        return done, absent

    def inspect(self, *, always: bool = False) -> None:
        """Refuse a state that physics cannot use. By default it is read only if torch has written to it since."""
        self.flush()
        if self.plan.embodied and (always or self.buffer._version != self._inspected):  # Views share its version.
            if self.inspections_by_torch:
                self.inspections_by_torch -= 1
                if fault := self._describe_fault():
                    raise ValueError(fault)
            else:
                self._inspect(episode.FAULT)
                if self.take_fault():
                    raise ValueError(self._describe_fault() or _DIVERGED)
            self._inspected = self.buffer._version

    @functools.cached_property
    def _inspect(self) -> Callable[[int], None]:
        return self.launch(episode.inspect, self.flags)

    def _describe_fault(self) -> str | None:
        for team, floors in self.plan.maps.items():
            layout, count = self.fields["layout"][:, self.plan.teams[team].bodies], len(floors.plans)
            if len(bad := layout[(layout < 0) | (layout >= count)]):
                return f"world[{team!r}].layout must be from 0 to {count - 1}, got {bad[0].item()}"
        for name, team in itertools.product(INSPECTED, self.teams):
            values = self.fields[name][:, self.plan.teams[team].bodies]
            positive = name in ("mass", "size")
            if len(bad := (~values.isfinite() | ((values <= 0) & positive)).nonzero()):
                env, body = bad[0, :2].tolist()
                return (
                    f"env {self.fields['env_id'][env].item()}: the {name} of {team}_{body} must be "
                    f"{'positive and ' if positive else ''}finite, got {values[tuple(bad[0])].item()}"
                    f"{'' if positive else '. If the physics has diverged, raise substeps or lower a stiffness'}"
                )
        return None


def _simulator(engine: Engine) -> tuple[Callable[..., None], int]:
    """With how many pairs of teams can collide."""
    model = engine.model.physics
    return engine.launch(physics.simulate, model), len(model.contacts)


def _commander(engine: Engine, team: str, width: int, noting: bool) -> Callable[[Tensor], None]:
    scripted = team not in engine.plan.groups
    return engine.launch(episode.begin, engine.plan.num_bodies * noting, engine.model.team(team), scripted, width)


def _noter(engine: Engine) -> Callable[[], None]:
    return engine.launch(episode.begin, engine.plan.num_bodies, engine.model.nobody, False, 0, engine.allocator((0,))())
