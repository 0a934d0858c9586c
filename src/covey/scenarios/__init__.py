"""The built-in tasks. They use only the public scenario interface, so each is also an example."""

from covey.scenarios.balance import Balance
from covey.scenarios.mpe.simple_spread import SimpleSpread
from covey.scenarios.navigation import Navigation
from covey.sim.scenario import Scenario

__all__ = ["Balance", "Navigation", "SimpleSpread"]

BUILT_IN: dict[str, type[Scenario]] = {"balance": Balance, "navigation": Navigation, "simple_spread": SimpleSpread}
