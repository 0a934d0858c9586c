"""The warehouse against the real rware, and against answers worked by hand."""

import dataclasses
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import covey
from covey.scenarios import rware
from covey.scenarios.rware.traffic import who_moves
from covey.util import options

real = pytest.importorskip("rware")

from tests.support.parity_rware import Couriers, WarehouseWithDice, compare, reference, state_of  # noqa: E402

LAYOUT = """
    . x x . g
    . x x . .
    g . . . x
    . x . g .
"""


def at_random(step):
    return step.source().sample_actions()


def pushing(step):
    """Half of the actions are forward, so that robots queue."""
    actions = at_random(step)["agents"]
    return actions.masked_fill(at_random(step)["agents"] < 2, 1)


def test_random_and_competent_play_is_the_references():
    assert compare("tiny-2ag", at_random, 4, 250) == 1000
    compare("tiny-2ag", team := Couriers(), 3, 520)
    assert team.deliveries > 50


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("small-4ag-hard", {"compile": True}),
        ("2s-1x3-3h-3ag-5req-twostage", {"msg_bits": 2, "normalised_coordinates": True, "compile": True}),
        ("img-tiny-3h-4ag-easy", {"reward_type": "global", "max_inactivity_steps": 12}),
        ("imgdict-Nd-2s-tiny-3ag", {"layout": LAYOUT}),
        ("tiny-2h-2ag", {"observation_type": "dict"}),
    ],
)
def test_the_variants_are_the_references(task, changes):
    compare(task, team := Couriers(), 3, 150, max_steps=100, **{"compile": False} | changes)
    assert team.deliveries > 5


@pytest.mark.slow
def test_a_crowd_moves_as_in_the_reference():
    small = {"layout": LAYOUT + ". . . . .\n. x x . .", "request_queue_size": 3, "max_steps": 25, "compile": False}
    compare("tiny-19ag", pushing, 4, 100, **small)


def test_a_changed_rule_is_noticed():
    class LaterRobotFirst(WarehouseWithDice):
        def precedence(self, world):
            return torch.arange(self.n_agents)

    small = {"layout": "gx.\n.xx", "request_queue_size": 1, "max_steps": 4, "compile": False}
    compare("tiny-3ag", pushing, 32, 20, **small)
    with pytest.raises(AssertionError, match="observations"):
        compare("tiny-3ag", pushing, 32, 20, rules=LaterRobotFirst, **small)


def test_no_request_is_allowed_as_in_the_reference():
    compare("tiny-1ag-hard", at_random, 2, 20, compile=False)


@pytest.mark.parametrize(
    ("cells", "targets", "moves"),
    [
        ([0, 1], [1, 0], [0, 0]),  # a swap
        ([0, 1, 2, 3, 4], [1, 2, 3, 0, 0], [1, 1, 1, 1, 0]),  # a ring, and one who would join it
        ([0, 1, 2], [1, 2, 2], [0, 0, 0]),  # behind one who stands
        ([0, 1, 2], [9, 9, 1], [0, 1, 1]),  # the longer queue
        ([0, 1], [9, 9], [1, 0]),  # a tie
        ([0, 1, 2, 3, 4], [9, 0, 0, 2, 8], [1, 0, 1, 1, 1]),  # a fork, and one who is alone
    ],
)
def test_who_moves(cells, targets, moves):
    assert who_moves(torch.tensor([cells]), torch.tensor([targets]), torch.arange(len(cells)).flip(0)).tolist() == [
        moves
    ]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 11), min_size=1, max_size=10))
def test_robots_never_meet_and_each_empty_cell_that_is_wanted_is_taken(targets):
    cell, target = torch.arange(len(targets))[None], torch.tensor([targets])
    after = target.where(who_moves(cell, target, cell[0]), cell)[0].tolist()
    assert len(set(after)) == len(after)
    assert {each for each in targets if each >= len(targets)} <= set(after)


def test_starts_have_the_references_distribution():
    task = "1x3-1h-3ag-2req-indiv"
    env, game = covey.make(f"rware/{task}", 1500, compile=False), reference(rware.find(task))
    env.reset()
    starts = [(game.reset(seed=seed), state_of(game))[1] for seed in range(1500)]
    theirs = {key: np.array([start[key] for start in starts]) for key in starts[0]}
    ours = {key: env.world.memory[key].numpy() for key in theirs}
    for measure in (
        lambda x: x["at"][:, 0] @ [10, 1],
        lambda x: abs(x["at"][:, 1] - x["at"][:, 2]).sum(-1),
        lambda x: x["facing"][:, :2] @ [4, 1],
        lambda x: x["requests"] @ [5, 1],
    ):
        table = stats.contingency.crosstab(np.repeat([0, 1], 1500), np.r_[measure(ours), measure(theirs)]).count
        assert stats.chi2_contingency(table).pvalue > 0.001
    assert (ours["standing"] == theirs["standing"]).all()


