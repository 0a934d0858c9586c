"""Compiled training does what eager training does, whatever the cache holds and however many threads there are."""

import contextlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import gymnasium.spaces as gym
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import covey
from covey.algos import ALGORITHMS
from covey.algos.compilation import Compilation
from covey.cli.main import main
from covey.compiler import native
from covey.core import spaces
from covey.core.step import heads_of
from covey.data.batch import Batch
from covey.nn.target import Target
from covey.training.run import Run
from covey.util import nested
from tests.support.envs import TAXI, Bandit, Market, Recall
from tests.support.games import Nim
from tests.support.learners import SMALL, trained
from tests.support.runs import assert_same_run, rows
from tests.support.tasks import any_space, random_mask

ROOT = Path(__file__).parents[2]
ROLLOUTS = {"hidden": (19, 8), "rollout_steps": 6}
REPLAYS = SMALL | {"warmup_steps": 40, "minibatch_size": 37}


def small(algo):
    return REPLAYS if ALGORITHMS[algo].replays else ROLLOUTS


@contextlib.contextmanager
def compared_with_eager():
    """Every compiled call is repeated eagerly, with the same random numbers. It yields the labels of those calls."""
    real, labels = Compilation.call, set()

    def tensors(result):
        items = result if isinstance(result, tuple) else [result]
        shown = [
            [getattr(x, name, None) for name in ("target", "context")] if isinstance(x, Batch) else x for x in items
        ]
        return [leaf for leaf in nested.tensors(shown) if isinstance(leaf, torch.Tensor)]

    def call(self, label, function, batch, *owners, **keywords):
        if not self.enabled:
            return real(self, label, function, batch, *owners, **keywords)
        generator = self._networks[0].generator
        before = generator.get_state()
        with mock.patch.object(Compilation, "call", real if label == "act" else call):  # Its trace has explore's call.
            found = real(self, label, function, batch, *owners, **keywords)
        if label not in self.kernels:
            return found
        after = generator.get_state()
        generator.set_state(before)
        with mock.patch.object(self, "enabled", False):
            expected = function(batch.map(torch.clone))
        assert torch.equal(generator.get_state(), after)
        for ours, theirs in zip(tensors(found), tensors(expected), strict=True):
            scale = theirs.float().nan_to_num(0, 0, 0).abs().max().item()
            # A log ratio that should be 0 is a few ulps of a log probability, times an advantage.
            torch.testing.assert_close(
                ours, theirs.detach(), rtol=1e-4, atol=4e-6 + 1e-4 * scale * ours.is_floating_point()
            )
        labels.add(label.rpartition("/")[2])
        return found

    with (
        mock.patch.object(Compilation, "call", call),
        mock.patch.object(Compilation, "_may_capture", return_value=False),
    ):
        yield labels


def assert_compiles_like_eager(env, algo, algo_args, **keywords):
    with compared_with_eager() as labels:
        covey.train(env, algo, steps=90, num_envs=5, algo_args=algo_args, compile=True, verbose=False, **keywords)
    assert {"act", "settle"} <= labels
    assert "loss" in labels or {"actor_0" if algo == "happo" else "actor", "critic"} <= labels
    return labels


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("pg", "navigation", {"activation": "elu"}),
        ("a2c", "warehouse", {"share_weights": False, "entropy_coef": [(0, 0.1), (60, 0.01)]}),
        ("ppo", Market, {"value_clip": 0.01, "clip": 0.01, "minibatch_size": 7, "activation": "silu"}),
        ("mappo", "simple_speaker_listener", {"activation": "tanh", "minibatch_size": 11}),
        ("dqn", f"gym:{TAXI}", {"exploration": "soft", "huber_delta": 0.5}),
        ("vdn", Market, {"double": False, "dueling": False}),
        ("qmix", "simple_tag", {"epsilon_decay_share": 0.9}),
        ("pqn", Market, {"minibatch_size": 7, "share_weights": False}),
        ("sac", "warehouse", {"share_weights": False}),
        ("masac", "simple_speaker_listener", {"target_entropy": [(0, 0), (90, -2)]}),
        ("happo", "simple_speaker_listener", {}),
        ("matd3", "warehouse", {"communication": "attention", "link_range": 1.0}),
        ("ppo", "navigation", {"communication": "gnn", "link_range": 0.5}),
    ],
)
def test_each_family_acts_and_has_gradients_as_in_eager(algo, env, options):
    limit = {"max_steps": 5} if isinstance(env, str) else {}
    assert_compiles_like_eager(env, algo, small(algo) | options, env_args=limit, sides=[] if env is Market else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "memory", "env", "options"),
    [
        ("pg", "lstm", Nim, {}),
        ("a2c", "mingru", "navigation", {"share_weights": False}),
        ("ppo", "gru", Market, {"minibatch_size": 13}),
        ("mappo", "gru", "navigation", {"communication": "attention", "message_units": 4}),
        ("happo", "gru", "navigation", {}),
        ("dqn", "mingru", Nim, {}),
        ("pqn", "gru", Nim, {}),
        ("vdn", "lstm", Market, {}),
        ("qmix", "gru", "navigation", {"share_weights": False}),
        ("dqn", None, Recall, {"td_lambda": 0.7}),
    ],
)
def test_so_does_each_with_a_memory_or_lambda_returns(algo, memory, env, options):
    """Nim has turns. In a Market, agents of two groups die and join. A rollout is no whole number of sequences."""
    options = small(algo) | options | {"sequence_length": 4} | ({"memory": memory, "memory_units": 5} if memory else {})
    limit = {"max_steps": 5, "n_agents": 2, "continuous_actions": algo == "mappo"} if env == "navigation" else {}
    labels = assert_compiles_like_eager(env, algo, options, env_args=limit, sides=[] if env is Market else None)
    assert "prepare" in labels or not ALGORITHMS[algo].replays


