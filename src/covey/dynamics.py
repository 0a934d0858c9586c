"""How an agent's inputs move it: `Blueprint.add_agents` takes one of these, or your own `Dynamics`."""

from covey.sim.dynamics import *  # noqa: F403
from covey.sim.dynamics import __all__ as __all__