def test_a_new_request_is_uniform_among_the_shelves_that_were_not_requested():
    env = covey.make("rware/tiny-1ag-easy", 3000, layout="gxxxxx", compile=False)
    env.reset()
    for key, value in {"at": [0, 0], "load": 2, "requests": [4, 2]}.items():
        env.world.memory[key] = value
    assert env.step(torch.zeros(3000, 1, dtype=torch.int64))["agents"].reward.eq(1).all()
    shelves, counts = env.world.memory["requests"][:, 1].unique(return_counts=True)
    assert shelves.tolist() == [1, 3, 5]
    assert stats.chisquare(counts).pvalue > 0.001


def test_the_layers_that_the_reference_transposes_lie_on_the_robots():
    layers = ("agents", "agent_direction", "agent_load")
    env = covey.make("rware/img-Nd-tiny-2ag", 1, image_observation_layers=layers, compile=False)
    env.reset()
    for key, value in {"at": [[10, 2], [10, 3]], "facing": [0, 3], "load": [0, 7]}.items():
        env.world.memory[key] = value
    image = env.observe()["agents"].obs[0, 0]
    assert image[:, 1].tolist() == [[0, 1, 1], [0, 1, 4], [0, 0, 1]]
    assert not image[:, ::2].any()


def test_the_references_ids_have_its_arguments():
    """Its full registration has tens of millions of ids, so a sample of each product is taken."""
    found = {name: spec.kwargs for name, spec in gymnasium.registry.items() if name.startswith("rware-")}
    random = np.random.default_rng(0)

    def sample(*axes):
        return [[[*axis][random.integers(len(axis))] for axis in axes] for _ in range(300)]

    with (
        mock.patch.object(real, "register", lambda id, entry_point, kwargs: found.update({id: kwargs})),
        mock.patch.object(real, "itertools", mock.Mock(product=sample)),
    ):
        real.image_registration()
        real.full_registration()
    assert len(found) > 800
    for name, arguments in found.items():
        scenario = rware.find(name.removeprefix("rware-").removesuffix("-v2"))
        expected = {key: getattr(value, "name", value) for key, value in arguments.items()}
        ours = options.values(scenario) | {"max_steps": scenario.max_steps}
        ours |= {key: ours[key].upper() for key in ("reward_type", "observation_type")}
        assert {key: ours[key] for key in expected} == expected, name


@pytest.mark.parametrize("size", [(1, 1, 2), (2, 1, 3), (1, 3, 8), (3, 5, 8), (4, 9, 1), (2, 7, 15)])
def test_the_floor_is_the_references(size):
    rows, columns, height = size
    scenario = dataclasses.replace(rware.find("tiny-2ag"), shelf_rows=rows, shelf_columns=columns, column_height=height)
    game = reference(scenario)
    assert np.array_equal(scenario.floor.shelves == 0, game.highways)
    assert [goal[::-1] for goal in scenario.floor.goals] == game.goals


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shelf_columns": 4}, "must be odd"),
        ({"layout": "gx\nx"}, "equally long"),
        ({"layout": "gxxx#"}, "may hold only"),
        ({"layout": "xxx."}, "needs a goal"),
        ({"layout": ""}, "needs a goal"),
        ({"layout": "floor.txt"}, "not a path"),
        ({"request_queue_size": 32}, "less than the 32 shelves"),
        ({"n_agents": 111}, "do not fit"),
        ({"image_observation_layers": ()}, "at least one layer"),
    ],
)
def test_bad_options_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        covey.make("rware/tiny-2ag", **changes)


@pytest.mark.parametrize("text", ["\ufeffgx.\r\n.xx\r\n", "\tgx.\n\n\t.xx", "g\tx\t.\n.\xa0X\xa0X"])
def test_a_layout_may_come_from_an_editor_or_a_spreadsheet(text):
    floor = covey.make("rware/tiny-2ag", layout=text, compile=False).scenario.floor
    assert (floor.shelves.tolist(), floor.goals) == ([[0, 1, 0], [0, 2, 3]], ((0, 0),))
