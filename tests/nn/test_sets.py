"""One policy for any team size."""

import pytest
import torch

import covey
from covey.nn.encoders import SetPooling
from tests.support.worlds import close

SWARM = {"neighbors": 3, "lidar_range": 1.0, "min_agents": 2, "max_steps": 10}


@pytest.fixture(scope="module")
def policy():
    return covey.train("navigation", covey.MAPPO(), steps=640, num_envs=8, env_args=SWARM, verbose=False)


def test_a_pool_ignores_order_and_absent_items():
    pool, items = SetPooling(4), torch.randn(5, 3, 4)
    expected = pool(items, torch.ones(5, 3))
    padded = torch.cat([torch.full((5, 2, 4), torch.nan), items.flip(1)], 1)
    close(pool(padded, torch.tensor([0, 0, 1, 1, 1]).expand(5, 5)), expected)
    assert (pool(items, torch.tensor([0, 1, 1]).expand(5, 3)) - expected).abs().max() > 0.01
    assert not pool(items, torch.zeros(5, 3)).any()


def test_a_policy_acts_alike_on_a_shuffled_and_padded_set(policy):
    env = covey.make("navigation", 16, **SWARM)
    obs = env.reset()["agents"].obs
    wider = {key: torch.cat([torch.zeros_like(part), part.flip(2)], 2) for key, part in obs["neighbors"].items()}
    close(policy.act(obs | {"neighbors": wider}), policy.act(obs), 1e-5)
    alone = {key: torch.zeros_like(part) for key, part in wider.items()}
    assert (policy.act(obs | {"neighbors": alone}) - policy.act(obs)).abs().max() > 1e-4


def test_a_policy_plays_a_larger_team_with_more_neighbors(policy):
    assert covey.evaluate(policy, episodes=4, env_args={"n_agents": 9, "neighbors": 6}).episodes == 4


def test_team_size_varies_by_episode_and_absent_robots_take_no_part():
    env = covey.make("navigation", 3000, n_agents=4, min_agents=2)
    alive = env.reset()["agents"].alive
    close(alive.sum(1).bincount() / 3000, [0, 0, 1 / 3, 1 / 3, 1 / 3], 0.03)
    frame = env.step(env.sample_actions())["agents"]
    assert not frame.reward[~alive].any()
    assert not env.world["agents"].vel[~alive & ~frame.terminated.any(1, keepdim=True)].any()
