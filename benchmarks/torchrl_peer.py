"""TorchRL on VMAS, for `peers.py`: its collector, and its MAPPO with the tutorial's settings or tuned ones."""

import time
import warnings

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs.libs.vmas import VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss, ValueEstimators

warnings.filterwarnings("ignore", module="torchrl|abc")

OBS, ACTION, VALUE = ("agents", "observation"), ("agents", "action"), ("agents", "state_value")
TUTORIAL = {"envs": 60, "steps": 100, "epochs": 30, "minibatch": 400, "lr": 3e-4, "units": 256}
TUTORIAL |= {"gamma": 0.99, "decay": 0.9, "normalize": False}
TUNED = {"envs": 512, "steps": 8, "epochs": 2, "minibatch": 1024, "lr": 3e-3, "units": 64}
TUNED |= {"gamma": 0.9, "decay": 0.8, "normalize": True}


def vmas_env(name, num_envs, seed=0, **options):
    return VmasEnv(name, num_envs=num_envs, continuous_actions=True, max_steps=100, seed=seed, **options)


def network(env, outputs, units, central):
    agents, features = env.observation_spec[OBS].shape[-2:]
    shape = {"depth": 2, "num_cells": units, "activation_class": torch.nn.Tanh}
    return MultiAgentMLP(features, outputs, agents, centralized=central, share_params=True, **shape)


def actor_for(env, units):
    """The policy, and its layers, whose first output is the mean before a tanh."""
    layers = torch.nn.Sequential(network(env, 4, units, central=False), NormalParamExtractor())
    keys = [("agents", "loc"), ("agents", "scale")]
    module = TensorDictModule(layers, [OBS], keys)
    return ProbabilisticActor(module, keys, [ACTION], distribution_class=TanhNormal, return_log_prob=True), layers


def seconds_per_batch(env, steps, *, random):
    """Yields how long each batch of that many steps took to collect."""
    policy = None if random else actor_for(env, 64)[0]
    batches = iter(Collector(env, policy, frames_per_batch=steps * env.batch_size[0], total_frames=-1))
    while True:
        start = time.perf_counter()
        next(batches)
        yield time.perf_counter() - start


def mappo(name, options, seed, *, envs, steps, epochs, minibatch, lr, units, gamma, decay, normalize):
    """After each update, yields the env steps so far, and the deterministic policy as a function of observations."""
    torch.manual_seed(seed)
    env = vmas_env(name, envs, seed, **options)
    (actor, layers), critic = actor_for(env, units), TensorDictModule(network(env, 1, units, True), [OBS], [VALUE])
    scaling = {"normalize_advantage": normalize, "normalize_advantage_exclude_dims": [-2]}
    loss = ClipPPOLoss(actor, critic, clip_epsilon=0.2, entropy_coeff=1e-4, **scaling)
    endings = {"done": ("agents", "done"), "terminated": ("agents", "terminated")}
    loss.set_keys(reward=env.reward_key, action=ACTION, value=VALUE, **endings)
    loss.make_value_estimator(ValueEstimators.GAE, gamma=gamma, lmbda=decay)
    optimizer = torch.optim.Adam(loss.parameters(), lr)
    for count, batch in enumerate(Collector(env, actor, frames_per_batch=envs * steps, total_frames=-1), 1):
        for root, key in endings.items():
            batch["next", key] = batch["next", root][..., None].expand_as(batch["next", env.reward_key])
        with torch.no_grad():
            loss.value_estimator(batch, params=loss.critic_network_params)
        rows = batch.reshape(-1)
        for _ in range(epochs):
            for chosen in torch.randperm(len(rows)).split(minibatch):
                terms = loss(rows[chosen])
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        yield count * envs * steps, lambda obs: layers(obs)[0].tanh()
