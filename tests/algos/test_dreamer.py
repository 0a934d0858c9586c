import math

import gymnasium
import gymnasium.spaces as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings

import covey
from covey.algos.dreamer import SIZES, maths
from covey.algos.dreamer.predictions import Decoder
from covey.algos.dreamer.rssm import RSSM, ModelState
from covey.core import spaces
from covey.nn.distribution import mix_uniform
from covey.policy.facade import mapping_of
from covey.util import nested, options
from tests.support.envs import Bandit, Counter, Gift, Market
from tests.support.learners import Jackpot, replayed, trained
from tests.support.tasks import any_space, group_with, random_mask

IDLE = {"warmup_steps": 10**6, "normalize_obs": False, "minibatch_size": 800, "sequence_length": 8}
TINY = SIZES["tiny"]


def turns_of(trainer):
    """Replayed turns as the model learns from them, ``[time, sequence]``. A sequence is one agent's."""
    return trainer.algorithm.prepare(trainer.learners[0].nets, replayed(trainer)).map(lambda x: x.flatten(1, 2))


def dreamt(trainer):
    """A minibatch as the actor's loss gets it."""
    algorithm, nets = trainer.algorithm, trainer.learners[0].nets
    with torch.no_grad():
        (batch,) = algorithm.minibatches(nets, algorithm.prepare(nets, replayed(trainer)))
        return algorithm.imagine(nets, batch.replace(**algorithm.model_loss(nets, batch)[1]))


def test_symlog_and_its_inverse():
    x = torch.tensor([-(math.e**2) + 1, -0.0, 1e-9, math.e - 1, 1e8])
    torch.testing.assert_close(maths.symlog(x), torch.tensor([-2, 0, 1e-9, 1, 18.420681]))
    torch.testing.assert_close(maths.symexp(maths.symlog(x)), x, atol=0, rtol=1e-5)


def test_two_hot_splits_a_value_between_its_neighbours_and_reads_back():
    values = torch.tensor([0, math.expm1(0.25 * 40 / 254), -math.expm1(2.5 * 40 / 254), 1e30, -1e30])
    bins, weights = maths.two_hot(values)
    assert bins.tolist() == [[127, 128], [127, 128], [124, 125], [253, 254], [0, 1]]
    torch.testing.assert_close(weights, torch.tensor([[1, 0], [0.75, 0.25], [0.5, 0.5], [0, 1], [1, 0]]))
    probs = torch.zeros(5, 255).scatter(1, bins, weights)
    torch.testing.assert_close(maths.two_hot_mean(probs)[:3], values[:3])
    log_probs = -torch.arange(255.0).expand(3, 255)
    torch.testing.assert_close(maths.two_hot_loss(log_probs, values[:3]), torch.tensor([127, 127.25, 124.5]))


def test_each_kl_term_moves_one_side_and_only_beyond_the_free_nat():
    posterior = torch.tensor([[[0.9, 0.8], [0.1, 0.2]], [[0.6, 0.5], [0.4, 0.5]]], requires_grad=True)
    prior = torch.tensor([[[0.1, 0.5], [0.9, 0.5]], [[0.5, 0.5], [0.5, 0.5]]], requires_grad=True)
    expected = 0.8 * math.log(9) + 0.8 * math.log(1.6) + 0.2 * math.log(0.4)
    for loss, moved in zip(maths.kl_losses(posterior, prior), ([False, True], [True, False]), strict=True):
        assert loss.tolist() == pytest.approx([expected, 1])
        slopes = torch.autograd.grad(loss.sum(), (posterior, prior), materialize_grads=True)
        assert [bool(slope[0].any()) for slope in slopes] == moved
        assert not any(slope[1].any() for slope in slopes)


def test_lambda_returns_on_fixed_numbers():
    reward, discount, value = torch.tensor([[1.0, 2, 3], [0.5, 0, 0.9], [10, 20, 30]])
    assert maths.lambda_returns(reward, discount, value, 0.75).tolist() == pytest.approx([1 + 0.5 * 4, 2, 30])
    assert maths.lambda_returns(reward, discount, value, 0).tolist() == pytest.approx([6, 2, 30])


def test_returns_are_scaled_by_their_percentile_range_but_never_magnified():
    returns = torch.arange(101.0)
    returns[-1] = 1e9
    assert maths.spread(returns[torch.randperm(101)]) == 90
    assert [maths.scaled(torch.tensor(9.0), torch.tensor(spread)) for spread in (4.5, 0.01)] == [2, 9]


def test_uniform_mixing_covers_only_the_legal_actions():
    legal = torch.tensor([True, True, False])
    mixed = mix_uniform(torch.tensor([99.0, 0, 500]), legal, 0.01)
    assert mixed[legal].exp().tolist() == pytest.approx([0.995, 0.005])


