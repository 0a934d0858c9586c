import pytest
import torch

import covey
from covey.api.presets import PRESETS, preset_for
from covey.connectors import Experience, Flow
from covey.connectors.routes import ROUTES
from covey.connectors.shaping import RewardRoute
from covey.policy.facade import mapping_of
from covey.scenarios import BUILT_IN
from covey.training.run import Run
from tests.support.runs import assert_same_run

QUICK = {"steps": 8, "num_envs": 2, "verbose": False}


def config_of(env, *algo, **keywords):
    return mapping_of(covey.train(env, *algo, **QUICK | keywords)).config


def connectors_of(config):
    return [each.name for spec in config.policies.values() for each in spec.connectors]


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_scenario_has_a_preset_whose_plain_form_is_called_like_any_policy(name):
    plain, best = PRESETS[name], preset_for(name, "best")
    for preset in (plain, best):
        assert covey.MAPPO(**preset.settings)
        assert (preset.max_steps or 0) <= 500
    assert plain.max_steps == best.max_steps
    assert not plain.settings.keys() & {"share_weights", "memory", "communication"}


def test_a_run_prints_its_length_and_shaping_and_points_to_the_best(capsys):
    plain = config_of("give_way", verbose=True)
    shown = capsys.readouterr().out
    assert "Episodes: 400 steps, from its preset; the scenario's own have 100" in shown
    assert "Reward shaping: RewardRoute" in shown
    assert "--preset best" in shown
    best = config_of("give_way", preset="best", verbose=True)
    assert "--preset best" not in capsys.readouterr().out
    assert [(each.algo.share_weights, each.algo.communication) for each in (plain, best)] == [
        (True, None),
        (False, "gnn"),
    ]
    none = config_of("give_way", preset="none")
    assert (none.algo, none.env_args["max_steps"], connectors_of(none)) == (covey.PPO(), 400, [])
    assert config_of("gym:CartPole-v1", preset="none").algo == covey.PPO() != config_of("gym:CartPole-v1").algo
    assert config_of("simple", preset="best").algo == config_of("simple").algo


def test_the_presets_length_gives_way_to_the_users_and_follows_the_policy():
    assert config_of("give_way", env_args={"max_steps": 9}).env_args["max_steps"] == 9
    assert config_of(covey.make("give_way", 2)).env_args["max_steps"] == 100
    policy = covey.train("give_way", **QUICK)
    lengths = [
        covey.evaluate(policy, *env, episodes=1, env_args=given).length_mean
        for env, given in (((), None), (["give_way"], {"max_steps": None}), (["give_way"], {"max_steps": 3}))
    ]
    assert lengths == [400, 400, 3]


@pytest.mark.parametrize(
    "keywords",
    [
        {"env_args": {"n_passages": 2}},
        {"policies": {"agents_0": "odd"}},
        {"connectors": []},
        {"algo": covey.PPO()},
        {"curriculum": lambda *_: None},
    ],
)
def test_a_route_replaces_the_reward_only_of_the_task_that_it_was_made_for(keywords):
    assert connectors_of(config_of("passage")) == ["RewardRoute"]
    assert connectors_of(config_of("passage", **keywords)) == []


def test_weights_carry_over_between_runs_with_and_without_shaping():
    shaped, plain = (covey.train("passage", connectors=each, seed=1, **QUICK) for each in (None, []))
    obs = covey.make("passage", 3).reset()["agents"].obs
    for source, connectors in ((shaped, []), (plain, None)):
        stop = {"callbacks": [lambda *_: True], "algo_args": {"lr": 1e-12}}
        after = mapping_of(covey.train("passage", connectors=connectors, init_from=source, **QUICK | stop))
        ours, theirs = ([*each.weights().values()] for each in (after, mapping_of(source)))
        assert [each.shape for each in ours] == [each.shape for each in theirs]
        assert torch.allclose(ours[-1], theirs[-1])
    assert shaped.act(obs).shape == (3, 5, 2)


