"""PQN's targets and loss against plain loops, and tasks with known answers."""

import functools
from dataclasses import dataclass
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.api.presets import preset_for
from covey.training.posthumous import PosthumousCredit
from covey.util.options import PairingError
from tests.algos.test_moments import GROUPS, Lives
from tests.algos.test_off_policy import SHIELDED, as_numpy, at
from tests.algos.test_posthumous import GAMMA, SACRIFICE, Decoy, first_rewards
from tests.support.envs import MultiAgentEnv, Recall
from tests.support.learners import TwoStep

STILL = {"lr": 1e-12, "hidden": (8, 8), "normalize_obs": False, "dueling": False, "epochs": 1}


def prepared(env, steps, num_envs, algo_args, **keywords):
    """For each rollout and learner: the algorithm, the networks, and the batch with its targets. Nothing is learned."""
    seen = []

    @dataclass(frozen=True, kw_only=True)
    class Watching(covey.PQN):
        def build(self, nets):
            for parameter in nets.parameters():  # Layer norm starts with no scale or shift of its own.
                parameter.detach().add_(0.2 * torch.randn(parameter.shape, generator=nets.generator))

        def prepare(self, nets, batch):
            seen.append((self, nets, super().prepare(nets, batch)))
            return seen[-1][2]

    algo = Watching(**STILL | algo_args)
    covey.train(env, algo, steps=steps, num_envs=num_envs, verbose=False, compile=False, **keywords)
    return seen


def q_table(network, x):
    *hidden, last, bias = as_numpy(*network.parameters())
    for weight, offset, scale, shift in zip(*[iter(hidden)] * 4, strict=True):
        x = x @ weight.T + offset
        x = np.maximum((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift, 0)
    return x @ last.T + bias


@pytest.mark.parametrize(("td_lambda", "share_weights"), [(0, True), (0.7, False), (1, True)])
def test_the_targets_and_the_loss_equal_a_hand_computation(td_lambda, share_weights):
    chosen = {"td_lambda": td_lambda, "share_weights": share_weights, "gamma": 0.9, "rollout_steps": 16}
    ((algorithm, nets, batch),) = prepared("navigation", 16 * 5, 5, chosen, env_args=SHIELDED)
    reward, to_go = batch.reward.mean(-1).numpy(), np.zeros((17, 5))
    for t in reversed(range(16)):
        to_go[t] = reward[t] + 0.9 * to_go[t + 1] * ~(batch.terminated | batch.truncated)[t, :, 0].numpy()
    scale = np.sqrt(np.mean(to_go[:-1] ** 2))
    networks = list(nets.actor.network.members) * (3 if share_weights else 1)
    now, later = (
        np.stack([q_table(network, obs[:, :, i]) for i, network in enumerate(networks)], 2) * scale
        for obs in as_numpy(batch.obs, batch.next.obs)
    )
    best = np.where(batch.next.mask, later, -np.inf).max(-1).sum(-1)  # [time, env]
    assert (best < later.max(-1).sum(-1)).any(), "no mask matters"
    assert batch.truncated[:-1].any()

    target = np.zeros((16, 5))
    for t, env in zip(*np.indices(target.shape).reshape(2, -1)[:, ::-1], strict=True):
        if batch.terminated[t, env].any():
            ahead = 0
        elif t == 15 or batch.truncated[t, env].any():
            ahead = best[t, env]
        else:
            ahead = (1 - td_lambda) * best[t, env] + td_lambda * target[t + 1, env]
        target[t, env] = reward[t, env] + 0.9 * ahead
    np.testing.assert_allclose(batch.target[..., 0], target, atol=1e-3 * scale)
    error = (at(now, batch.action[0]).sum(-1) - target) / scale
    (loss,) = as_numpy(algorithm.loss(nets, next(batch.minibatches()))["q_loss"])
    np.testing.assert_allclose(loss, error.flatten() ** 2 / 2, rtol=1e-3, atol=1e-3)


def side_targets(env, side, values, td_lambda):
    """By step, for those of the side's turns whose outcome is known. `values(agents, clock)` is their greedy total."""
    targets, following, earned = {}, None, 0.0  # The discount is a half.
    if acting := [agent for agent in env.acting if agent in side] * (not env.moments[-1].done):
        following = values(acting, env.clock)
    stays = [] if env.moments[-1].done else env.present
    for t, moment in reversed(list(enumerate(env.moments))):
        present, acting = ([agent for agent in each if agent in side] for each in (moment.rewards, moment.acting))
        if moment.done or not set(stays) & set(side):
            cut = [agent for agent in moment.truncated if agent in side]
            share = min(max(len(acting), 1) / max(len(cut), 1), 1) if len(acting) < len(present) else 1
            following, earned = share * values(cut, moment.seen + 1), 0.0
        earned += sum(moment.rewards[agent] for agent in present) / len(side)
        if acting:
            value = values(acting, moment.seen)
            if following is not None:
                targets[t] = earned + following / 2
            following, earned = (1 - td_lambda) * value + td_lambda * targets.get(t, value), 0.0
        stays = list(moment.rewards)
    return targets


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    waiting=st.sampled_from([0, 0.5]),
    td_lambda=st.sampled_from([0, 0.6]),
    sides=st.sampled_from([[["a_0", "a_1", "b_0"]], [["a_0", "a_1"], ["b_0"]], [["a_0"], ["a_1", "b_0"]]]),
)
def test_a_sides_targets_equal_a_plain_reference_as_agents_come_go_and_wait(seed, waiting, td_lambda, sides):
    env, chosen = (
        Lives(seed, waiting),
        {"gamma": 0.5, "td_lambda": td_lambda, "rollout_steps": 15, "normalize_values": False},
    )
    with mock.patch.object(PosthumousCredit, "review"):  # Each life stands alone here.
        seen = prepared(env, 15, 1, chosen, env_args={"groups": GROUPS}, sides=sides)
    checked = []
    for _, nets, batch in seen:
        actors = {agent: actor for name, actor in zip(nets.names, nets.actors, strict=True) for agent in GROUPS[name]}

        def values(agents, clock, actors=actors):
            return sum(q_table(actors[agent], np.array([clock])).max() for agent in agents)

        for i, column in enumerate(nets.teams.T):
            checked.append(side := [agent for agent, is_in in zip(actors, column, strict=True) if is_in])
            found = {t: float(batch.target[t, 0, i]) for t in range(15) if batch.plays[t, 0, i]}
            assert found == pytest.approx(side_targets(env, side, values, td_lambda), abs=1e-3)
    assert sorted(checked) == sides


