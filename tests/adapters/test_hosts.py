import runpy
import sys
from pathlib import Path

import gymnasium.spaces as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from pettingzoo.test import parallel_api_test, parallel_seed_test
from stable_baselines3.common import env_checker
from tensordict.nn import TensorDictModule
from torchrl.envs import check_env_specs

import covey
from covey.core import spaces
from covey.util import nested
from tests.support.envs import Bandit, Counter, Market
from tests.support.tasks import Still, any_space, group_with, random_mask

pytestmark = pytest.mark.filterwarnings("ignore:.*(WARN|We recommend|Updater)")

EXAMPLES = Path(__file__).parents[2] / "examples"
SHIELDED = {"continuous_actions": False, "shield": True}
CASES = [("navigation", {}), ("navigation", SHIELDED), ("warehouse", {}), ("simple_tag", {})]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_each_hosts_own_checker_passes(name, options):
    options = options | {"max_steps": 6}
    heedless = options | {"illegal": "pass"}  # These checkers draw actions without a mask.
    check_env(covey.to_gymnasium(name, **heedless))
    if name == "navigation":  # It takes no Dict action.
        env_checker.check_env(covey.to_gymnasium(name, **heedless), skip_render_check=False)
    parallel_api_test(covey.to_pettingzoo(name, **options), 20)
    parallel_seed_test(lambda: covey.to_pettingzoo(name, **heedless), 20)
    check_env_specs(covey.to_torchrl(name, num_envs=3, **heedless))


def test_gymnasium_gets_masks_endings_and_the_last_observation():
    env = covey.to_gymnasium(Counter, length=2)
    for last, ending in ((1, (True, False)), (3, (False, True))):
        obs, info = env.reset()
        assert (obs, info["action_mask"].tolist(), env.action_masks().tolist()) == (0, [1, 0, 1, 0], [1, 0, 1, 0])
        assert env.step(2)[1:4] == (2, False, False)
        obs, reward, *flags, _ = env.step(last)
        assert (obs, reward, tuple(flags)) == (2, last, ending)


def test_vector_envs_restart_in_the_same_step_and_keep_the_last_observation():
    env = covey.to_gymnasium_vector(Counter, num_envs=2, length=2)
    env.reset()
    assert env.step(np.array([0, 2]))[4]["action_mask"].tolist() == [[0, 1, 0, 1]] * 2
    obs, reward, terminated, truncated, info = env.step(np.array([1, 3]))
    assert (obs.tolist(), reward.tolist(), terminated.tolist(), truncated.tolist()) == (
        [[0], [0]],
        [1, 3],
        [1, 0],
        [0, 1],
    )
    assert (np.stack(info["final_obs"]).tolist(), info["_final_obs"].all()) == ([[2], [2]], True)
    env.step(np.array([0, 0]))
    assert env.reset(options={"reset_mask": np.array([True, False])})[0].tolist() == [[0], [1]]

    env = covey.to_sb3(Counter, num_envs=2, length=2)
    env.reset()
    env.step(np.array([0, 2]))
    assert np.stack(env.env_method("action_masks")).tolist() == [[0, 1, 0, 1]] * 2
    obs, _, done, infos = env.step(np.array([1, 3]))
    assert (obs.tolist(), done.all()) == ([[0], [0]], True)
    assert infos == [{"TimeLimit.truncated": cut, "terminal_observation": 2} for cut in (False, True)]


def test_torchrl_tells_a_time_limit_from_an_end_and_gets_the_last_observation():
    keys = [("agents", "action_mask")], [("agents", "action")]
    policy = TensorDictModule(lambda mask: torch.tensor([[0], [2]]) + mask[..., 1], *keys)
    data = covey.to_torchrl(Counter, num_envs=2, length=2).rollout(4, policy, break_when_any_done=False)
    assert data["agents", "observation"].flatten(1).tolist() == [[0, 1, 0, 1]] * 2
    assert data["next", "agents", "observation"].flatten(1).tolist() == [[1, 2, 1, 2]] * 2
    assert data["next", "terminated"].flatten(1).tolist() == [[0, 1, 0, 1], [0] * 4]
    assert data["next", "truncated"].flatten(1).tolist() == [[0] * 4, [0, 1, 0, 1]]