def test_weights_keep_their_networks_though_the_preset_has_others():
    released = covey.train("navigation", algo_args={"hidden": (64, 64)}, **QUICK)
    assert config_of("navigation", init_from=released).algo.hidden == (64, 64) != config_of("navigation").algo.hidden


def test_a_run_resumes_with_the_preset_that_it_began_with(tmp_path):
    keywords = QUICK | {"steps": 3000, "num_envs": 10}
    covey.train("dispersion", preset="best", out=tmp_path / "whole", **keywords)
    covey.train("dispersion", preset="best", out=tmp_path / "parts", callbacks=[lambda *_: True], **keywords)
    assert Run(tmp_path / "parts").saved_steps() < 3000
    with pytest.raises(ValueError, match="begun with preset='best', not 'default'"):
        covey.train("dispersion", preset="default", out=tmp_path / "parts", **keywords)
    covey.train("dispersion", out=tmp_path / "parts", **keywords)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert covey.evaluate(tmp_path / "parts", episodes=2).return_mean <= 1  # The scenario's own: the food that it eats.


def place_on_goals(name, world):
    agents = world["agents"]
    if name in ("passage", "give_way", "multi_give_way"):
        agents.pos = world["goals"].pos
    elif name in ("dispersion", "simple_spread"):
        agents.pos = world["food"].pos if name == "dispersion" else world["landmarks"].pos.flip(1)
    elif name == "dropout":
        agents.pos[:, :1] = world["goal"].pos
    elif name == "simple_reference":
        agents.pos = world["goals"].pos
    elif name == "wheel":
        ahead = world["line"].angle - 1e-4
        agents.pos = 0.9 * torch.stack([ahead.cos(), ahead.sin()], -1).expand(-1, 4, -1)
    else:
        half = torch.tensor([[-1.0], [1.0]]) * (0.26 if name == "joint_passage_size" else 0.25)
        if name == "joint_passage_size":  # The small robot is on the side of the narrow gap.
            half = half * (world["gaps"].pos[:, 2:, :1] - world["gaps"].pos[:, :1, :1]).sign()
        angle = world["goal"].angle
        agents.pos = world["goal"].pos + half * torch.stack([angle.cos(), angle.sin()], -1)


@pytest.mark.parametrize("name", sorted(ROUTES.keys() & BUILT_IN.keys()))
def test_a_route_reads_its_scenarios_observations_and_ends_on_the_goals(name):
    env = covey.make(name, 8)
    assert ROUTES[name](env.reset()["agents"].obs).sum(-1).min() > 0.05
    place_on_goals(name, env.world)
    assert ROUTES[name](env.scenario.observe(env.world)).max() < 2e-3


def test_a_tour_leaves_out_the_food_that_is_eaten():
    obs = torch.tensor([[9, 9, 9, 9, 3, 4, 0, 7, 7, 1, 3, 6, 0.0]])
    assert ROUTES["dispersion_together"](obs).tolist() == [5 + 2]


def test_a_route_pays_the_fall_in_distance_within_an_episode():
    connector, obs = RewardRoute("dispersion", own=0.5, team=0.5, precision=0, arrival=10), torch.zeros(4, 1, 2, 10)
    obs[:, 0, 0, 4], obs[:, 0, 1, 8] = torch.tensor([3, 0, 9, 8]), torch.tensor([1, 0, 9, 9])
    connector.to_policy(flow := Flow(obs=obs, mask=None, acting=torch.ones(4, 1, 2, dtype=torch.bool)))
    ended = torch.tensor([False, True, False, False])[:, None, None].expand(4, 1, 2)
    seen = {"obs": obs, "mask": None, "action": None, "extras": flow.extras, "acting": flow.acting}
    connector.to_learner(batch := Experience(**seen, reward=torch.full((4, 1, 2), 2.0), ended=ended))
    assert batch.reward[:, 0].tolist() == [[3.5, 2.5], [11, 11], [1.75, 1.25], [1, 1]]
