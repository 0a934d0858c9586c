"""TD3 and HAPPO, written as a user would write them: with public names only."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import gymnasium.spaces as gym
import pytest
import torch

import covey
from covey.training.run import Run
from tests.support.envs import Bandit
from tests.support.runs import assert_same_run, rows
from tests.support.worlds import scenario


@dataclass(frozen=True, kw_only=True)
class TD3(covey.OffPolicy):
    """Fujimoto et al. (2018), for one Box."""

    delay: int = covey.option(2, "critic steps for each of the actor's", least=1)
    noise: float = covey.option(0.2, "of exploration and of the target's actions, in half ranges", least=0)

    def actor(self, task):
        return covey.nn.SquashedActor(task, hidden=self.hidden)

    def build(self, nets):
        nets.critic = covey.nn.TwinCritic(nets.task, hidden=self.hidden)
        nets.target_actor = covey.nn.Target(nets.actor, self.target_rate)
        nets.target_critic = covey.nn.Target(nets.critic, self.target_rate)

    def disturbed(self, nets, action, most):
        low, high = (torch.as_tensor(end) for end in (nets.task.action_space.low, nets.task.action_space.high))
        noise = (self.noise * torch.randn(action[0].shape, generator=nets.generator)).clamp(-most, most)
        return [(action[0] + noise * (high - low) / 2).clamp(low, high)]

    def explore(self, nets, actor, batch):
        return {"action": self.disturbed(nets, actor(batch).mode(), 2)}

    def prepare(self, nets, batch):
        action = self.disturbed(nets, nets.target_actor(batch.next).mode(), 0.5)
        return batch.replace(target=batch.reward + batch.discount * nets.target_critic(batch.next, action).amin(0))

    def phases(self, nets):
        return {
            "critic": covey.Phase(self.critic_loss, [nets.critic]),
            "actor": covey.Phase(self.loss, [nets.actor], period=self.delay),
        }

    def critic_loss(self, nets, batch):
        return {"q_loss": (nets.critic(batch, batch.action) - batch.target).square().sum(0)}

    def loss(self, nets, batch):
        return {"policy_loss": -nets.critic(batch, nets.actor(batch).mode())[0]}

    def estimate(self, nets, batch):
        return {"value": nets.critic(batch, nets.actor(batch).mode()).amin(0)}


@dataclass(frozen=True, kw_only=True)
class HAPPO(covey.MAPPO):
    """Kuba et al. (2022). The agents of a side step in turn, each weighted by the new ratios of those before it."""

    joint: ClassVar[bool] = True
    share_weights: bool = False

    def phases(self, nets):
        agents = [
            actor.parameters_of(i)
            for actor, task in zip(nets.actors, nets.tasks, strict=True)
            for i in range(task.agents)
        ]
        order = torch.randperm(len(agents), generator=nets.generator).tolist()
        return {"critic": covey.Phase(self.critic_loss, [nets.critic])} | {
            f"agent_{i}": covey.Phase(
                functools.partial(self.agent_loss, i), agents[i], prepare=functools.partial(self.weigh, order[:k])
            )
            for k, i in enumerate(order)
        }

    def log_ratio(self, nets, batch):
        now = [actor(part).log_prob(part.action) for actor, part in zip(nets.actors, batch.parts, strict=True)]
        return (torch.cat(now, 1) - batch.log_prob) * batch.valid

    def weigh(self, earlier, nets, batch):
        return batch.replace(weight=self.log_ratio(nets, batch)[:, earlier].sum(1).exp())

    def agent_loss(self, i, nets, batch):
        loss = self.policy_loss(self.log_ratio(nets, batch)[:, i], batch.weight * batch.advantage[:, i])
        return {f"policy_loss_{i}": loss * batch.valid[:, i]}


TD3_SETTINGS = {"hidden": (32, 32), "warmup_steps": 200, "minibatch_size": 64, "lr": 0.005, "updates_per_step": 3}
HAPPO_SETTINGS = {"hidden": (16, 16), "rollout_steps": 4, "lr": 0.02}
DISCRETE = {"continuous_actions": False, "max_steps": 3}


def teamwork(sizes):
    """All earn the share of agents that push their own way: right, left, right. All see alike."""

    def reward(world):
        push = torch.cat([world[name].force[..., 0] for name in sizes], 1)
        return dict.fromkeys(sizes, (push * torch.tensor([1, -1, 1]) > 0).float().mean(1))

    return scenario(
        lambda w: [w.add_agents(name, size, covey.Disc(), collide=False) for name, size in sizes.items()],
        observe=lambda w: {name: torch.ones(w.num_envs, size, size) for name, size in sizes.items()},
        reward=reward,
    )


TEAMS = [{"agents": 3}, {"pair": 2, "single": 1}]


def test_td3_learns_an_action_for_each_observation_with_half_as_many_actor_steps(tmp_path):
    def env():
        return Bandit(gym.Box(2, 6, (1,)), pay=lambda obs, action: 1 - (action[0] - 3 - 2 * obs[0]) ** 2)

    settings = TD3_SETTINGS | {"normalize_obs": False}
    policy = covey.train(env, TD3, steps=2200, num_envs=10, algo_args=settings, out=tmp_path, verbose=False)
    obs = torch.tensor([0.1, 0.5, 0.9])[:, None, None]
    assert policy.act(obs).flatten().tolist() == pytest.approx([3.2, 4, 4.8], abs=0.15)
    assert policy.inspect(obs).value.flatten().tolist() == pytest.approx([1] * 3, abs=0.1)
    saved = Run(tmp_path).read_checkpoint()
    assert [saved[f"optimizers/0/phases/{name}/steps"] for name in ("critic", "actor")] == [600, 300]


@pytest.mark.parametrize("sizes", TEAMS)
def test_happo_learns_a_role_for_each_agent(sizes):
    task, keywords = teamwork(sizes), {"algo_args": HAPPO_SETTINGS, "sides": [list(sizes)], "verbose": False}
    policy = covey.train(task, HAPPO, steps=4000, num_envs=50, env_args=DISCRETE, **keywords)
    assert covey.evaluate(policy, task, episodes=2, env_args=DISCRETE).return_mean == 3


def test_happos_agents_step_alone_in_every_order_each_weighted_by_those_before_it():
    calls = []

    class Watched(HAPPO):
        def agent_loss(self, i, nets, batch):
            calls.append((i, self.log_ratio(nets, batch).detach(), batch.weight))
            return super().agent_loss(i, nets, batch)

    keywords = {"algo_args": HAPPO_SETTINGS | {"epochs": 1, "rollout_steps": 1}, "sides": [list(TEAMS[1])]}
    covey.train(teamwork(TEAMS[1]), Watched, steps=400, num_envs=10, env_args=DISCRETE, verbose=False, **keywords)
    updates = [calls[k : k + 3] for k in range(0, len(calls), 3)]
    assert len({tuple(i for i, _, _ in update) for update in updates}) == 6
    for update in updates[:5]:
        for k, (_, log_ratio, weight) in enumerate(update):
            moved = (log_ratio.abs().amax(0) > 1e-5).nonzero().flatten().tolist()
            assert moved == sorted(i for i, _, _ in update[:k])
            torch.testing.assert_close(weight, log_ratio.exp().prod(1))


def test_a_joint_critic_sees_what_only_another_group_observes():
    class Joint(covey.MAPPO):
        joint = True

    task = scenario(
        lambda w: [w.add_agents(name, 1, covey.Disc(), collide=False) for name in ("blind", "seer")],
        reset=lambda w: setattr(w["seer"], "angle", w.uniform(1)),
        observe=lambda w: {"blind": torch.ones(w.num_envs, 1, 2), "seer": w["seer"].angle[..., None]},
        reward=lambda w: dict.fromkeys(("blind", "seer"), w["seer"].angle[:, 0]),
        terminated=lambda w: w.steps >= 1,
    )
    keywords = {"algo_args": HAPPO_SETTINGS, "sides": [["blind", "seer"]], "verbose": False}
    policy, step = covey.train(task, Joint, steps=8000, num_envs=50, **keywords), covey.make(task, 50).reset()
    assert (policy.inspect(step, group="blind").value - step["seer"].obs[..., 0]).abs().mean() < 0.05


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("algo", "chosen", "sizes"),
    [
        (TD3, TD3_SETTINGS | {"updates_per_step": 0.7, "delay": 3}, TEAMS[0]),
        (HAPPO, HAPPO_SETTINGS, TEAMS[0]),
        (HAPPO, HAPPO_SETTINGS | {"memory": "gru", "sequence_length": 2, "memory_units": 4}, TEAMS[1]),
    ],
)
def test_they_resume_bit_for_bit(algo, chosen, sizes, tmp_path):
    def train(out, *callbacks):
        keywords = {"algo_args": chosen, "sides": [list(sizes)], "env_args": {"max_steps": 7}, "verbose": False}
        covey.train(teamwork(sizes), algo, steps=600, num_envs=10, out=tmp_path / out, callbacks=callbacks, **keywords)

    train("whole")
    train("parts", lambda row, _: row["steps"] > 300)
    assert rows(tmp_path / "parts")[-1]["steps"] == 320
    train("parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
