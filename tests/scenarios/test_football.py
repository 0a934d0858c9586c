import math

import pytest
import torch

import covey
from covey.scenarios.football import Football
from tests.support.stepping import assert_steps_alike, compiled_and_eager, eager_stages

MIRROR = torch.tensor([-1.0, 1.0])
BLUE = [(-1.0, -0.6), (-0.7, -0.6), (-0.4, -0.6)]  # m: out of the ball's way
RED = [(0.4, -0.6), (0.7, -0.6), (1.0, -0.6)]


def match(num_envs=1, **options):
    """Two groups, so that a test controls both teams."""
    env = covey.make(Football, num_envs, ai_red_agents=False, **options)
    env.reset()
    return env


def with_ball(pos, vel=(0, 0), **options):
    env = match(**options)
    env.world["blue"].pos, env.world["red"].pos = BLUE, RED
    env.world["ball"].pos, env.world["ball"].vel = pos, vel
    env.observe()
    return env


def idle(env):
    return {name: torch.zeros(env.num_envs, group.size, 2) for name, group in env.groups.items()}


@pytest.mark.parametrize(("winner", "loser", "x"), [("blue", "red", 1), ("red", "blue", -1)])
def test_a_goal_ends_the_episode_once_the_whole_ball_is_over_the_line(winner, loser, x):
    env = with_ball((1.47 * x, 0.2), (0.5 * x, 0))
    step = env.step(idle(env))  # The ball's centre is at 1.5175 m, and its radius is 0.04 m.
    assert not step.done.any()
    assert not any(frame.reward_terms["goal"].any() for frame in step.values())
    step = env.step(idle(env))
    assert step[winner].terminated.all()
    assert step[loser].terminated.all()
    assert step[winner].reward_terms["goal"].tolist() == [[10] * 3]
    assert step[loser].reward_terms["goal"].tolist() == [[-10] * 3]
    outcome = [step.info[key].item() for key in ("success", "scored", "conceded")]
    assert outcome == [winner == "blue", winner == "blue", winner == "red"]


def test_a_shot_wide_of_the_post_bounces_back():
    env = with_ball((1.3, 0.45), (0.8, 0))
    assert not any(env.step(idle(env)).done.item() for _ in range(10))
    assert env.world["ball"].vel[0, 0, 0] < -0.2


def test_one_team_gains_the_progress_that_the_other_loses_and_a_player_earns_its_own_run():
    env = with_ball((-0.7, 0), (0.4, 0), pos_shaping_factor_ball_goal=2, pos_shaping_factor_agent_ball=3)
    env.world["blue"].vel[0, 1, 1] = 0.4  # straight at the ball
    step = env.step(idle(env))
    rolled, ran = 0.1 * 0.4 * 0.95, 0.1 * 0.4 * 0.75  # m, after each one's drag
    for team, progress, approach in (("blue", rolled, [0, 3 * ran, 0]), ("red", -rolled, [0, 0, 0])):
        terms = step[team].reward_terms
        assert terms["progress"][0].tolist() == pytest.approx([2 * progress] * 3, abs=1e-5)
        assert terms["approach"][0].tolist() == pytest.approx(approach, abs=1e-5)


def test_red_observes_the_pitch_as_if_it_attacked_to_the_right():
    env = match(n_blue_agents=1, n_red_agents=2)
    world = env.world
    world["red"].pos, world["blue"].pos, world["ball"].pos = [(0.5, 0.1), (1, 0.3)], (-1, 0), (0.1, 0.4)
    world["red"].vel, world["blue"].vel, world["ball"].vel = (-0.1, 0.2), (0.3, 0.1), (0.2, -0.4)
    own, ball = [-0.5, 0.1, 0.1, 0.2], [0.4, 0.3, 0.12, 0.09, -0.2, -0.4]
    teammate, opponent = [-0.5, 0.2], [1.5, -0.1, -0.3, 0.1]
    assert env.observe()["red"].obs[0, 0].tolist() == pytest.approx(own + ball + teammate + opponent, abs=1e-6)


