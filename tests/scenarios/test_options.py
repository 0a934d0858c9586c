import functools

import pytest
import torch

import covey
from covey.scenarios import BUILT_IN
from covey.util import nested, options

# What an option needs beside it, and its changed value where the obvious one will not do.
NEEDS = {
    "stop_at_bounds": {"enforce_bounds": True},
    "agents_with_same_goal": {"collisions": False},
    "split_goals": {"collisions": False, "agents_with_same_goal": 2},
    "final_reward": {"agent_radius": 0.04},
    "shield": {"continuous_actions": False},
    "spawn_same_pos": {"collisions": False},
    "joint_angle_obs_noise": {"observe_joint_angle": True},
    "mass_position": {"asym_package": True},
    "n_lidar_rays_agents": {"use_agent_lidar": True},
    "agents_share_rew": {"num_good_agents": 2},
    "a_range": {"linear_friction": 0.5},
}
CHANGED = {
    "min_agents": 2,
    "n_food": 2,
    "desired_vel": 0.1,
    "grid_spacing": 0.1,
    "mass_position": 0,
    "joint_length": 0.4,
}
CHANGED |= {"starts": ((0, 3), (0, 5)), "goals": ((0, 3), (0, 5)), "lidar_rate": 2, "lidar_offset": 0.03}
CHANGED |= {"max_acceleration": 0.3}
SMALL = {"fleet": {"n_floors": 2, "n_agents": 3, "n_lidar_rays": 36}}
CHANGED |= {"f_range": 1, "cover_angle_tolerance": 2, "comms_range": 2, "min_input_norm": 0.4}


def trace(name, **given):
    """Everything that can be seen of a short run, in which bodies keep being thrown together."""
    env, generator = covey.make(name, 64, **SMALL.get(name, {}) | given), torch.Generator().manual_seed(0)
    env.reset()
    world, seen = env.world, [torch.as_tensor(env.render(size=48))]
    for t in range(16):
        if t % 4 == 3:
            positions = torch.cat([world[team].pos for team in world.teams], 1)
            for me in (world[group] for group in env.groups):
                chosen = torch.randint(positions.shape[1], (64, len(me), 1), generator=generator)
                me.pos = positions.take_along_dim(chosen, 1) + 0.05 * torch.randn(me.pos.shape, generator=generator)
                if "goals" in world.teams and len(world["goals"]) == len(me):
                    me.pos[:8], me.vel[:8] = world["goals"].pos[:8], 0
                me.vel[8:16] = -3 * torch.eye(2)[1]
            for rods in {"rod", "rods"} & set(world.teams):  # Only shift them, or the rods would fling them away.
                shift = world["agents"].pos[:, :1] - positions[:, :1]
                world["agents"].pos = positions[:, :2]
                for team in {"agents", rods, "weight", "ball"} & set(world.teams):
                    world[team].pos += shift
            env.observe()
        step = env.step(env.sample_actions())
        seen += nested.tensors([(frame.obs, frame.reward) for frame in step.values()])
    return torch.cat([part.flatten().float() for part in seen])


@functools.cache
def usual_trace(name, **given):
    return trace(name, **given)


def other_than(value):
    return not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else value * 1.5 or 0.1


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("name", [name for name, kind in BUILT_IN.items() if options.fields(kind)])
def test_every_option_has_an_effect(name):
    known = options.fields(BUILT_IN[name])
    assert torch.equal(trace(name), usual_trace(name))
    idle = []
    for option, field in known.items():
        if option in ("map", "cell", "scen"):  # They need a file, which test_maze.py and test_fleet.py give them.
            continue
        needs = {key: value for key, value in NEEDS.get(option, {}).items() if key in (*known, "continuous_actions")}
        changed = CHANGED[option] if option in CHANGED else other_than(field.default)
        changed = 3 if (name, option) == ("multi_give_way", "n_agents") else changed
        idle += [option] * torch.equal(usual_trace(name, **needs), trace(name, **needs, **{option: changed}))
    assert idle == []


@pytest.mark.slow_after(11)
@pytest.mark.parametrize("actions", [{}, {"continuous_actions": False}], ids=["usual", "discrete"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_scenario_passes_the_checker(name, actions):
    assert covey.check(name, episodes=2, env_args=actions | SMALL.get(name, {}) | {"max_steps": 15}) == []


@pytest.mark.slow_after(11)
@pytest.mark.parametrize("name", BUILT_IN)
def test_no_episode_starts_finished(name):
    env = covey.make(name, 20_000, **SMALL.get(name, {}))
    env.reset()
    for hook in (env.scenario.terminated, env.scenario.success):
        assert hook(env.world) is None or not hook(env.world).any()


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", [name for name, kind in BUILT_IN.items() if "heuristic" in vars(kind)])
def test_a_heuristic_beats_chance(name):
    chance, clever = (
        covey.evaluate(policy, name, episodes=50, env_args=SMALL.get(name)) for policy in ("random", "heuristic")
    )
    assert clever.return_mean > chance.return_mean + 3 * max(chance.return_std, clever.return_std) / 50**0.5


@pytest.mark.slow_after(24)
@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("navigaton", {}, "unknown scenario 'navigaton'. Did you mean 'navigation'"),
        ("navigation", {"num_envs": 0}, "num_envs must be at least 1, got 0"),
        ("navigation", {"num_envs": 10**9}, "num_envs=1,000,000,000 would need about .* GiB"),
        ("navigation", {"n_agents": 0}, "n_agents must be at least 1, got 0"),
        ("navigation", {"n_agents": 2.5}, "n_agents must be a whole number, got 2.5"),
        ("navigation", {"n_agent": 3}, "unknown Navigation option 'n_agent'. Did you mean 'n_agents'"),
        ("navigation", {"max_step": 3}, "Did you mean 'max_steps'"),
        ("navigation", {"max_steps": 0}, "max_steps must be at least 1"),
        ("navigation", {"seed": -1}, "seed must be at least 0"),
        ("navigation", {"illegal": "ignore"}, "illegal must be 'raise' or 'pass'"),
        ("navigation", {"device": "mps:1"}, "not available"),
        ("navigation", {"device": "gpu"}, "device must be"),
        ("navigation", {"device": "cuda:99"}, "not available"),
        ("navigation", {"shield": True}, "pass continuous_actions=False"),
        ("navigation", {"min_agents": 5}, "min_agents must be at most n_agents=4"),
        ("navigation", {"agents_with_same_goal": 2}, "needs collisions=False"),
        ("navigation", {"split_goals": True}, "half of n_agents"),
        ("navigation", {"stop_at_bounds": True}, "needs enforce_bounds"),
        ("multi_give_way", {"n_agents": 5}, "n_agents must be at most 4"),
        ("discovery", {"n_agents": 1}, "agents_per_target must be at most n_agents=1"),
        ("sampling", {"grid_spacing": 0.07}, "multiples of grid_spacing"),
        ("simple_adversary", {"n_adversaries": 3}, "less than n_agents=3"),
        ("joint_passage", {"joint_angle_obs_noise": 1}, "needs observe_joint_angle"),
        ("balance", {"package_mass": -5}, "package_mass must be above 0, got -5"),
        ("simple_spread", {"n_agents": 10**6}, "GiB of memory"),
    ],
)
def test_bad_options_are_refused(name, given, message):
    with pytest.raises(ValueError, match=message):
        covey.make(name, **given)
