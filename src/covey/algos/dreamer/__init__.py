"""DreamerV3 (Hafner et al. 2023, arXiv 2301.04104), with action masks that hold in imagination too."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from covey.algos.base import Actor, Inputs, Learner, Task
from covey.algos.dreamer.agent import Agent
from covey.algos.dreamer.learner import DreamLearner
from covey.algos.dreamer.rssm import Size
from covey.algos.off_policy import Replaying
from covey.core.options import inherit, option

SIZES = {
    "tiny": Size(state=96, units=64, latents=16, classes=8, layers=1),
    "xxs": Size(state=512, units=64, latents=32, classes=4, layers=3),
    "xs": Size(state=256, units=256, latents=32, classes=32, layers=1),
    "s": Size(state=512, units=512, latents=32, classes=32, layers=2),
    "m": Size(state=1024, units=640, latents=32, classes=32, layers=3),
}


@dataclass(frozen=True, kw_only=True)
class Dreamer(Replaying):
    """DreamerV3 (Hafner et al. 2023): it learns a model of the env, and a policy from episodes that it imagines."""

    name: ClassVar[str] = "dreamer"
    models: ClassVar[bool] = True

    lr: float = inherit(Replaying, "lr", 3e-3)
    gamma: float = inherit(Replaying, "gamma", 0.997)
    updates_per_step: float = inherit(Replaying, "updates_per_step", 0.5)
    minibatch_size: int = inherit(Replaying, "minibatch_size", 512)
    max_grad_norm: float | None = inherit(Replaying, "max_grad_norm", 100.0)
    model_size: Literal["tiny", "xxs", "xs", "s", "m"] = option("tiny", "tiny, xxs, xs, s or m")
    sequence_length: int = option(16, "how many steps back the memory's gradient reaches", least=2)
    imagined_steps: int = option(15, "the length of each imagined episode", least=1, most=1000)
    imagined_starts: int | None = option(256, "how many are imagined per gradient step; None for one per turn", least=1)
    imagine_masks: bool = option(True, "imagined actions keep to the masks that the model predicts")
    policy_lr: float = option(1e-3, "the learning rate of the actor and the critic; lr is the model's", above=0)
    gae_lambda: float = option(0.95, "how far advantages look ahead", least=0, most=1)
    entropy_coef: float = option(3e-4, "weight of the entropy bonus", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minibatch_size < self.sequence_length:
            raise ValueError(
                f"minibatch_size must hold a sequence of sequence_length={self.sequence_length}, "
                f"got {self.minibatch_size}"
            )

    def actor(self, task: Task) -> Actor:
        return Agent(task, SIZES[self.model_size])

    def learner(self, task: Task, actor: Actor, example: Inputs, generator: torch.Generator) -> Learner:
        assert isinstance(actor, Agent)
        return DreamLearner(self, task, actor, example, generator)
