"""Running a list of stages: those that can be compiled as a few kernels, and the others eagerly in between."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.jit import Fallbacks
from covey.compiler.native import BuildError
from covey.core import options
from covey.sim.engine import Engine
from covey.sim.kernels.grid import CROWD
from covey.sim.live_options import LiveOptions
from covey.sim.plan import Plan
from covey.sim.segment import Fallback, Segment
from covey.sim.stages import Stage, Values, run_eagerly
from covey.sim.storage import fields_of
from covey.sim.world import World

_MOST_BODIES = 128
_MOST_ENV_BYTES = 2**18


class Compilation(Fallbacks):
    """What an env's pipelines share. A copy of the env keeps it, so that both compile the same."""

    def __init__(self, asked: Any, plan: Plan, *, differentiable: bool) -> None:
        """`asked` is the option `compile` of `covey.make`."""
        asked = options.read("compile", asked, bool | Literal["auto"])
        super().__init__(strict=asked is True)
        self.enabled, self._reason = True, ""
        crowded = any(team.count >= CROWD and (team.agent or team.dynamic) for team in plan.teams.values())
        if asked is False:
            self.decline("compile=False")
        elif differentiable:
            self._refuse("it is differentiable")
        elif crowded or plan.num_bodies > _MOST_BODIES:
            self._refuse("it has so many bodies that a kernel for each query is quicker")
        elif sum(field.size for field in fields_of(plan).values()) > _MOST_ENV_BYTES:
            self._refuse("its memory is too large to trace")
        elif os.environ.get("COVEY_COMPILE") == "0":
            self.decline("COVEY_COMPILE=0")

    def decline(self, reason: str) -> None:
        """Nothing will be compiled, unless that was asked for."""
        if self.enabled and not self.strict:
            self.enabled, self._reason = False, reason

    def why_eager(self, stage: str) -> str | None:
        return self.reasons.get(stage) if self.enabled else self._reason

    @contextlib.contextmanager
    def linking(self, label: str) -> Iterator[None]:
        """For the kernels that go around a compiled step. Without them, that is compiled all the same."""
        try:
            yield
        except Fallback as fallback:
            self.reasons[label] = fallback.reason
        except BuildError as error:
            self.give_up(label, str(error))

    def _refuse(self, reason: str) -> None:
        self.give_up("this env", reason)
        self.decline(reason)


class Pipeline:
    def __init__(
        self, stages: Sequence[Stage], world: World, compilation: Compilation, owners: Sequence[Any], live: LiveOptions
    ) -> None:
        """`owners` have the user's code. Each segment is traced when it is first reached."""
        self.stages, self._world, self._compilation, self._owners = stages, world, compilation, owners
        self._live = live
        self.segments: dict[int, Segment] = {}
        """By the place of the first stage."""

    def run(self, values: Values) -> Values:
        """`values` gains what the stages give."""
        if not self._compilation.enabled:
            return run_eagerly(self.stages, self._world, values)
        start = 0
        while start < len(self.stages):
            if (segment := self._segment(start, values)) is None:
                run_eagerly(self.stages[start : start + 1], self._world, values)
                start += 1
            elif (results := self._checked(segment, values)) is not None:
                values |= results
                start += len(segment.stages)
        return values

    def run_where(self, where: Tensor) -> Values | None:
        """Only in those envs; or not at all, unless the stages are one kernel."""
        return None if (segment := self.whole({})) is None else self._checked(segment, {}, where)

    def whole(self, values: Values) -> Segment | None:
        """The kernel that has all the stages, if there is one."""
        return self._segment(0, values, whole=True) if self._compilation.enabled else None

    def drop_stale(self) -> None:
        """After a change that is not to count against any hook."""
        self.segments = {start: each for start, each in self.segments.items() if not each.reads.change()}

    def explain(self, stages: Sequence[Stage], values: Values) -> NoReturn:
        """After a check in a kernel has failed. Its envs were left as they were, so a copy meets the same fault."""
        live = self._world._engine
        live.take_events()
        (copy := Engine(live.plan, live.num_envs, live.device)).copy_from(live)
        run_eagerly(stages, World(copy), dict(values))
        raise RuntimeError("a check failed in the compiled step, but not in eager torch. Pass compile=False")

    def _checked(self, segment: Segment, values: Values, where: Tensor | None = None) -> Values | None:
        """None if it has turned out to have no kernel."""
        try:
            results = segment.run(values, where)
        except BuildError as error:
            self._give_up(segment.stages, error)
            self.segments = {start: each for start, each in self.segments.items() if each is not segment}
            return None
        if results is None:
            self.explain(segment.stages, values)
        return results

    def _give_up(self, stages: Sequence[Stage], error: BuildError) -> None:
        for stage in stages:
            self._compilation.give_up(stage.name, str(error))

    def _segment(self, start: int, values: Values, *, whole: bool = False) -> Segment | None:
        compilation = self._compilation
        if start in self.segments and (stale := self.segments[start].stale(values)):
            for name, change in stale.items():
                try:
                    compilation.note_change(f"{self.stages[0].name}/{name}", change)  # Other pipelines have it too.
                except Untraceable as error:
                    compilation.give_up(name, str(error))
            del self.segments[start]
        while start not in self.segments:
            stages = list(itertools.takewhile(self._may_compile, self.stages[start:]))
            if not stages or (whole and len(stages) < len(self.stages)):
                return None
            try:
                self.segments[start] = self._trace(stages, values)
            except Fallback as fallback:
                compilation.give_up(fallback.stage, fallback.reason)
            except BuildError as error:
                self._give_up(stages, error)
        segment = self.segments[start]
        return None if whole and len(segment.stages) < len(self.stages) else segment

    def _trace(self, stages: Sequence[Stage], values: Values) -> Segment:
        if self._live:
            with contextlib.suppress(Fallback), self._live.as_numbers():  # A hook may need floats, as for math.exp.
                return Segment(stages, self._world._engine, values, self._owners, self._live.release)
        return Segment(stages, self._world._engine, values, self._owners)

    def _may_compile(self, stage: Stage) -> bool:
        return stage.name not in self._compilation.reasons
