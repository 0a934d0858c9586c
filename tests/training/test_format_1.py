"""Runs that the first release wrote, with several groups, opponents, turns and absent agents."""

import json
import shutil
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

import covey
from covey.connectors import FrameStack
from covey.data.replay import ACTED
from covey.policy.facade import mapping_of
from covey.policy.specs import Conventions
from covey.training import format1
from covey.training.run import Run
from covey.training.trainer import Trainer
from covey.util import nested
from tests.support.envs import Gift, Market
from tests.support.foreign import missed_mask
from tests.support.runs import rows
from tests.support.saved_runs import SAVED_RUNS, Awkward, play

SHORT = {"max_steps": 7}
RUNS = {
    "qmix-groups": ("simple_speaker_listener", {"env_args": SHORT | {"continuous_actions": False}}),
    "masac-opponent": ("simple_tag", {"env_args": SHORT, "policies": {"agents": "random"}}),
    "mappo-best": (Market, {"eval_every": 40, "eval_episodes": 2}),
    "pg": ("simple", {"env_args": SHORT}),
    "dqn-turns": (Gift, {}),
    "sac-absent": (Market, {}),
}


@pytest.fixture
def copied(tmp_path):
    return lambda name: shutil.copytree(SAVED_RUNS / "format-1" / name, tmp_path / name)


def restored(run, env, **keywords):
    """The trainer, as it is on resuming a finished run."""
    with mock.patch.object(Trainer, "restore", autospec=True, side_effect=Trainer.restore) as restore:
        covey.train(env, out=run, verbose=False, **keywords)
    return restore.call_args.args[0]