def test_latents_are_drawn_by_their_chances_and_read_alike_as_places_or_one_hot():
    rssm, chances = RSSM(TINY, 1), torch.randn(TINY.classes, TINY.latents).softmax(0)
    places = rssm.draw(chances.expand(20_000, -1, -1), torch.Generator())
    hot = torch.zeros(20_000, chances.numel()).scatter(1, places, 1)
    torch.testing.assert_close(hot.mean(0), chances.flatten(), atol=0.012, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(rssm.latent(places), rssm.latent(hot))


@pytest.mark.parametrize("size", [40, 1000])
def test_starts_rewards_actions_and_masks_line_up_in_replayed_sequences(size):
    turns = turns_of(trained(lambda: Counter(4), "dreamer", 300, 2, IDLE | {"buffer_size": size})[2])
    count, (action,), follows = turns.obs[..., 0], turns.action, turns.follows[1:]
    assert torch.equal(turns.mask, (torch.arange(4) + turns.obs) % 2 == 0)
    assert turns.mask.gather(2, action[..., None])[count < 4].all()
    assert not turns.follows[0].any()
    assert torch.equal(follows, count[1:] > 0)
    assert torch.equal(count[1:], (count[:-1] + 1) % 5)
    assert torch.equal(turns.reward[1:], action[:-1] * follows.float())
    assert torch.equal(~turns.alive[1:], (count[1:] == 4) & (action[:-1] == 1))  # Action 3 meets the time limit.
    assert len(turns.alive[count == 4].unique()) == 2


def test_learning_follows_the_same_states_as_acting_and_forgets_at_a_new_life():
    _, nets, trainer = trained(lambda: Counter(4), "dreamer", 100, 2, IDLE)
    agent, turns = nets.actor, turns_of(trainer)
    seen, action = agent.senses(turns.obs, turns.mask), agent.policy.features(turns.action)
    states, _ = agent.rssm.observe(seen, action, turns.follows, torch.Generator())
    memory, twin = torch.zeros_like(states.recurrent[0]), torch.Generator()
    for t, follows in enumerate(turns.follows):
        state = agent.state(covey.Batch(obs=turns.obs[t], mask=turns.mask[t], memory=memory * follows[:, None]), twin)
        assert torch.isclose(state.recurrent, states.recurrent[t], atol=1e-4).all(-1).float().mean() > 0.97
        memory = agent.advance(state, [turns.action[0][t]])
    assert torch.equal(states.recurrent.any(-1), turns.follows)


@pytest.mark.parametrize("masked", [True, False])
def test_imagined_actions_keep_to_the_real_mask_and_then_to_the_predicted_ones(masked):
    _, nets, trainer = trained(Counter, "dreamer", 500, algo_args={"imagine_masks": masked, "policy_lr": 1e-9})
    assert trainer.metrics()["agents/false_legal"] == trainer.metrics()["agents/false_illegal"] == 0
    dream = dreamt(trainer).dream
    legal = nets.legal(dream.model_state).gather(2, dream.action[0][..., None])
    assert legal.all() if masked else legal.float().mean() < 0.7


def test_the_first_imagined_mask_is_real_and_a_predicted_one_is_never_empty():
    _, nets, trainer = trained(Bandit(gym.Discrete(3), np.int8([1, 0, 1])), "dreamer", 200)
    nets.legal.head.tail[-1].bias.data.copy_(torch.tensor([-900, -500, -900]))
    batch = dreamt(trainer)
    dream, real = batch.dream, batch.alive.flatten()[batch.dream.starts]
    figures = trainer.algorithm.diagnostics(nets, batch)
    assert dream.action[0][0, real].unique().tolist() == [0, 2]
    assert dream.action[0][1:].unique().tolist() == [1]
    assert figures["entropy"] <= math.log(2)
    assert figures["false_legal"] == figures["false_illegal"] == 1


class Hundred(gymnasium.Env):
    """RLlib's style: 100 actions, of which a random few are legal, and any other raises."""

    action_space = gym.Discrete(100)
    observation_space = gym.Dict(observations=gym.Box(-1, 1, (5,)), action_mask=gym.Box(0, 1, (100,)))

    def show(self):
        self.legal = np.float32(self.np_random.permutation(100) < 5)
        return {"observations": np.float32(self.np_random.uniform(-1, 1, 5)), "action_mask": self.legal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        if not self.legal[action]:
            raise RuntimeError(f"illegal action {action}")
        self.t += 1
        return self.show(), action / 100, False, self.t == 10, {}


def test_one_word_swaps_ppo_for_dreamer_on_an_env_that_raises_on_an_illegal_action(tmp_path):
    for algo in ("ppo", "dreamer"):
        covey.train(Hundred, algo, steps=1150, out=tmp_path / algo, verbose=False)
        for deterministic in (True, False):
            result = covey.evaluate(tmp_path / algo, Hundred, episodes=20, deterministic=deterministic)
            assert (result.episodes, result.illegal_actions) == (20, 0)


@pytest.mark.slow
def test_it_learns_to_give_up_small_rewards_for_a_masked_jackpot():
    chosen = {"sequence_length": 8, "minibatch_size": 128, "imagined_steps": 8, "imagined_starts": 64}
    policy, *_ = trained(Jackpot, "dreamer", 3000, algo_args=chosen | {"warmup_steps": 2000, "updates_per_step": 3})
    assert covey.evaluate(policy, Jackpot, episodes=1).return_mean == 20


def test_sampled_frequencies_match_log_prob():
    policy, *_ = trained(Counter, "dreamer", 200)
    obs, mask = torch.ones(40_000, 1, 1), torch.tensor([True, True, False, True]).expand(40_000, 1, 4)
    expected = policy.log_prob(obs[:4], torch.arange(4)[:, None], mask[:4]).exp().flatten()
    frequencies = policy.act(obs, mask, deterministic=False).flatten().bincount(minlength=4) / 40_000
    torch.testing.assert_close(frequencies, expected, atol=0.008, rtol=0)
    assert frequencies[2] == expected[2] == 0


@pytest.mark.slow
@settings(max_examples=25)
@given(any_space, any_space)
def test_any_spaces_train_with_no_illegal_action(actions, observations):
    mask = nested.apply(lambda part: part.numpy(), random_mask(group_with(actions, 1), ()))
    trainer = trained(Bandit(actions, mask, observations), "dreamer", 24, 2, {"warmup_steps": 16})[2]
    assert trainer.metrics()["agents/grad_norm"] > 0


@pytest.mark.parametrize("image", [gym.Box(0, 255, (3, 21, 37), np.uint8), gym.MultiBinary([7, 7, 4])])
def test_the_decoder_learns_to_draw_an_image_beside_other_parts(image):
    space = gym.Dict(image=image, choice=gym.Discrete(3, start=1))
    obs = nested.apply(torch.ones_like, spaces.example(space, 1))
    decoder, state = Decoder(space, TINY), ModelState(torch.ones(1, TINY.state), torch.arange(TINY.latents)[None])
    optimizer, losses = torch.optim.Adam(decoder.parameters(), 0.01), []
    for _ in range(40):
        optimizer.zero_grad()
        (loss := decoder.loss(state, obs)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
    assert trained(Bandit(gym.Discrete(2), None, space), "dreamer", 120)[2].metrics()["agents/obs_loss"] > 0


def test_agents_that_take_turns_or_come_and_go_each_have_their_own_sequences():
    turns = turns_of(trained(Gift, "dreamer", 400, 2, IDLE, env_args={"cost": 0.25})[2])
    pairs = torch.stack([turns.action[0][:-1], turns.reward[1:]], -1)[turns.follows[1:]]
    assert set(map(tuple, pairs.tolist())) == {(gave, 2 * got - 0.25 * gave) for gave in (0, 1) for got in (0, 1)}
    turns = turns_of(trained(Market, "dreamer", 400, 2, IDLE)[2]).map(lambda x: x.unflatten(1, (-1, 2)))
    learned = [turns.obs[..., i, 0][turns.valid[..., i]].unique().tolist() for i in (0, 1)]
    assert learned == [[0, 1], [2, 3, 4]]


def test_each_of_two_groups_learns_a_model():
    metrics = trained(Market, "dreamer", 160)[2].metrics()
    assert min(metrics["buyer/obs_loss"], metrics["seller/obs_loss"]) > 0


@pytest.mark.slow
def test_every_setting_has_an_effect():
    def weights(**chosen):
        policy, *_ = trained(Counter, "dreamer", 230, algo_args=chosen)
        return torch.cat([tensor.flatten() for tensor in mapping_of(policy).all_modules.parameters()])

    changed = {"model_size": "xxs", "buffer_size": 100, "max_grad_norm": 1e-4, "warmup_steps": 50, "minibatch_size": 32}
    changed |= {"sequence_length": 3, "imagined_starts": 2, "imagined_steps": 2}
    usual, idle = weights(), []
    for name, default in options.values(covey.Dreamer()).items():
        if name in ("communication", "message_units", "link_range", "image_axes"):  # These are refused here.
            continue
        value = changed.get(name) or (not default if isinstance(default, bool) else type(default)(default / 4))
        idle += [name] * torch.equal(usual, weights(**{name: value}))
    assert idle == []
