"""From an installed wheel, away from the checkout, every scenario must draw."""

import covey
from covey.scenarios import BUILT_IN, FAMILIES

assert "site-packages" in covey.__file__, covey.__file__
for name in (*BUILT_IN, *(f"{key}/{family.tasks[0]}" for key, family in FAMILIES.items())):
    covey.record("random", name, out=f"pictures/{name.partition('/')[0]}.png", steps=1, size=64)
