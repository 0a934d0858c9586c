"""DDPG, TD3 and their central forms, against computations by hand."""

import copy

import gymnasium.spaces as gym
import numpy as np
import pytest
import torch

import covey
from covey.core.heads import Heads
from covey.nn.distribution import ActionDistribution
from tests.support.envs import Bandit
from tests.support.learners import Ladder, replayed, trained

PENDULUM = "gym:Pendulum-v1"  # Its torque runs from -2 to 2.


def layers(critic, which, inputs):
    twins = critic.twins.first
    for k, (weight, bias) in enumerate(zip(twins.weights, twins.biases, strict=True)):
        inputs = (inputs.relu() if k else inputs) @ weight[which] + bias[which]
    return inputs


def outputs(actor, obs):
    encoder, last = actor.network.first
    return last(encoder.layers(obs))


def with_draws(nets, function):
    """Its result, and a generator that repeats what it drew."""
    twin = torch.Generator().set_state(nets.generator.get_state())
    return function(), twin


@pytest.mark.parametrize(("name", "critics", "noise"), [("ddpg", 1, 0), ("td3", 2, 0.9)])
def test_the_target_and_both_losses_are_the_papers(name, critics, noise):
    _, nets, trainer = trained(
        PENDULUM, name, 400, algo_args={"target_noise": noise, "output_penalty": 0.1, "n_step": 1}
    )
    algorithm, batch = trainer.algorithm, replayed(trainer)
    assert batch.action[0].abs().max() <= 2
    batch, generator = with_draws(nets, lambda: algorithm.prepare(nets, batch))

    action = outputs(nets.target_actors[0].network, batch.next.obs).tanh()
    action = (action + (noise * torch.randn(action.shape, generator=generator)).clamp(-0.5, 0.5)).clamp(-1, 1)
    after = torch.cat([batch.next.obs, action], -1)
    next_q = torch.stack([layers(nets.target_critic.network, k, after)[..., 0] for k in range(critics)])
    torch.testing.assert_close(batch.target[batch.valid], (batch.reward + 0.98 * next_q.amin(0))[batch.valid])

    terms, columns = algorithm.critic_loss(nets, batch)
    taken = torch.cat([batch.obs, batch.action[0] / 2], -1)
    errors = [layers(nets.critic, k, taken)[..., 0] - batch.target for k in range(critics)]
    torch.testing.assert_close(terms["q_loss"], sum(error.square() / 2 for error in errors))

    terms, raw = algorithm.loss(nets, batch.replace(**columns)), outputs(nets.actor, batch.obs)
    torch.testing.assert_close(
        terms["policy_loss"], -layers(nets.critic, 0, torch.cat([batch.obs, raw.tanh()], -1))[..., 0]
    )
    torch.testing.assert_close(terms["output_loss"], 0.1 * raw[..., 0].square())


def test_td3s_actor_takes_every_second_step():
    *_, trainer = trained(PENDULUM, "td3", 400)
    state = trainer.learners[0].state()
    assert (state["phases/critic/steps"], state["phases/actor/steps"]) == (30, 15)


def test_choices_are_a_masked_gumbel_softmax_over_the_critics_table():
    _, nets, trainer = trained(Ladder, "ddpg", 300, algo_args={"gumbel_temperature": 0.5})
    batch = replayed(trainer).replace()
    batch = batch.replace(context=nets.critic.context(batch))
    terms, generator = with_draws(nets, lambda: trainer.algorithm.loss(nets, batch))
    logits, table = outputs(nets.actor, batch.obs), layers(nets.critic, 0, batch.obs)
    gumbel = -(-torch.rand(logits.shape, generator=generator).log()).log()
    relaxed = ((logits + gumbel) / 0.5).masked_fill(~batch.mask, -torch.inf).softmax(-1)
    assert not batch.mask.all()
    torch.testing.assert_close(terms["policy_loss"], -(table[..., 0] + (relaxed * table[..., 1:]).sum(-1)))


def test_an_illegal_choice_has_no_weight_and_no_gradient_and_the_rest_keep_their_odds():
    logits = torch.tensor([0.0, 1e4, np.log(3)], dtype=torch.float32).repeat(20_000, 1, 1).requires_grad_()
    mask = torch.tensor([True, False, True]).expand_as(logits)
    relaxed = ActionDistribution(Heads(gym.Discrete(3), {}), [logits], mask).gumbel_softmax(None, 0.3)
    (probs,) = relaxed.probs()
    probs[..., 2].sum().backward()
    assert probs[..., 1].max() == logits.grad[..., 1].abs().max() == 0
    assert (relaxed.mode()[0] == 2).float().mean() == pytest.approx(0.75, abs=0.01)


def test_a_central_target_has_the_other_groups_target_actor():
    _, nets, trainer = trained("simple_speaker_listener", "maddpg", 400, algo_args={"n_step": 1})
    batch, algorithm = replayed(trainer), trainer.algorithm
    own, listener = (
        outputs(target.network, seen.obs).tanh()
        for target, seen in zip(nets.target_actors, [batch.next, batch.next.others["listener"]], strict=True)
    )
    assert not torch.allclose(listener, outputs(nets.teammates["listener"], batch.next.others["listener"].obs).tanh())
    after = torch.cat([batch.next.obs, batch.next.others["listener"].obs, listener, own], -1)
    expected = batch.reward + batch.discount * layers(nets.target_critic.network, 0, after)[..., 0]
    torch.testing.assert_close(algorithm.prepare(nets, copy.copy(batch)).target, expected)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ["ddpg", "td3", "maddpg", "matd3"])
def test_each_finds_the_best_legal_choice_and_the_best_number(algo):
    space = gym.Tuple([gym.Discrete(3), gym.Box(2, 6, (1,))])
    env = Bandit(space, (np.int8([1, 1, 0]), None), pay=lambda obs, a: float(a[0] - abs(a[1][0] - 5)))
    policy, *_ = trained(env, algo, 2500, algo_args={"hidden": (32, 32), "updates_per_step": 2})
    choice, number = policy.act_single(np.float32([0.5]), (np.int8([1, 1, 0]), None))
    assert choice == 1
    assert number == pytest.approx(5, abs=0.3)


def test_the_literatures_names_are_the_independent_learners():
    for alias, name in (("ippo", "ppo"), ("IQL", "dqn")):
        assert f"{name} on navigation" in repr(covey.train("navigation", alias, steps=4, num_envs=2, verbose=False))
