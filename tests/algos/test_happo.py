from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import covey
from covey.algos.learner import Learner
from tests.support.games import Nim
from tests.support.learners import TwoStep

QUICK = {"num_envs": 10, "verbose": False}


def watched(env, steps, **keywords):
    """For each gradient step: its phase, its batch, its terms, and each agent's log ratio."""
    real, seen = Learner._differentiate, []

    def differentiate(learner, descent, batch):
        now = [actor(part).log_prob(part.action) for actor, part in zip(learner.nets.actors, batch.parts, strict=True)]
        result = real(learner, descent, batch)
        seen.append((descent.name, batch, result[2], (torch.cat(now, -1) - batch.log_prob).detach()))
        return result

    settings = {"rollout_steps": 4, "epochs": 2, "minibatch_size": 20, "lr": 0.02, "clip": 0.1}
    with mock.patch.object(Learner, "_differentiate", differentiate):
        covey.train(env, "happo", steps=steps, algo_args=settings | keywords.pop("algo_args", {}), **keywords, **QUICK)
    return seen


@pytest.mark.parametrize(("env", "agents"), [("navigation", 4), ("simple_speaker_listener", 2)])
def test_agents_update_one_after_another_in_a_random_order_weighted_by_those_before(env, agents):
    seen, orders = watched(env, 240), set()
    for start in range(0, len(seen), 4 * (agents + 1)):
        update = seen[start : start + 4 * (agents + 1)]
        phases = [phase for phase, *_ in update]
        assert phases == [phase for phase in dict.fromkeys(phases) for _ in range(4)]  # Two epochs of two minibatches.
        orders.add(tuple(order := [int(phase[-1]) for phase in phases[:-4:4]]))
        for phase, batch, terms, log_ratio in update[:-4]:
            me = order.index(int(phase[-1]))
            assert log_ratio[:, order[me + 1 :]].abs().sum() < 1e-3  # They have not moved.
            assert me == 0 or log_ratio[:, order[:me]].abs().max() > 1e-3
            weight = log_ratio[:, order[:me]].exp().prod(1) * batch.advantage[:, order[me]]  # Kuba et al., eq. 11
            ratio = log_ratio[:, order[me]].exp()
            expected = -torch.minimum(ratio * weight, ratio.clamp(0.9, 1.1) * weight)
            torch.testing.assert_close(terms["policy_loss"][:, order[me]], expected, atol=1e-4, rtol=1e-4)
    assert len(orders) > 1


def test_the_other_sides_updates_are_no_part_of_the_weight():
    seen = watched(
        "navigation", 40, sides=[["agents_0", "agents_1"], ["agents_2", "agents_3"]], algo_args={"clip": 100}
    )
    _, batch, terms, log_ratio = seen[15]
    expected = -log_ratio.view(-1, 2, 2).sum(2).exp().repeat_interleave(2, 1) * batch.advantage
    torch.testing.assert_close(terms["policy_loss"], expected)


def test_layers_in_common_wait_until_every_agent_has_had_its_turn():
    seen = watched("navigation", 40, algo_args={"communication": "gnn"})
    assert [phase for phase, *_ in seen[16::4]] == ["common", "critic"]
    assert (seen[3][3].abs().amax(0) > 1e-4).sum() == 1
    with pytest.raises(ValueError, match="use mappo"):
        covey.HAPPO(share_weights=True)


def test_it_solves_a_game_in_which_agents_must_differ():
    @dataclass
    class Unlike(TwoStep):
        def step(self, actions):
            self.agents, differ = [], float(actions["agent_0"] != actions["agent_1"])
            return tuple(dict.fromkeys(self.possible_agents, each) for each in (0, differ, True, False, {}))

        def reset(self, seed=None, options=None):
            return dict.fromkeys(super().reset()[0], 0), {}

    def score(algo):
        policy = covey.train(Unlike, algo, steps=1500, algo_args={"rollout_steps": 10}, **QUICK)
        return covey.evaluate(policy, Unlike, episodes=2).return_mean

    assert (score("happo"), score("mappo")) == (1, 0)


def test_separate_weights_can_face_an_opponent_from_each_seat():
    policy = covey.train(Nim, "happo", steps=6000, algo_args={"rollout_steps": 20}, **QUICK)
    assert covey.evaluate(policy, Nim, policies={"player_1": "random"}, episodes=50).return_mean == 1
    assert covey.evaluate(policy, Nim, opponent="random", episodes=200).return_mean > 0.6
