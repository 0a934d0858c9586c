"""Overcooked, with the rules of JaxMARL's first version."""

from covey.scenarios.family import Family
from covey.scenarios.overcooked.game import Overcooked
from covey.scenarios.overcooked.layouts import CLASSIC

FAMILY = Family(
    "Two cooks make and serve onion soup, as in JaxMARL's Overcooked.",
    tuple(CLASSIC),
    lambda task: Overcooked(layout=task) if task in CLASSIC else None,
)
