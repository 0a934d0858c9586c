"""Noticing that a scenario's attributes have changed in a way that `build` would have made another world of."""

import copy
from typing import Any

from covey.sim.blueprint import draw_up
from covey.sim.plan import Plan
from covey.sim.scenario import Scenario
from covey.util import options, references, seeds

_COSMETIC = ("view", "color")


class BuildWatch:
    def __init__(self, scenario: Scenario, plan: Plan) -> None:
        self._scenario, self._plan = scenario, plan
        self._slotted = not options.fields(scenario).keys() <= vars(scenario).keys()
        self._accepted = dict(self._attributes())
        self._harmless: set[str] = set()  # Attributes that are not options may change at every step, as a counter does.

    def check(self) -> None:
        """It raises a ValueError, until the attribute is put back."""
        now = self._attributes()
        try:
            if now == self._accepted:
                return
        except (RuntimeError, ValueError):  # An array has been replaced.
            pass
        before = {name: self._accepted.get(name, getattr(type(self._scenario), name, now[name])) for name in now}
        if suspects := sorted({name for name in now if now[name] is not before[name]} - self._harmless):
            if (built := self._built({})) != self._built({name: before[name] for name in suspects}):
                culprits = [name for name in suspects if self._built({name: before[name]}) != built] or suspects
                raise ValueError(
                    f"{type(self._scenario).__name__}.build reads {' and '.join(culprits)}, so that cannot change once "
                    "the env is made. Put it back, or make another env"
                )
            self._harmless.update(set(suspects) - options.fields(self._scenario).keys())
        self._accepted = dict(now)

    def _attributes(self) -> dict[str, Any]:
        return vars(self._scenario) | options.values(self._scenario) if self._slotted else vars(self._scenario)

    def _built(self, attributes: dict[str, Any]) -> Any:
        """A description of the world that a copy of the scenario builds, with those attributes."""
        options.assign(altered := copy.copy(self._scenario), attributes)
        with seeds.GLOBAL_GENERATORS, seeds.SeparateStreams(0, "build").in_use():
            return _described(draw_up(altered.build, self._plan.max_steps, self._plan.continuous_actions))


def _described(value: Any) -> Any:
    if known := options.fields(value) if not isinstance(value, type) else None:
        return type(value), {name: _described(getattr(value, name)) for name in known if name not in _COSMETIC}
    if isinstance(value, dict):
        return {key: _described(each) for key, each in value.items()}
    return getattr(value, "dtype", None), references.to_data(value)
