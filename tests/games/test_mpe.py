"""The `mpe/` tasks against mpe2 itself."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import covey
from covey.scenarios.mpe import TASKS
from covey.scenarios.mpe.formations import assigned_costs
from covey.scenarios.mpe.task import goal_positions, length, offsets, positions, velocities
from tests.support.parity_mpe import MODULES, compare, memory_of, reference

DIRECTIONS = torch.tensor([[0.0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
COMPETITIVE = {
    "simple_adversary": [["adversary"], ["agent"]],
    "simple_crypto": [["eve"], ["bob", "alice"]],
    "simple_push": [["adversary"], ["agent"]],
    "simple_tag": [["adversary"], ["agent"]],
    "simple_world_comm": [["leadadversary", "adversary"], ["agent"]],
}
SIGHT = ["simple_spread", "simple_adversary", "simple_push", "simple_tag", "simple_world_comm", "collect_treasure"]


def nearest(pos, points):
    return points.take_along_dim(length(offsets(pos, points)).argmin(2)[..., None], 1)


def destinations(scenario, world, group):
    """m, ``[env, agent or 1, 2]``: where a competent player of that group goes."""
    pos = world[group].pos
    if hasattr(scenario, "places"):
        return scenario.places(world)
    if hasattr(scenario, "hunters"):
        food = "food" if "food" in world.teams else "adversary"
        return nearest(pos, world[food if group == "agent" else "agent"].pos)
    if group == "collector":
        held = world.memory["held"][..., None]
        deposits = world["deposit"].pos.take_along_dim(held.clamp_min(0), 1)
        return deposits.where(held >= 0, nearest(pos, world["treasures"].pos))
    if group == "deposit":
        return nearest(pos, world["collector"].pos)
    return goal_positions(world).flip(1) if "goal" in world.memory else world["landmarks"].pos


def play(step):
    """At random in the even envs, and towards `destinations` in the odd ones."""
    env, actions = step.source(), {}
    for name, kind in env.scenario.agents().items():
        space, shape = env.groups[name].action_space, (env.num_envs, kind.number)
        if env.continuous_actions:
            actions[name] = torch.rand(*shape, *space.shape) * (torch.rand(*shape, 1) < 0.9)
            continue
        actions[name] = torch.randint(space.n, shape)
        if kind.thrust:
            error = destinations(env.scenario, env.world, name) - env.world[name].pos - 0.35 * env.world[name].vel
            moves = (error @ DIRECTIONS.T - 0.04 * DIRECTIONS.abs().sum(1)).argmax(-1)
            actions[name][1::2] += (moves - actions[name] % 5)[1::2]
    return actions


def test_it_has_every_task_of_mpe2():
    assert set(TASKS) == set(MODULES)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("task", sorted(TASKS, key=lambda task: task != "simple_spread"))
def test_the_compiled_step_is_mpe2s(task):
    envs = 20 if task in ("collect_treasure", "simple_world_comm") else 40
    assert compare(task, play, envs, 52) == envs * 52


@pytest.mark.parametrize("task", TASKS)
def test_continuous_actions_are_mpe2s(task):
    assert compare(task, play, 3, 8, compile=False, continuous_actions=True) == 24


@pytest.mark.parametrize("task", SIGHT)
@pytest.mark.parametrize("knn_mode", ["compact", "masked"])
@pytest.mark.parametrize(
    "limits",
    [
        {"radius": 0.9},
        {"num_agent_neighbors": 2},
        {"num_agent_neighbors": 9, "num_landmark_neighbors": 1, "radius": 1.2},
    ],
    ids=["radius", "agents", "all"],
)
def test_limited_sight_is_mpe2s(task, knn_mode, limits):
    assert compare(task, play, 4, 3, compile=False, knn_mode=knn_mode, max_steps=2, **limits) == 12


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("simple_spread", {"N": 1, "num_agent_neighbors": 2}),
        ("simple_spread", {"N": 5, "local_ratio": 0.2, "curriculum": True, "curriculum_stage": 1}),
        ("simple_spread", {"N": 5, "curriculum": True}),
        ("simple_reference", {"local_ratio": 0.9}),
        ("simple_adversary", {"N": 4}),
        ("simple_line", {"N": 1}),
        ("simple_formation", {"N": 7}),
        ("simple_tag", {"num_good": 3, "num_adversaries": 2, "num_obstacles": 0, "curriculum": True}),
        ("simple_tag", {"num_obstacles": 0, "num_landmark_neighbors": 2, "curriculum": True, "curriculum_stage": 1}),
        ("simple_world_comm", {"num_good": 1, "num_adversaries": 1, "num_obstacles": 0, "num_forests": 0}),
        ("collect_treasure", {"num_collectors": 3, "num_deposits": 3, "num_treasures": 1}),
    ],
)
def test_other_options_are_mpe2s(task, options):
    assert compare(task, play, 2, 20, compile=False, **options) == 40


@pytest.mark.parametrize("task", ["simple_spread", "simple_formation", "simple_line", "simple_tag"])
def test_success_ends_an_episode_as_in_mpe2(task):
    assert compare(task, play, 6, 25, compile=False, terminate_on_success=True) == 150
    with pytest.MonkeyPatch.context() as patch:  # Some episodes did end early, so a peer that plays on is noticed.
        patch.setattr(type(reference(task).unwrapped.scenario), "is_terminal", lambda *_: False)
        with pytest.raises(AssertionError, match="terminated"):
            compare(task, play, 6, 25, compile=False, terminate_on_success=True)


def grow(entities):
    for each in entities:
        each.size *= 1.1


@pytest.mark.parametrize(
    ("task", "alter"),
    [
        ("simple", lambda world: setattr(world, "damping", 0.251)),
        ("simple_spread", lambda world: setattr(world, "contact_force", 101)),
        ("simple_tag", lambda world: setattr(world.agents[0], "max_speed", 1.3)),
        ("simple_world_comm", lambda world: grow(world.forests)),
        ("simple_world_comm", lambda world: grow(world.food)),
        ("collect_treasure", lambda world: grow(world.landmarks)),
        ("collect_treasure", lambda world: setattr(world.agents[-1], "size", 0.03)),
    ],
)
def test_one_changed_rule_is_noticed(task, alter):
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        compare(task, play, 8, 50, compile=False, alter=alter)


@pytest.mark.parametrize("task", TASKS)
def test_episodes_start_as_in_mpe2(task):
    env, peer, theirs = covey.make(f"mpe/{task}", 4000), reference(task).unwrapped, []
    env.reset()
    pos = positions(env.world, env.world.teams)
    for seed in range(600):
        peer.scenario.reset_world(peer.world, np.random.default_rng(seed))
        drawn = {name: value for name, value in memory_of(task, peer.world).items() if name != "held"}
        theirs.append(np.hstack([*(each.state.p_pos for each in peer.world.entities[: pos.shape[1]]), *drawn.values()]))
    ours = torch.cat([pos.flatten(1), *(env.world.memory[name] for name in drawn)], 1).numpy()

    def features(rows):  # The differences would show two draws that are alike.
        return np.hstack([rows, np.diff(rows), np.abs(rows[:, 2:] - rows[:, :-2])])

    assert stats.ks_2samp(features(ours), features(np.array(theirs)), method="asymp").pvalue.min() > 1e-4
    assert stats.ks_2samp(features(0.7 * ours), features(np.array(theirs)), method="asymp").pvalue.min() < 1e-4
    assert not velocities(env.world, env.world.teams).any()


def test_a_treasure_comes_back_anywhere_in_any_color():
    env = covey.make("mpe/collect_treasure", 2000, num_deposits=3)
    env.reset()
    before, env.world.memory["taken"] = env.world["treasures"].pos.clone(), True
    env.step(env.sample_actions())
    pos = env.world["treasures"].pos
    assert (pos != before).all()
    assert stats.kstest(pos.flatten(), "uniform", (-0.95, 1.9)).pvalue > 1e-3
    assert stats.chisquare(env.world.memory["color"].flatten().bincount(minlength=3)).pvalue > 1e-3


@pytest.mark.parametrize("task", TASKS)
def test_groups_are_those_of_the_adapter_and_a_task_has_a_team_return_or_sides(task):
    env, adapted = covey.make(f"mpe/{task}"), covey.make(MODULES[task].parallel_env)
    assert [(name, each.size, each.observation_space, each.action_space) for name, each in env.groups.items()] == [
        (name, each.size, each.observation_space, each.action_space) for name, each in adapted.groups.items()
    ]
    env.reset()
    assert ("team_return" in env.step(env.sample_actions()).info) == (task not in COMPETITIVE)
    assert [list(side) for side in env.sides] == COMPETITIVE.get(task, [list(env.groups)])


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(0, 2**31))
def test_the_assignment_is_the_best(count, seed):
    costs = torch.rand(3, count, count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    expected = torch.stack([each[optimize.linear_sum_assignment(each)] for each in costs])
    assert torch.equal(assigned_costs(costs), expected)


def test_agents_at_one_point_do_not_push_each_other():
    env = covey.make("mpe/simple_spread")
    env.reset()
    env.world["agents"].pos = 0.0
    assert not env.step(torch.zeros(1, 3, dtype=torch.long))["agents"].obs[..., :4].any()


@pytest.mark.parametrize(
    ("task", "option", "value"),
    [
        ("simple_line", "N", 13),
        ("simple_spread", "local_ratio", 1.5),
        ("simple_tag", "knn_mode", "near"),
        ("simple", "N", 2),
    ],
)
def test_a_bad_option_is_refused(task, option, value):
    with pytest.raises(ValueError, match=option):
        covey.make(f"mpe/{task}", **{option: value})
