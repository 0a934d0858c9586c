import copy
from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.nn.links import links_of, neighbors_of
from covey.policy.facade import mapping_of
from tests.support.envs import Market
from tests.support.games import Nim, Secret, Tug
from tests.support.learners import SMALL
from tests.support.runs import assert_same_run

KINDS = ["attention", "gnn"]
QUICK = {"num_envs": 10, "verbose": False}


def talker(kind, env="navigation", algo="mappo", steps=40, **keywords):
    settings = {"communication": kind, "link_range": 0.7} | keywords.pop("algo_args", {})
    return covey.train(env, algo, steps=steps, algo_args=settings, **QUICK | keywords)


def in_range(position, reach):
    return (position[:, :, None].double() - position[:, None]).norm(dim=-1) <= reach


@given(
    st.integers(33, 90), st.sampled_from([1e-3, 0.25, 0.5, 3, 100]), st.sampled_from([0, -7, 1e9]), st.integers(0, 99)
)
def test_the_search_finds_exactly_the_living_pairs_in_range(agents, reach, origin, seed):
    generator = torch.Generator().manual_seed(seed)
    position = origin + torch.randint(-8, 9, (3, agents, 2), generator=generator) / 4  # Many lie just on the edge.
    alive = torch.rand(3, agents, generator=generator) < torch.tensor([[1.0], [0.6], [0.0]])
    batch = covey.Batch(alive=alive, position=position.float())
    found = neighbors_of(batch, reach)
    counts = torch.zeros(3, agents, agents).scatter_add(2, found.index, found.present.float())
    expected = in_range(batch.position, reach) & alive[:, :, None] & alive[:, None]
    assert torch.equal(counts, expected.float())
    assert torch.equal(links_of(batch, reach), expected)


def test_at_one_density_the_lists_do_not_grow_with_the_team():
    for side in (10, 100):
        grid = torch.cartesian_prod(*[torch.arange(float(side))] * 2)[None]
        found = neighbors_of(covey.Batch(alive=torch.ones(1, side**2, dtype=torch.bool), position=grid), 1.2)
        assert found.index.shape == (1, side**2, 5)


@pytest.mark.parametrize("kind", KINDS)
def test_each_layer_is_its_formula_over_the_links_and_a_crowd_acts_as_with_all_pairs(kind):
    policy = talker(kind)
    layer = mapping_of(policy).modules["agents"].actor.team_encoder.module
    obs, position, alive = torch.randn(1, 40, 18), torch.rand(1, 40, 2) * 3, torch.rand(1, 40) < 0.8
    found = layer(obs, alive, neighbors_of(covey.Batch(alive=alive, position=position), 0.7))[0, :, -32:]
    spoken = layer.speak(layer.encoder(obs))[0].split(32, -1)
    for i in alive[0].nonzero()[:, 0]:
        heard = in_range(position, 0.7)[0, i] & alive[0]
        if kind == "attention":
            expected = (spoken[1][heard] @ spoken[0][i] / 32**0.5).softmax(0) @ spoken[2][heard]
        else:
            expected = (spoken[0][i] + spoken[1][heard]).relu().amax(0)
        torch.testing.assert_close(found[i], expected)

    env = covey.make("navigation", 2, n_agents=50, world_spawning_x=2.5, world_spawning_y=2.5)
    step = env.reset()
    by_links = policy.act(step["agents"].obs, links=in_range(env.world["agents"].pos, 0.7))
    torch.testing.assert_close(policy(step)["agents"], by_links)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("algo", "kind", "reach", "solved"),
    [
        ("ppo", "attention", None, True),
        ("ppo", "gnn", 1.5, True),
        ("qmix", "attention", 1.5, True),
        ("masac", "gnn", 1.5, True),
        ("ppo", None, None, False),
        ("ppo", "attention", 0.9, False),
        ("ppo", "gnn", 0.9, False),
    ],
)
def test_a_teammates_secret_gets_through_only_by_a_link(algo, kind, reach, solved):
    settings = (SMALL if algo != "ppo" else {"rollout_steps": 20}) | {"link_range": reach}
    policy = talker(kind, Secret, algo, 4000, algo_args=settings)
    score = covey.evaluate(policy, Secret, episodes=1000).return_mean
    assert score == 1 if solved else abs(score) < 0.1
    if solved and reach:
        assert abs(covey.evaluate(policy, Secret, episodes=1000, env_args={"apart": 1.6}).return_mean) < 0.1


