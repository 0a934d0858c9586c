"""A setting that is given takes effect, or is refused. A default makes room for it."""

import dataclasses
import json
from unittest import mock

import pytest
import torch

import covey
from covey.algos.learner import Learner
from covey.util import nested
from covey.util.options import PairingError
from tests.support.envs import Counter

GRU = {"memory": "gru", "memory_units": 4}
BOX, CHOICE = "gym:Pendulum-v1", "gym:CartPole-v1"


def first_minibatch(algo, algo_args, steps=2000, num_envs=128, **keywords):
    """Its rows, and the length of its sequences, as the loss gets it."""
    with (
        mock.patch.object(Learner, "_differentiate", side_effect=ZeroDivisionError) as seen,
        pytest.raises(ZeroDivisionError),
    ):
        covey.train("simple", algo, steps=steps, num_envs=num_envs, algo_args=algo_args, verbose=False, **keywords)
    batch = seen.call_args.args[1]
    return len(batch.valid), batch.time


@pytest.mark.parametrize(
    ("algo", "algo_args", "steps", "expected"),
    [
        ("ppo", GRU | {"sequence_length": 64}, 9000, (256, 64)),
        ("ppo", GRU, 9000, (256, 32)),
        ("a2c", GRU | {"sequence_length": 20}, 9000, (20 * 128, 20)),
        ("ppo", GRU | {"minibatch_size": 8}, 9000, (8, 8)),
        ("ppo", {"minibatch_size": 5120}, 9000, (5120, 1)),
        ("ppo", {"minibatch_size": 1536}, 9000, (1536, 1)),
        ("dqn", GRU | {"sequence_length": 130}, 20_000, (130, 130)),
        ("dqn", GRU | {"minibatch_size": 24}, 4000, (24, 12)),
        ("dqn", {}, 500, (128, 1)),  # within the default warm-up
    ],
)
def test_a_default_makes_room_for_a_size_that_is_given(algo, algo_args, steps, expected):
    assert first_minibatch(algo, algo_args, steps, compile=False) == expected


