"""Which policies learn together."""

from typing import NamedTuple

from covey.algos import Algorithm
from covey.core.sides import side_of
from covey.policy.config import RunConfig
from covey.util.options import PairingError


class LearnerPlan(NamedTuple):
    policies: list[str]
    sides: list[int]
    """Of each of their agents, numbered from 0."""
    teammates: list[str]
    """The other learning policies that share a side with them."""


def uses_sides(algorithm: Algorithm) -> bool:
    """A mixer joins a side, and a central critic of actions reads its side's."""
    return algorithm.joint or (algorithm.replays and algorithm.centralized)


def check_communication(config: RunConfig) -> None:
    """Messages pass between the agents of one policy, which had better be teammates."""
    for name, spec in config.policies.items():
        if spec.learns and spec.algorithm.communication:
            agents = [(config.groups[group], i) for group, columns in spec.columns.items() for i in columns]
            if len({side_of(config.sides, *agent) for agent in agents}) > 1:
                raise PairingError(
                    f"with communication, the policy {name!r} would pass messages between sides. "
                    "Give each side a policy of its own, with policies="
                )


def plan_learners(config: RunConfig, *, joint: bool) -> list[LearnerPlan]:
    """One for each learning policy; or for a `joint` algorithm, for each set of policies that share sides."""
    sides = {
        name: [
            side_of(config.sides, config.groups[group], column)
            for group, columns in spec.columns.items()
            for column in columns
        ]
        for name, spec in config.policies.items()
        if spec.learns
    }
    allies = {name: {other for other in sides if set(sides[other]) & set(own)} for name, own in sides.items()}
    plans = []
    for together in _merged(list(allies.values())) if joint else [{name} for name in sides]:
        policies = [name for name in sides if name in together]
        agents = [side for name in policies for side in sides[name]]
        teammates = [name for name in sides if name in allies[policies[0]] - together]
        plans.append(LearnerPlan(policies, [list(dict.fromkeys(agents)).index(side) for side in agents], teammates))
    return sorted(plans, key=lambda plan: list(sides).index(plan.policies[0]))


def _merged(sets: list[set[str]]) -> list[set[str]]:
    """Those that overlap become one."""
    merged: list[set[str]] = []
    for each in sets:
        merged = [*(other for other in merged if not other & each), each.union(*(o for o in merged if o & each))]
    return merged
