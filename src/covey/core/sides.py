"""Sides: which agents are together, and so against the rest."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from covey.core.step import Group
from covey.util import options

Sides: TypeAlias = tuple[tuple[str, ...], ...]
"""Every agent, on exactly one side: by its group's name if the whole group is there, and otherwise by its own."""

_Member: TypeAlias = tuple[str, int | None]
"""A group's name, with an agent's column or None for the whole group."""


def read_sides(given: Any, groups: Mapping[str, Group]) -> Sides:
    """`given` in the one form that equal sides have, in the order of `groups`.

    Each side lists groups or agents. An agent's own entry beats its group's, and what is left out of a group is a
    side of its own. An agent goes by covey's name or by its own library's id. A name that could be either is
    covey's, unless another in `given` can only be an id.
    """
    if not _is_list(given) or not all(_is_list(side) and side for side in given):
        raise ValueError(f"each side must be a list of groups or agents, such as {[*groups][:1]}; got {given!r}")
    ours = _members(groups, "names")
    if all(name in ours for side in given for name in side if isinstance(name, Hashable)):
        members = ours
    else:
        members = ours | _members(groups, "ids")
    chosen: dict[_Member, int] = {}
    for number, side in enumerate(given):
        for name in side:
            if not isinstance(name, Hashable) or name not in members:
                raise options.unknown("group or agent", name, map(str, members))
            if members[name] in chosen:
                raise ValueError(f"the sides must name each group or agent once, but have {name!r} twice")
            chosen[members[name]] = number
    sides: dict[int | str, list[str]] = {}
    for name, group in groups.items():
        places = [chosen.get((name, column), chosen.get((name, None), name)) for column in range(group.size)]
        for member, place in [(name, places[0])] if len(set(places)) == 1 else zip(group.names, places, strict=True):
            sides.setdefault(place, []).append(member)
    return tuple(map(tuple, sides.values()))


def side_of(sides: Sides, group: Group, column: int) -> int:
    """The index of the side that has this agent of `group`."""
    for name in (group.name, group.names[column]):
        for number, side in enumerate(sides):
            if name in side:
                return number
    raise ValueError(f"{group.names[column]} is on none of the sides {sides}")


def _members(groups: Mapping[str, Group], kind: Literal["names", "ids"]) -> dict[Hashable, _Member]:
    agents: dict[Hashable, _Member] = {
        agent: (name, column) for name, group in groups.items() for column, agent in enumerate(getattr(group, kind))
    }
    return agents | {name: (name, None) for name in groups}


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
