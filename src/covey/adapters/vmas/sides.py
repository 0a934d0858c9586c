"""Which of a VMAS scenario's agents are together."""

from collections.abc import Mapping
from typing import Any

from covey.core.sides import Sides, read_sides
from covey.core.step import Group

_PACKAGE = "vmas.scenarios."


def sides_of(scenario: Any, groups: Mapping[str, Group]) -> Sides | None:
    """The adversaries against the rest. VMAS's own scenarios are cooperative if they have none, but for football."""
    world, module = scenario.world, type(scenario).__module__
    flagged = [agent for agent in world.agents if agent.adversary]
    rivals = {agent.name for agent in (world.red_agents if module == f"{_PACKAGE}football" else flagged)}
    if not module.startswith(_PACKAGE) and len(rivals) in (0, len(world.agents)):
        return None
    sides: dict[bool, list[str]] = {}
    for group in groups.values():
        for id_, name in zip(group.ids, group.names, strict=True):
            sides.setdefault(id_ in rivals, []).append(name)
    return read_sides(list(sides.values()), groups) if rivals or len(groups) > 1 else None
