"""Overcooked's rules, on plays worked by hand; and kitchens as text. tests/jax has the comparison with JaxMARL."""

import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.scenarios.overcooked import layouts
from tests.support.parity_overcooked import cook

ROOM = ["WWPWW", "OA AO", "W   W", "WBWXW"]
ONION_TO_POT = "<!>^!"  # from the first cook's start
THREE_ONIONS = ONION_TO_POT + "<<!>^!" * 2
A_PLATE = "<v!^>^"  # from the pot, and back to it
A_SOUP = THREE_ONIONS + A_PLATE + "." * 13 + "!v>v!"


def play(first, second="", **options):
    """The steps of `cramped_room`, in which "." is to stay and "!" to interact."""
    env, count = covey.make("overcooked/cramped_room", 1, **options), max(len(first), len(second))
    env.reset()
    pairs = zip(first.ljust(count, "."), second.ljust(count, "."), strict=True)
    return [env.step(torch.tensor([["^v><.!".index(key) for key in pair]])) for pair in pairs]


def marks(step, plane, agent=0):
    """By (row, column), what is not 0."""
    values = step["agents"].obs[0, agent, ..., plane]
    return {tuple(at): values[tuple(at)].item() for at in values.nonzero().tolist()}


def test_a_soup_pays_both_cooks_and_counts_once_and_shaping_never():
    steps = play(A_SOUP, shaping=0.5)
    paid = {t: step["agents"].reward[0].tolist() for t, step in enumerate(steps) if step["agents"].reward.any()}
    assert paid == {4: [1.5, 0], 10: [1.5, 0], 16: [1.5, 0], 19: [1.5, 0], 36: [2.5, 0], 40: [20, 20]}
    assert [step.info["team_return"].item() for step in steps] == [0] * 40 + [20]
    assert sum(step["agents"].reward for step in play(A_SOUP)).tolist() == [[20, 20]]


def test_a_pot_fills_and_then_cooks_for_20_steps():
    steps = play(THREE_ONIONS + A_PLATE + "!" * 14)
    assert [marks(steps[t], 16) for t in (3, 4, 10, 16)] == [{}, {(0, 2): 1}, {(0, 2): 2}, {}]
    assert [marks(step, 20).get((0, 2), 0) for step in steps[16:36]] == list(range(19, -1, -1))
    assert [marks(steps[t], 21) for t in (34, 35, 36)] == [{}, {(0, 2): 1}, {(1, 2): 1}]
    assert [marks(steps[t], 18) for t in (15, 16, 36)] == [{}, {(0, 2): 3}, {(1, 2): 3}]


@pytest.mark.parametrize(
    ("first", "second", "cells"),
    [
        (">", "<", [(1, 1), (1, 3)]),  # into one cell
        (">>", ".<", [(1, 2), (1, 3)]),  # through each other
        (">>", "..", [(1, 2), (1, 3)]),  # into one who stays
        (">>", ".v", [(1, 3), (2, 3)]),  # after one who leaves
        ("^", ">", [(1, 1), (1, 3)]),  # into the furniture
    ],
)
def test_cooks_block_each_other(first, second, cells):
    last = play(first, second)[-1]
    for me in range(2):
        assert [*marks(last, 0, me), *marks(last, 1, me)] == [cells[me], cells[1 - me]]
    assert [*marks(last, 2 + "^v><".index(first[-1]))] == [*marks(last, 6 + "^v><".index(first[-1]), 1)] == cells[:1]


def test_the_second_cook_takes_what_the_first_puts_down_in_the_same_step():
    last = play("<!>!", "<..!", layout="WWPWW\nOAWAX\nWWBWW")[-1]
    assert marks(last, 23) == {(1, 3): 1}
    assert (1, 2) in marks(last, 11)


def test_a_plate_earns_a_bonus_only_if_a_pot_needs_one_and_none_lies_about():
    def bonus(keys):
        return play(keys, shaping=1.0)[-1]["agents"].reward[0, 0]

    assert (bonus("v!"), bonus(ONION_TO_POT + "<v!"), bonus(ONION_TO_POT + "<v!<!v!")) == (0, 3, 0)


def test_the_last_39_steps_are_urgent():
    steps = play("." * 45, max_steps=45)
    assert [len(marks(step, 25)) for step in steps] == [0] * 5 + [20] * 39 + [0]
    assert steps[-1]["agents"].truncated.all()


def test_shaping_fades_on_the_compiled_step():
    env = covey.make("overcooked/cramped_room", 1, compile=True)
    for weight in (1.0, 0.75, 0.5, 0.25, 0.0):
        env.set_options({"shaping": weight})
        env.reset()
        steps = [env.step(torch.tensor([["^v><.!".index(key), 4]])) for key in ONION_TO_POT]
        assert steps[-1]["agents"].reward_terms["shaping"].tolist() == [[3 * weight, 0]]


def test_a_curriculum_cannot_move_the_furniture_around_the_cooks():
    with pytest.raises(ValueError, match="layout"):
        covey.make("overcooked/coord_ring", 1).set_options({"layout": "forced_coord"})


@pytest.mark.parametrize("task", layouts.CLASSIC)
def test_soup_can_be_served_in_each_kitchen(task):
    env = covey.make(f"overcooked/{task}", 16, max_steps=120)
    step = env.reset()
    for _ in range(120):
        step = env.step(cook(step))
    assert step.info["team_return"].max() >= 20


@given(
    indent=st.text(" \t\N{NO-BREAK SPACE}", max_size=8),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \t\r\n  \r\n"]),
    before=st.sampled_from(["", "\n", "\r\n \n", "\N{BYTE ORDER MARK}"]),
    stripped=st.booleans(),
    name=st.sampled_from([*layouts.CLASSIC]),
)
def test_however_text_is_typed_it_is_the_same_kitchen(indent, end, before, stripped, name):
    text = "".join(indent + row + end for row in textwrap.dedent(layouts.CLASSIC[name]).strip().split("\n"))
    assert layouts.read_layout(before + (text.strip() if stripped else text)) == layouts.read_layout(name)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (["cramped"], "unknown layout 'cramped'.*cramped_room"),
        (["kitchens/mine.txt"], "not a path"),
        ([], "3 rows or more"),
        (["\\n".join(ROOM)], "backslash"),
        (["WWPWW", "OA\tAO", *ROOM[2:]], "row 2.* a tab"),
        (["XXPXX", "O1 2O", "X   X", "XDXSX"], "row 4.* 'D'. Use W"),
        ([" WPW", *ROOM[1:]], "row 2.* 5 cells, but row 1 has 3"),
        ([*ROOM[:2], " " + ROOM[2], ROOM[3]], "row 3 is indented"),
        (["W PWW", *ROOM[1:]], "row 1.* on the edge"),
        (["WWWWW", *ROOM[1:]], r"no P \(pot\)"),
        ([*ROOM[:2], "W A W", ROOM[3]], "two cooks"),
    ],
)
def test_a_bad_kitchen_is_refused_with_its_cause(rows, cause):
    with pytest.raises(ValueError, match=cause):
        covey.make("overcooked/cramped_room", 1, layout="\n".join(rows))
