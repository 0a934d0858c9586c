"""An [env] or [env, 1] reward is the team's: whoever has taken part in the episode earns it, alive or not."""

import pytest
import torch

import covey
from tests.support.tasks import robots
from tests.support.worlds import scenario


def come_and_go(world):
    """The first leaves after a step, the second joins then, the third stays, and the fourth never comes."""
    world["agents"].active = torch.stack([world.steps < 1, world.steps >= 1, world.steps >= 0, world.steps < 0], -1)


def ones(world, *shape):
    return torch.ones(world.num_envs, *shape)


OWN, TEAM = (
    torch.tensor([[1.0, 0, 1, 0], [0, 1, 1, 0], [0, 1, 1, 0]]),
    torch.tensor([[1.0, 0, 1, 0]] + [[1, 1, 1, 0]] * 2),
)
REWARDS = {
    "each agent's": (lambda w: ones(w, 4), OWN),
    "[env]": (lambda w: ones(w), TEAM),
    "[env, 1]": (lambda w: ones(w, 1), TEAM),
    "both": (lambda w: {"own": (2, ones(w, 4)), "team": (10, ones(w) > 0), "more": ones(w, 1)}, 2 * OWN + 11 * TEAM),
}


def task(reward):
    return scenario(robots(4), reset=come_and_go, after_step=come_and_go, reward=reward)


@pytest.mark.parametrize(("kind", "compiled"), [*((kind, False) for kind in REWARDS), ("both", True)])
def test_each_step_pays_those_that_have_joined_in_this_episode(kind, compiled):
    reward, expected = REWARDS[kind]
    env = covey.make(task(reward), 2, max_steps=3, compile=compiled)
    env.reset()
    frames = [env.step(env.sample_actions())["agents"] for _ in range(6)]
    assert torch.equal(torch.stack([frame.reward[1] for frame in frames]), expected.repeat(2, 1))
    if kind == "both":
        assert torch.equal(torch.stack([frame.reward_terms["team"][1] for frame in frames[:3]]), 10 * TEAM)


def test_a_snapshot_knows_who_has_joined():
    env, other = (covey.make(task(ones), 1) for _ in range(2))
    env.reset()
    env.step(env.sample_actions())
    other.restore(env.snapshot())
    assert other.step(other.sample_actions())["agents"].reward.tolist() == [[1, 1, 1, 0]]


@pytest.mark.slow
def test_a_compiled_round_logs_it():
    reward, expected = REWARDS["both"]
    rows, keywords = [], {"steps": 96, "num_envs": 2, "env_args": {"max_steps": 3}, "compile": True, "verbose": False}
    covey.train(task(reward), "pg", algo_args={"hidden": (4,)}, callbacks=[lambda row, _: rows.append(row)], **keywords)
    assert rows[-1]["return_mean"] == pytest.approx(expected.sum().item() / 3)
    assert rows[-1]["agents/reward/team"] == pytest.approx(10 * TEAM.sum().item() / 3)
