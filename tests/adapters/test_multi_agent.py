import pytest
import torch

import covey
from covey.policy.facade import mapping_of
from tests.support.envs import Gift, Market

TICTACTOE = "pettingzoo:classic/tictactoe-v3"
QUICK = {"num_envs": 10, "algo_args": {"rollout_steps": 20, "lr": 0.02, "hidden": (16,)}, "verbose": False}


def test_agents_are_grouped_by_name_and_may_leave_or_join_late():
    env = covey.make(Market)
    assert {name: group.ids for name, group in env.groups.items()} == {
        "buyer": ("buyer_0", "buyer_1"),
        "seller": ("seller",),
    }
    assert env.reset()["buyer"].alive.tolist() == [[True, False]]
    steps = [env.step({"buyer": torch.ones(1, 2).long(), "seller": torch.ones(1, 1).long()}) for _ in range(4)]
    assert [step["buyer"].acting[0].tolist() for step in steps] == [[0, 0], [0, 1], [0, 1], [1, 0]]
    assert [step["buyer"].reward[0].tolist() for step in steps] == [[1, 0], [0, 0], [0, 1], [0, 1]]
    assert [step["buyer"].terminated[0].tolist() for step in steps] == [[1, 0], [0, 0], [0, 0], [0, 0]]
    assert [step["buyer"].truncated[0].tolist() for step in steps] == [[0, 0], [0, 0], [0, 0], [0, 1]]
    assert (steps[3].final.state.item(), steps[3].state.item()) == (4, 0)


def test_groups_can_be_chosen():
    env = covey.make(Market, groups={"early": ["buyer_0"], "late": ["buyer_1"], "shop": ["seller"]})
    assert list(env.groups) == ["early", "late", "shop"]
    with pytest.raises(ValueError, match="different spaces"):
        covey.make(Market, groups={"all": Market.possible_agents})
    with pytest.raises(ValueError, match="'seller' 0 times"):
        covey.make(Market, groups={"buyers": ["buyer_0", "buyer_1"]})


def test_a_turn_based_game_rewards_and_ends_the_waiting_player_too():
    env = covey.make(TICTACTOE)
    step = env.reset()
    for turn, square in enumerate([0, 3, 1, 4, 2]):
        frame = step["agents"]
        assert (frame.acting[0].tolist(), frame.alive.all()) == ([turn % 2 == 0, turn % 2 == 1], True)
        assert frame.mask[frame.acting].sum() == 9 - turn
        step = env.step(torch.full((1, 2), square))
    assert (step["agents"].reward.tolist(), step["agents"].terminated.tolist()) == ([[1, -1]], [[True, True]])


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "mappo", "a2c", "pg"])
def test_groups_with_different_spaces_each_learn(algo):
    result = covey.evaluate(covey.train(Market, algo, steps=3000, **QUICK), Market, episodes=2)
    assert [group.return_mean for group in result.groups.values()] == [1.5, 4]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("algo", ["ppo", "a2c", "pg"])
@pytest.mark.parametrize(("cost", "expected"), [(1, 0), (-1, 6)])
def test_a_turn_based_agent_learns_from_its_own_rewards_and_not_its_opponents(algo, cost, expected):
    """Giving always helps the other player at once. Whether it helps the giver shows only while it waits."""
    policy = covey.train(Gift, algo, steps=4000, env_args={"cost": cost}, **QUICK)
    assert covey.evaluate(policy, Gift, episodes=2, env_args={"cost": cost}, deterministic=True).return_mean == expected


