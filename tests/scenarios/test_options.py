import pytest
import torch

import covey
from covey.core import nested, options
from covey.scenarios import BUILT_IN

# What an option needs beside it, and its changed value where the obvious one will not do.
NEEDS = {
    ("navigation", "stop_at_bounds"): {"enforce_bounds": True},
    ("navigation", "agents_with_same_goal"): {"collisions": False},
    ("navigation", "split_goals"): {"collisions": False, "agents_with_same_goal": 2},
    ("navigation", "final_reward"): {"agent_radius": 0.04},
    ("navigation", "shield"): {"continuous_actions": False},
}
CHANGED = {"min_agents": 2}


def trace(name, **given):
    env = covey.make(name, 32, **given)
    step, seen = env.reset(), []
    for t in range(80):
        actions = env.sample_actions()["agents"]
        if (
            name == "navigation" and env.continuous_actions
        ):  # Half of the envs head for the goals, and the rest for the edge.
            actions = torch.cat([8 * env.world.offset("agents", "goals")[:16], actions[16:] + (t > 0)])
        step = env.step(actions)
        seen += [part.flatten() for part in nested.tensors((step["agents"].obs, step["agents"].reward))]
    return torch.cat(seen)


def other_than(value):
    return not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else value * 1.5


@pytest.mark.parametrize(
    ("name", "option"), [(n, option) for n, kind in BUILT_IN.items() for option in options.fields(kind)]
)
def test_every_option_has_an_effect(name, option):
    default = options.fields(BUILT_IN[name])[option].default
    changed = CHANGED[option] if option in CHANGED else other_than(default)
    needs = NEEDS.get((name, option), {})
    assert not torch.equal(trace(name, **needs), trace(name, **needs, **{option: changed}))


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
        ("balance", {"package_mass": -5}, "package_mass must be above 0, got -5"),
        ("simple_spread", {"n_agents": 10**6}, "GiB of memory"),
    ],
)
def test_bad_options_are_refused(name, given, message):
    with pytest.raises(ValueError, match=message):
        covey.make(name, **given)
