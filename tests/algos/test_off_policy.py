"""Losses against numpy, and tasks with known answers."""

import itertools
from dataclasses import dataclass

import gymnasium.spaces as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings

import covey
from covey.core.step import heads_of
from covey.nn.q_values import QValues
from covey.policy.facade import mapping_of
from covey.util import nested, options
from tests.support.envs import Bandit, Counter, Gift, Market
from tests.support.learners import Ladder, TwoStep, replayed, trained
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


def q_table(network, x, dueling=True):
    out = mlp(x, *as_numpy(*network.parameters()))
    return out[..., :1] + out[..., 1:] - out[..., 1:].mean(-1, keepdims=True) if dueling else out


def mix(hyper, values, state):
    """By QMIX's hypernetwork, or if that has no weights, as a sum."""
    if not list(hyper.parameters()):
        return values.sum(-1)
    w1, b1, w2, b2 = np.split(mlp(state, *as_numpy(*hyper.parameters())), 16 * (values.shape[1] + np.arange(3)), -1)
    hidden = np.einsum("ba,bau->bu", values, np.abs(w1).reshape(len(values), -1, 16)) + b1
    return (np.where(hidden > 0, hidden, np.expm1(hidden)) * np.abs(w2)).sum(-1) + b2[:, 0]


def at(table, index):
    return np.take_along_axis(table, np.asarray(index)[..., None], -1)[..., 0]


def a_batch(algo, env_args, env="navigation", sides=None, **chosen):
    chosen = {"target_rate": 0.02} | chosen
    _, nets, trainer = trained(env, algo, 300, algo_args=chosen, env_args=env_args, sides=sides)
    return trainer.algorithm, nets, replayed(trainer)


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
    algorithm, nets, batch = a_batch(algo, SHIELDED, double=double, dueling=dueling, huber_delta=huber)
    batch.next.mask.copy_((torch.rand(batch.next.mask.shape) < 0.4) | (torch.arange(9) == 3))
    batch.discount[::5] = 0
    obs, later, reward, discount, real = as_numpy(batch.obs, batch.next.obs, batch.reward, batch.discount, batch.valid)
    alive, actor, (target,) = batch.next.alive.numpy(), nets.actor, nets.target_actors

    best = np.where(batch.next.mask, q_table(actor if double else target, later, dueling), -np.inf).argmax(-1)
    following, value = at(q_table(target, later, dueling), best), at(q_table(actor, obs, dueling), batch.action[0])
    if algo != "dqn":
        value = mix(nets.mixer, value * real, (obs * real[..., None]).reshape(len(obs), -1))
        following = mix(nets.target_mixer, following * alive, (later * alive[..., None]).reshape(len(obs), -1))
        reward, discount, real = reward.mean(1), discount.max(1), real.max(1)
    error = np.abs(reward + discount * following - value)[real > 0]
    expected = error**2 / 2 if huber is None else np.where(error < huber, error**2 / 2, huber * (error - huber / 2))
    (loss,) = as_numpy(algorithm.loss(nets, algorithm.prepare(nets, batch))["q_loss"])
    assert loss[real > 0].mean() == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.parametrize("algo", ["vdn", "qmix"])
