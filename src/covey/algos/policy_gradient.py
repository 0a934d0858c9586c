"""The policy-gradient family's settings. Its members share one learner, and differ only as they say here."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from covey.algos import losses
from covey.algos.actor import StochasticActor
from covey.algos.base import Actor, Algorithm, Inputs, Learner, Task
from covey.algos.on_policy import Method, OnPolicyLearner
from covey.core.options import inherit, option
from covey.nn.layers import Activation
from covey.nn.memory import MemoryKind


@dataclass(frozen=True, kw_only=True)
class PG(Algorithm):
    """Plain policy gradient (Williams 1992): discounted rewards to go, less their mean, and no critic."""

    name: ClassVar[str] = "pg"

    lr: float = option(1e-2, "Adam's learning rate", above=0)
    lr_decay: bool = option(True, "lower the rate linearly to 0 over the run")
    gamma: float = option(0.99, "discount per turn", least=0, most=1)
    rollout_steps: int | None = option(128, "turns per agent between updates; None for 16, or 2,048 in all", least=1)
    entropy_coef: float | None = option(0.01, "weight of the entropy bonus; None for 0.1, or 0 for a Box", least=0)
    max_grad_norm: float | None = option(1.0, "longer gradients are scaled down to this", above=0)
    hidden: tuple[int, ...] = option((64, 64), "the widths of the actor's and the critic's layers", least=1)
    activation: Activation = option("relu", "relu, tanh, elu or silu")
    initial_std: float = option(0.6, "of continuous actions, as a share of half their range", above=0)
    share_weights: bool = option(True, "a policy's agents use one network, rather than one each")
    memory: MemoryKind | None = option(None, "lstm or gru, for a policy that remembers its episode")
    memory_units: int = option(64, "the width of that memory", least=1, most=8192)
    sequence_length: int = option(32, "how many steps back the memory's gradient reaches", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise ValueError("hidden must have at least one layer, got ()")

    def actor(self, task: Task) -> Actor:
        return StochasticActor(
            task,
            hidden=self.hidden,
            activation=self.activation,
            share_weights=self.share_weights,
            memory=self.memory,
            memory_units=self.memory_units,
            initial_std=self.initial_std,
        )

    def learner(self, task: Task, actor: Actor, example: Inputs, generator: torch.Generator) -> Learner:
        assert isinstance(actor, StochasticActor)
        settings = {name: value for name, value in vars(self).items() if name in Method.__match_args__}
        if self.entropy_coef is None:  # A Gaussian's entropy has no ceiling, so a bonus can inflate it for ever.
            settings["entropy_coef"] = 0.0 if any(head.box is not None for head in task.heads) else 0.1
        method = Method(policy_loss=self._policy_loss, **settings)
        return OnPolicyLearner(method, task, actor, example, generator)

    def _idle(self) -> dict[str, str]:
        return {} if self.memory else dict.fromkeys(("memory_units", "sequence_length"), "memory")

    def _policy_loss(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        # The old log-probability in the ratio is a constant, so this has the gradient of -log_prob * advantage.
        return -log_ratio * advantage


@dataclass(frozen=True, kw_only=True)
class A2C(PG):
    """Advantage actor-critic (Mnih et al. 2016): one gradient step on each short rollout."""

    name: ClassVar[str] = "a2c"

    lr: float = inherit(PG, "lr", 3e-3)
    rollout_steps: int | None = inherit(PG, "rollout_steps", 8)
    gae_lambda: float = option(0.9, "how far advantages look ahead", least=0, most=1)
    value_coef: float = option(1.0, "weight of the value loss", least=0)
    normalize_values: bool = option(True, "the critic predicts returns scaled by their running moments")
    central_critic: bool = option(False, "the critic also sees the other agents, and the env's state")

    @property
    def centralized(self) -> bool:
        return self.central_critic


@dataclass(frozen=True, kw_only=True)
class PPO(A2C):
    """Proximal policy optimisation (Schulman et al. 2017). Each agent's critic sees only what that agent sees."""

    name: ClassVar[str] = "ppo"

    gamma: float = inherit(PG, "gamma", 0.98)
    rollout_steps: int | None = inherit(PG, "rollout_steps", None)
    entropy_coef: float | None = inherit(PG, "entropy_coef", None)
    epochs: int = option(3, "passes over each rollout", least=1)
    minibatch_size: int = option(256, "env steps per gradient step, each with all of its agents", least=1)
    clip: float = option(0.2, "how far an action's probability ratio may profitably move from 1", above=0)
    value_clip: float | None = option(None, "the same for values, in the critic's units", above=0)

    def _policy_loss(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        return losses.clipped_policy_loss(log_ratio, advantage, self.clip)


@dataclass(frozen=True, kw_only=True)
class MAPPO(PPO):
    """PPO with a central critic (Yu et al. 2022), which sees the whole team while training."""

    name: ClassVar[str] = "mappo"

    central_critic: bool = inherit(A2C, "central_critic", True)