def as_written(run):
    return safetensors.torch.load_file(Run(run).checkpoints()[-1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RUNS)
def test_it_acts_alike_and_resumes_twice_with_no_setting_given_again(name, copied):
    run, (env, keywords) = copied(name), RUNS[name]
    options = {key: value for key, value in keywords.get("env_args", {}).items() if key != "max_steps"}
    expected = torch.tensor(json.loads((SAVED_RUNS / "format-1" / f"{name}.json").read_text()))
    torch.testing.assert_close(play(covey.load(run), covey.make(env, 2, **options)), expected, atol=1e-4, rtol=1e-4)
    earlier, before = rows(run), json.loads((run / "config.json").read_text())
    for steps in (200, 280):
        covey.train(env, steps=steps, out=run, verbose=False, **keywords)
    assert (rows(run)[: len(earlier)], rows(run)[-1]["steps"]) == (earlier, 280)
    assert json.loads((run / "config.json").read_text()) == before | {"steps": 280}
    assert covey.evaluate(covey.load(run), env, episodes=2, env_args=keywords.get("env_args")).episodes == 2


@pytest.mark.parametrize("name", RUNS)
def test_every_weight_and_optimiser_comes_back(name, copied):
    def contents(tensors):
        return sorted(tensor.flatten().tolist() for tensor in tensors)

    env, keywords = RUNS[name]
    old, new = as_written(run := copied(name)), restored(run, env, **keywords)
    ours = [tensor for key, tensor in new.weights().items() if key.split("/")[2:] != ["steps"]]
    old = {key: tensor for key, tensor in old.items() if name != "pg" or "return_moments" not in key}  # They were idle.
    if "eval_every" in keywords:  # The policy that is returned is the best one.
        old = {key.replace("best/", "policy/"): tensor for key, tensor in old.items() if key[:7] != "policy/"}
    assert contents(ours) == contents(t for key, t in old.items() if key.startswith(("policy/", "training/")))


@pytest.mark.filterwarnings("error")
def test_it_keeps_its_perceptron_and_its_action_scaling_when_opened_or_resumed(copied):
    def assert_as_saved(policy):
        torch.testing.assert_close(Awkward.behaviour(policy), expected, atol=1e-4, rtol=1e-4)

    run, keywords = copied("ppo-awkward"), {"connectors": [FrameStack(2)], "verbose": False}
    expected = torch.tensor(json.loads((SAVED_RUNS / "format-1" / "ppo-awkward.json").read_text()))
    assert_as_saved(policy := covey.load(run))
    assert policy.groups["agents"].action_space["gear"].dtype == np.int64
    assert covey.evaluate(policy, Awkward, episodes=2).episodes == 2
    assert_as_saved(covey.train(Awkward, out=run, **keywords))
    covey.train(Awkward, steps=160, out=run, **keywords)
    assert covey.load(run).inspect(Awkward.picture(0)).std["dose"][1] > 1e9
    assert covey.train(Awkward, steps=8, num_envs=4, **keywords).inspect(Awkward.picture(0)).std["dose"][1] < 1
    with pytest.raises(ValueError, match="trained with other CNNs"):
        covey.train(Awkward, steps=8, num_envs=4, algo_args={"hidden": (4,)}, init_from=run, **keywords)


def test_it_keeps_its_teams_and_its_blind_critics(copied):
    env, keywords = RUNS["qmix-groups"]
    assert [nets.names for nets in restored(copied("qmix-groups"), env, **keywords).critics.networks] == [
        ["speaker"],
        ["listener"],
    ]
    env, keywords = RUNS["masac-opponent"]
    run = copied("masac-opponent")
    assert restored(run, env, **keywords).critics.networks[0].task.state_features == 0
    with pytest.raises(ValueError, match=r"sides is .* there"):
        covey.train(env, out=run, sides=[["adversaries", "agents"]], **keywords)


@pytest.mark.parametrize("name", ["qmix-groups", "masac-opponent", "dqn-turns", "sac-absent"])
def test_its_replay_buffers_give_the_transitions_that_they_held(name, copied):
    """Each old ring is read here by itself: row r of an agent is its turn r, and leads to its next row."""
    env, keywords = RUNS[name]
    old, trainer = as_written(run := copied(name)), restored(run, env, **keywords)
    storage = trainer.collector.storage
    for i, nets in enumerate(trainer.critics.networks):
        buffer = nested.under(f"workers/0/experience/{i}", old)
        count, held = buffer["cursors/0"].flatten().tolist(), set()
        facts, obs, action = (
            buffer[f"rings/agents/{key}"].unflatten(0, (-1, len(count))) for key in ("facts", "seen/0/0", "action/0")
        )
        for agent, written in enumerate(count):
            for turn in range(max(written - 24, 0), written - 1):
                now, after = (turn % 24, agent), ((turn + 1) % 24, agent)
                if facts[now][1] and facts[now][2]:
                    parts = obs[now], action[now], facts[now][0], obs[after], facts[after][1]
                    held.add(tuple(torch.cat([part.flatten().float() for part in parts]).tolist()))
        start = storage.replay.draw(storage.replay.noise(5000, torch.Generator()))
        places = [storage.replay.later(start, k) for k in (0, 1)]
        own, (now, after) = storage.replay.columns[i], map(storage.replay.summary, places)
        index, later = (each.row for each in places)
        parts = (
            storage.replay.read(index, i, "input").obs,
            storage.replay.read(index, i, "action")[0],
            now.reward[:, own],
            storage.replay.read(later, i, "input").obs,
            after.alive[:, own],
        )
        found = torch.cat([torch.as_tensor(part).reshape(5000, nets.task.agents, -1).float() for part in parts], -1)[
            now.taken[:, own]
        ]
        assert len(held) > 1
        assert set(map(tuple, found.tolist())) == held


def test_a_value_is_given_only_by_a_critic_that_matches_the_weights(copied, monkeypatch):
    step = covey.make(Market, 1).reset()
    run = copied("mappo-best")
    assert covey.load(run, best=False).inspect(step, group="seller").value.shape == (1, 1)
    saved = as_written(run)
    saved["best/0.actor.action.members.0.linear.bias"] += 1
    monkeypatch.setattr(Run, "read_weights", lambda self: format1.weights(saved, self.config()))
    assert covey.load(run).inspect(step, group="seller").value is None


def test_the_run_of_a_subclass_opens_and_only_that_subclass_resumes_it(copied):
    @dataclass(frozen=True, kw_only=True)
    class Mine(covey.PPO):
        beta: float = 0.1

    run = copied("subclass")
    assert covey.evaluate(covey.load(run), episodes=1) == covey.evaluate(
        covey.load(run, code={"Mine": Mine}), episodes=1
    )
    with pytest.raises(ValueError, match=r"algo\.beta is 0\.1 there"):
        covey.train("simple", "ppo", steps=200, env_args=SHORT, out=run)
    covey.train("simple", Mine(), steps=200, env_args=SHORT, out=run, verbose=False)
    assert rows(run)[-1]["steps"] == 200


def test_a_run_that_missed_its_masks_gets_them_as_it_resumes(copied):
    run, step = copied("dqn-missed-mask"), covey.make(missed_mask).reset()
    assert covey.load(run)(step)["agents"].tolist() == [[1, 1]]
    with pytest.warns(UserWarning, match=r"began without the action masks of \['agents'\]"):
        trainer = restored(run, missed_mask, steps=64)
    assert trainer.collector.storage.replay.rings()["rings/parts/0/mask"][:60].all()
    with warnings.catch_warnings(action="error"):
        policy = covey.train(missed_mask, steps=200, out=run, verbose=False)
    rings = nested.under("workers/0/replay/rings", Run(run).read_checkpoint())
    assert rings["parts/0/mask"][rings["facts"][..., ACTED] > 0].unique(dim=0).tolist() == [[False, True]]
    assert policy(step)["agents"].tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="trained with action masks"):
        covey.load(run).act(step["agents"].obs)


def test_a_new_run_that_starts_from_it_has_todays_sides_and_critics(copied):
    env, keywords = RUNS["masac-opponent"]
    source = copied("masac-opponent")
    quick = {"hidden": Run(source).config().algo.hidden, "warmup_steps": 4, "minibatch_size": 4}
    new = mapping_of(covey.train(env, "masac", steps=16, num_envs=2, algo_args=quick, init_from=source, **keywords))
    assert new.critics().networks[0].task.state_features > 0
    assert new.config.policies["adversaries"].conventions == Conventions()
    assert new.config.refuses_unfit_env


def test_a_snapshot_of_it_acts_as_it_does(copied, tmp_path):
    policy = covey.load(copied("ppo-awkward"))
    Run(tmp_path / "snapshot").write_policy(mapping_of(policy), 1)
    assert torch.equal(Awkward.behaviour(covey.load(tmp_path / "snapshot")), Awkward.behaviour(policy))
