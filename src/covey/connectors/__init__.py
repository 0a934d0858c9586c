"""Connectors: small batched transforms between an env and a policy. They are saved with the policy."""

from covey.connectors.actions import MaskFromObs, RescaleActions
from covey.connectors.base import Connector, Experience, Flow
from covey.connectors.history import FrameStack, Previous
from covey.connectors.normalize import NormalizeObs, NormalizeRewards
from covey.connectors.reshape import Flatten, OneHot
from covey.connectors.scans import PoolScan
from covey.connectors.shaping import RemovedRoute, RewardApproach

__all__ = [
    "Connector",
    "Experience",
    "Flatten",
    "Flow",
    "FrameStack",
    "MaskFromObs",
    "NormalizeObs",
    "NormalizeRewards",
    "OneHot",
    "PoolScan",
    "Previous",
    "RescaleActions",
    "RewardApproach",
]

STOCK: dict[str, type[Connector]] = {
    kind.__name__: kind for kind in Connector.__subclasses__() if kind.__name__ in __all__ or kind is RemovedRoute
}
"""Those that a saved run can name. Only a migration gives it a `RemovedRoute`."""
