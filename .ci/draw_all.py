"""From an installed wheel, away from the checkout, every scenario must draw."""

import covey
from covey.scenarios import BUILT_IN

assert "site-packages" in covey.__file__, covey.__file__
for name in BUILT_IN:
    covey.record("random", name, out=f"pictures/{name}.png", steps=1, size=64)
