"""Overcooked beside JaxMARL's."""

import pytest
import torch

import covey
from covey.scenarios.overcooked import game, layouts
from tests.support.parity_overcooked import compare, cook, memory_of, reference_for

pytest.importorskip("jaxmarl")

OWN = """
    WWPWPWW
    O  A  B
    W WXW W
    WA    P
    WWWOWWW
"""


def competent_and_random(soups):
    """The last quarter of the envs act at random. `soups` collects what the others serve."""

    def act(step):
        actions = cook(step)
        actions[-len(actions) // 4 :].random_(6)
        soups.append((step["agents"].reward[:, 0] >= 20).sum())
        return actions

    return act


@pytest.mark.parametrize("task", layouts.CLASSIC)
def test_each_step_is_the_references(task):
    soups, length = [], 400 if task == "cramped_room" else 150
    assert compare(task, competent_and_random(soups), 32, length + 5, shaping=0.5, max_steps=length) > 4000
    assert sum(soups) > 12


def test_so_it_is_in_ones_own_kitchen_from_random_starts():
    soups, options = [], {"layout": OWN, "random_reset": True, "max_steps": 60, "shaping": 1.0}
    assert compare("cramped_room", competent_and_random(soups), 128, 120, **options) == 15_360
    assert sum(soups) > 100


@pytest.mark.parametrize(("rule", "value", "named"), [("URGENT", 41, "obs"), ("PLATE_BONUS", 0.0, "reward")])
def test_a_changed_rule_is_noticed(monkeypatch, rule, value, named):
    monkeypatch.setattr(game, rule, value)
    with pytest.raises(AssertionError, match=f"{named} differs"):
        compare("cramped_room", cook, 32, 400, shaping=0.5)


@pytest.mark.parametrize("random_reset", [False, True])
def test_starts_have_the_references_distribution(random_reset):
    envs = 4000
    env = covey.make("overcooked/forced_coord", envs, random_reset=random_reset, compile=True)
    env.reset()
    theirs = memory_of(reference_for("forced_coord", random_reset)[0](0, envs)[1])

    def counts(memory):
        """Of each pair of values that the two cooks have, and of each pot's stage."""
        pairs = [25 * memory[name][:, 0] + memory[name][:, 1] for name in ("cell", "facing", "held")]
        return torch.stack([each.long().bincount(minlength=625) for each in (*pairs, *memory["pots"][:, [3, 9]].T)])

    ours, theirs = counts(env.world.memory), counts(theirs)
    assert torch.equal(ours > 0, theirs > 0)
    chi_squared, freedom = ((ours - theirs) ** 2 / (ours + theirs)).nansum(1), (ours > 0).sum(1) - 1
    assert (chi_squared <= freedom + 4 * (2 * freedom).sqrt()).all()