@pytest.mark.parametrize(
    ("env", "algo", "algo_args", "words"),
    [
        (BOX, "ppo", GRU | {"sequence_length": 32, "rollout_steps": 16}, "rollout_steps=32 or sequence_length=16"),
        (BOX, "ppo", GRU | {"sequence_length": 32, "minibatch_size": 8}, "minibatch_size=32 or sequence_length=8"),
        (BOX, "ppo", GRU | {"sequence_length": 128}, "steps=256 or more, or sequence_length=100 or less"),
        (BOX, "ppo", {"minibatch_size": 64, "rollout_steps": 8}, "rollout_steps=32 or minibatch_size=16"),
        (BOX, "ppo", {"minibatch_size": 256}, "steps=256 or more"),
        (BOX, "a2c", {"rollout_steps": 2048}, "rollout_steps=100 or less"),
        (BOX, "sac", {"warmup_steps": 200}, "nothing would be learned.*steps=202 or more"),
        (BOX, "td3", {"policy_delay": 1000}, "nothing would be learned"),
        (CHOICE, "dqn", {"warmup_steps": 50, "epsilon_decay_share": 0.2}, "warmup_steps=20 or epsilon_decay_share=0.5"),
        (BOX, "ppo", {"memory_units": 8}, "memory_units has no effect without memory='gru'"),
        (BOX, "ppo", {"message_units": 8}, "message_units has no effect"),
        (BOX, "ppo", {"communication": "gnn"}, "only one agent"),
        (BOX, "ppo", {"lr": [(0, 0.1), (99, 0)], "lr_decay": True}, "lr_decay has no effect"),
        (BOX, "ppo", {"epochs": 1, "rollout_steps": 8, "clip": 0.1}, "clip has no effect"),
        (CHOICE, "ppo", {"initial_std": 0.1}, "initial_std has no effect"),
        (CHOICE, "dqn", GRU | {"n_step": 3}, "n_step has no effect"),
        (CHOICE, "dqn", {"temperature": 2}, "without exploration='soft'"),
        (CHOICE, "sac", {"target_entropy": 0.5}, "use target_entropy_share"),
        (BOX, "sac", {"target_entropy_share": 0.5}, r"use target_entropy\."),
        (BOX, "sac", {"target_entropy": 0.5, "learn_temperature": False}, "without learn_temperature=True"),
        (CHOICE, "td3", {"exploration_noise": 0.5}, "exploration_noise has no effect"),
        (BOX, "ddpg", {"gumbel_temperature": 0.5}, "gumbel_temperature has no effect"),
        (CHOICE, "dreamer", {"imagine_masks": False}, "imagine_masks has no effect"),
        (CHOICE, "dreamer", {"imagined_starts": 1000}, "larger minibatch_size"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused_with_what_to_type(env, algo, algo_args, words, tmp_path):
    with pytest.raises(PairingError, match=words):
        covey.train(env, algo, steps=200, num_envs=2, algo_args=algo_args, out=tmp_path / "run", verbose=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "keywords", [{"eval_episodes": 5}, {"pool_share": 0.2}, {"checkpoint_seconds": 1}, {"use_masks": False}]
)
def test_a_keyword_that_needs_another_is_refused(keywords):
    with pytest.raises(PairingError, match=f"{next(iter(keywords))} has no effect without"):
        covey.train(CHOICE, steps=2, num_envs=2, verbose=False, **keywords)


@pytest.mark.parametrize(
    ("name", "idle", "setup", "cure"),
    [
        ("discovery", {"n_lidar_rays_agents": 5}, {}, {"use_agent_lidar": True}),
        ("navigation", {"n_lidar_rays": 5}, {"neighbors": 2}, {"neighbors": 0}),
        ("navigation", {"lidar_range": 2}, {"collisions": False}, {"neighbors": 2}),
        ("sampling", {"lidar_range": 2}, {"collisions": False}, {"collisions": True}),
    ],
)
def test_a_scenarios_option_is_refused_just_where_it_changes_nothing(name, idle, setup, cure):
    def changes(base):
        first, second = (
            nested.flatten(covey.make(name, 4, **base | each).reset()["agents"].obs) for each in ({}, idle)
        )
        return not all(map(torch.equal, first.values(), second.values()))

    assert (changes(setup), changes(setup | cure)) == (False, True)
    with pytest.raises(PairingError, match=f"{next(iter(idle))} has no effect without .*{next(iter(cure))}"):
        covey.train(name, env_args=setup | idle, steps=2, num_envs=2, verbose=False)
    covey.train(name, env_args=setup | idle | cure, steps=2, num_envs=2, verbose=False)


def test_weights_that_are_started_from_bring_their_own_deviation():
    quick = {"steps": 2, "num_envs": 2, "verbose": False}
    first = covey.train(BOX, algo_args={"initial_std": 0.3}, **quick)
    covey.train(BOX, algo_args={"initial_std": 0.3}, init_from=first, **quick)
    with pytest.raises(PairingError, match="initial_std has no effect with init_from"):
        covey.train(BOX, algo_args={"initial_std": 0.1}, init_from=first, **quick)


def test_a_presets_settings_and_an_option_that_a_subclass_reads_are_not_idle():
    quick = {"steps": 2, "num_envs": 2, "verbose": False}
    covey.train("navigation", env_args={"continuous_actions": False}, **quick)  # Its preset has an initial_std.

    class Wide(covey.PPO):
        def actor(self, task):
            return covey.nn.StochasticActor(task, hidden=[self.memory_units for _ in range(2)])

    covey.train(Counter, Wide(memory_units=8), **quick)


def test_a_subclass_gives_the_defaults_that_it_changes_and_no_others():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Long(covey.PPO):
        name = "long"
        memory: str = "gru"
        sequence_length: int = 300

    assert first_minibatch(Long, {}, 2400, 8, compile=False) == (300, 300)


@pytest.mark.parametrize(
    "keywords",
    [
        {"algo": "ppo", "algo_args": GRU | {"sequence_length": 20, "rollout_steps": None}},
        {"algo": dataclasses.replace(covey.A2C(**GRU), sequence_length=20)},
    ],
)
def test_the_room_that_was_made_is_printed_saved_and_resumed(keywords, tmp_path, capsys):
    for steps in (2560, 2688):
        covey.train("simple", steps=steps, num_envs=128, out=tmp_path, **keywords)
    assert "rollout_steps is 20, to suit sequence_length" in capsys.readouterr().out
    assert json.loads((tmp_path / "config.json").read_text())["policies"]["agents"]["algo"]["rollout_steps"] == 20
