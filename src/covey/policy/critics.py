"""The networks that training needs beside the actors. `Policy.inspect` reads values from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from covey.algos import Algorithm
from covey.algos.base import Networks
from covey.data.batch import Batch
from covey.policy.config import RunConfig
from covey.policy.module import PolicyModule, takes_links
from covey.policy.observer import Observer
from covey.policy.sides import plan_learners
from covey.util import nested, seeds
from covey.util.nested import Tensors
from covey.util.options import PairingError


class Critics(nn.Module):
    """Each learner's `Networks`, and the `observer` that feeds them."""

    def __init__(
        self,
        config: RunConfig,
        algorithm: Algorithm,
        modules: Mapping[str, PolicyModule],
        observer: Observer,
        generator: torch.Generator,
        masked: Mapping[str, tuple[bool, ...]],
    ) -> None:
        """`masked` has `Task.masked` for each policy, or nothing if these networks will not be trained."""
        super().__init__()
        self.algorithm, self.observer, self.learners = algorithm, observer, nn.ModuleList()
        self.networks: list[Networks] = []
        """The same as `learners`, whose items have no type."""
        actors, device = {name: module.actor for name, module in modules.items()}, generator.device
        with seeds.initializing(config.seed, "learners"):
            for plan in plan_learners(config, joint=algorithm.joint):
                shared: dict[str, Any] = {
                    "state_features": observer.state_features(plan.policies),
                    "teammates": {name: modules[name].task for name in plan.teammates},
                }
                tasks = {
                    name: replace(modules[name].task, masked=masked.get(name, ()), **shared) for name in plan.policies
                }
                teams = nn.functional.one_hot(torch.tensor(plan.sides)).float()
                nets = Networks(tasks, actors, teams.to(device), generator)
                algorithm.build(nets)
                self.learners.append(nets)
                self.networks.append(nets)
        for module in modules.values():
            module.require_used("encoder", "critic_encoder")
        if algorithm.link_range is not None and not takes_links(self):
            raise PairingError("link_range needs communication, or a team_encoder whose forward has a parameter links")
        self.to(device).eval()

    def weights(self) -> Tensors:
        """Without the actors', which are saved with their policies."""
        return {name: tensor for name, tensor in self.state_dict().items() if name.split(".")[2:3] != ["actors"]}

    def load_weights(self, saved: Mapping[str, Tensor]) -> None:
        self.load_state_dict(nested.unflatten(saved, like=self.weights()), strict=False)

    def estimate(self, batches: Mapping[str, Batch], name: str) -> dict[str, Any]:
        """`Algorithm.estimate` for the agents of one policy. If its critic is central, `batches` must have everyone."""
        nets = next(nets for nets in self.networks if name in nets.names)
        found = self.algorithm.estimate(nets, self.observer.view(batches, nets.names))
        if len(nets.names) > 1 and "value" in found:
            found["value"] = found["value"].split([task.agents for task in nets.tasks], -1)[nets.names.index(name)]
        return found


def is_central(module: PolicyModule) -> bool:
    """Whether its values depend on more than its actor sees."""
    algorithm = module.spec.algorithm
    return bool(algorithm.centralized or algorithm.joint or module.task.critic_encoder)
