import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import covey
from covey import connectors as stock
from covey.connectors.pipeline import Pipeline
from covey.policy.facade import mapping_of
from tests.support.envs import Bandit, Counter, Gift, InObs, Recall


def train(env, *connectors, steps=30, num_envs=1, algo="ppo", **keywords):
    keywords["algo_args"] = {"normalize_obs": False, "rollout_steps": 10} | keywords.get("algo_args", {})
    return covey.train(env, algo, steps=steps, num_envs=num_envs, connectors=connectors, verbose=False, **keywords)


def through(space, obs, *connectors):
    pipeline = Pipeline(connectors, space, gym.Discrete(2))
    flow = stock.Flow(obs=obs, mask=None, acting=torch.ones(1, 1, dtype=torch.bool))
    pipeline.to_policy(flow, {name: value[None, None] for name, value in pipeline.initial.items()})
    return pipeline.observation_space, flow


@pytest.fixture
def spy():
    """A connector that keeps the observations it is shown and the learner's batches."""

    class Spy(covey.Connector):
        seen, batches = [], []

        def to_policy(self, flow):
            self.seen.append(flow.obs)

        def to_learner(self, batch):
            self.batches.append(batch)

    return Spy()


class OwnMask(covey.Connector):
    def observation_space(self, space, action_space):
        return space["observation"]

    def to_policy(self, flow):
        flow.obs, flow.mask = flow.obs["observation"], flow.obs["action_mask"]


@pytest.mark.parametrize("algo", ["ppo", "a2c", "pg"])
@pytest.mark.parametrize("connector", [OwnMask(), stock.MaskFromObs()])
def test_a_connectors_mask_holds_in_acting_and_in_the_update(connector, algo, spy):
    rows, settings = [], {"normalize_obs": True} | ({"epochs": 1} if algo == "ppo" else {})
    policy = train(
        InObs,
        connector,
        spy,
        algo=algo,
        env_args={"mask": False},
        algo_args=settings,
        callbacks=[lambda row, _: rows.append(row)],
    )
    assert max(abs(row["agents/kl"]) for row in rows) < 1e-9  # And the env raises on an illegal action.
    assert spy.batches[0].mask[:2, 0, 0].tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]
    assert policy.act_single({"observation": [0.0], "action_mask": [0, 0, 0, 1]}) == 3


def test_a_value_put_aside_is_there_on_the_way_back_and_in_the_learners_batch(spy):
    class Echo(covey.Connector):
        def to_policy(self, flow):
            flow.extras["asked"] = flow.obs

        def to_env(self, flow):
            flow.action = flow.extras["asked"]

    bandit = Bandit(gym.Discrete(9), None, gym.Discrete(9))
    train(bandit, Echo(), spy)
    assert [a for batch in spy.batches for a in batch.extras["asked"].flatten().tolist()] == bandit.actions
    assert len(set(bandit.actions)) > 4


def test_one_hot_takes_a_depth_per_channel():
    space = gym.Dict(image=gym.Box(0, 255, (1, 2, 2), np.uint8), turn=gym.Discrete(3, start=1))
    obs = {"image": torch.tensor([[[[[2, 0], [0, 1]]]]], dtype=torch.uint8), "turn": torch.tensor([[3]])}
    declared, flow = through(space, obs, stock.OneHot("image", depths=(3, 2)), stock.OneHot())
    assert declared == gym.Dict(image=gym.MultiBinary([1, 2, 5]), turn=gym.MultiBinary(3))
    assert flow.obs["image"].flatten().tolist() == [0, 0, 1, 1, 0, 1, 0, 0, 0, 1]
    assert flow.obs["turn"].flatten().tolist() == [0, 0, 1]
    assert through(space, obs, stock.Flatten())[1].obs.flatten().tolist() == [2, 0, 0, 1, 0, 0, 1]
    with pytest.raises(ValueError, match="holds 2, beyond"):
        through(space, obs, stock.OneHot("image", depths=(2, 2)))


def test_stacked_frames_start_as_zeros_in_each_episode_and_the_final_one_is_only_looked_at(spy):
    def shifted():
        return gymnasium.wrappers.TransformObservation(Counter(), lambda obs: obs + 1, Counter.observation_space)

    train(shifted, stock.FrameStack(3), spy, steps=5)
    assert spy.batches[0].obs.flatten(1).tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1], [0, 1, 2]]
    assert [2, 3, 4] in [obs.flatten().tolist() for obs in spy.seen]


def test_the_previous_action_and_reward_follow_an_agents_own_turns(spy):
    class Give(covey.Connector):
        def to_env(self, flow):
            flow.action = torch.ones_like(flow.action)

    policy = train(Gift, stock.Previous(), Give(), spy, steps=6, env_args={"cost": 0.5})
    obs, acting = spy.batches[0].obs, spy.batches[0].acting
    assert obs["prev_reward"][acting].flatten().tolist() == [0, 2, 1.5, 1.5, 0, 2]
    assert obs["prev_action"][acting].tolist() == [[0, 0], [0, 0], [0, 1], [0, 1], [0, 0], [0, 0]]
    env, spy.seen[:] = covey.make(Gift, cost=0.5), []
    step = env.reset()
    for _ in range(6):
        step = env.step(policy(step))
    assert torch.equal(torch.stack([seen["prev_reward"] for seen in spy.seen]), obs["prev_reward"])
    policy.log_prob([[0]], [[1]], prev_action=[[0]], prev_reward=[[7.0]])
    assert (spy.seen[-1]["prev_action"].tolist(), spy.seen[-1]["prev_reward"].item()) == ([[[1, 0]]], 7)


