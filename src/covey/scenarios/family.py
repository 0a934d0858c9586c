"""A family of tasks, whose names are ``family/task``."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from covey.sim import Scenario


class Family(NamedTuple):
    summary: str
    tasks: Sequence[str]
    """The usual ones, by what follows the slash."""
    find: Callable[[str], Scenario | None]
    """A new scenario with the options of that task, usual or not; None if there is no such task."""