def decoys_rollouts(sides):
    seen = prepared(
        functools.partial(Decoy, 4), 320, 10, {"gamma": GAMMA, "rollout_steps": 8, "final_epsilon": 1}, sides=sides
    )
    return [batch for _, nets, batch in seen if "decoy" in nets.names]


def test_what_a_side_earns_after_one_of_it_has_died_counts_once():
    rewards = torch.cat([batch.reward[batch.valid.any(-1)] for batch in decoys_rollouts([["decoy", "runner"]])])
    assert {tuple(row) for row in rewards.tolist()} == {(0, 0), (1, 1), (10, 10)}


def test_a_side_is_paid_after_the_last_of_it_has_died():
    rewards = first_rewards(decoys_rollouts([["decoy"], ["runner"]]))
    assert rewards[SACRIFICE].unique().tolist() == pytest.approx([10 * GAMMA**3])


class Errand(MultiAgentEnv):
    """The sender moves once. The runner then makes 29 moves, and both are paid 1 if the sender chose 1."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)
    possible_agents = ("sender", "runner")

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"sender": np.float32([0, 0])}, {}

    def step(self, actions):
        self.t, self.chosen = self.t + 1, actions["sender"] if self.t == 0 else self.chosen
        obs, done = np.float32([self.t / 30, self.chosen]), self.t == 30
        rewards = dict.fromkeys(self.possible_agents, float(self.chosen)) if done else {}
        return {"runner": obs}, rewards, {"__all__": done}, {}, {}


@pytest.mark.slow
@pytest.mark.parametrize("sides", [[["sender"], ["runner"]], [["sender", "runner"]]])
def test_a_turn_is_valued_even_if_its_outcome_lies_several_rollouts_ahead(sides):
    chosen = {"gamma": 1, "rollout_steps": 4, "final_epsilon": 1, "td_lambda": 0.9, "hidden": (16,), "lr": 0.01}
    groups = {"groups": {name: [name] for name in Errand.possible_agents}}
    policy = covey.train(
        Errand, "pqn", steps=16_000, num_envs=10, algo_args=chosen, env_args=groups, sides=sides, verbose=False
    )
    assert policy.inspect(np.float32([0, 0]), group="sender").q.tolist() == pytest.approx([0, 1], abs=0.25)


def test_it_finds_the_best_that_a_sum_can_represent():
    chosen = {"final_epsilon": 1, "td_lambda": 0, "rollout_steps": 8}
    policy = covey.train(TwoStep, "pqn", steps=6000, num_envs=20, algo_args=chosen, verbose=False)
    assert covey.evaluate(policy, TwoStep, deterministic=True, episodes=4).return_mean == 7


def test_what_is_learned_does_not_depend_on_the_unit_of_reward():
    def q(unit, **chosen):
        def env():
            return gymnasium.wrappers.TransformReward(Recall(delay=1), lambda reward: unit * reward)

        policy = covey.train(
            env, "pqn", steps=600, num_envs=10, algo_args=chosen | {"rollout_steps": 10}, verbose=False
        )
        return policy.inspect(0).q / unit

    torch.testing.assert_close(q(1024), q(1), atol=1e-3, rtol=0)
    assert (q(1024, normalize_values=False) - q(1, normalize_values=False)).abs().max() > 0.01


@pytest.mark.slow
def test_it_remembers_only_with_a_memory():
    def score(**chosen):
        policy = covey.train(
            Recall, "pqn", steps=20_000, num_envs=20, algo_args=chosen | {"rollout_steps": 16}, verbose=False
        )
        return covey.evaluate(policy, Recall, deterministic=True, episodes=200).return_mean

    assert score(memory="gru", memory_units=16) > 0.95
    assert score() < 0.3


@pytest.mark.parametrize("env", ["navigation", "balance", "smax/2s3z", "lbf/8x8-2p-2f-coop", "connect_four"])
def test_it_takes_from_a_preset_nothing_that_was_tuned_for_ppo(env):
    preset = preset_for(env)
    own = {key: value for when, then in preset.cases if when == {"algo": "pqn"} for key, value in then.items()}
    assert preset.settings_for(covey.PQN, {}) == {"gamma": preset.settings["gamma"]} | own


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"sequence_length": 4}, "sequence_length has no effect without memory"),
        ({"temperature": 0.1}, "temperature has no effect without exploration='soft'"),
        ({"minibatch_size": 512, "rollout_steps": 4}, "minibatch_size=512 cannot take effect with rollout_steps=4"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(chosen, message):
    with pytest.raises(PairingError, match=message):
        covey.train("navigation", "pqn", steps=2000, num_envs=4, algo_args=chosen, verbose=False)
