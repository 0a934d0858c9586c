"""`Policy.inspect`, against sampled frequencies and known values."""

import itertools

import gymnasium.spaces as gym
import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings

import covey
from covey.algos import ALGORITHMS
from covey.connectors import NormalizeRewards, RescaleActions
from covey.core.step import heads_of
from covey.nn.q_values import QValues
from covey.policy.facade import mapping_of
from covey.training import evaluation
from covey.util import nested
from tests.support.envs import Bandit, Counter, InObs
from tests.support.learners import SMALL, SMALL_DREAMS, unlearning
from tests.support.tasks import any_space, group_with, random_mask, robots
from tests.support.worlds import scenario

OBS = np.float32([0.5])


def train(env, name, steps=200, algo_args=None, **keywords):
    kind = ALGORITHMS[name]
    small = SMALL_DREAMS if kind.models else SMALL if kind.replays else {"rollout_steps": 4, "hidden": (16, 16)}
    with unlearning():
        return covey.train(
            env, name, steps=steps, num_envs=10, algo_args=small | (algo_args or {}), verbose=False, **keywords
        )


@pytest.mark.parametrize("name", ALGORITHMS)
def test_probabilities_are_those_of_log_prob_for_one_observation_or_a_batch(name):
    policy, raw = train(InObs, name), {"observation": [1.0], "action_mask": [1, 1, 0, 1]}
    one = policy.inspect(raw)
    torch.testing.assert_close(one.probs, torch.stack([policy.log_prob(raw, k).exp() for k in range(4)]))
    assert (one.probs[2], one.probs.argmax(), one.mean, one.std) == (0, policy.act_single(raw), None, None)
    batch = policy.inspect(torch.ones(3, 2, 1), torch.tensor(raw["action_mask"]).expand(3, 2, 4))
    torch.testing.assert_close(batch.probs, one.probs.expand(3, 2, 4))
    assert (one.value is None) == (name in ("pg", "mappo", "happo", "vdn", "qmix", "pqn", "masac", "maddpg", "matd3"))
    assert (policy.inspect(covey.make(InObs, 3).reset()).value is None) == (name == "pg")
    assert (one.q is None) == (name not in ("dqn", "vdn", "qmix", "pqn", "sac", "ddpg", "td3"))
    assert one.q is None or one.q.isfinite().tolist() == [True, True, False, True]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["a2c", "ppo", "mappo", "dqn", "vdn", "qmix", "pqn", "sac", "masac", "matd3"])
@pytest.mark.parametrize("connectors", [[], [NormalizeRewards(gamma=0)]])
def test_values_are_in_units_of_reward_and_survive_loading(name, connectors, tmp_path):
    task = scenario(
        robots(2),
        reset=lambda w: setattr(w["agents"], "angle", (w.uniform(1) < 0.5).float().expand(-1, 2)),
        observe=lambda w: w["agents"].angle[..., None],
        reward=lambda w: 2 + 6 * w["agents"].angle,
        terminated=lambda w: w.steps >= 1,
    )
    policy = train(task, name, 4000, {"lr": 0.02}, connectors=connectors, out=tmp_path)
    step = covey.make(task, 8).reset()
    torch.testing.assert_close(policy.inspect(step).value, 2 + 6 * step["agents"].obs[..., 0], atol=0.25, rtol=0)
    assert torch.equal(covey.load(tmp_path).inspect(step).value, policy.inspect(step).value)


def test_q_values_are_those_of_each_action():
    policy = train(Bandit(gym.Discrete(3), np.int8([1, 1, 0]), pay=lambda obs, action: 1.0 + 2 * action), "dqn", 6000)
    found = policy.inspect(OBS, [1, 1, 0])
    assert found.q.tolist() == pytest.approx([1, 3, -np.inf], abs=0.05)
    assert found.value == found.q.max()


def test_q_values_by_head_are_maxima_over_the_other_heads():
    heads = heads_of(group_with(gym.MultiDiscrete([3, 4, 2, 2]), parents={(1,): (0,), (2,): (1,)}))
    tables, base = [torch.randn(*heads.mask_shape(head)) for head in heads], torch.randn(())
    mask = heads.join_masks([(torch.rand(t.shape) < 0.6) | (torch.arange(t.shape[-1]) == 1) for t in tables])
    q, expected = QValues(heads, tables, base), [torch.full_like(table, -torch.inf) for table in tables]
    for action in itertools.product(*(range(head.n) for head in heads)):
        places = [(k,) if h.parent is None else (action[h.parent], k) for h, k in zip(heads, action, strict=True)]
        if all(legal[place] for legal, place in zip(heads.masks(mask), places, strict=True)):
            for table, place in zip(expected, places, strict=True):
                table[place] = table[place].maximum(q.of([torch.tensor(k) for k in action]))
    torch.testing.assert_close(q.by_head(mask), expected)


@pytest.mark.parametrize(("name", "chosen"), [("ppo", {"initial_std": 0.1}), ("sac", {})])
@pytest.mark.parametrize("connectors", [[], [RescaleActions(0, 1)]])
def test_a_boxs_mean_and_deviation_are_in_the_envs_units(name, chosen, connectors):
    policy = train(Bandit(gym.Box(10, 30, (2,))), name, 110, chosen, connectors=connectors)
    found, drawn = policy.inspect(OBS), policy.act(torch.full((40_000, 1, 1), 0.5), deterministic=False)
    np.testing.assert_allclose(found.mean, policy.act_single(OBS), rtol=1e-5)
    torch.testing.assert_close(found.std, drawn.std((0, 1)), rtol=0.02, atol=0)
    assert found.probs is None