def test_the_loss_of_a_side_that_spans_two_groups_equals_a_hand_computation(algo):
    algorithm, nets, batch = a_batch(algo, None, Market, [["buyer", "seller"]], gamma=0.5, n_step=1, **RAW)
    assert nets.names == ["buyer", "seller"]
    t = batch.parts[1].obs[:, 0, :1].numpy()  # [row, 1]. All that follows is worked out from it and the actions.
    real, actions = t[:, 0] < 4, [part.action[0].numpy() for part in batch.parts]

    def team(networks, mixer, t, actions=None):
        alive = np.concatenate([t == 0, t >= 2, t >= 0], 1)
        obs = [np.broadcast_to(t[..., None], (len(t), *shape)) for shape in ((2, 1), (1, 2))]
        actions = actions or [q_table(actor, x).argmax(-1) for actor, x in zip(nets.actors, obs, strict=True)]
        q = np.concatenate([at(q_table(*each[:2]), each[2]) for each in zip(networks, obs, actions, strict=True)], 1)
        return mix(mixer, q * alive, np.concatenate([t * alive[:, :2], t, t, t], 1)), alive

    value, alive = team(nets.actors, nets.mixer, t, actions)
    reward = ((np.concatenate(actions, 1) == 1) * alive).mean(1)
    error = reward + 0.5 * team(nets.target_actors, nets.target_mixer, t + 1)[0] - value
    (loss,) = as_numpy(algorithm.loss(nets, algorithm.prepare(nets, batch))["q_loss"])
    assert np.array_equal(batch.valid.any(1), real)
    np.testing.assert_allclose(loss[real], error[real] ** 2 / 2, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("discrete", [False, True])
def test_sacs_losses_equal_a_hand_computation(discrete):
    decay = {"target_entropy_decay_share": 0} if discrete else {}
    algorithm, nets, batch = a_batch("sac", SHIELDED if discrete else {"max_steps": 6}, gamma=0.9, **decay)
    obs, later, reward, discount = as_numpy(batch.obs, batch.next.obs, batch.reward, batch.discount)
    actor, real, (log_alpha,) = nets.actor, batch.valid.numpy(), as_numpy(nets.log_temperatures[0])
    twin = torch.Generator().set_state(nets.generator.get_state())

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
    q = both(nets.critic, obs if discrete else np.concatenate([obs, taken], -1))
    q = q[..., 0] + (np.take_along_axis(q[..., 1:], taken[None, ..., None], -1)[..., 0] if discrete else 0)
    wanted = reward + discount * soft(nets.target_critic.network, later, batch.next.mask)[0]
    terms, columns = algorithm.critic_loss(nets, prepared := algorithm.prepare(nets, batch))
    expected = ((q - wanted) ** 2 / 2).sum(0)[real].mean()
    assert terms["q_loss"][batch.valid].mean().item() == pytest.approx(expected, rel=1e-3)

    value, entropy = soft(nets.critic, obs, batch.mask)
    goal = 0.2 * np.log(batch.mask.sum(-1).numpy()) if discrete else -2
    assert not discrete or len(np.unique(goal)) > 2
    expected = (log_alpha * (entropy - goal) - value)[real].mean()
    loss = sum(algorithm.loss(nets, prepared.replace(**columns)).values())
    assert loss[batch.valid].mean().item() == pytest.approx(expected, rel=1e-3)


def test_masacs_critic_reads_teammates_actions_but_not_its_own_twice():
    _, nets, batch = a_batch("masac", {})
    nudged = batch.action[0].clone()
    nudged[:, 0] += 0.5
    before, after = (nets.critic.context(batch.replace(action=[a])) for a in (batch.action[0], nudged))
    assert ((after - before).abs().amax((0, 2)) > 1e-4).tolist() == [False, True, True, True]


@pytest.mark.parametrize("rival", ["rival", "random"])
def test_masacs_critic_reads_the_actions_of_its_side_and_the_observations_of_all(rival):
    names = ("own", "mate", "rival")
    task = scenario(
        lambda w: [w.add_agents(name, 1, covey.Disc(), collide=False) for name in names],
        observe=lambda w: {name: w[name].pos for name in names},
        reward=lambda w: dict.fromkeys(names, torch.zeros(w.num_envs)),
    )
    _, nets, trainer = trained(task, "masac", 200, sides=[["own", "mate"], ["rival"]], policies={"rival": rival})

    def responds(other, column):
        """The columns of a batch are worked out once, so the two values come from two batches of the same rows."""
        state = nets.generator.get_state()
        batch = replayed(trainer)
        nets.generator.set_state(state)
        seen = list((changed := replayed(trainer)).others.values())[other]
        setattr(seen, column, nested.apply(lambda x: x + 0.5, getattr(seen, column)))
        return not torch.equal(nets.critic(batch, batch.action), nets.critic(changed, batch.action))

    assert [responds(other, column) for other in (0, 1) for column in ("obs", "action")] == [True, True, True, False]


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
        values = policy.inspect(obs[0, 0], torch.ones(4, dtype=torch.bool)).q
        torch.testing.assert_close(expected, (values / 2).where(mask[0, 0], -torch.inf).softmax(0))


def test_a_squashed_gaussian_matches_its_frequencies_and_the_tanh_formula():
    policy, nets, _ = trained(
        Bandit(gym.Box(2, 6, (1,)), pay=lambda obs, action: 0.2 * action[0]), "sac", 200, algo_args=RAW
    )
    obs, points = torch.ones(200_000, 1, 1), torch.linspace(2.01, 5.99, 200)[:, None, None]
    density = policy.log_prob(obs[:200], points).exp().flatten()
    counts = policy.act(obs, deterministic=False).histc(10, 2, 6) / 200_000
    torch.testing.assert_close(counts, 0.02 * density.view(10, 20).sum(1), atol=0.005, rtol=0)
    mean, log_std = nets.actor.network(obs[:1]).flatten().tolist()
    share = (points.flatten().double() - 4) / 2
    formula = torch.distributions.Normal(mean, np.exp(log_std)).log_prob(share.atanh()).exp() / (2 * (1 - share**2))
    torch.testing.assert_close(density.double(), formula, rtol=1e-3, atol=1e-6)
    assert policy.log_prob(obs[:1], torch.full((1, 1, 1), 6.5)) == -torch.inf


@dataclass(frozen=True, kw_only=True)
class UnmaskedTargets(covey.DQN):
    def prepare(self, nets, batch):
        return super().prepare(nets, batch.replace(next=batch.next.replace(mask=None)))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("double", "n_step"), [(False, 1), (True, 1), (True, 2)])