@pytest.mark.slow
def test_so_does_a_cnn_with_its_snapshots_in_a_game_of_turns():
    options = ROLLOUTS | {"image_axes": "channels_last"}
    pool = {"self_play": "pool", "eval_every": 30, "eval_episodes": 2, "pool_share": 0.9}
    assert_compiles_like_eager("pettingzoo:classic/tictactoe-v3", "ppo", options, connectors=[], **pool)


@pytest.mark.slow
def test_so_does_cloning_with_a_memory():
    options = ROLLOUTS | {"memory": "gru", "memory_units": 5, "sequence_length": 4}
    with compared_with_eager() as labels, mock.patch("covey.api.choices.Choices.compiles", return_value=True):
        covey.imitate(
            Recall,
            lambda step: {"agents": step["agents"].obs % 2},
            steps=90,
            algo_args=options,
            num_envs=5,
            verbose=False,
        )
    assert "loss" in labels


class Masked(covey.Env):
    """Random masks, observations and rewards. Agents come and go, and it refuses illegal actions."""

    def __init__(self, group, scale=1.0, num_envs=5):
        super().__init__({group.name: group}, num_envs=num_envs, seed=0, device=torch.device("cpu"))
        self.group, self.scale = group, scale

    def _look(self):
        batch = (self.num_envs, self.group.size)
        alive, obs = torch.rand(batch) < 0.9, self.scale * torch.randn(*batch, *self.group.observation_space.shape)
        frame = covey.Frame.start(obs, random_mask(self.group, batch), alive, alive)
        frame.reward = self.scale * torch.randn(batch)
        return covey.Step({self.group.name: frame}, torch.zeros(self.num_envs, dtype=torch.bool))

    def _advance(self, actions):
        return self._look(), False

    def _restart(self, where, *, asked):
        return self._look()

    def _reseed(self, seed):
        torch.manual_seed(seed)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["mappo", "qmix", "masac"])
@settings(max_examples=4, phases=[Phase.generate])  # Shrinking would compile for minutes.
@given(data=st.data(), agents=st.integers(1, 3), width=st.integers(1, 40), scale=st.sampled_from([1, 1e-20, 30]))
def test_gradients_equal_eagers_for_any_heads_masks_and_widths(algo, data, agents, width, scale):
    def suits(space):
        boxes = [leaf for _, leaf in spaces.leaves(space) if isinstance(leaf, gym.Box)]
        return algo == "mappo" or not boxes or (algo == "masac" and all(box.is_bounded() for box in boxes))

    group = covey.Group("agents", agents, gym.Box(-np.inf, np.inf, (width,)), data.draw(any_space.filter(suits)))
    options = {"hidden": (width + 1, 5), "normalize_obs": False, "share_weights": width % 2 == 0}
    assert_compiles_like_eager(Masked(group, scale), algo, small(algo) | options)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac"])