class Listener(torch.nn.Module):
    """It checks its links against the positions that navigation's robots observe."""

    checked: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(18, 4)

    def forward(self, obs, alive, links):
        if obs.any():
            self.checked.append(links.float().mean())
            assert torch.equal(links, in_range(obs[..., :2], 0.7) & alive[:, :, None] & alive[:, None])
        return self.layer(obs)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("algo", "compiled"), [("ppo", False), ("sac", False), ("ppo", True)])
def test_a_users_encoder_gets_the_links_of_every_moment_that_it_sees(algo, compiled):
    """Also at a time limit, where the env has restarted by then, and from a replay buffer."""
    options = {"max_steps": 5, "min_agents": 2, "compile": compiled}
    settings = (SMALL if algo == "sac" else {"rollout_steps": 10}) | {"normalize_obs": False}
    Listener.checked.clear()
    policy = talker(None, algo=algo, steps=200, team_encoder=Listener, env_args=options, algo_args=settings)
    covey.evaluate(policy, episodes=4)
    assert 0.1 < torch.stack(Listener.checked).mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "algo"), [("attention", "happo"), ("gnn", "matd3")])
def test_it_resumes_loads_and_exports_as_a_team(kind, algo, tmp_path):
    keywords = {"algo": algo, "steps": 300, "env_args": {"max_steps": 7}}
    keywords["algo_args"] = SMALL if algo == "matd3" else {"rollout_steps": 5}
    talker(kind, out=tmp_path / "whole", **keywords)
    talker(kind, out=tmp_path / "parts", callbacks=[lambda row, _: row["steps"] > 150], **keywords)
    talker(kind, out=tmp_path / "parts", **keywords)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    covey.export(policy := covey.load(tmp_path / "parts"), tmp_path / "team.onnx")
    given = {"obs": torch.randn(5, 4, 18), "alive": torch.rand(5, 4) < 0.8, "links": torch.rand(5, 4, 4) < 0.5}
    (action,) = onnxruntime.InferenceSession(tmp_path / "team.onnx").run(None, {k: v.numpy() for k, v in given.items()})
    np.testing.assert_allclose(action, policy.act(**given), atol=1e-5)
    assert not np.allclose(action, policy.act(**given | {"links": ~given["links"]}), atol=1e-5)


def test_a_frozen_opponent_and_a_copied_env_get_their_links():
    talking = talker("gnn", Tug)
    covey.train(Tug, steps=20, policies={"blue": talking}, **QUICK)
    env = covey.make(Tug, 2)
    step, twin = env.reset(), copy.deepcopy(env)
    torch.testing.assert_close(talking(twin.observe()), talking(step))
    assert talking.inspect(env.step(talking(step)), group="red").value.shape == (2, 2)


def test_what_cannot_communicate_is_told_why():
    refused = {
        "no network that could take communication": lambda: talker("gnn", algo="dreamer"),
        "link_range needs communication": lambda: talker(None),
        "link_range needs a covey scenario": lambda: talker("gnn", Market),
        "take turns": lambda: talker("gnn", Nim, algo_args={"link_range": None}),
        "between sides": lambda: talker("gnn", sides=[["agents_0"]]),
        "only one of the two": lambda: talker("gnn", team_encoder=Listener),
        "pass links=": lambda: talker("gnn").act(torch.zeros(1, 4, 18)),
        "cannot act alone": lambda: talker("gnn").act_single(np.zeros(18)),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()
    env = covey.make("navigation")
    stale, _ = env.reset(), env.reset()
    with pytest.raises(ValueError, match="latest Step"):
        talker("gnn")(stale)
    with pytest.raises(ValueError, match="each policy has only one"):
        talker("gnn", "simple_speaker_listener")