@settings(max_examples=20)
@given(any_space)
def test_any_action_space_is_mirrored_and_illegal_choices_have_no_chance(actions):
    group = group_with(actions, 1)
    heads, mask = heads_of(group), random_mask(group, ())
    env = Bandit(actions, nested.apply(torch.Tensor.numpy, mask))
    for name in ["ppo"] + ["dqn"] * all(head.n for head in heads):
        found = train(env, name, 10).inspect(OBS, mask)
        for head, legal, probs, mean in zip(heads, *map(heads.masks, (mask, found.probs, found.mean)), strict=True):
            if head.n:
                assert torch.equal(probs > 0, legal)
                torch.testing.assert_close(probs.sum(-1), torch.ones(head.shape))
            else:
                assert (probs, mean.shape) == (None, head.shape)


def test_inspecting_a_step_follows_memory_without_advancing_it():
    policy = train("navigation", "mappo", algo_args={"memory": "gru"}, env_args={"max_steps": 3})
    env = covey.make("navigation", 2, max_steps=3)
    step = env.reset()
    for _ in range(7):
        first, again, actions = policy.inspect(step), policy.inspect(step), policy(step)
        assert torch.equal(first.value, again.value)
        assert torch.equal(first.mean.clamp(-1, 1), actions["agents"])
        step = env.step(actions)
    assert torch.equal(policy.inspect(step, group="agents_2").value, policy.inspect(step).value[:, 2:3])


def test_the_critic_that_is_kept_is_that_of_the_best_policy(tmp_path, monkeypatch):
    scores, values, mask = iter([1, 5, 2, 3]), [], [1, 0, 1, 0]

    def score(mapping, *_, **__):
        values.append(covey.Policy(mapping).inspect(OBS, mask).value)
        figures = {"return_std": 0, "length_mean": 1, "success_rate": None, "illegal_actions": 0, "groups": {}}
        return covey.Result(episodes=1, return_mean=next(scores), **figures)

    monkeypatch.setattr(evaluation, "score", score)
    train(Counter, "ppo", 480, eval_every=120, out=tmp_path, callbacks=[lambda row, _: row["steps"] == 360])
    policy = train(Counter, "ppo", 480, eval_every=120, out=tmp_path)
    found = [each.inspect(OBS, mask).value for each in (policy, covey.load(tmp_path), covey.load(tmp_path, best=False))]
    assert found == [values[1], values[1], values[3]]
    assert values[1] != values[3]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "dreamer"])
def test_an_export_can_give_probabilities_and_the_value(name, tmp_path):
    policy = train(Counter, name, connectors=[NormalizeRewards()])
    covey.export(policy, tmp_path / "a.onnx", outputs=["probs", "value"])
    session, obs, mask = onnxruntime.InferenceSession(tmp_path / "a.onnx"), torch.rand(5, 1), torch.rand(5, 4) < 0.7
    mask[:, 0] = True
    feed = {"obs": obs.numpy(), "mask": mask.numpy()}
    feed |= {"memory": np.zeros((5, 97), np.float32)} if name == "dreamer" else {}
    (probs, value), expected = session.run(["probs", "value"], feed), policy.inspect(obs[:, None], mask[:, None])
    np.testing.assert_allclose(probs, expected.probs[:, 0], atol=1e-5)
    np.testing.assert_allclose(value, expected.value[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "output", "message"),
    [("mappo", "value", "central"), ("ppo", "mean", "no Box"), ("ppo", "vaule", "'value'")],
)
def test_an_output_that_does_not_exist_is_refused(name, output, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        covey.export(train(Counter, name, 10), tmp_path / "a.onnx", outputs=[output])
    assert not list(tmp_path.iterdir())


def test_a_frozen_opponent_has_probabilities_but_no_value():
    frozen = train("simple_push", "ppo", 10)
    policy, step = train("simple_push", "ppo", 10, policies={"agents": frozen}), covey.make("simple_push", 2).reset()
    theirs, ours = (policy.inspect(step, group=name) for name in ("agents", "adversaries"))
    assert torch.equal(theirs.mean, frozen.inspect(step, group="agents").mean)
    assert (theirs.value, ours.value.shape) == (None, (2, 1))
    assert len(mapping_of(policy).critics().networks) == 1


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_player_who_waits_has_no_legal_choice(name):
    game = "pettingzoo:classic/tictactoe-v3"
    found = train(game, name, 10).inspect(covey.make(game).reset())
    assert found.probs[0].sum(-1).tolist() == pytest.approx([1, 0])
    assert found.q is None or found.q[0].isfinite().sum(-1).tolist() == [9, 0]


def test_a_run_that_starts_from_a_policy_takes_its_critic():
    first = train(Counter, "ppo", algo_args={"normalize_obs": False, "normalize_values": False})
    second = train(
        Counter, "ppo", 10, {"normalize_obs": False, "normalize_values": False, "lr": 1e-12}, init_from=first, seed=1
    )
    torch.testing.assert_close(*(each.inspect(OBS, [1, 0, 1, 0]).value for each in (first, second)))