def test_ten_million_compiled_draws_give_no_illegal_action(algo):
    space = gym.Tuple([gym.Discrete(3), gym.Discrete(4)])
    group = covey.Group("agents", 1, gym.Box(-np.inf, np.inf, (2,)), space, parents={(1,): (0,)})
    options = {"hidden": (4,), "normalize_obs": False} | ({"final_epsilon": 0.5} if algo == "dqn" else {})
    with mock.patch.dict(SMALL, clear=True):
        *_, trainer = trained(Masked(group), algo, 100, 5, small(algo) | options, compile=True)
    explore = trainer.collector._explore["agents"]
    size, heads, chosen = 500_000, heads_of(group), torch.zeros(3)
    for scale in (0, 1, 1e4, 1e30, torch.nan) * 2:  # Each row draws two choices.
        mask, alive = random_mask(group, (size, 1)), torch.ones(size, 1, dtype=torch.bool)
        batch = Batch(obs=scale * torch.randn(size, 1, 2), mask=mask, alive=alive, acting=alive, memory=None)
        action = trainer.compilation.call("agents/explore", explore, batch)["action"]
        for head, legal, value in zip(heads, heads.masks(mask), action, strict=True):
            assert head.legal(legal, action).gather(-1, value[..., None]).all()
        chosen += action[0].flatten().bincount(minlength=3)
    assert len(trainer.compilation.kernels["agents/explore"]) == 1
    assert chosen.min() > size


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("file", "name", "keyword"),
    [
        ("smooth_actions.py", "Smooth", "algo"),
        ("awr.py", "AWR", "algo"),
        ("attention_critic.py", "Attention", "team_encoder"),
    ],
)
def test_a_users_own_loss_algorithm_and_team_encoder_compile(file, name, keyword):
    own = {"algo": "mappo"} | {keyword: runpy.run_path(str(ROOT / "examples" / file))[name]}
    assert_compiles_like_eager("navigation", own.pop("algo"), {"rollout_steps": 6}, **own)


def test_a_target_network_follows_alike():
    network = torch.nn.Linear(5, 19)
    targets = [Target(network, 0.1) for _ in range(2)]
    start = network.weight.detach().clone()
    network.weight.data += 1
    for target, flags in zip(targets, (None, torch.zeros(1, dtype=torch.int32)), strict=True):
        target.follow(2, flags)
        torch.testing.assert_close(target.network.weight, start + 0.19)


@dataclass(frozen=True, kw_only=True)
class Poisoned(covey.PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) | {"root": (nets.critic(batch) - 1e6).sqrt()}


def test_nan_still_stops_a_run():
    with pytest.raises(FloatingPointError, match=r"the loss \(nan\) has no finite gradient"):
        covey.train(Bandit(gym.Discrete(2)), Poisoned(**ROLLOUTS), steps=50, num_envs=1, compile=True, verbose=False)


def train_in_parts(algo, memory, out, stops):
    """Its minibatches and rollouts are large enough to be shared between threads, by torch too."""
    options = {"minibatch_size": 700} | ({"rollout_steps": 40} if algo == "mappo" else {"updates_per_step": 0.25})
    options |= {"memory": memory, "memory_units": 8, "sequence_length": 7, "hidden": (8,)} if memory else {}
    steps = 30_000 if algo == "mappo" else 10_000
    for stop in stops:
        callbacks = [lambda row, _, stop=stop: row["steps"] >= stop * steps]
        keywords = {"steps": steps, "num_envs": 250, "algo_args": options | {"normalize_obs": True}, "out": out}
        covey.train("navigation", algo, compile=True, callbacks=callbacks, verbose=False, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "memory"), [("mappo", None), ("masac", None), ("mappo", "gru")])
def test_a_run_resumes_bit_for_bit_with_any_cache_and_threads(algo, memory, tmp_path, threads, monkeypatch):
    train_in_parts(algo, memory, tmp_path / "whole", [1])
    threads(2)
    train_in_parts(algo, memory, tmp_path / "parts", [0.3, 0.6])
    monkeypatch.setattr(native, "cache_folder", lambda: tmp_path / "cold")
    monkeypatch.setattr(native, "_LOADED", {})
    train_in_parts(algo, memory, tmp_path / "parts", [1])
    assert len(list((tmp_path / "cold").iterdir())) >= 3
    first, second = (Run(tmp_path / name).read_checkpoint() for name in ("whole", "parts"))
    assert [name for name in first if not torch.equal(first[name], second[name])] == ["seconds"]
    for ours, theirs in zip(rows(tmp_path / "whole"), rows(tmp_path / "parts"), strict=True):
        ours, theirs = ({key: value for key, value in row.items() if value is not None} for row in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)  # What is only logged is worked out eagerly.


WEIGHT = {"now": 0.0}


@dataclass(frozen=True, kw_only=True)
class Annealed(covey.PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) | {"small_values": WEIGHT["now"] * nets.critic(batch).square()}


