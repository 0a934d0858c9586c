"""SMAX's rules, with answers worked by hand. tests/jax/test_smax.py compares them with JaxMARL's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.scenarios.smax import FAMILY
from covey.scenarios.smax.units import MARINE, STALKER, STOP, ZEALOT, pushed_apart

NORTH, EAST, SOUTH, WEST = range(4)
STILL = (0.0,) * 6


def battle(allies, enemies, health=None, **options):
    """One env whose units stand at those places."""
    options |= {"num_allies": len(allies), "num_enemies": len(enemies)}
    env = covey.make("smax/3m", 1, auto_reset=False, **options)
    env.reset()
    memory = env.world.memory
    memory["pos"], memory["goals"] = [*allies, *enemies], 32 - torch.tensor(enemies)
    memory["health"] = memory["health"] if health is None else health
    env.observe()
    return env


def play(env, *actions):
    return env.step(torch.tensor([actions]))


def kept(env, name):
    return env.world.memory[name][0].flatten().tolist()


@pytest.mark.parametrize(
    ("task", "agents", "obs", "actions", "state"),
    [("2s3z", 5, 127, 10, 120), ("27m_vs_30m", 27, 738, 35, 684), ("smacv2_10_units", 10, 257, 15, 240)],
)
def test_sizes(task, agents, obs, actions, state):
    step = covey.make(f"smax/{task}", 2).reset()
    assert step["agents"].obs.shape == (2, agents, obs)
    assert step["agents"].mask.shape == (2, agents, actions)
    assert step.state.shape == (2, state)


def test_a_unit_moves_for_half_a_second_and_an_enemy_crosses_the_map():
    env = battle([(4, 4), (4, 8)], [(28, 20)], unit_types=(MARINE, STALKER, MARINE))
    play(env, NORTH, EAST)
    assert kept(env, "pos") == pytest.approx([4, 4 + 3.15 / 2, 4 + 4.13 / 2, 8, 28 - 3.15 / 2, 20], abs=1e-4)


def test_observation_mask_and_state():
    env = battle([(10, 10), (10, 20)], [(13, 10), (10, 17)], [45, 9, 75, 45], unit_types=(0, 0, ZEALOT, 0))
    step = env.observe()
    marine, zealot = [1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0]
    seen = [*[0] * 13, 0.5, 3 / 9, 0, 0, 0, 0, 0, *zealot, 1, 0, 7 / 9, 0, 0, 0, 0, *marine]
    assert step["agents"].obs[0, 0].tolist() == pytest.approx([*seen, 1, 10 / 32, 10 / 32, 0, *marine])
    assert step["agents"].mask[0].tolist() == [[1, 1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 0, 1]]
    assert step.state[0, 20:30].tolist() == [0.5, 13, 10, 0, *zealot]
    assert step.state[0, 40:].tolist() == [0, 0, 1, 1, 0, 0, 3, 0]


@pytest.mark.parametrize(("see", "expected"), [(True, 5 / 5), (False, 0)])
def test_the_enemys_attack_is_seen_only_if_asked(see, expected):
    env = battle([(10, 10)], [(13, 10)], see_enemy_actions=see)
    assert play(env, STOP)["agents"].obs[0, 0, 5] == expected


def test_a_shot_pays_its_share_of_the_enemys_health_and_needs_a_reload():
    env = battle([(10, 10)], [(15.5, 10), (28, 28)], unit_types=(STALKER, 0, 0), unit_type_velocities=STILL)
    rewards = [play(env, 5)["agents"].reward.item() for _ in range(3)]
    assert rewards == pytest.approx([13 / 45 / 2, 0, 0])
    assert kept(env, "health") == [160, 32, 45]
    assert 1.87 - 24 / 16 <= kept(env, "cooldown")[0] <= 1.87 - 21 / 16  # 23 substeps on, less one or plus two


def test_the_dead_can_only_stop_and_share_the_win_which_counts_once():
    env = battle([(10, 10), (12, 12)], [(13, 10)], [45, 0, 9])
    frame = env.observe()["agents"]
    assert frame.alive.all()
    assert not frame.obs[0, 1].any()
    assert not frame.obs[0, 0, :13].any()
    assert frame.mask[0, 1].tolist() == [0, 0, 0, 0, 1, 0]
    step = play(env, 5, STOP)
    assert step["agents"].reward[0].tolist() == pytest.approx([1.2, 1.2])
    assert step.info["team_return"].item() == pytest.approx(1.2)
    assert step.info["success"].item()
    assert step["agents"].terminated.all()


@pytest.mark.parametrize(
    ("health", "self_play", "reward"), [([9, 9], False, 0.2), ([9, 9], True, 0), ([9, 45], True, -1)]
)
def test_a_draw_or_a_defeat_is_no_success(health, self_play, reward):
    step = play(battle([(10, 10)], [(13, 10)], health, use_self_play_reward=self_play), 5)
    assert step["agents"].reward.item() == pytest.approx(reward)
    assert step["agents"].terminated.item()
    assert not step.info["success"].item()


@pytest.mark.parametrize(("deadly", "health"), [(True, 0), (False, 45)])
def test_walls(deadly, health):
    env = battle([(1, 5)], [(28, 28)], walls_cause_death=deadly)
    play(env, WEST)
    assert kept(env, "pos")[:2] == [0, 5]
    assert kept(env, "health")[0] == health


def test_an_enemy_shoots_the_nearest_and_then_keeps_to_it():
    env = battle([(10, 10), (16, 10)], [(14, 10)], unit_type_weapon_cooldowns=(0.5,) * 6)
    play(env, STOP, STOP)
    assert kept(env, "health") == [45, 36, 45]
    env.world.memory["pos"][0, 0, 0] = 13
    env.world.memory["cooldown"] = 0
    play(env, STOP, STOP)
    assert kept(env, "health") == [45, 27, 45]


def test_an_enemy_chases_what_it_sees():
    env = battle([(20, 27)], [(21, 20)])
    play(env, STOP)
    assert kept(env, "pos")[2:] == pytest.approx([21, 20 + 3.15 / 2], abs=1e-4)


def test_an_episode_is_truncated_after_101_steps():
    env = battle([(4, 4)], [(28, 28)], unit_type_velocities=STILL, world_steps_per_env_step=1)
    assert [play(env, STOP)["agents"].truncated.item() for _ in range(101)] == [False] * 100 + [True]


def test_the_living_share_an_overlap_and_the_dead_take_no_room():
    pos = torch.tensor([[[0.0, 0.0], [0.6, 0.0], [0.3, 0.1]]])
    found = pushed_apart(pos, torch.full((1, 3), 0.5), torch.tensor([[True, True, False]]))
    assert found.flatten().tolist() == pytest.approx([-0.2, 0, 0.8, 0, 0.3, 0.1], abs=1e-5)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(2, 9), st.integers(0, 1000))
def test_pushes_are_those_of_each_pair_alone_added_up(units, seed):
    draws = torch.rand(units, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    pos, radius, alive = 2 * draws[:, :2], draws[:, 2], draws[:, 3] > 0.2
    expected = pos.clone()
    for i in alive.nonzero()[:, 0]:
        for j in alive.nonzero()[:, 0]:
            if i != j and (distance := (pos[i] - pos[j]).norm()) < radius[i] + radius[j]:
                expected[i] += (pos[i] - pos[j]) / distance * (radius[i] + radius[j] - distance) / 2
    torch.testing.assert_close(pushed_apart(pos[None], radius[None], alive[None])[0], expected, atol=1e-3, rtol=0)


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 1000))
def test_the_team_return_is_the_enemys_lost_health_plus_the_win(allies, enemies, seed):
    options = {"num_allies": allies, "num_enemies": enemies, "map_width": 12, "map_height": 12, "seed": seed}
    env = covey.make("smax/smacv2_5_units", 16, auto_reset=False, max_steps=15, **options)
    step, total, won = env.reset(), 0, torch.zeros(16, dtype=torch.bool)
    full = env.world.memory["health"].clone()
    while not step.done.all():
        before, step = step.done, env.step(env.sample_actions())
        total += step["agents"].reward[:, 0]
        won |= step.info["success"] & ~before
        torch.testing.assert_close(step.info["team_return"][~before], total[~before])
    torch.testing.assert_close(total, (1 - env.world.memory["health"] / full)[:, allies:].mean(1) + won)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("2s3z", {"num_allies": 4}, "one for each of the 9"),
        ("3m", {"unit_types": (0, 0, 0, 0, 0, 6)}, "unit_types"),
        ("smacv2_5_units", {"unit_types": (0,) * 10}, "must be None"),
        ("3m", {"attack_mode": "weakest"}, "attack_mode"),
        ("3m", {"unit_type_health": (1.0, 2.0)}, "unit_type_health"),
        ("3m", {"unit_type_health": (0.0,) * 6}, "unit_type_health"),
        ("3m", {"num_enemies": 41}, "num_enemies"),
    ],
)
def test_bad_options_are_refused(task, options, message):
    with pytest.raises(ValueError, match=message):
        covey.make(f"smax/{task}", **options)


def test_there_is_no_other_map():
    assert FAMILY.find("4m") is None
