"""Losses against numpy, and tasks with known answers."""

import itertools

import gymnasium.spaces as gym
import numpy as np
import pytest
import torch
from covey.algos.replay import Seen
from hypothesis import given, settings

import covey
from covey.algos.off_policy import transitions
from covey.core import nested, options
from covey.core.step import heads_of
from covey.nn.q_values import QValues
from tests.support.envs import Bandit, Counter, Gift, Market
from tests.support.learners import Ladder, TwoStep, trained
from tests.support.tasks import any_space, group_with, random_mask, robots
from tests.support.worlds import scenario

RAW = {"normalize_obs": False}
SHIELDED = {
    "continuous_actions": False,
    "shield": True,
    "walls": True,
    "n_agents": 3,
    "world_spawning_x": 0.4,
    "max_steps": 6,
}


def as_numpy(*tensors):
    return [tensor.detach().double().numpy() for tensor in tensors]


def mlp(x, *parameters):
    for k, (weight, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
        x = (np.maximum(x, 0) if k else x) @ weight.T + bias
    return x


def a_batch(algo, env_args, **chosen):
    policy, learner, _ = trained("navigation", algo, 300, algo_args={"target_rate": 0.02} | chosen, env_args=env_args)
    (batch,) = transitions(learner._replay, learner._task, learner._settings, 1, torch.Generator())
    return policy._pilots["agents"].actor, learner, batch


@pytest.mark.parametrize(
    ("algo", "double", "dueling", "huber"),
    [
        ("dqn", False, False, None),
        ("dqn", True, False, 0.05),
        ("dqn", False, True, 1),
        ("vdn", True, True, None),
        ("qmix", True, True, None),
    ],
)
def test_the_q_loss_equals_a_hand_computation(algo, double, dueling, huber):
    actor, learner, batch = a_batch(algo, SHIELDED, double=double, dueling=dueling, huber_delta=huber)
    batch.then.mask.copy_((torch.rand(batch.then.mask.shape) < 0.4) | (torch.arange(9) == 3))
    batch.discount[::5] = 0
    obs, later, reward, discount, real = as_numpy(
        batch.now.obs, batch.then.obs, batch.reward, batch.discount, batch.real
    )
    alive = batch.alive_then.numpy()

    def q(network, x):
        out = mlp(x, *as_numpy(*network.parameters()))
        return out[..., :1] + out[..., 1:] - out[..., 1:].mean(-1, keepdims=True) if dueling else out

    def mix(mixer, values, x):
        if algo == "vdn":
            return values.sum(-1)
        w1, b1, w2, b2 = np.split(mlp(x.reshape(len(x), -1), *as_numpy(*mixer.parameters())), [48, 64, 80], -1)
        hidden = np.einsum("ba,bau->bu", values, np.abs(w1).reshape(-1, 3, 16)) + b1
        return (np.where(hidden > 0, hidden, np.expm1(hidden)) * np.abs(w2)).sum(-1) + b2[:, 0]

    target = learner.target.networks
    best = np.where(batch.then.mask, q(actor if double else target[0], later), -np.inf).argmax(-1)
    following = np.take_along_axis(q(target[0], later), best[..., None], -1)[..., 0]
    value = np.take_along_axis(q(actor, obs), batch.action[0].numpy()[..., None], -1)[..., 0]
    if algo != "dqn":
        value = mix(learner.mixer, value * real, obs * real[..., None])
        following = mix(target[1], following * alive, later * alive[..., None])
        reward, discount, real = reward.mean(1), discount.max(1), real.max(1)
    error = np.abs(reward + discount * following - value)[real > 0]
    expected = error**2 / 2 if huber is None else np.where(error < huber, error**2 / 2, huber * (error - huber / 2))
    assert learner.loss(learner.prepare(batch))[0].item() == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.parametrize("discrete", [False, True])
def test_sacs_losses_equal_a_hand_computation(discrete):
    actor, learner, batch = a_batch(
        "sac", SHIELDED if discrete else {"max_steps": 6}, gamma=0.9, target_entropy_decay_share=0
    )
    obs, later, reward, discount = as_numpy(batch.now.obs, batch.then.obs, batch.reward, batch.discount)
    real, (log_alpha,) = batch.real.numpy(), as_numpy(learner.log_temperatures[0])
    twin = torch.Generator().set_state(learner._generator.get_state())

    def both(critic, x):
        w1, w2, b1, b2 = as_numpy(*critic.twins.parameters())
        return np.stack([mlp(x, w1[k].T, b1[k], w2[k].T, b2[k]) for k in (0, 1)])

    def soft(critic, x, mask):
        """The value, and the entropy."""
        out = mlp(x, *as_numpy(*actor.parameters()))
        if discrete:
            p = np.exp(out) * mask.numpy() / (np.exp(out) * mask.numpy()).sum(-1, keepdims=True)
            entropy, q = -(p * np.log(p + 1e-300)).sum(-1), both(critic, x)
            return (q[..., 0] + (p * q[..., 1:]).sum(-1)).min(0) + np.exp(log_alpha) * entropy, entropy
        noise = torch.randn(*x.shape[:2], 2, generator=twin).numpy()
        action = np.tanh(out[..., :2] + np.exp(out[..., 2:]) * noise)
        entropy = (noise**2 / 2 + out[..., 2:] + np.log(2 * np.pi) / 2 + np.log(1 - action**2)).sum(-1)
        return both(critic, np.concatenate([x, action], -1))[..., 0].min(0) + np.exp(log_alpha) * entropy, entropy

    taken = batch.action[0].numpy()
    q = both(learner.critic, obs if discrete else np.concatenate([obs, taken], -1))
    q = q[..., 0] + (np.take_along_axis(q[..., 1:], taken[None, ..., None], -1)[..., 0] if discrete else 0)
    wanted = reward + discount * soft(learner.target.networks[0], later, batch.then.mask)[0]
    assert learner.critic_loss(lesson := learner.prepare(batch), batch.now.obs).item() == pytest.approx(
        ((q - wanted) ** 2 / 2).sum(0)[real].mean(), rel=1e-3
    )

    value, entropy = soft(learner.critic, obs, batch.now.mask)
    goal = 0.2 * np.log(batch.now.mask.sum(-1).numpy()) if discrete else -2
    assert not discrete or len(np.unique(goal)) > 2
    expected = (log_alpha * (entropy - goal) - value)[real].mean()
    assert learner.actor_loss(lesson, batch.now.obs)[0].item() == pytest.approx(expected, rel=1e-3)


def test_masacs_critic_reads_teammates_actions_but_not_its_own_twice():
    _, learner, batch = a_batch("masac", {})
    nudged = batch.action[0].clone()
    nudged[:, 0] += 0.5
    before, after = (learner._see(learner.critic, batch.now, batch.real, [a]) for a in (batch.action[0], nudged))
    assert ((after - before).abs().amax((0, 2)) > 1e-4).tolist() == [False, True, True, True]


def test_the_best_and_the_boltzmann_choice_are_exact_over_conditional_heads():
    heads = heads_of(group_with(gym.MultiDiscrete([3, 4, 2]), parents={(1,): (0,), (2,): (1,)}))
    tables = [torch.randn(50, *heads.mask_shape(head)) for head in heads]
    mask = tuple((torch.rand(t.shape) < 0.6) | (torch.arange(t.shape[-1]) == 1) for t in tables)
    actions = list(itertools.product(range(3), range(4), range(2)))
    legal = torch.stack([mask[0][:, a] & mask[1][:, a, b] & mask[2][:, b, c] for a, b, c in actions], -1)
    exact = torch.stack([tables[0][:, a] + tables[1][:, a, b] + tables[2][:, b, c] for a, b, c in actions], -1)
    q, chances = QValues(heads, tables), (exact / 0.7).where(legal, -torch.inf).softmax(-1)
    torch.testing.assert_close(q.of(q.policy(mask).mode()), exact.where(legal, -torch.inf).amax(-1))
    found = [q.policy(mask, 0.7).log_prob([torch.full((50,), k) for k in action]).exp() for action in actions]
    torch.testing.assert_close(torch.stack(found, -1), chances)
    mean, entropy = q.policy(mask, 0.7).expect(tables)
    torch.testing.assert_close(mean, (chances * exact).sum(-1))
    torch.testing.assert_close(entropy, torch.special.entr(chances).sum(-1))


@pytest.mark.parametrize(
    ("algo", "chosen"),
    [("dqn", {"exploration": "soft", "temperature": 2}), ("dqn", {"final_epsilon": 0.3}), ("qmix", {}), ("sac", {})],
)
def test_sampled_frequencies_match_log_prob(algo, chosen):
    policy, *_ = trained(Counter, algo, 400, algo_args=chosen | RAW)
    obs, mask = torch.ones(40_000, 1, 1), torch.tensor([True, True, False, True]).expand(40_000, 1, 4)
    frequencies = policy.act(obs, mask, deterministic=False).flatten().bincount(minlength=4) / 40_000
    expected = policy.log_prob(obs[:4], torch.arange(4)[:, None], mask[:4]).exp().flatten()
    torch.testing.assert_close(frequencies, expected, atol=0.008, rtol=0)
    assert frequencies[2] == expected[2] == 0
    if "temperature" in chosen:
        values = policy._pilots["agents"].actor(obs[:4]).of([torch.arange(4)[:, None]]).flatten()
        torch.testing.assert_close(expected, (values / 2).where(mask[0, 0], -torch.inf).softmax(0))


def test_a_squashed_gaussian_matches_its_frequencies_and_the_tanh_formula():
    policy, *_ = trained(
        Bandit(gym.Box(2, 6, (1,)), pay=lambda obs, action: 0.2 * action[0]), "sac", 200, algo_args=RAW
    )
    obs, points = torch.ones(200_000, 1, 1), torch.linspace(2.01, 5.99, 200)[:, None, None]
    density = policy.log_prob(obs[:200], points).exp().flatten()
    counts = policy.act(obs, deterministic=False).histc(10, 2, 6) / 200_000
    torch.testing.assert_close(counts, 0.02 * density.view(10, 20).sum(1), atol=0.005, rtol=0)
    mean, log_std = policy._pilots["agents"].actor.network(obs[:1]).flatten().tolist()
    share = (points.flatten().double() - 4) / 2
    formula = torch.distributions.Normal(mean, np.exp(log_std)).log_prob(share.atanh()).exp() / (2 * (1 - share**2))
    torch.testing.assert_close(density.double(), formula, rtol=1e-3, atol=1e-6)
    assert policy.log_prob(obs[:1], torch.full((1, 1, 1), 6.5)) == -torch.inf


@pytest.mark.parametrize(("double", "n_step"), [(False, 1), (True, 1), (True, 2)])
@pytest.mark.parametrize("masked", [True, False])
def test_q_values_are_exact_with_masked_targets_and_wrong_without(masked, double, n_step, monkeypatch):
    if not masked:
        monkeypatch.setattr("covey.algos.replay.Seen", lambda obs, mask, *rest: Seen(obs, None, *rest))
    chosen = RAW | {
        "gamma": 0.9,
        "double": double,
        "dueling": False,
        "n_step": n_step,
        "huber_delta": None,
        "updates_per_step": 3,
        "final_epsilon": 1,
    }
    policy, *_ = trained(Ladder, "dqn", 3000, algo_args=chosen | {"hidden": (32,), "lr": 0.02})
    obs = (torch.eye(3) / 3 + 0.5)[:, None]
    q = torch.cat([policy._pilots["agents"].actor(obs).of([torch.full((3, 1), a)]) for a in range(3)], 1).detach()
    second = 0.9 * (1 if n_step == 1 else 0.5)  # An n-step return averages over the random actions in between.
    first = 0.9 * (1.9 if n_step == 1 else 0.5 + 0.9)
    error = torch.cat([q[0], q[1, :2], q[2, :2]]) - torch.tensor(
        [first, 1 + first, 10 + first, second, 1 + second, 0, 1]
    )
    assert error.abs().max() < 0.1 if masked else error.abs().max() > 0.5


@pytest.mark.parametrize("algo", ["dqn", "vdn", "qmix", "sac", "masac"])
@pytest.mark.parametrize(("terminates", "worth"), [(False, 5), (True, 1)])
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(algo, terminates, worth):
    ending = {"terminated": lambda w: w.steps >= 1} if terminates else {}
    task = scenario(
        robots(2), observe=lambda w: torch.ones(w.num_envs, 2, 1), reward=lambda w: torch.ones(w.num_envs), **ending
    )
    soft = {"temperature": 1e-4, "learn_temperature": False} if "sac" in algo else {}
    _, learner, _ = trained(
        task,
        algo,
        1500,
        algo_args=RAW | {"gamma": 0.8, "updates_per_step": 2, "target_rate": 0.3} | soft,
        env_args={"max_steps": 2},
    )
    (batch,) = transitions(learner._replay, learner._task, learner._settings, 1, torch.Generator())
    if soft:
        value = learner.actor_loss(
            learner.prepare(batch), learner._see(learner.critic, batch.now, batch.real, batch.action)
        )[1].value[batch.real]
    else:
        value = learner.loss(learner.prepare(batch))[1][batch.real if algo == "dqn" else batch.real[:, 0]]
    assert value.mean().item() == pytest.approx(worth, abs=0.1)


def test_discrete_sacs_temperature_does_not_run_away_where_one_action_is_legal():
    _, learner, _ = trained(Bandit(gym.Discrete(50), np.int8(np.arange(50) == 7)), "sac", 1000)
    assert learner.log_temperatures.exp().item() == pytest.approx(0.1)


def test_warm_up_and_epsilon_are_uniform_over_the_legal_actions():
    for chosen in ({"warmup_steps": 10**6}, {"final_epsilon": 1, "updates_per_step": 0.01}):
        bandit = Bandit(gym.Discrete(1000), np.int8(np.arange(1000) % 400 == 1))
        trained(bandit, "dqn", 900, 1, chosen)
        values, counts = np.unique(bandit.actions, return_counts=True)
        assert values.tolist() == [1, 401, 801]
        assert counts.min() > 255


@pytest.mark.parametrize(("algo", "score"), [("vdn", 7), ("qmix", 8)])
def test_qmix_solves_a_game_that_a_sum_cannot_represent(algo, score):
    policy, *_ = trained(
        TwoStep, algo, 2500, algo_args={"final_epsilon": 1, "n_step": 1, "huber_delta": None, "updates_per_step": 2}
    )
    assert covey.evaluate(policy, TwoStep, episodes=1).return_mean == score


@pytest.mark.parametrize("algo", ["dqn", "sac"])
@pytest.mark.parametrize(("cost", "expected"), [(1, 0), (-1, 6)])
def test_a_turn_based_agent_learns_from_its_own_rewards(algo, cost, expected):
    policy, *_ = trained(Gift, algo, 2000, algo_args={"n_step": 1}, env_args={"cost": cost})
    assert covey.evaluate(policy, Gift, episodes=1, env_args={"cost": cost}).return_mean == expected


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("algo", ["dqn", "vdn", "qmix", "sac", "masac"])
def test_groups_with_agents_that_come_and_go_each_learn(algo, share):
    policy, *_ = trained(Market, algo, 1200, algo_args={"share_weights": share, "n_step": 1, "gamma": 0.5})
    assert [group.return_mean for group in covey.evaluate(policy, Market, episodes=1).groups.values()] == [1.5, 4]


@settings(max_examples=30)
@given(any_space, any_space)
def test_any_spaces_train_with_no_illegal_action_or_are_refused_with_what_would_work(actions, observations):
    group = group_with(actions, 1)
    boxes = [head.box for head in heads_of(group) if head.box is not None]
    mask = nested.apply(lambda part: part.numpy(), random_mask(group, ()))
    for algo, fits in (("qmix", not boxes), ("sac", all(box.is_bounded() for box in boxes))):
        env, chosen = Bandit(actions, mask, observations), {"warmup_steps": 10, "rollout_steps": 4}
        if fits:
            assert trained(env, algo, 30, 2, chosen)[2].metrics()["agents/grad_norm"] > 0
        else:
            with pytest.raises(ValueError, match=r"Use .*ppo"):
                trained(env, algo, 30, 2, chosen)


@pytest.mark.parametrize("algo", ["vdn", "qmix", "masac"])
def test_a_team_learner_refuses_turns(algo):
    with pytest.raises(ValueError, match="For turns, use dqn, sac"):
        trained(Gift, algo, 100)


def test_a_scenario_gets_discrete_actions_for_q_learning_unless_told_otherwise():
    policy, *_ = trained("navigation", "dqn", 200)
    assert covey.evaluate(policy, "navigation", episodes=1).episodes == 1
    with pytest.raises(ValueError, match="dqn needs discrete actions"):
        trained("navigation", "dqn", 200, env_args={"continuous_actions": True})


CHANGED = {
    "activation": "tanh",
    "hidden": (8,),
    "exploration": "soft",
    "buffer_size": 100,
    "huber_delta": 0.01,
    "n_step": 1,
}
CHANGED |= {
    "max_grad_norm": 1e-4,
    "warmup_steps": 50,
    "minibatch_size": 8,
    "updates_per_step": 0.5,
    "target_entropy": 5,
    "target_entropy_share": 1,
}


@pytest.mark.parametrize("kind", [covey.QMIX, covey.SAC])
def test_every_setting_has_an_effect(kind):
    def weights(name, value):
        needs = {"exploration": "soft"} if (kind, name) == (covey.QMIX, "temperature") else {}
        env = "warehouse" if kind is covey.SAC else "simple_spread"
        policy, *_ = trained(env, kind.name, 240, algo_args=needs | ({name: value} if value is not None else {}))
        return torch.cat([tensor.flatten() for tensor in policy._modules.parameters()])

    usual, idle = weights("", None), []
    for name, default in options.values(kind()).items():
        changed = CHANGED.get(name) or (not default if isinstance(default, bool) else type(default)(default / 4))
        changed = 0.9 if name in ("final_epsilon", "epsilon_decay_share") else changed
        idle += [name] * torch.equal(weights(name, None) if name == "temperature" else usual, weights(name, changed))
    assert idle == []


def test_a_conditional_head_is_valued_beside_heads_of_other_shapes():
    space = gym.Tuple([gym.MultiDiscrete([3, 4]), gym.MultiBinary(5)])
    heads = heads_of(group_with(space, parents={(0, 1): (0, 0)}))
    tables = [torch.ones(2, 7, 1, *heads.mask_shape(head)) for head in heads]  # two critics
    action = [torch.zeros(7, 1, *head.shape, dtype=torch.long) for head in heads]
    assert torch.equal(QValues(heads, tables).of(action), torch.full((2, 7, 1), 7.0))
