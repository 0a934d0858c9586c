"""Hooks that index, scatter and sort are compiled whole."""

import pytest
import torch

import covey
from covey.compiler import native
from covey.compiler.executable import Executable
from tests.support.compiling import breaks_ties_alike
from tests.support.grid_games import Fireworks, Foraging, Kitchen, Trails
from tests.support.stepping import assert_steps_alike, compiled_and_eager, eager_stages


@pytest.mark.parametrize("game", [pytest.param(Foraging, marks=breaks_ties_alike), Kitchen, Fireworks])
def test_a_game_steps_and_restarts_as_in_eager(game):
    compiled, eager = compiled_and_eager(game, max_steps=25)
    assert_steps_alike(compiled, eager, 60, 1e-6)
    assert eager_stages(compiled) == set()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("dtype", "auto_reset"), [(torch.uint8, False), (torch.bool, True), (torch.float32, True)])
def test_a_large_grid_of_which_a_step_touches_a_few_cells_is_not_copied(dtype, auto_reset, monkeypatch):
    sizes, real = [], Executable.load
    monkeypatch.setattr(Executable, "load", lambda self: (sizes.append(self.scratch_bytes), real(self)))
    compiled, eager = compiled_and_eager(lambda: Trails(dtype=dtype), max_steps=8, auto_reset=auto_reset)
    assert_steps_alike(compiled, eager, 12, 0)
    assert len([size for size in sizes if size >= 100 * 100 * 4 * native.vector_lanes()]) == 1  # The restart clears it.


@pytest.mark.slow
@breaks_ties_alike
def test_an_env_may_observe_tens_of_thousands_of_numbers():
    compiled, eager = compiled_and_eager(lambda: Foraging(size=32, agents=8, sight=15), max_steps=3)
    assert_steps_alike(compiled, eager, 5, 0)
    assert compiled.reset()["agents"].obs[0].numel() == 8 * (31 * 31 * 3 + 4)


def test_a_hook_that_is_wider_still_stays_eager_and_says_why(monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")
    env = covey.make(Foraging(agents=8, sight=30), 2)
    env.reset()
    assert "more than 65,536 numbers" in env.compiled_parts()["observe"]


def test_an_index_beyond_the_grid_raises_torchs_error_and_changes_nothing():
    env = covey.make(Foraging(), 5, compile=True)
    env.reset()
    env.step(env.sample_actions())
    env.world.memory["sites"][3, 1, 1] = 16
    before = env.world.memory["at"].clone()
    with pytest.raises(IndexError, match="index 16 is out of bounds for dimension 2 with size 16"):
        env.step(env.sample_actions())
    assert env.world.memory["at"].equal(before)