@pytest.mark.parametrize("continuous", [True, False])
def test_a_mirrored_match_with_the_teams_exchanged_is_the_same_match(continuous):
    env, flipped = (match(64, continuous_actions=continuous) for _ in range(2))
    env.world.scatter("blue", "red", "ball", within=((1.0, 1.4), (0.3, 0.7)), gap=0.08)  # a scrum, by two boards
    env.observe()
    pairs = ("blue", "red"), ("red", "blue")
    for _ in range(10):
        for ours, theirs in (*pairs, ("ball", "ball")):
            flipped.world[theirs].pos, flipped.world[theirs].vel = (
                env.world[ours].pos * MIRROR,
                env.world[ours].vel * MIRROR,
            )
        seen, mirrored = env.observe(), flipped.observe()
        for ours, theirs in pairs:
            assert torch.equal(seen[ours].obs, mirrored[theirs].obs)
            assert torch.equal(
                env.scenario.heuristic(env.world)[ours], flipped.scenario.heuristic(flipped.world)[theirs]
            )
        actions = env.sample_actions()
        step, flipped_step = env.step(actions), flipped.step({theirs: actions[ours] for ours, theirs in pairs})
        assert torch.equal(step.done, flipped_step.done)
        for ours, theirs in pairs:  # Contact forces are summed in another order, and so round differently.
            torch.testing.assert_close(step[ours].reward, flipped_step[theirs].reward, atol=1e-4, rtol=0)
            torch.testing.assert_close(
                step[ours].obs[~step.done], flipped_step[theirs].obs[~step.done], atol=1e-4, rtol=0
            )


def test_the_scripted_team_plays_the_heuristic():
    scripted, played = covey.make(Football, 8), match(8)
    scripted.reset()
    for _ in range(30):
        actions = played.scenario.heuristic(played.world)
        ours, theirs = scripted.step({"blue": actions["blue"]}), played.step(actions)
        torch.testing.assert_close(ours["blue"].obs, theirs["blue"].obs)
    assert (list(scripted.groups), scripted.sides) == (["blue"], None)
    assert played.sides == (("blue",), ("red",))


@pytest.mark.parametrize("n_red_agents", [1, 3])
def test_the_script_beats_idle_players(n_red_agents):
    env = covey.make(Football, 40, n_red_agents=n_red_agents, max_steps=200)
    result = covey.evaluate(lambda step: idle(env), env, episodes=40)
    assert result.info["conceded"] >= 0.9
    assert result.info["scored"] == result.success_rate == 0


@pytest.mark.parametrize("corner", [(1.45, 0.7), (-1.45, 0.7)])
def test_the_script_gets_the_ball_out_of_a_corner(corner):
    env, farthest = with_ball(corner), 0.0
    for _ in range(120):
        if env.step(idle(env) | {"red": env.scenario.heuristic(env.world)["red"]}).done:
            break
        farthest = max(farthest, math.dist(env.world["ball"].pos[0, 0].tolist(), corner))
    assert farthest > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"ai_red_agents": False, "continuous_actions": False, "n_blue_agents": 1}])
def test_compiled_equals_eager_through_kicks_and_goals(options):
    compiled, eager = compiled_and_eager(Scramble, 64, max_steps=12, **options)
    assert_steps_alike(compiled, eager, 20, 1e-4)
    assert eager_stages(compiled) == set()
    assert any(eager.step(eager.sample_actions())["blue"].terminated.any() for _ in range(12))


class Scramble(Football):
    """It starts in a goalmouth, since a match takes many steps to get there."""

    def reset(self, world):
        world.scatter("blue", "red", "ball", within=((-1.45, -1.0), (0, 0.5)), gap=0.1)
        world["ball"].vel = world.normal(1, 2, std=0.4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n_blue_agents": 0}, "n_blue_agents must be at least 1, got 0"),
        ({"n_red_agents": 12}, "n_red_agents must be at most 11, got 12"),
        ({"ai_red_agents": "script"}, "ai_red_agents must be true or false"),
        ({"ai_red_agent": False}, "Did you mean 'ai_red_agents'"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        covey.make(Football, **given)
