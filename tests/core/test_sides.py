import pytest
from gymnasium.spaces import Discrete

from covey.core.sides import read_sides, side_of
from covey.core.step import Group


def groups(**ids):
    return {name: Group(name, len(own), Discrete(1), Discrete(1), ids=own) for name, own in ids.items()}


GROUPS = groups(red=("ann", "bob", 7), blue=("cat", "dan"), judge=("judge",))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], [["red"], ["blue"], ["judge"]]),
        ([["judge", "red"]], [["red", "judge"], ["blue"]]),
        ([["blue"], ["red_2", "red_0", "red_1"]], [["red"], ["blue"], ["judge"]]),
        ([["red_1", "blue"], ["red"]], [["red_0", "red_2"], ["red_1", "blue"], ["judge"]]),
        ([["red_1", "blue"]], [["red_0", "red_2"], ["red_1", "blue"], ["judge"]]),
        ((("dan", 7), ("ann", "cat")), [["red_0", "blue_0"], ["red_1"], ["red_2", "blue_1"], ["judge"]]),
        ([["blue"], ["cat", "dan", "judge"]], [["red"], ["blue", "judge"]]),
    ],
)
def test_sides_are_read_into_one_complete_form(given, expected):
    sides = read_sides(given, GROUPS)
    assert sides == tuple(map(tuple, expected)) == read_sides(sides, GROUPS)


def test_each_agent_is_found_on_its_side():
    sides = read_sides([["red_1", "blue"]], GROUPS)
    assert [side_of(sides, group, k) for group in GROUPS.values() for k in range(group.size)] == [0, 1, 0, 1, 1, 2]


def test_a_name_of_two_meanings_is_read_like_the_names_beside_it():
    players = groups(player=("player_1", "player_2", "player_3"))
    assert read_sides([["player_0", "player_1"]], players) == (("player_0", "player_1"), ("player_2",))
    assert read_sides([["player_1", "player_3"]], players) == (("player_0", "player_2"), ("player_1",))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([["blu"]], "unknown group or agent 'blu'. Did you mean 'blue'"),
        ([[["red"]]], r"unknown group or agent \['red'\]"),
        ([["red"], ["red"]], "'red' twice"),
        ([["red_0", "ann"]], "'ann' twice"),
        (["red", "blue"], r"each side must be a list of groups or agents, such as \['red'\]"),
        ("red", "each side must be a list"),
        ([["red"], []], "each side must be a list"),
        (None, "each side must be a list"),
    ],
)
def test_bad_sides_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        read_sides(given, GROUPS)
