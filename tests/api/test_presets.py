import pytest
import torch

import covey
from covey.api.choices import Choices
from covey.api.env_resolution import resolve_env
from covey.api.presets import PRESETS, preset_for
from covey.api.train_options import TrainOptions
from covey.connectors import Flatten, PoolScan, RewardApproach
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
def test_every_scenario_has_a_preset_and_few_tell_their_agents_apart(name):
    plain, best = PRESETS[name], preset_for(name, "best")
    for preset in (plain, best):
        assert covey.MAPPO(**preset.settings)
        assert (preset.max_steps or 0) <= (1000 if "transport" in name else 500)
    assert plain.max_steps == best.max_steps
    apart = {
        "buzz_wire",
        "dispersion",
        "give_way",
        "joint_passage",
        "joint_passage_size",
        "multi_give_way",
        "transport",
    }
    assert bool(plain.settings.keys() & {"agent_ids", "share_weights", "memory", "communication"}) == (name in apart)


def test_on_a_gpu_a_whole_preset_has_the_same_rounds_and_gradient_steps_on_more_envs():
    def sizes(name="simple_reference", **keywords):
        choices = Choices(resolve_env(name), TrainOptions(**keywords))
        algorithm = choices.algorithm(covey.make(name))
        return choices.steps, choices.num_envs[0], algorithm.minibatch_size, [*algorithm.entropy_coef][-1][0]

    assert sizes(device="cuda:0") == tuple(8 * each for each in sizes())
    assert sizes(device="cuda", algo="mappo") == sizes(device="cuda", steps=4_000_000) == sizes()


def test_a_run_prints_its_length_and_points_to_the_best(capsys):
    plain = config_of("joint_passage", verbose=True)
    shown = capsys.readouterr().out
    assert "Episodes: 500 steps, from its preset; the scenario's own have 100" in shown
    assert "--preset best" in shown
    assert config_of("joint_passage", preset="best", verbose=True).algo == plain.algo
    assert "--preset best" not in capsys.readouterr().out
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


@pytest.mark.parametrize("name", PRESETS)
def test_no_preset_has_a_connector_that_reads_columns_or_changes_rewards(name):
    for preset in (PRESETS[name], preset_for(name, "best")):
        assert {type(each) for each in preset.connectors} <= {Flatten, PoolScan}


def test_weights_carry_over_between_runs_with_and_without_shaping():
    shaping = [RewardApproach((4, 5))]
    shaped, plain = (covey.train("passage", connectors=each, seed=1, **QUICK) for each in (shaping, []))
    obs = covey.make("passage", 3).reset()["agents"].obs
    for source, connectors in ((shaped, []), (plain, shaping)):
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
