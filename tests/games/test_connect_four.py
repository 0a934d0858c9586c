"""Connect four beside PettingZoo's, and on games worked by hand."""

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.scenarios import connect_four
from tests.support.parity_connect_four import REFERENCE, compare

DRAW = "010101101010232323323232454545545454666666"
LINES = torch.tensor(
    [
        [7 * (row + k * down) + column + k * right for k in range(4)]
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
        for row in range(6 - 3 * down)
        for column in range(7)
        if 0 <= column + 3 * right < 7
    ]
)


def at_random(step):
    mask = step["agents"].mask
    return (torch.rand(mask.shape) + mask).argmax(-1)


def win_or_block(step):
    frame = step["agents"]
    empty = frame.obs.sum(-1) == 0
    landing = empty & ~torch.cat([empty[:, :, 1:], torch.zeros_like(empty[:, :, :1])], 2)
    dropped = (landing[:, :, None] & torch.eye(7, dtype=torch.bool)[:, None]).flatten(3)  # [env, agent, column, cell]
    wins, loses = (
        (own.flatten(2)[:, :, None].bool() | dropped)[..., LINES].all(-1).any(-1) for own in frame.obs.unbind(-1)
    )
    return (8 * frame.mask + 4 * wins + 2 * loses + torch.rand(wins.shape)).argmax(-1)


def play(columns):
    env = covey.make("connect_four", 1)
    env.reset()
    return [env.step(torch.full((1, 2), int(column))) for column in columns]


@pytest.mark.parametrize("player", [at_random, win_or_block])
def test_each_step_is_pettingzoos(player):
    endings = set()

    def act(step):
        endings.update(step["agents"].reward[step.done, 0].tolist())
        return player(step)

    assert compare("connect_four", act, 24, 130) == 3120
    assert endings >= ({-1, 0, 1} if player is win_or_block else {-1, 1})


def test_a_changed_rule_is_noticed(monkeypatch):
    monkeypatch.setattr(connect_four, "RUN", 3)
    with pytest.raises(AssertionError, match="differs"):
        compare("connect_four", at_random, 24, 42)


def test_each_line_of_four_wins_and_no_three_of_it_do():
    """The last piece of a line is dropped onto the other player's."""
    assert len(LINES) == 69
    env = covey.make("connect_four", 69)
    for kept, reward in ((slice(1, 4), 1), (slice(1, 3), 0)):
        env.reset()
        own = torch.zeros(69, 42, dtype=torch.bool).scatter_(1, LINES[:, kept], True)
        below = (torch.arange(42) > LINES[:, :1]) & (torch.arange(42) % 7 == LINES[:, :1] % 7)
        env.world.memory["pieces"] = torch.stack([own, below & ~own], 1).view(69, 2, 6, 7)
        env.observe()
        step = env.step((LINES[:, :1] % 7).expand(-1, 2))
        assert step["agents"].reward.tolist() == [[reward, -reward]] * 69


def test_a_full_board_is_a_draw_and_no_time_limit():
    *before, last = play(DRAW)
    assert not any(step.done for step in before)
    assert last["agents"].terminated.all()
    assert not last["agents"].truncated.any()
    assert not last["agents"].reward.any()


def test_a_full_column_is_refused():
    with pytest.raises(ValueError, match="legal"):
        play("3333333")


@settings(max_examples=15)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=6))
def test_pieces_pile_up_and_each_player_sees_its_own_first(columns):
    board = torch.zeros(6, 7, 2, dtype=torch.int8)
    for turn, column in enumerate(columns):
        board[5 - columns[:turn].count(column), column, turn % 2] = 1
    frame = play(columns)[-1]["agents"]
    assert torch.equal(frame.obs[0], torch.stack([board, board.flip(-1)]))
    assert frame.acting[0].tolist() == [len(columns) % 2 == seat for seat in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize(("home", "away"), [("connect_four", REFERENCE), (REFERENCE, "connect_four")])
def test_a_policy_from_self_play_moves_between_the_two(home, away):
    policy = covey.train(home, self_play="pool", steps=500, num_envs=8, eval_episodes=2, compile=False, verbose=False)
    here, there = (covey.evaluate(policy, env, opponent=policy, deterministic=True, episodes=2) for env in (home, away))
    assert here.length_mean == there.length_mean >= 7


@pytest.mark.parametrize(
    "space", [Box(0, 1, (6, 7, 2)), Box(0, 1, (7, 6, 2), "int8"), Dict(board=Box(0, 1, (6, 7, 2), "int8")), (6, 7, 2)]
)
def test_a_declared_space_must_fit_what_is_observed(space):
    class Misdeclared(covey.Scenario):
        def build(self, world):
            world.add_agents("agents", 2, action_space=Discrete(7), observation_space=space)

        def observe(self, world):
            return torch.zeros(world.num_envs, 2, 6, 7, 2, dtype=torch.int8)

        def reset(self, world): ...
        def advance(self, world, actions): ...
        def reward(self, world): ...

    with pytest.raises(ValueError, match="observation_space"):
        covey.make(Misdeclared, 1)
