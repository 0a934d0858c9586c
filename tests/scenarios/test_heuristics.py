"""The heuristics that follow a route solve their tasks, within the episodes of the presets."""

import pytest

import covey


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dropout", {}),
        ("dispersion", {}),
        ("dispersion", {"n_agents": 2, "n_food": 5}),
        ("give_way", {}),
        ("give_way", {"use_velocity_controller": False, "mirror_passage": True}),
        *(("multi_give_way", {"n_agents": count}) for count in (1, 2, 3, 4)),
        ("buzz_wire", {}),
        ("passage", {}),
        ("passage", {"n_passages": 3}),
    ],
)
def test_it_succeeds(name, options):
    assert covey.evaluate("heuristic", name, episodes=40, env_args=options).success_rate >= 0.9