@pytest.mark.slow
@pytest.mark.parametrize("stop", [60, 120, 180])
def test_a_run_that_has_fallen_back_resumes_bit_for_bit(stop, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("covey.api.choices._STEPS_WORTH_COMPILING", 0)

    def train(out, until):
        def callback(row, _):
            WEIGHT["now"] = row["steps"] / 300
            return row["steps"] >= until

        covey.train("navigation", Annealed(**ROLLOUTS), steps=300, num_envs=5, out=tmp_path / out, callbacks=[callback])

    monkeypatch.setitem(WEIGHT, "now", 0.0)
    train("whole", 300)
    assert "Not compiled: agents/loss, because it reads" in capsys.readouterr().out
    WEIGHT["now"] = 0.0
    train("parts", stop)
    train("parts", 300)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"!", lambda _: b""])
def test_a_damaged_cache_entry_is_rebuilt(damage, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "cache_folder", lambda: tmp_path)

    def compilations():
        monkeypatch.setattr(native, "_LOADED", {})
        announce, number = mock.Mock(), torch.tensor(20.5)
        native.load('extern "C" void run(float* x) { *x *= 2; }', announce=announce)(number.data_ptr())
        assert number == 41
        return announce.call_count

    assert [compilations(), compilations()] == [1, 0]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def is_compiled(run):
    return json.loads((run / "config.json").read_text()).get("compiled", False)


@pytest.mark.parametrize(
    ("env", "keywords", "expected"),
    [
        ("navigation", {}, True),
        ("navigation", {"compile": False}, False),
        ("navigation", {"steps": 10_000}, False),
        ("navigation", {"algo": "dreamer", "steps": 300_000}, False),
        ("gym:CartPole-v1", {"algo": covey.PPO(epochs=4, minibatch_size=100), "steps": 50_000}, True),
        ("gym:CartPole-v1", {"algo": covey.PPO(epochs=4, minibatch_size=100), "steps": 49_000}, False),
        ("gym:CartPole-v1", {"algo": covey.DQN(updates_per_step=2), "steps": 5000, "num_envs": 4}, True),
        ("gym:CartPole-v1", {"algo": covey.DQN(updates_per_step=2), "steps": 4900, "num_envs": 4}, False),
    ],
)
def test_auto_compiles_presets_and_runs_of_2000_gradient_steps(env, keywords, expected):
    with mock.patch("covey.api.training.fit") as fit:
        covey.train(env, verbose=False, **keywords)
    assert fit.call_args.args[0].trainer.compilation.enabled is expected


def test_a_run_stays_as_it_was_until_its_steps_are_raised_or_it_is_told(tmp_path):
    def resumed(**keywords):
        with mock.patch("covey.training.trainer.Trainer.finished", True):
            covey.train("navigation", out=tmp_path, verbose=False, **keywords)
        return is_compiled(tmp_path)

    calls = [{"steps": 1000}, {}, {"steps": 300_000}, {}, {"compile": False}, {}, {"steps": 400_000}]
    assert [resumed(**keywords) for keywords in calls] == [False, False, True, True, False, False, True]


def test_a_run_of_format_1_can_go_on_compiled(tmp_path):
    run = shutil.copytree(ROOT / "tests/training/saved_runs/format-1/qmix", tmp_path / "run")
    covey.train(
        "navigation", steps=200, out=run, env_args={"max_steps": 13, "n_agents": 2}, compile=True, verbose=False
    )
    assert (is_compiled(run), rows(run)[-1]["steps"]) == (True, 200)
    assert covey.load(run).groups.keys() == {"agents"}


@dataclass(frozen=True, kw_only=True)
class Peeking(covey.PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) | {"small_values": batch.reward.max().item() * nets.critic(batch).square()}


def test_what_cannot_be_compiled_is_named_and_with_true_refused(tmp_path, capsys, monkeypatch):
    words = ["train", "navigation", "--steps", "60", "--num-envs", "5", "--episodes", "1", "--rollout-steps", "6"]
    words += ["--algo", f"{__name__}:Peeking"]
    assert main([*words, "--compile", "--out", str(tmp_path / "strict")]) != 0
    assert "cannot be compiled, because" in capsys.readouterr().err
    monkeypatch.setattr("covey.api.choices._STEPS_WORTH_COMPILING", 0)
    assert main([*words, "--out", str(tmp_path / "auto")]) == 0
    assert "Not compiled: agents/loss, because" in capsys.readouterr().out
    with pytest.raises(ValueError, match="compile must be"):
        covey.train("navigation", compile="sometimes")


@pytest.mark.slow
def test_compiling_a_preset_does_not_import_torchs_own_compiler():
    """That would take seconds."""
    program = (
        "import covey, sys; covey.train('warehouse', callbacks=[lambda *_: True], verbose=False); "
        "assert not {'torch._dynamo', 'sympy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ)
