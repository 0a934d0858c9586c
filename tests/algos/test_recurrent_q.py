"""Memory and lambda returns in DQN, VDN and QMIX."""

import pytest
import torch

import covey
from tests.support.envs import Market, Recall
from tests.support.games import Nim
from tests.support.learners import replayed, trained
from tests.support.runs import assert_same_run

SEQUENCES = {"sequence_length": 8, "memory_units": 16}


def test_a_lambda_return_mixes_the_returns_of_each_length_and_stops_where_the_rows_do():
    reward, value = torch.tensor([1.0, 2, 4, 0, 8]), torch.tensor([10.0, 20, 40, 99, 80])
    valid = torch.tensor([True, True, True, False, True])  # A time limit came after the third.
    found = covey.Batch(time=5).lambda_return(reward, torch.full((5,), 0.5), value, valid, 0.25)
    one, two, three = 1 + 10 / 2, 1 + 2 / 2 + 20 / 4, 1 + 2 / 2 + 4 / 4 + 40 / 8
    assert found[0] == 0.75 * one + 0.75 * 0.25 * two + 0.25**2 * three
    assert found[[2, 4]].tolist() == [4 + 40 / 2, 8 + 80 / 2]


@pytest.mark.parametrize("algo", ["dqn", "vdn"])
@pytest.mark.parametrize("limit", [None, 3])
def test_targets_are_those_of_playing_each_sequence_through_the_networks(algo, limit):
    settings = SEQUENCES | {"memory": "gru", "td_lambda": 0.3, "gamma": 0.9}
    _, nets, trainer = trained(Recall, algo, 400, algo_args=settings, env_args={"max_steps": limit} if limit else {})
    batch = trainer.algorithm.prepare(nets, replayed(trainer))
    table, ends = batch.map(lambda x: x.unflatten(0, (8, -1))), 0

    def next_values(actor, sequence):
        memory = table.next.memory[:1, sequence]
        for t in range(8):
            obs = table.next.obs[t : t + 1, sequence]
            memory = memory * (obs >= 2)[..., None]  # The cue begins an episode.
            q, memory = actor.step(covey.Batch(obs=obs, memory=memory))
            yield torch.cat([q.of([torch.tensor([[a]])])[0] for a in (0, 1)])

    for sequence in range(8):
        pairs = zip(
            next_values(nets.actor, sequence), next_values(nets.target_actors[0].network, sequence), strict=True
        )
        values, ahead = [target[online.argmax()] for online, target in pairs], None
        for t in reversed(range(8)):
            if not table.valid[t, sequence]:
                ahead, ends = None, ends + 1
                continue
            following = values[t] if ahead is None else 0.7 * values[t] + 0.3 * ahead
            ahead = table.reward[t, sequence, 0] + 0.9 * following * (table.obs[t, sequence, 0] != 3)
            torch.testing.assert_close(table.target[t, sequence, 0], ahead)
    assert ends >= 8


@pytest.mark.parametrize("env", [Recall, Market, Nim])
def test_a_replayed_sequence_has_the_memories_with_which_it_was_played(env):
    """Nothing is learned here, so they can be compared. Agents leave, join and take turns."""
    settings = SEQUENCES | {"memory": "lstm", "lr": 1e-30, "normalize_obs": False}
    _, nets, trainer = trained(env, "dqn", 400, algo_args=settings)
    batch = replayed(trainer)
    goes_on = batch.valid & (batch.discount > 0)
    assert batch.next.memory[goes_on].abs().sum(-1).min() > 0
    torch.testing.assert_close(nets.actor.step(batch)[1][goes_on], batch.next.memory[goes_on])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("algo", "memory"), [("dqn", "lstm"), ("qmix", "gru"), ("vdn", "mingru"), ("vdn", None)])
def test_only_a_memory_recalls_a_cue(algo, memory):
    settings = {"sequence_length": 8, "memory": memory, "td_lambda": 0.6, "lr": 0.005}
    policy, *_ = trained(Recall, algo, 2500, algo_args=settings)
    score = covey.evaluate(policy, Recall, episodes=200).return_mean
    assert score == 1 if memory else abs(score) < 0.25


def test_a_recurrent_team_across_groups_resumes_bit_for_bit(tmp_path):
    def train(out, **keywords):
        settings = SEQUENCES | {"memory": "gru"}
        trained(
            "simple_speaker_listener",
            "qmix",
            400,
            algo_args=settings,
            env_args={"max_steps": 7},
            out=tmp_path / out,
            **keywords,
        )

    train("whole")
    train("parts", callbacks=[lambda row, _: row["steps"] > 200])
    train("parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
