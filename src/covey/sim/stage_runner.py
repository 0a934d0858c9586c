"""Running a list of stages: those that can be compiled as a few kernels, and the others eagerly in between."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

from torch import Tensor

from covey.compiler import jit
from covey.compiler.graph import Untraceable
from covey.compiler.native import BuildError
from covey.sim.engine import Engine
from covey.sim.kernels.grid import CROWD
from covey.sim.live_options import LiveOptions
from covey.sim.plan import Plan
from covey.sim.segment import Segment
from covey.sim.stages import Stage, Values, run_eagerly
from covey.sim.state import fields_of
from covey.sim.world import World
from covey.util import options

_MOST_BODIES = 128
_MOST_ENV_BYTES = 2**18


class StageFallbacks(jit.Fallbacks):
    """Which stages stay eager in all of an env's runners. A copy of the env keeps it, so both compile the same."""

    def __init__(self, asked: Any, plan: Plan, *, differentiable: bool) -> None:
        """`asked` is the option `compile` of `covey.make`."""
        asked = options.read("compile", asked, bool | Literal["auto"])
        super().__init__(strict=asked is True)
        self.enabled, self._reason = True, ""
        teams = plan.embodied.values()
        crowded = any(team.count >= CROWD and (team.agent or team.dynamic) for team in teams)
        if asked is False:
            self.decline("compile=False")
        elif differentiable:
            self._refuse("it is differentiable")
        elif crowded or sum(team.count for team in teams) > _MOST_BODIES:
            self._refuse("it has so many bodies that a kernel for each query is quicker")
        elif sum(field.nbytes for field in fields_of(plan).values()) > _MOST_ENV_BYTES:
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
        except jit.Refusal as refusal:
            self.reasons[label] = str(refusal)
        except BuildError as error:
            self.give_up(label, str(error))

    def _refuse(self, reason: str) -> None:
        self.give_up("this env", reason)
        self.decline(reason)


class StageRunner:
    def __init__(
        self, stages: Sequence[Stage], world: World, fallbacks: StageFallbacks, owners: Sequence[Any], live: LiveOptions
    ) -> None:
        """`owners` have the user's code. Each segment is traced when it is first reached."""
        self.stages, self._world, self._fallbacks, self._owners, self._live = stages, world, fallbacks, owners, live
        self._cache = jit.TraceCache[Segment](fallbacks, f"{stages[0].name}/")  # by the name of the first stage

    @property
    def segments(self) -> list[Segment]:
        return [*itertools.chain(*self._cache.values())]

    def run(self, values: Values) -> Values:
        """`values` gains what the stages give."""
        if not self._fallbacks.enabled:
            return run_eagerly(self.stages, self._world, values)
        start = 0
        while start < len(self.stages):
            if (found := self._find(start, values)) is None:
                run_eagerly(self.stages[start : start + 1], self._world, values)
                start += 1
            elif (results := self._checked(*found, values)) is not None:
                values |= results
                start += len(found[0].stages)
        return values

    def run_where(self, where: Tensor) -> Values | None:
        """Only in those envs; or not at all, unless the stages are one kernel."""
        return None if (segment := self.whole({})) is None else self._checked(segment, [], {}, where)

    def whole(self, values: Values) -> Segment | None:
        """The kernel that has all the stages, if there is one."""
        found = self._find(0, values, whole=True) if self._fallbacks.enabled else None
        return found[0] if found else None

    def drop_stale(self) -> None:
        """After a change that is not to count against any hook."""
        for label in [*filter(self._cache.changes, self._cache)]:
            del self._cache[label]

    def explain(self, stages: Sequence[Stage], values: Values) -> NoReturn:
        """After a check in a kernel has failed. Its envs were left as they were, so a copy meets the same fault."""
        live = self._world._engine
        live.take_events()
        (copy := Engine(live.plan, live.num_envs, live.device)).copy_from(live)
        run_eagerly(stages, World(copy), dict(values))
        raise RuntimeError("a check failed in the compiled step, but not in eager torch. Pass compile=False")

    def _checked(
        self, segment: Segment, inputs: Sequence[Tensor], values: Values, where: Tensor | None = None
    ) -> Values | None:
        """None if it has turned out to have no kernel."""
        try:
            results = segment.run(inputs, where)
        except BuildError as error:
            self._cache.give_up(segment.stages[0].name, _unbuilt(segment.stages, error))
            return None
        if results is None:
            self.explain(segment.stages, values)
        return results

    def _find(self, start: int, values: Values, *, whole: bool = False) -> tuple[Segment, list[Tensor]] | None:
        """The segment that begins with that stage, and its inputs. With `whole`, none is traced that has only some."""
        first, make = self.stages[start], functools.partial(self._trace, start, values)
        while all(map(self._may_compile, self.stages)) if whole else self._may_compile(first):
            try:
                return self._cache.find(first.name, make, values)
            except Untraceable as error:
                self._cache.give_up(first.name, error)
        return None

    def _trace(self, start: int, values: Values) -> Segment:
        stages = list(itertools.takewhile(self._may_compile, self.stages[start:]))
        segment = functools.partial(Segment, stages, self._world._engine, values, self._owners)
        try:
            if self._live:
                with contextlib.suppress(jit.Refusal), self._live.as_numbers():  # A hook may need floats, for math.exp.
                    return segment(self._live.release)
            return segment()
        except BuildError as error:
            raise _unbuilt(stages, error) from error

    def _may_compile(self, stage: Stage) -> bool:
        return stage.name not in self._fallbacks.reasons


def _unbuilt(stages: Sequence[Stage], error: BuildError) -> jit.Refusal:
    return jit.Refusal({stage.name: str(error) for stage in stages})