@pytest.mark.parametrize("masked", [True, False])
def test_q_values_are_exact_with_masked_targets_and_wrong_without(masked, double, n_step):
    chosen = RAW | {
        "gamma": 0.9,
        "double": double,
        "dueling": False,
        "n_step": n_step,
        "huber_delta": None,
        "updates_per_step": 3,
        "final_epsilon": 1,
    }
    algo = "dqn" if masked else UnmaskedTargets
    policy, *_ = trained(Ladder, algo, 3000, algo_args=chosen | {"hidden": (32,), "lr": 0.02})
    obs = (torch.eye(3) / 3 + 0.5)[:, None]
    q = policy.inspect(obs, torch.ones(3, 1, 3, dtype=torch.bool)).q[:, 0]
    second = 0.9 * (1 if n_step == 1 else 0.5)  # An n-step return averages over the random actions in between.
    first = 0.9 * (1.9 if n_step == 1 else 0.5 + 0.9)
    error = torch.cat([q[0], q[1, :2], q[2, :2]]) - torch.tensor(
        [first, 1 + first, 10 + first, second, 1 + second, 0, 1]
    )
    assert error.abs().max() < 0.1 if masked else error.abs().max() > 0.5


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("algo", ["dqn", "vdn", "qmix", "sac", "masac"])
@pytest.mark.parametrize(("terminates", "worth"), [(False, 5), (True, 1)])
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(algo, terminates, worth):
    ending = {"terminated": lambda w: w.steps >= 1} if terminates else {}
    task = scenario(
        robots(2), observe=lambda w: torch.ones(w.num_envs, 2, 1), reward=lambda w: torch.ones(w.num_envs), **ending
    )
    soft = {"temperature": 1e-4, "learn_temperature": False} if "sac" in algo else {}
    policy, _, trainer = trained(
        task,
        algo,
        1500,
        algo_args=RAW | {"gamma": 0.8, "updates_per_step": 2, "target_rate": 0.3} | soft,
        env_args={"max_steps": 2},
    )
    value = policy.inspect(covey.make(task, 1, continuous_actions=bool(soft)).reset()).value
    assert value.mean().item() == pytest.approx(worth, abs=0.1)
    # A third or a half of the buffer's rows only close an episode, and have no value.
    assert soft or trainer.metrics()["agents/q_mean"] == pytest.approx(worth, abs=0.1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ["vdn", "qmix"])
@pytest.mark.parametrize(("sides", "values"), [([["agents_0", "agents_1"], ["agents_2"]], [1, 1, -2]), (None, [0] * 3)])
def test_one_policy_that_plays_two_sides_has_a_value_for_each(algo, sides, values):
    task = scenario(
        robots(3),
        observe=lambda w: torch.eye(3).expand(w.num_envs, 3, 3),
        reward=lambda w: torch.tensor([1.0, 1, -2]).expand(w.num_envs, 3),
        terminated=lambda w: w.steps >= 1,
    )
    policy, nets, _ = trained(task, algo, 1500, algo_args=RAW | {"updates_per_step": 2}, sides=sides)
    assert algo == "vdn" or len(nets.mixer.hypers) == (2 if sides else 1)
    step = covey.make(task, 1, continuous_actions=False).reset()
    assert policy.inspect(step).value[0].tolist() == pytest.approx(values, abs=0.05)


