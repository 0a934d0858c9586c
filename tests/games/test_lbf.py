"""Level-based foraging against the real lbforaging, and against answers worked by hand."""

from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import covey
from covey.scenarios import lbf
from covey.util import options

real = pytest.importorskip("lbforaging")

from tests.support.parity_lbf import Foragers, compare, reference, state_of  # noqa: E402


def at_random(step):
    return step.source().sample_actions()


def test_random_and_competent_play_is_the_references():
    assert compare("2s-8x8-2p-2f-coop", at_random, 16, 110) == 1760
    compare("2s-8x8-2p-2f-coop", team := Foragers(), 16, 110)
    assert team.steps_after_a_meal > 300


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("8x8-2p-2f-coop", {}),
        ("15x15-4p-5f", {"compile": True}),
        ("1s-5x5-9p-4f-pen", {"observe_agent_levels": False, "normalize_reward": False}),
        ("grid-2s-6x6-6p-3f", {"min_player_level": (1, 1, 1, 2, 2, 3), "max_player_level": 4}),
        ("grid-5x7-3p-2f-ind", {"observe_agent_levels": False}),
    ],
)
def test_the_variants_are_the_references(task, changes):
    compare(task, team := Foragers(noise=0.4), 12, 80, **{"compile": False} | changes)
    assert team.steps_after_a_meal > 30


def test_a_changed_rule_is_noticed():
    class OnlyTheWeakestHelp(lbf.LevelBasedForaging):
        def advance(self, world, actions):
            super().advance(world, actions.masked_fill((actions == lbf.LOAD) & (world.memory["level"] > 1), 0))

    with pytest.raises(AssertionError, match="observations"):
        compare("8x8-2p-2f-coop", Foragers(), 8, 30, rules=OnlyTheWeakestHelp, compile=False)


def test_a_player_steps_onto_one_who_had_to_stay_and_food_is_shared_by_level():
    env = covey.make("lbf/6x6-3p-2f", 1, compile=False)
    env.reset()
    start = {"at": [[0, 0], [0, 1], [0, 3]], "level": [1, 2, 2], "food_at": [[1, 1], [4, 4]], "food": [3, 1]}
    for key, value in (start | {"spawned": 4}).items():
        env.world.memory[key] = value
    env.step(torch.tensor([[4, 4, 3]]))
    assert env.world.memory["at"].tolist() == [[[0, 1], [0, 1], [0, 3]]]
    assert env.step(torch.tensor([[5, 5, 5]]))["agents"].reward.tolist() == [[0.25, 0.5, 0]]


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("8x8-2p-2f-coop", {}),
        ("6x6-4p-3f", {}),
        ("6x6-2p-2f", {"max_player_level": (1, 4), "min_food_level": (1, 3), "max_food_level": (2, 5)}),
    ],
)
def test_starts_have_the_references_distribution(task, changes):
    """That of its first episode: later ones also avoid the cells where the last one left the players."""
    env = covey.make(f"lbf/{task}", 1500, compile=False, **changes)
    env.reset()
    game, starts = reference(env.scenario), []
    for seed in range(1500):
        for player in game.players:
            player.position = None
        game.reset(seed=seed)
        starts.append(state_of(game))
    theirs = {key: np.array([start[key] for start in starts]) for key in starts[0]}
    ours = {key: env.world.memory[key].numpy() for key in theirs}

    def first_food(x, key):
        return x[key][np.arange(1500), (x["food"] > 0).argmax(-1)]

    for measure in (
        lambda x: x["at"][:, -1] @ [10, 1],
        lambda x: abs(x["at"][:, 0] - x["at"][:, 1]).sum(-1),
        lambda x: abs(x["at"][:, 0] - first_food(x, "food_at")).sum(-1),
        lambda x: first_food(x, "food_at") @ [10, 1],
        lambda x: x["level"][:, :2] @ [10, 1],
        lambda x: 10 * first_food(x, "food") + x["level"][:, 0],
        lambda x: (x["food"] > 0).sum(-1),
        lambda x: x["spawned"],
    ):
        table = stats.contingency.crosstab(np.repeat([0, 1], 1500), np.r_[measure(ours), measure(theirs)]).count
        assert stats.chi2_contingency(table).pvalue > 0.001


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(3, 9), st.integers(3, 9), st.integers(1, 9), st.integers(1, 6))
def test_players_start_on_cells_of_their_own_and_foods_apart(rows, columns, players, foods):
    env = covey.make(f"lbf/{rows}x{columns}-{players}p-{foods}f", 64, compile=False)
    env.reset()
    at, food_at, there = env.world.memory["at"], env.world.memory["food_at"], env.world.memory["food"] > 0
    assert (lbf.steps_between(at, at) == 0).sum(-1).eq(1).all()
    assert (lbf.steps_between(food_at, at) > 0)[there].all()
    assert ((lbf.steps_between(food_at, food_at) <= 2) & there[:, None]).sum(-1)[there].eq(1).all()
    assert ((food_at >= 1) & (food_at <= torch.tensor([rows, columns]) - 2))[there].all()


def test_the_references_ids_have_its_arguments():
    found = {name: spec.kwargs for name, spec in gymnasium.registry.items() if name.startswith("Foraging-")}
    with mock.patch.object(real, "register", lambda id, entry_point, kwargs: found.update({id: kwargs})):
        real.register_grid_envs()
    assert len(found) == 1920 + 11_520
    for name, arguments in found.items():
        scenario = lbf.find(name.removeprefix("Foraging-").removesuffix("-v3"))
        ours = options.values(scenario) | {"sight": scenario.reach, "max_episode_steps": scenario.max_steps}
        assert {key: ours[key] for key in arguments} == arguments, name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_player_level": (1, 2, 3)}, "one number or 2"),
        ({"min_player_level": 3}, "must not be above max_player_level"),
        ({"min_food_level": 3, "max_food_level": (4, 2)}, "must not be above max_food_level"),
        ({"min_food_level": 3}, "at most 2"),
        ({"players": 65}, "do not fit"),
        ({"field_size": (2, 8)}, "at least 3"),
    ],
)
def test_bad_options_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        covey.make("lbf/8x8-2p-2f", **changes)


def test_a_policy_moves_between_covey_and_the_reference_but_not_to_other_bounds():
    ours, theirs = "lbf/5x5-2p-1f", "gym:lbforaging:Foraging-5x5-2p-1f-v3"
    for trained_on, played_in in [(ours, theirs), (theirs, ours)]:
        policy = covey.train(trained_on, steps=64, num_envs=2, verbose=False)
        assert covey.evaluate(policy, played_in, episodes=2).episodes == 2
    with pytest.raises(ValueError, match="one has the observation_space"):
        covey.evaluate(policy, "gym:lbforaging:Foraging-6x6-2p-1f-v3", episodes=2)