@pytest.mark.slow
def test_one_policy_can_play_several_groups_and_a_group_can_have_several_policies(tmp_path):
    split = {"groups": {"early": ["buyer_0"], "late": ["buyer_1"], "shop": ["seller"]}}
    shared = covey.train(Market, steps=2000, env_args=split, policies={"early": "buyer", "late": "buyer"}, **QUICK)
    assert list(mapping_of(shared).modules) == ["buyer", "shop"]
    assert covey.evaluate(shared, Market, episodes=1, env_args=split).return_mean == pytest.approx(7 / 3)
    covey.train(Market, steps=2000, policies={"buyer_1": "newcomer"}, out=tmp_path, **QUICK)
    apart = covey.load(tmp_path)
    assert list(mapping_of(apart).modules) == ["buyer", "newcomer", "seller"]
    assert apart.act(torch.tensor([[[0.0], [2.0]]]), group="buyer").tolist() == [[1, 1]]
    assert apart.act_single([2.0], group="buyer_1") == 1
    with pytest.raises(ValueError, match="cannot play both 'buyer' and 'seller'"):
        covey.train(Market, policies={"seller": "buyer"})
    with pytest.raises(ValueError, match="Did you mean 'seller'"):
        covey.train(Market, policies={"seler": "random"})


def always_give(frame):
    return torch.ones_like(frame.acting, dtype=torch.long)


@pytest.mark.slow
def test_opponents_can_be_scripted_frozen_or_random_and_do_not_count_in_the_return(tmp_path):
    generous = covey.train(Gift, steps=4000, env_args={"cost": -1}, **QUICK)
    before = {name: tensor.clone() for name, tensor in mapping_of(generous).weights().items()}
    for i, (opponent, expected) in enumerate([(always_give, 4), (generous, 4), ("random", 2)]):
        covey.train(Gift, steps=3000, policies={"p2": opponent}, out=tmp_path / str(i), **QUICK)
        policy = covey.load(tmp_path / str(i), code={"always_give": always_give} if i == 0 else None)
        assert covey.evaluate(policy, Gift).return_mean == pytest.approx(expected, abs=0.3)
    torch.testing.assert_close(mapping_of(generous).weights(), before, atol=0, rtol=0)
    assert covey.evaluate(policy, Gift, episodes=3, policies={"agents_1": always_give}).return_mean == 4
    with pytest.raises(ValueError, match=r"code=\{'always_give': always_give\}"):
        covey.load(tmp_path / "0")


@pytest.mark.slow
def test_self_play_improves_and_is_judged_against_a_fixed_opponent():
    rows = []
    policy = covey.train(
        TICTACTOE,
        steps=12_000,
        eval_every=6000,
        algo_args={"rollout_steps": 40, "minibatch_size": 128},
        callbacks=[lambda row, _: rows.append(row)],
        verbose=False,
    )
    assert rows[-1]["return_mean"] == 0
    assert rows[-1]["eval/best_return"] > 0.3
    assert covey.evaluate(policy, opponent="random").return_mean > 0.3


def test_a_random_opponent_obeys_a_mask_that_only_a_connector_knows():
    options = {
        "env_args": {"mask": False},
        "connectors": [covey.connectors.MaskFromObs()],
        "policies": {"player_2": "random"},
    }
    rows = []
    covey.train(TICTACTOE, steps=1000, callbacks=[lambda row, _: rows.append(row)], **options, **QUICK)
    assert rows[-1]["length_mean"] > 7  # An illegal move would end a game early.


def test_an_rllib_env_may_keep_its_sub_envs_in_agents():
    class Older(Gift):
        possible_agents = None
        agents, _agent_ids = (object(), object()), frozenset(["p1", "p2"])

    assert sorted(covey.make(Older).groups["agents"].ids) == ["p1", "p2"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("processes", [0, 2])
def test_acting_is_alive_itself_unless_an_agent_waits(processes):
    for name, some_wait in (("gym:CartPole-v1", False), ("pettingzoo:classic/tictactoe_v3", True)):
        with covey.make(name, 3, processes=processes, max_steps=3) as env:
            steps = [env.reset(), *(env.step(env.sample_actions()) for _ in range(4))]
        assert steps[3].final is not None
        assert all((step["agents"].acting is not step["agents"].alive) == some_wait for step in steps)
