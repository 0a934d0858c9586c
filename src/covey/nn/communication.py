"""Learned communication: team encoders in which each agent hears its neighbours, once in each step."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, TypeAlias

import torch
from torch import Tensor, nn

from covey.nn.encoders import Encoder
from covey.nn.layers import linear
from covey.nn.links import NeighborLists
from covey.util.nested import Nested

CommunicationKind: TypeAlias = Literal["attention", "gnn"]


class Communication(nn.Module, ABC):
    """It gives each agent's own features, followed by `units` numbers that sum up what it hears."""

    parts: ClassVar[int]
    """How many vectors of `units` each agent speaks."""

    def __init__(self, encoder: Encoder, units: int) -> None:
        super().__init__()
        self.encoder, self.units = encoder, units
        self.speak = linear(encoder.features, self.parts * units, gain=1.0)

    def forward(self, obs: Nested, alive: Tensor, neighbors: NeighborLists) -> Tensor:
        own = self.encoder(obs)
        return torch.cat([own, self.hear(own.where(alive[..., None], 0.0), neighbors)], -1)

    @abstractmethod
    def hear(self, features: Tensor, neighbors: NeighborLists) -> Tensor:
        """``[batch, agent, units]``, from ``[batch, agent, feature]``."""


class Attention(Communication):
    """Each agent weighs the others' values by how well their keys match its query (Das et al. 2019)."""

    parts = 3

    def hear(self, features: Tensor, neighbors: NeighborLists) -> Tensor:
        query, key, value = self.speak(features).split(self.units, -1)
        score = torch.einsum("bif,bijf->bij", query * self.units**-0.5, neighbors.gather(key))
        weight = score.where(neighbors.present, torch.finfo(score.dtype).min).softmax(-1) * neighbors.present
        return torch.einsum("bij,bijf->bif", weight, neighbors.gather(value))


class GraphNetwork(Communication):
    """A message is made from both ends of a link, and an agent keeps the maximum of its own (Wang et al. 2019)."""

    parts = 2

    def hear(self, features: Tensor, neighbors: NeighborLists) -> Tensor:
        as_listener, as_speaker = self.speak(features).split(self.units, -1)
        # The maximum of relu(listener + speaker) over the speakers needs only the maximum of their parts.
        silence = torch.finfo(features.dtype).min
        loudest = neighbors.gather(as_speaker).where(neighbors.present[..., None], silence).amax(2)
        heard: Tensor = (as_listener + loudest).relu()
        return heard


KINDS: dict[str, type[Attention | GraphNetwork]] = {"attention": Attention, "gnn": GraphNetwork}
