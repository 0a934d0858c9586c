"""The state of a batch of worlds, and the kernels' view of it."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.core import options
from covey.core.resources import require_memory
from covey.sim.kernels import episode, physics, tensors, types
from covey.sim.kernels.launch import Launch, start_warp, struct, struct_array
from covey.sim.plan import Plan, TeamPlan, as_names
from covey.sim.shapes import Box, Disc, Shape
from covey.sim.storage import Storage


class Engine:
    """Everything under a `World` that scenarios do not see."""

    def __init__(self, plan: Plan, num_envs: int, device: torch.device) -> None:
        start_warp()
        self.plan = plan
        self.num_envs = num_envs
        self.device = device
        self.teams = tuple(plan.teams)
        self.storage = Storage(plan, num_envs, device)
        self.buffer, self.fields = self.storage.buffer, self.storage.fields
        self._addresses = range(self.buffer.data_ptr(), self.buffer.data_ptr() + self.buffer.nbytes)
        self.flags = torch.zeros(2, dtype=torch.int32, device=device)
        self._flags = self.flags.numpy() if device.type == "cpu" else self.flags  # numpy is quicker to read.
        self._state = struct(types.State, self.fields | {"bodies": plan.num_bodies})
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

    def launch(self, kernel: Any, *fixed: Any) -> Launch:
        """A launch of ``kernel(first, state, *fixed, ...)``."""
        return self.bare_launch(kernel, self._state, *fixed)

    def bare_launch(self, kernel: Any, *fixed: Any) -> Launch:
        """A launch of ``kernel(first, *fixed, ...)``."""
        return Launch(kernel, self.num_envs, self.device, *fixed)

    def query(
        self, kernel: Any, shape: Sequence[int], *fixed: Any, dtype: torch.dtype = torch.float32
    ) -> Callable[..., Tensor]:
        """A function of the kernel's remaining inputs that returns its output: a fresh ``[env, *shape]``."""
        launch, allocate = self.launch(kernel, *fixed), self.allocator(shape, dtype)

        def run(*inputs: Any) -> Tensor:
            out = allocate()
            launch(*inputs, out)
            return out

        return run

    def allocator(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
        """A function that makes uninitialised ``[env, *shape]`` tensors."""
        full = (self.num_envs, *shape)
        require_memory(math.prod(full) * dtype.itemsize, f"a tensor of shape {list(full)}", self.device)
        # With only a template to parse, this is the quickest way that torch has to allocate.
        return functools.partial(torch.empty_like, torch.empty((), dtype=dtype, device=self.device).expand(full))

    def unshared(self, value: Tensor) -> Tensor:
        """`value`, copied if it is a view of the state."""
        return value.clone(memory_format=torch.contiguous_format) if value.data_ptr() in self._addresses else value

    def take_flags(self) -> list[int]:
        """The `flags` that the last kernel raised. They are lowered again."""
        flags: list[int] = self._flags.tolist()
        if flags != [0, 0]:
            self._flags[:] = 0
        return flags

    def count(self, team: str) -> int:
        return self.plan.team(team).count

    def indices(self, team: str) -> Tensor:
        """``[body]``: the team's places on the body axis."""
        bodies = self.plan.team(team).bodies
        return torch.arange(bodies.start, bodies.stop, dtype=torch.int32, device=self.device)

    def team(self, name: str) -> Any:
        """A team as the kernels see it."""
        team, world = self.plan.team(name), self.plan.settings
        values = options.values(team.settings)
        for inherited in ("drag", "linear_friction", "angular_friction"):
            if values[inherited] is None:
                values[inherited] = getattr(world, inherited)
        limits = [value for key, value in values.items() if key.startswith("max_") and value is not None]
        values["limited"] = bool(limits or values["linear_friction"] or values["angular_friction"])
        values = {key: math.inf if value is None else value for key, value in values.items()}
        values["gravity"] = [a + b for a, b in zip(world.gravity, team.settings.gravity, strict=True)]
        where = {"first": team.bodies.start, "last": team.bodies.stop, "kind": kind_of(team.shape)}
        return struct(types.Team, values | where)

    def team_array(self, names: str | Iterable[str], *inner: int) -> Any:
        return struct_array(types.Team, [self.team(name) for name in as_names(names)], self.device, *inner)

    def inspect(self) -> None:
        """Refuse a state that physics cannot use. It is read only if torch has written to it since last time."""
        if self.buffer._version != self._inspected:  # All views of a tensor share its version.
            self._inspect()
            if self.take_flags()[0]:
                raise ValueError(self._describe_fault())
            self._inspected = self.buffer._version

    @functools.cached_property
    def copy_envs(self) -> Launch:
        """Call it with ``where, source, target``: bool ``[env]``, and two buffers like this one."""
        return self.bare_launch(tensors.copy_envs, self.storage.spans())

    @functools.cached_property
    def _inspect(self) -> Launch:
        return self.launch(episode.inspect, self.flags)

    @functools.cached_property
    def simulate(self) -> Launch:
        """Call it to run one step of physics."""
        return self.launch(physics.simulate, self._model(), self.allocator((self.plan.num_bodies, 3))().zero_())

    def _model(self) -> Any:
        settings = self.plan.settings
        teams = sorted(self.plan.teams.values(), key=lambda team: -kind_of(team.shape))
        pairs = [pair for pair in itertools.combinations_with_replacement(teams, 2) if _can_collide(*pair)]
        unbounded = (-math.inf, math.inf)
        low, high = zip(settings.x_bounds or unbounded, settings.y_bounds or unbounded, strict=True)
        values = {
            "dynamic": self.team_array(team.name for team in teams if team.dynamic),
            "contacts": self.team_array((team.name for pair in pairs for team in pair), 2),
            "substeps": settings.substeps,
            "h": settings.dt / settings.substeps,
            "stiffness": settings.contact_stiffness,
            "margin": settings.contact_margin,
            "bounded": bool(settings.x_bounds or settings.y_bounds),
            "low": low,
            "high": high,
            "stop_at_bounds": settings.stop_at_bounds,
        }
        return struct(types.Model, values)

    def _describe_fault(self) -> str:
        for name, team in itertools.product(("mass", "size", "pos", "vel", "angle", "spin"), self.teams):
            values = self.fields[name][:, self.plan.teams[team].bodies]
            positive = name in ("mass", "size")
            if len(bad := (~values.isfinite() | ((values <= 0) & positive)).nonzero()):
                env, body = bad[0, :2].tolist()
                return (
                    f"env {self.fields['env_id'][env].item()}: the {name} of {team}_{body} must be "
                    f"{'positive and ' if positive else ''}finite, got {values[tuple(bad[0])].item()}"
                )
        return "the simulation has diverged: lower contact_stiffness or raise substeps"


def kind_of(shape: Shape) -> int:
    if isinstance(shape, Box):
        return types.HOLLOW_BOX if shape.hollow else types.BOX
    return types.DISC if isinstance(shape, Disc) else types.LINE


def _can_collide(a: TeamPlan, b: TeamPlan) -> bool:
    return a.accepts(b) and b.accepts(a) and (a.dynamic or b.dynamic) and (a is not b or a.count > 1)
