"""Evaluation during training, targets, callbacks, starting weights, and training without masks."""

import json

import pytest
import torch

import covey
from covey.algos import ALGORITHMS
from covey.policy.facade import mapping_of
from covey.training import evaluation, evaluation_episodes
from tests.support.envs import Counter, Gift, InObs
from tests.support.tasks import lure


def train(env=Counter, algo="ppo", **keywords):
    defaults = {"steps": 2000, "num_envs": 10, "algo_args": {"rollout_steps": 10}, "verbose": False}
    return covey.train(env, algo, **defaults | keywords)


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(policy):
    mapping = mapping_of(policy) if isinstance(policy, covey.Policy) else policy
    return torch.cat([tensor.flatten().float() for tensor in mapping.weights().values()])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_one_word_changes_the_algorithm_and_masks_hold_everywhere(algo):
    policy = train(InObs, algo, steps=1600 if ALGORITHMS[algo].replays else 4000, eval_every=2000)
    assert covey.evaluate(policy, InObs, episodes=3).return_mean == 2 + 3 + 2
    obs, mask = torch.ones(20_000, 1, 1), torch.tensor([True, True, False, True]).expand(20_000, 1, 4)
    frequencies = policy.act(obs, mask, deterministic=False).flatten().bincount(minlength=4) / 20_000
    expected = policy.log_prob(obs[:4], torch.arange(4)[:, None], mask[:4]).exp().flatten()
    torch.testing.assert_close(frequencies, expected, atol=0.012, rtol=0)
    assert policy.act_single({"observation": [0.0], "action_mask": [0, 1, 0, 0]}) == 1


def test_the_best_weights_are_kept_returned_and_loaded(tmp_path, monkeypatch):
    scores, seen = iter([1, 5, 2, 3]), []

    def score(policy, *_, **__):
        seen.append(weights(policy))
        return covey.Result(
            episodes=1,
            return_mean=next(scores),
            return_std=0,
            length_mean=1,
            success_rate=None,
            illegal_actions=0,
            groups={},
        )

    monkeypatch.setattr(evaluation, "score", score)
    train(eval_every=500, out=tmp_path, callbacks=[lambda row, _: row["steps"] == 1200])
    policy = train(eval_every=500, out=tmp_path)
    assert [row["eval/best_return"] for row in rows(tmp_path) if "eval/return_mean" in row] == [1, 5, 5, 5]
    assert torch.equal(weights(policy), seen[1])
    assert torch.equal(weights(covey.load(tmp_path)), seen[1])
    assert torch.equal(weights(covey.load(tmp_path, best=False)), seen[3])


def test_evaluating_does_not_disturb_training(tmp_path):
    train("navigation", eval_every=500, eval_episodes=2, out=tmp_path)
    assert torch.equal(weights(covey.load(tmp_path, best=False)), weights(train("navigation")))


def test_training_stops_at_the_target_return_and_stays_stopped(tmp_path):
    for _ in range(2):
        train(steps=10**6, target_return=7, eval_every=200, out=tmp_path)
    *earlier, last = (row["eval/return_mean"] for row in rows(tmp_path))
    assert last == 7 > max(earlier, default=0)


def test_a_run_can_start_from_anothers_weights(tmp_path):
    first = train(out=tmp_path)
    for source in (first, tmp_path):
        rows = []
        train(steps=100, seed=5, init_from=source, callbacks=[lambda row, _, rows=rows: rows.append(row)])
        assert rows[0]["return_mean"] > 6  # Chance scores 4.
    with pytest.raises(ValueError, match="init_from needs the same"):
        train("navigation", init_from=tmp_path)


def test_without_masks_illegal_actions_reach_the_env_and_are_counted(tmp_path):
    options = {"continuous_actions": False, "max_steps": 10}
    policy = train(lure(), env_args=options, use_masks=False, out=tmp_path)
    assert rows(tmp_path)[-1]["illegal_actions"] > 100
    unmasked, masked = (
        covey.evaluate(policy, lure(), episodes=2, env_args=options, use_masks=use) for use in (None, True)
    )
    assert (unmasked.return_mean, unmasked.illegal_actions, masked.illegal_actions) == (10, 10, 0)


def test_memory_connectors_and_opponents_resume_bit_for_bit(tmp_path):
    options = {
        "algo_args": {"rollout_steps": 10, "memory": "lstm"},
        "connectors": [
            covey.connectors.FrameStack(2),
            covey.connectors.Previous(),
            covey.connectors.NormalizeRewards(),
        ],
        "policies": {"agents_1": "random", "agents_3": train("navigation", steps=10)},
        "steps": 600,
        "deterministic_kernels": True,
    }
    train("navigation", out=tmp_path, callbacks=[lambda row, _: row["steps"] == 300], **options)
    assert rows(tmp_path)[-1]["steps"] == 300
    assert torch.equal(weights(train("navigation", out=tmp_path, **options)), weights(train("navigation", **options)))
    assert not torch.are_deterministic_algorithms_enabled()


def test_evaluating_an_endless_env_does_not_hang(monkeypatch):
    class Endless(Counter):
        def step(self, action):
            return self.show()[0], 0.0, False, False, {}

    monkeypatch.setattr(evaluation_episodes, "_MOST_STEPS", 50)
    with pytest.raises(ValueError, match="max_steps"):
        covey.evaluate("random", Endless, episodes=1)


def test_evaluation_can_have_an_env_and_an_opponent_of_its_own():
    def score(env, **keywords):
        rows, plan = [], {"steps": 40, "num_envs": 2, "eval_every": 40, "eval_episodes": 4, "verbose": False}
        covey.train(env, callbacks=[lambda row, _: rows.append(row)], **plan, **keywords)
        return rows[-1]

    assert score(Counter, eval_env=lambda: Counter(7))["eval/length_mean"] == 7
    stingy, generous = (
        score(Gift, eval_opponent=lambda frame, n=n: torch.full_like(frame.acting, n, dtype=torch.long)) for n in (0, 1)
    )
    assert generous["eval/return_mean"] > stingy["eval/return_mean"]
