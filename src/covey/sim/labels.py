"""The names and units of a scenario's observations and actions, as far as they can be known."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from covey.sim import bodies, queries, safety
from covey.sim.controls import per_input
from covey.sim.engine import Engine
from covey.sim.hooks import Hooks
from covey.sim.lidar import Lidar
from covey.sim.odometry import Odometry
from covey.sim.plan import AgentPlan, Plan
from covey.sim.scenario import Scenario
from covey.sim.world import World
from covey.util import nested, seeds

_FIELDS = {"pos": "m", "vel": "m/s", "angle": "rad", "spin": "rad/s"}
_QUERIES = (queries.offset, queries.distance, queries.clearance, queries.nearest)  # all in metres
_ENVS = 2


def labels_of(scenario: Scenario, plan: Plan) -> dict[str, dict[str, Any]]:
    """For each group, by the name of a tensor, as docs/deploying.md describes."""
    with seeds.GLOBAL_GENERATORS, seeds.SeparateStreams(0, "labels").in_use():
        try:
            seen = _observed(scenario, plan)
        except Exception:  # The hook need not cope with a world that cannot be.
            seen = {}
    controlled = type(scenario).control is not Scenario.control
    return {name: seen.get(name, {}) | _acted(team.agent, plan, controlled) for name, team in plan.groups.items()}


def robots_of(plan: Plan, labels: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """For an export, by group: the `lidars` whose scans are tensors of the observation, and any `safety` filter."""
    found: dict[str, Any] = {}
    for group, team in plan.groups.items():
        tensors = {
            name: key
            for key, entries in labels[group].items()
            for name, sensor in team.sensors.items()
            if [each and each["name"] for each in entries] == [f"{name}[{k}]" for k in range(len(entries))]
            if len(entries) == getattr(sensor, "rays", 2 if team.agent and team.agent.dynamics.drive == "wheels" else 3)
        }
        scans = {
            tensors[name]: name for name, each in team.sensors.items() if name in tensors and isinstance(each, Lidar)
        }
        if team.agent and team.agent.safety:
            lidar, odometry = safety.sensors_of(team)
            inputs = {"scan": tensors.get(lidar, "scan"), "velocity": tensors.get(odometry or "", "velocity")}
            found.setdefault("safety", {})[group] = inputs | {"rule": asdict(safety.rule_of(plan, team))}
            scans[inputs["scan"]] = lidar
        if scans:
            lidars: Any = team.sensors
            found.setdefault("lidars", {})[group] = {key: lidars[name]._described() for key, name in scans.items()}
    return found


class _MarkedEngine(Engine):
    """Each number that a hook reads is one of a kind, so it is known wherever it turns up unchanged."""

    copies_always = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, _ENVS, torch.device("cpu"))
        self.sources: list[tuple[tuple[str, ...], str, str, Tensor]] = []  # whose, what, its unit, and [env, body, ...]
        for (name, unit), team in itertools.product(_FIELDS.items(), plan.embodied):
            self.sources.append(
                ((team,), name, unit, self.views[team][name].copy_(_marks(self.views[team][name])).clone())
            )

    def launch(self, kernel: Any, *fixed: Any) -> Callable[..., None]:
        """None is needed: a query's result is either marked, or keeps the random numbers that it was allocated with."""
        return lambda *_: None

    def allocator(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
        return lambda: torch.rand(_ENVS, *shape).to(dtype)

    def prepared(self, *recipe: Any) -> Any:
        read, (make, *key) = super().prepared(*recipe), recipe
        if make in _QUERIES:
            return self._marking(read, (key[0], key[1]), f"{make.__name__}({key[0]}, {key[1]})")
        if make is bodies.prepare_sensor and not key[2]:
            team, name, _ = key
            if isinstance(sensor := self.plan.teams[team].sensors[name], Lidar):
                return self._marking(read, (team,), name + ".proximity" * sensor.proximity)
            if isinstance(sensor, Odometry):
                return self._marking(read, (team,), name, "m, rad" if sensor.pose else "m/s, rad/s")
        return read

    def _marking(
        self, read: Callable[[], Tensor], teams: tuple[str, ...], name: str, unit: str = "m"
    ) -> Callable[[], Tensor]:
        def marked() -> Tensor:
            self.sources.append((teams, name, unit, marks := _marks(read())))
            return marks.clone()

        return marked


def _marks(like: Tensor) -> Tensor:
    """Of either sign and any size, so that a clamp shows."""
    return (torch.rand(like.shape) + 1) * torch.tensor([-50.0, 0.01]).view(_ENVS, *[1] * (like.ndim - 1))


def _observed(scenario: Scenario, plan: Plan) -> dict[str, dict[str, Any]]:
    engine = _MarkedEngine(replace(plan, varied=set(plan.varied)))
    found: dict[str, dict[str, Any]] = {}
    for group, obs in Hooks(copy.copy(scenario)).first_observe(World(engine), plan.groups).items():
        known = dict(entry for source in engine.sources for entry in _entries(group, *source))
        for path, part in nested.flatten({"obs": obs}).items():
            if part.ndim == 3 and part.is_floating_point():
                labels = [known.get(tuple(column)) for column in part.flatten(0, 1).T.tolist()]
                found.setdefault(group, {}).update({path.replace("/", "."): labels} if any(labels) else {})
    return found


def _entries(
    group: str, teams: tuple[str, ...], name: str, unit: str, values: Tensor
) -> Iterator[tuple[tuple[float, ...], Any]]:
    """Each column ``[env * agent]`` that a group's agents might observe of their own, with its label."""
    is_vector = name in ("pos", "vel") or name.startswith("offset")
    indices = itertools.product(*map(range, values.shape[2:]))
    columns = values.reshape(*values.shape[:2], -1).flatten(0, 1).T if group in teams else ()
    for index, column in zip(indices, columns, strict=False):
        suffix = "".join(f"[{i}]" for i in index[: len(index) - is_vector])
        suffix += f".{'xy'[index[-1]]}" if is_vector else ""
        own = unit.split(", ")[-(index == (values.shape[-1] - 1,))]  # A second unit is the last entry's.
        for sign, prefix in ((1, ""), (-1, "-")):
            yield tuple((sign * column).tolist()), {"name": f"{prefix}{name}{suffix}", "unit": own}


def _acted(agent: AgentPlan | None, plan: Plan, controlled: bool) -> dict[str, Any]:
    """A Box's entries are the inputs of the dynamics, unless the scenario makes something else of them."""
    assert agent is not None
    dynamics, radio, ranges = agent.dynamics, agent.radio, agent.dynamics.ranges
    if controlled or agent.action_space is not None or not plan.continuous_actions or not ranges:
        return {}
    owner = next(kind for kind in type(dynamics).__mro__ if {"inputs", "command", "ranges"} & vars(kind).keys())
    named = dynamics.inputs if "inputs" in vars(owner) else ()  # A subclass may have given them other meanings.
    if len(named) < len(ranges):
        return {}
    scales = per_input(agent.controls, "scale", ranges).tolist()
    labels: list[Any] = [{"name": n, "unit": u, "scale": s} for (n, u), s in zip(named, scales, strict=False)]
    if radio and radio.discrete:
        return {"action.move": labels}
    return {"action": labels + [{"name": f"message[{k}]", "unit": ""} for k in range(radio.channels if radio else 0)]}
