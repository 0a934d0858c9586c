"""TorchRL's PPO on `navigation`: python examples/with_torchrl.py"""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss, ValueEstimators

import covey

OBS, ACTION, VALUE = ("agents", "observation"), ("agents", "action"), ("agents", "state_value")


def networks(features):
    keys = [("agents", "loc"), ("agents", "scale")]
    layers = torch.nn.Sequential(MLP(features, 4, num_cells=[64, 64]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(layers, [OBS], keys), keys, [ACTION], distribution_class=TanhNormal, return_log_prob=True
    )
    return actor, TensorDictModule(MLP(features, 1, num_cells=[64, 64]), [OBS], [VALUE])


@torch.no_grad()
def score(env, actor):
    """The return per robot, over each env's first episode."""
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = env.rollout(100, actor, break_when_any_done=False)["next"]
    over = steps["done"].cumsum(1) - steps["done"].long() > 0
    return (steps["agents", "reward"].mean(2) * ~over).sum(1).mean().item()


def main(steps=100_000):
    torch.manual_seed(0)
    env = covey.to_torchrl("navigation", num_envs=256, seed=0, shared_rew=False)
    actor, critic = networks(env.observation_spec[OBS].shape[-1])
    loss = ClipPPOLoss(
        actor, critic, entropy_bonus=False, normalize_advantage=True, normalize_advantage_exclude_dims=[-2]
    )
    endings = {"done": ("agents", "done"), "terminated": ("agents", "terminated")}
    loss.set_keys(reward=env.reward_key, action=ACTION, value=VALUE, **endings)
    loss.make_value_estimator(ValueEstimators.GAE, gamma=0.95, lmbda=0.9)
    optimizer, before = torch.optim.Adam(loss.parameters(), 3e-3), score(env, actor)

    for batch in Collector(env, actor, frames_per_batch=4096, total_frames=steps // 4096 * 4096):
        for name, key in endings.items():  # The loss wants them for each agent.
            batch["next", key] = batch["next", name][..., None].expand_as(batch["next", env.reward_key])
        with torch.no_grad():
            loss.value_estimator(batch, params=loss.critic_network_params)
        for rows in (*torch.randperm(4096).split(512), *torch.randperm(4096).split(512)):
            terms = loss(batch.reshape(-1)[rows])
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"]).backward()
            optimizer.step()
    return before, score(env, actor)


if __name__ == "__main__":
    print("Return per robot: {:.2f} before, {:.2f} after".format(*main()))