def test_hosts_play_the_same_episodes_as_the_env_itself():
    options = {"max_steps": 3, "seed": 5, "shared_rew": False}
    own, single, parallel = (
        make("navigation", **options) for make in (covey.make, covey.to_gymnasium, covey.to_pettingzoo)
    )
    per_agent, step = covey.to_sb3("navigation", num_envs=2, **options), own.reset()
    per_agent.reset()
    for t in range(7):
        if t % 3 == 0:
            assert single.reset()[0].tolist() == step["agents"].obs.flatten().tolist()
            assert parallel.reset()[0]["agents_2"].tolist() == step["agents"].obs[0, 2].tolist()
        step = own.step(action := own.sample_actions()["agents"])
        action, reward = action[0].numpy(), step["agents"].reward[0]
        assert single.step(action.flatten())[1] == pytest.approx(reward.mean().item())
        assert list(parallel.step(dict(zip(parallel.agents, action, strict=True)))[1].values()) == reward.tolist()
        assert per_agent.step(np.concatenate([action, -action]))[1][:4] == pytest.approx(reward.numpy(), abs=1e-6)


def test_copies_differ_unless_they_are_seeded():
    for options, alike in (({"render_mode": "rgb_array"}, False), ({"seed": 3}, True)):
        assert np.array_equal(*(covey.to_gymnasium("navigation", **options).reset()[0] for _ in "ab")) == alike


def test_agents_come_and_go_in_pettingzoo():
    env, present = covey.to_pettingzoo(Market), []
    parallel_api_test(env, 10)
    env.reset()
    while env.agents:
        present.append((env.agents, env.state().item()))
        _, rewards, _, truncated, _ = env.step(dict.fromkeys(env.agents, 1))
    assert present == [(["buyer_0", "seller_0"], 0), (["seller_0"], 1), *((["buyer_1", "seller_0"], t) for t in (2, 3))]
    assert rewards == truncated == {"buyer_1": 1, "seller_0": 1}


@settings(max_examples=30)
@given(any_space)
def test_sampling_by_a_hosts_mask_is_legal_in_any_space(space):
    group = group_with(space, 3)
    mask = random_mask(group, (1, 3))
    joint, each, parallel = (
        to(Still(group, mask, num_envs=1))
        for to in (covey.to_gymnasium, covey.to_gymnasium_vector, covey.to_pettingzoo)
    )
    for _ in range(3):  # The env raises on an illegal action.
        joint.step(joint.action_space.sample(joint.reset()[1].get("action_mask")))
        infos = parallel.reset()[1]
        parallel.step({a: parallel.action_space(a).sample(infos[a].get("action_mask")) for a in parallel.agents})
        masks = each.reset()[1].get("action_mask")
        draws = [space.sample(nested.apply(lambda part, i=i: part[i], masks)) for i in range(3)]
        columns = zip(*(spaces.split(space, draw, "draw") for draw in draws), strict=True)
        obs, *_ = each.step(spaces.assemble(space, lambda *_, columns=columns: np.stack(next(columns))))
        assert each.observation_space.contains(obs)


def test_torchrl_takes_nested_spaces():
    space = gym.Dict(a=gym.Tuple([gym.Discrete(3, start=2), gym.MultiBinary(2)]), b=gym.MultiDiscrete([2, 3]))
    check_env_specs(covey.to_torchrl(Bandit(space, None, space), num_envs=2), break_when_any_done=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: covey.to_sb3("simple_tag"), "different spaces. Pass joint=True"),
        (lambda: covey.to_pettingzoo("navigation", num_envs=2), "one env at a time"),
        (lambda: covey.to_torchrl("navigation", auto_reset=False), "auto_reset=True"),
        (lambda: covey.to_gymnasium(covey.make("navigation"), seed=1), "already made"),
        (lambda: covey.to_gymnasium(Counter).step(1), "illegal"),
    ],
)
def test_what_a_host_cannot_take_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("host", "module", "package"),
    [("sb3", "stable_baselines3", "stable-baselines3"), ("torchrl", "tensordict", "torchrl"), ("rllib", "ray", "ray")],
)
def test_a_missing_extra_names_the_command(host, module, package, monkeypatch):
    for name in [name for name in sys.modules if name.startswith((f"{module}.", f"covey.adapters.hosts.{host}"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ValueError, match=f'needs {module}: pip install "{package}'):
        getattr(covey, f"to_{host}")("navigation")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("file", "arguments"),
    [("with_sb3.py", (False, 50_000)), ("with_sb3.py", (True, 50_000)), ("with_torchrl.py", (25_000,))],
)
def test_a_hosts_trainer_improves_the_return(file, arguments):
    before, after = runpy.run_path(str(EXAMPLES / file))["main"](*arguments)
    assert after > max(before + 0.3, 0.3)
