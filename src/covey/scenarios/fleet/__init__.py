"""A fleet of real differential-drive robots, in a building."""

from covey.scenarios.fleet.scenario import Fleet

__all__ = ["Fleet"]
