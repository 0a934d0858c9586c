"""First layers over a whole team: the user's own, or those that communicate."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from covey.core import spaces
from covey.data.batch import Batch
from covey.nn.encoders import Encoder
from covey.nn.layers import Activation, PerAgent
from covey.nn.links import links_of, neighbors_of
from covey.nn.task import MakeModule, Task
from covey.util import nested
from covey.util.nested import Nested

_OPTIONAL = {"links": links_of, "neighbors": neighbors_of}


class TeamEncoder(nn.Module):
    """Runs the module that `make` gives on all the agents at once. Without one, observations pass unchanged."""

    def __init__(self, task: Task, make: MakeModule | None) -> None:
        super().__init__()
        self.module = None if make is None else make(task.observation_space)
        self.space, self._own = task.observation_space, task.encoder
        """One agent's, of what comes out."""
        self._link_range = task.link_range
        self.wanted = [] if make is None else _optional_parameters(self.module)
        """Which forms of the links the module takes."""
        if make is not None:
            self.space, self._own = Box(-np.inf, np.inf, (self._output_width(task),)), None

    def per_agent(
        self,
        hidden: Sequence[int],
        activation: Activation,
        copies: int,
        last: Callable[[int], nn.Module] | None = None,
        *,
        layer_norm: bool = False,
    ) -> PerAgent[Any]:
        """The layers that follow, for one agent at a time: an `Encoder`, and any `last` one for its features."""

        def network() -> nn.Module:
            encoder = Encoder(self.space, hidden, activation, self._own, layer_norm=layer_norm)
            return encoder if last is None else nn.Sequential(encoder, last(encoder.features))

        return PerAgent(network, copies)

    def forward(self, batch: Batch) -> Nested:
        if self.module is None:
            return batch.obs
        links = {name: _OPTIONAL[name](batch, self._link_range) for name in self.wanted}
        return self.module(batch.obs, batch.alive, **links)

    @torch.no_grad()
    def _output_width(self, task: Task) -> int:
        shape = (task.agents + 1, task.agents)  # Unequal, so that swapped axes show.
        obs = nested.apply(lambda x: x.unflatten(0, shape), spaces.example(task.observation_space, shape[0] * shape[1]))
        obs = nested.apply(lambda x: x.float() if x.is_floating_point() else x, obs)
        alive, links = (torch.ones(each, dtype=torch.bool) for each in (shape, (*shape, task.agents)))
        output = self.eval().forward(Batch(obs=obs, alive=alive, links=links))
        if not isinstance(output, Tensor) or output.ndim != 3 or output.shape[:2] != shape:
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"{type(self.module).__name__} must give [batch, agent, feature]; "
                f"for [batch, agent] = {list(shape)} it gave {found}"
            )
        return output.shape[2]


def _optional_parameters(module: object) -> list[str]:
    if not isinstance(module, nn.Module):
        raise ValueError(f"a team's encoder must be a torch.nn.Module, or make one from a space; got {module!r}")
    signature = inspect.signature(module.forward)
    links = {name: None for name in _OPTIONAL if name in signature.parameters}
    try:
        signature.bind(None, None, **links)
    except TypeError:
        raise ValueError(
            f"{type(module).__name__}.forward must take (obs, alive), which lead with [batch, agent], "
            f"but it takes {signature}. For a network that sees one agent at a time, use encoder="
        ) from None
    return list(links)