def test_discrete_sacs_temperature_does_not_run_away_where_one_action_is_legal():
    _, nets, _ = trained(Bandit(gym.Discrete(50), np.int8(np.arange(50) == 7)), "sac", 1000)
    assert nets.log_temperatures.exp().item() == pytest.approx(0.1)


@pytest.mark.slow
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


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("algo", ["dqn", "sac"])
@pytest.mark.parametrize(("cost", "expected"), [(1, 0), (-1, 6)])
def test_a_turn_based_agent_learns_from_its_own_rewards(algo, cost, expected):
    policy, *_ = trained(Gift, algo, 2000, algo_args={"n_step": 1}, env_args={"cost": cost})
    assert covey.evaluate(policy, Gift, episodes=1, env_args={"cost": cost}).return_mean == expected


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("share", "sides"),
    [(True, [["buyer"], ["seller"]]), (False, [["buyer"], ["seller"]]), (True, [["buyer", "seller"]])],
)
@pytest.mark.parametrize("algo", ["dqn", "vdn", "qmix", "sac", "masac"])
def test_groups_with_agents_that_come_and_go_each_learn(algo, share, sides):
    policy, *_ = trained(Market, algo, 1200, algo_args={"share_weights": share, "n_step": 1, "gamma": 0.5}, sides=sides)
    assert [group.return_mean for group in covey.evaluate(policy, Market, episodes=1).groups.values()] == [1.5, 4]


@pytest.mark.slow
@settings(max_examples=30)
@given(any_space, any_space)
def test_any_spaces_train_with_no_illegal_action_or_are_refused_with_what_would_work(actions, observations):
    group = group_with(actions, 1)
    boxes = [head.box for head in heads_of(group) if head.box is not None]
    mask = nested.apply(lambda part: part.numpy(), random_mask(group, ()))
    for algo, fits in (("qmix", not boxes), ("sac", True)):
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


CHANGED |= {"communication": "gnn", "link_range": 0.1, "memory": "gru", "td_lambda": 0.5, "policy_delay": 3}
NEEDS = dict.fromkeys(("message_units", "link_range"), ("communication", "gnn"))
NEEDS |= dict.fromkeys(("memory_units", "sequence_length"), ("memory", "gru"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [covey.QMIX, covey.SAC, covey.TD3])
def test_every_setting_has_an_effect(kind):
    needs = NEEDS | ({"temperature": ("exploration", "soft")} if kind is covey.QMIX else {})

    def weights(name, value):
        env = "simple_spread" if kind is covey.QMIX else "warehouse"
        settings = dict([needs[name]] if name in needs else []) | ({name: value} if value is not None else {})
        policy, *_ = trained(env, kind.name, 240, algo_args=settings)
        return torch.cat([tensor.flatten() for tensor in mapping_of(policy).all_modules.parameters()])

    usual, idle = weights("", None), []
    for name, default in options.values(kind()).items():
        if name == "image_axes":
            continue
        changed = CHANGED.get(name) or (not default if isinstance(default, bool) else type(default)(default / 4))
        changed = 0.9 if name in ("final_epsilon", "epsilon_decay_share") else changed
        idle += [name] * torch.equal(weights(name, None) if name in needs else usual, weights(name, changed))
    assert idle == []


def test_a_conditional_head_is_valued_beside_heads_of_other_shapes():
    space = gym.Tuple([gym.MultiDiscrete([3, 4]), gym.MultiBinary(5)])
    heads = heads_of(group_with(space, parents={(0, 1): (0, 0)}))
    tables = [torch.ones(2, 7, 1, *heads.mask_shape(head)) for head in heads]  # two critics
    action = [torch.zeros(7, 1, *head.shape, dtype=torch.long) for head in heads]
    assert torch.equal(QValues(heads, tables).of(action), torch.full((2, 7, 1), 7.0))
