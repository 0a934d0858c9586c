"""What `covey list NAME` and the manual say of each scenario's limits and units is there, and is true."""

import inspect
import re

import pytest
import torch

import covey
from covey.cli.list import option_rows
from covey.cli.main import main
from covey.scenarios import BUILT_IN
from covey.sim.limits import limits_of
from covey.util import options

UNIT = re.compile(
    r"\b(m|metre|kg|N|newton|rad|radian|seconds|steps|reward|how many|this many|chance|share|seed|unit)\b"
)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_number_among_the_options_has_a_unit(name):
    kind = BUILT_IN[name]
    numbers = [key for key, hint in options.hints_of(kind).items() if hint in (int, float, int | None, float | None)]
    assert [key for key in numbers if not UNIT.search(options.fields(kind)[key].metadata["doc"])] == []


@pytest.mark.parametrize(
    ("name", "option", "value", "needed"),
    [
        ("navigation", "min_agents", 5, "n_agents"),
        ("navigation", "agents_with_same_goal", 2, "collisions=False"),
        ("navigation", "split_goals", True, "agents_with_same_goal"),
        ("navigation", "stop_at_bounds", True, "enforce_bounds"),
        ("navigation", "shield", True, "continuous_actions=False"),
        ("discovery", "agents_per_target", 6, "n_agents"),
        ("maze", "cell", 0.1, "map"),
        ("maze", "agent_radius", 0.25, "doors"),
        ("sampling", "spawn_same_pos", True, "collisions=False"),
        ("sampling", "xdim", 0.97, "grid_spacing"),
        ("simple_adversary", "n_adversaries", 3, "n_agents"),
        ("joint_passage", "joint_angle_obs_noise", 1, "observe_joint_angle"),
        ("balance", "n_agents", 14, "at most 13"),
        ("balance", "package_mass", 0, "above 0"),
    ],
)
def test_an_option_says_what_its_refusal_does(name, option, value, needed):
    assert needed in {key: meaning for key, _, meaning in option_rows(BUILT_IN[name])}[option]
    with pytest.raises(ValueError, match=needed):
        covey.make(name, **{option: value})


@pytest.mark.slow_after(8)
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ("connect_four", "simple_crypto")])
def test_every_arena_has_bounds_or_a_size_in_its_docstring(name):
    """In those that are left out, no body moves."""
    env = covey.make(name, 50 if name == "fleet" else 500)
    env.reset()
    reaches = [env.world[team].pos.abs().max().item() for team in env.world.teams]
    if re.fullmatch("x from .* m, y from .* m", dict(limits_of(env.scenario))["bounds"]):
        assert max(reaches) < 2
    else:
        size = float(re.search(r"\+/- ([\d.]+) m", inspect.getdoc(BUILT_IN[name]))[1])
        assert any(0.85 * size <= reach <= size + 1e-6 for reach in reaches)


@pytest.mark.slow_after(8)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_episode_and_the_actions_are_the_envs(name):
    env, limits = covey.make(name), dict(limits_of(BUILT_IN[name]()))
    assert limits["episode"] == f"at most {env.max_steps} steps" + f" of {env.dt} s" * bool(env._plan.embodied)
    for key, group in env.groups.items():
        ranges = []
        for count, low, high in re.findall(r"(?:(\d+) numbers )?from (\S+) to ([\d.]+)", limits[f"{key}: action"]):
            ranges += [(float(low), float(high))] * int(count or 1)
        space = group.action_space
        assert limits[f"{key}: action"] == str(space) or ranges == [*zip(space.low, space.high, strict=True)]


@pytest.mark.parametrize(
    "name", ["navigation", "transport", "ball_passage", "football", "simple_tag", "give_way", "multi_give_way", "maze"]
)
def test_a_robot_that_meets_nothing_reaches_its_top_speed(name):
    env, limits = covey.make(name, 1), dict(limits_of(BUILT_IN[name]()))
    env.reset()
    key = next(iter(env.groups))
    me, action = env.world[key], {name: torch.zeros_like(each) for name, each in env.sample_actions().items()}
    action[key][..., 0] = float(env.groups[key].action_space.high[0])
    for team in env.world.teams:
        env.world[team].active = torch.arange(len(env.world[team])) == (0 if team == key else -1)
    start = me.pos.clone()
    for _ in range(60):
        me.pos = start
        env.step(action)
    assert me.vel[0, 0].norm().item() == pytest.approx(float(limits[f"{key}: top speed"].split()[0]), rel=0.05)


def test_the_command_shows_them(capsys):
    assert main(["list", "transport"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for text in ("100 steps of 0.1 s", "x from -1.21 to 1.21 m", "times 0.6 N", "0.24 m/s", "kg (above 0)"):
        assert text in shown
