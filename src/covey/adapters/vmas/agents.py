"""Between covey's groups and VMAS's single agents: actions one way, and what the hooks return the other."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from covey.adapters.groups import sort_agents
from covey.core import spaces
from covey.core.sides import Sides, read_sides
from covey.core.step import Group
from covey.sim.controls import ActionDecoder, Controls, Radio
from covey.util import nested
from covey.util.nested import Nested, label

_SCENARIOS = "vmas.scenarios."


class VmasAgents:
    """The agents that policies play. Hooks rely on being called for them in the world's order."""

    def __init__(self, scenario: Any, *, continuous: bool, multidiscrete: bool, groups: Any, detach: bool) -> None:
        self._scenario, self._detach = scenario, detach
        self._world = world = scenario.world
        self._agents = list(world.policy_agents)
        names = [agent.name for agent in self._agents]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"the scenario needs agents without a script, each with a name of its own; got {names}")
        self._decoders = [_decoder(world, agent, continuous, multidiscrete) for agent in self._agents]
        both = {
            agent.name: (spaces.space_of(_as_floats(scenario.observation(agent), agent), 1), decoder.space)
            for agent, decoder in zip(self._agents, self._decoders, strict=True)
        }
        sorted_ = sort_agents(both, groups)
        self.groups = {name: Group(name, len(ids), *both[ids[0]], ids=tuple(ids)) for name, ids in sorted_.items()}
        columns = {id_: (name, column) for name, ids in sorted_.items() for column, id_ in enumerate(ids)}
        self._columns = [(agent, *columns[agent.name]) for agent in self._agents]

    def sides(self) -> Sides | None:
        """The adversaries against the rest. VMAS's own scenarios are cooperative if they have none, but football."""
        world, module = self._world, type(self._scenario).__module__
        flagged = [agent for agent in world.agents if agent.adversary]
        rivals = {agent.name for agent in (world.red_agents if module == f"{_SCENARIOS}football" else flagged)}
        if not module.startswith(_SCENARIOS) and len(rivals) in (0, len(world.agents)):
            return None
        sides: dict[bool, list[str]] = {}
        for group in self.groups.values():
            for id_, name in zip(group.ids, group.names, strict=True):
                sides.setdefault(id_ in rivals, []).append(name)
        return read_sides(list(sides.values()), self.groups) if rivals or len(self.groups) > 1 else None

    def act(self, actions: Mapping[str, Tensor]) -> None:
        """Give each agent its inputs and message, as new tensors: hooks edit them in place."""
        for (agent, group, column), decode in zip(self._columns, self._decoders, strict=True):
            inputs, message = decode(actions[group][:, column].to(self._world.device))
            action = agent.action
            action.u = inputs * action.u_multiplier_tensor
            if action.u_noise:
                action.u = action.u + action.u_noise_tensor * torch.randn_like(action.u)
            if message is not None:
                noisy = agent.c_noise > 0
                action.c = message + agent.c_noise * torch.randn_like(message) if noisy else message.clone()

    def rewards(self) -> dict[str, Tensor]:
        """``[env, agent]``. Each is copied at once, since the next call may reuse its tensor."""
        found = {name: self._empty(group.size) for name, group in self.groups.items()}
        for agent, group, column in self._columns:
            reward = self.per_env(self._scenario.reward(agent), f"the reward of {agent.name!r}")
            found[group][:, column] = self._kept(reward)
        return found

    def observations(self) -> dict[str, Nested]:
        """``[env, agent, ...]``"""
        leaves = {name: list(spaces.leaves(group.observation_space)) for name, group in self.groups.items()}
        found = {
            name: [self._empty(group.size, *(leaf.shape or ())) for _, leaf in leaves[name]]
            for name, group in self.groups.items()
        }
        for agent, group, column in self._columns:
            name = f"the observation of {agent.name!r}"
            parts = spaces.split(self.groups[group].observation_space, self._scenario.observation(agent), name)
            for (path, _), part, whole in zip(leaves[group], parts, found[group], strict=True):
                shape = (len(whole), *whole.shape[2:])
                whole[:, column] = self._kept(spaces.as_tensor(part, shape, whole.device, label(name, path)))
        return {name: spaces.nest(group.observation_space, found[name]) for name, group in self.groups.items()}

    def infos(self) -> dict[str, Any]:
        """By VMAS's names, for the agents that have any."""

        def copied(value: Any) -> Any:
            return self._kept(value).clone() if isinstance(value, Tensor) else value

        infos = ((agent.name, self._scenario.info(agent)) for agent in self._agents)
        return {name: nested.apply(copied, info) for name, info in infos if info}

    def per_env(self, value: Any, name: str) -> Tensor:
        """`value` as ``[env]``. VMAS lets it be ``[env, 1]``."""
        count = self._world.batch_dim
        if not isinstance(value, Tensor) or value.shape not in ((count,), (count, 1)):
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ValueError(f"{name} must be a tensor of shape [{count}], got {found}")
        return value.reshape(count)

    def _kept(self, value: Tensor) -> Tensor:
        return value.detach() if value.requires_grad and self._detach else value

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(self._world.batch_dim, *shape, dtype=torch.float32, device=self._world.device)


def _decoder(world: Any, agent: Any, continuous: bool, multidiscrete: bool) -> ActionDecoder:
    radio = Radio(world.dim_c) if world.dim_c and not agent.silent else None
    if not agent.action_size and not radio:
        raise ValueError(f"{agent.name!r} has nothing to choose: give it an action_script, or make it a Landmark")
    controls = Controls(levels=tuple(agent.discrete_action_nvec), multidiscrete=multidiscrete)
    return ActionDecoder(controls, tuple(agent.action.u_range_tensor.tolist()), radio, continuous, world.device)


def _as_floats(obs: Any, agent: Any) -> Nested:
    if isinstance(obs, Mapping):
        return {key: _as_floats(part, agent) for key, part in obs.items()}
    if not isinstance(obs, Tensor):
        found = type(obs).__name__
        raise ValueError(f"the observation of {agent.name!r} must be a tensor or a dict of them, got a {found}")
    return obs.float()
