"""The state of a batch of worlds, and the kernels' view of it."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.compiler.native import LOADING, start_warp
from covey.core.resources import require_memory
from covey.sim.kernels import episode, grid, physics, tensors, types
from covey.sim.kernels.launch import Launch, struct
from covey.sim.model import Model
from covey.sim.plan import Plan
from covey.sim.storage import Storage
from covey.sim.tape import Tape


class Engine:
    """Everything under a `World` that scenarios do not see."""

    def __init__(self, plan: Plan, num_envs: int, device: torch.device, *, differentiable: bool = False) -> None:
        start_warp()
        self.plan = plan
        self.num_envs = num_envs
        self.device = device
        self.teams = tuple(plan.teams)
        self.storage = Storage(plan, num_envs, device)
        self.buffer, self.fields = self.storage.buffer, self.storage.fields
        self.model = Model(plan, device)
        self.views = self.storage.views(plan)
        self.tape = Tape(self.views, self.fields, plan, self.model) if differentiable else None
        self._addresses = range(self.buffer.data_ptr(), self.buffer.data_ptr() + self.buffer.nbytes)
        self.flags = torch.zeros(2, dtype=torch.int32, device=device)
        self._flags = self.flags.numpy() if device.type == "cpu" else self.flags  # numpy is quicker to read.
        scratch = self.allocator((grid.scratch_size(plan.num_bodies),), torch.int32)().contiguous()
        self._state = struct(types.State, self.fields | {"bodies": plan.num_bodies, "scratch": scratch})
        self._prepared: dict[Hashable, Any] = {}
        self._inspected = -1
        self.rehearsing = False
        """This world only tries the scenario out, so it refuses what might fail later."""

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
        launch, tape = self.bare_launch(kernel, self._state, *fixed), self.tape
        if tape is None:
            return launch

        def run(*varying: Any) -> None:
            tape.push()
            launch(*varying)

        return run

    def bare_launch(self, kernel: Any, *fixed: Any) -> Launch:
        """A launch of ``kernel(first, *fixed, ...)``."""
        return Launch(kernel, self.num_envs, self.device, *fixed)

    def query(
        self,
        kernel: Any,
        shape: Sequence[int],
        *fixed: Any,
        dtype: torch.dtype = torch.float32,
        slope: Callable[..., Tensor] | None = None,
    ) -> Callable[..., Tensor]:
        """A function of the kernel's remaining inputs that returns its output: a fresh ``[env, *shape]``.

        In a differentiable world, ``slope(tape, output, *inputs)`` gives that output its gradient.
        """
        launch, allocate = self.launch(kernel, *fixed), self.allocator(shape, dtype)

        def run(*inputs: Any) -> Tensor:
            out = allocate()
            launch(*inputs, out)
            return out

        if self.tape is None or slope is None:
            return run
        return lambda *inputs: slope(self.tape, run(*inputs), *inputs)

    def allocator(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
        """A function that makes uninitialised ``[env, *shape]`` tensors."""
        full = (self.num_envs, *shape)
        require_memory(math.prod(full) * dtype.itemsize, f"a tensor of shape {list(full)}", self.device)
        # With only a template to parse, this is the quickest way that torch has to allocate.
        return functools.partial(torch.empty_like, torch.empty((), dtype=dtype, device=self.device).expand(full))

    def unshared(self, value: Tensor) -> Tensor:
        """`value`, copied if it is a view of the state."""
        shared = self.tape is not None or value.data_ptr() in self._addresses
        return value.clone(memory_format=torch.contiguous_format) if shared else value

    def take_flags(self) -> list[int]:
        """The `flags` that the last kernel raised. They are lowered again."""
        flags: list[int] = self._flags.tolist()
        if flags != [0, 0]:
            self._flags[:] = 0
        return flags

    def count(self, team: str) -> int:
        return self.plan.team(team).count

    def inspect(self, *, always: bool = False) -> None:
        """Refuse a state that physics cannot use. By default it is read only if torch has written to it since."""
        if self.tape:
            self.tape.push()
        if always or self.buffer._version != self._inspected:  # All views of a tensor share its version.
            self._inspect()
            if self.take_flags()[0]:
                raise ValueError(self._describe_fault())
            self._inspected = self.buffer._version

    @functools.cached_property
    def copy_envs(self) -> Launch:
        """Call it with ``where, source, target``: bool ``[env]``, and two buffers like this one."""
        return self.bare_launch(tensors.copy_envs, self.storage.spans())

    @functools.cached_property
    def _inspect(self) -> Callable[..., None]:
        return self.launch(episode.inspect, self.flags)

    @functools.cached_property
    def simulate(self) -> Callable[[], None]:
        """Call it to run one step of physics."""
        bodies = self.plan.num_bodies
        scratch = self.allocator((bodies, 3))().zero_(), self.allocator((bodies,))().fill_(math.inf)
        dues = self.allocator((len(self.model.physics.contacts),))()
        with LOADING:
            kernel = physics.kernel_for(self.model.physics.needs)
        launch = self.launch(kernel, self.model.physics, *scratch, dues)
        return functools.partial(self.tape.simulate, launch) if self.tape else launch

    def _describe_fault(self) -> str:
        for name, team in itertools.product(("mass", "size", "pos", "vel", "angle", "spin", "gravity"), self.teams):
            values = self.fields[name][:, self.plan.teams[team].bodies]
            positive = name in ("mass", "size")
            if len(bad := (~values.isfinite() | ((values <= 0) & positive)).nonzero()):
                env, body = bad[0, :2].tolist()
                return (
                    f"env {self.fields['env_id'][env].item()}: the {name} of {team}_{body} must be "
                    f"{'positive and ' if positive else ''}finite, got {values[tuple(bad[0])].item()}"
                    f"{'' if positive else '. If the physics has diverged, raise substeps or lower a stiffness'}"
                )
        return "the simulation has diverged: lower contact_stiffness or raise substeps"