def test_rescaled_actions_fill_the_envs_range_and_log_prob_is_their_density():
    policy = train(Bandit(gym.Box(10, 30, (1,))), stock.RescaleActions(), algo_args={"initial_std": 0.1})
    obs = torch.zeros(20_000, 1, 1)
    drawn = policy.act(obs, deterministic=False)
    assert (drawn.mean().item(), drawn.std().item()) == (pytest.approx(20, abs=1), pytest.approx(1, abs=0.1))
    expected = torch.distributions.Normal(drawn.mean(), drawn.std()).log_prob(drawn[:9])[..., 0]
    torch.testing.assert_close(policy.log_prob(obs[:9], drawn[:9]), expected, atol=0.06, rtol=0)


def test_rewards_are_scaled_for_the_learner_but_not_in_the_logs(spy):
    rows = []
    bandit = Bandit(gym.Discrete(2), pay=lambda obs, action: 1000 * obs.item())
    train(bandit, stock.NormalizeRewards(), spy, callbacks=[lambda row, _: rows.append(row)])
    assert spy.batches[0].reward.std(correction=0).item() == pytest.approx(1)
    assert rows[-1]["return_mean"] > 300


def test_the_normaliser_never_touches_a_mask_or_a_choice(spy):
    train(InObs, stock.NormalizeObs(), spy, steps=300)
    batch = spy.batches[-1]
    assert sorted(set(batch.obs.round(decimals=1).flatten().tolist())) == pytest.approx([-1.2, 0, 1.2])
    assert batch.mask.dtype == torch.bool
    assert through(gym.Discrete(9), torch.tensor([[7]]), stock.NormalizeObs())[1].obs.item() == 7


class Shift(covey.Connector):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def to_policy(self, flow):
        flow.obs = flow.obs + self.by


class Tiny(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(space.shape[0], 3)

    def forward(self, obs):
        return self.layer(obs)


def test_connectors_and_encoders_are_saved_with_the_policy_and_the_users_own_are_asked_for(tmp_path):
    policy = train(Recall, stock.OneHot(), stock.FrameStack(2), Shift(3), stock.Flatten(), encoder=Tiny, out=tmp_path)
    with pytest.raises(ValueError, match=r"load\(run, code=\{'Shift': Shift, 'Tiny': Tiny\}\)"):
        covey.load(tmp_path)
    loaded = covey.load(tmp_path, code={"Shift": Shift, "Tiny": Tiny})
    for each in (policy, loaded):
        each.act([[1]])
    assert torch.equal(loaded.log_prob([[2]], [[0]]), policy.log_prob([[2]], [[0]]))


def test_a_connector_that_breaks_its_declared_space_is_named():
    class Liar(covey.Connector):
        def to_policy(self, flow):
            flow.obs = flow.obs.repeat(1, 1, 2)

    with pytest.raises(ValueError, match="Liar does not keep to the space"):
        train(Counter, Liar())
    with pytest.raises(ValueError, match="put OneHot or Flatten before it"):
        train(Recall, stock.FrameStack())


@pytest.mark.filterwarnings("ignore:.*is text")
def test_minigrid_needs_only_stock_connectors():
    pieces = (stock.OneHot("image", depths=(11, 6, 3)), stock.OneHot(), stock.FrameStack(2))
    (module,) = mapping_of(train("gym:minigrid:MiniGrid-DoorKey-5x5-v0", *pieces)).modules.values()
    assert module.task.observation_space == gym.Dict(direction=gym.MultiBinary(8), image=gym.MultiBinary([7, 7, 40]))


def test_an_object_that_its_class_cannot_remake_is_asked_for_itself(tmp_path):
    encoder, shift = Tiny(Counter.observation_space), Shift(torch.ones(1))
    policy = train(Counter, shift, encoder=encoder, out=tmp_path)
    with pytest.raises(ValueError, match="'Shift': <the object>, 'Tiny': <the object>"):
        covey.load(tmp_path)
    with pytest.raises(ValueError, match="could not be saved"):
        covey.load(tmp_path, code={"Shift": Shift, "Tiny": encoder})
    loaded = covey.load(tmp_path, code={"Shift": shift, "Tiny": encoder})
    torch.testing.assert_close(*(mapping_of(each).weights() for each in (loaded, policy)), atol=0, rtol=0)
    found = (each.log_prob([[[1.0]]], [[0]], allow_unmasked=True) for each in (loaded, policy))
    torch.testing.assert_close(*found, atol=0, rtol=2e-7)  # A product's last bit depends on where its weights lie.


def test_an_approach_is_rewarded_within_a_life_and_only_for_learning(spy):
    rows = []
    train(Counter, stock.RewardApproach((0,), 10), spy, callbacks=[lambda row, _: rows.append(row)])
    batch = spy.batches[0]
    bonus = (batch.reward - batch.action)[:, 0, 0]  # The env pays each action its number.
    assert bonus[:6].tolist() == [-10, -10, 0, -10, -10, 0]
    assert bonus[-1] == 0
    assert rows[-1]["return_mean"] > 0


@pytest.mark.parametrize("algo", ["dqn", "sac"])
@pytest.mark.parametrize("connector", [OwnMask(), stock.MaskFromObs()])
def test_a_connectors_mask_reaches_the_replay_buffer(connector, algo, spy):
    pieces = connector, stock.Previous(), stock.NormalizeRewards(), spy
    train(InObs, *pieces, algo=algo, env_args={"mask": False}, algo_args={"warmup_steps": 8})
    batch = spy.batches[-1]
    assert batch.mask.sum(-1).unique().tolist() == [2]
    assert batch.mask.gather(-1, batch.action[..., None])[batch.acting].all()
