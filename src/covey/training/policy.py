"""A trained policy: each group's connectors and actor, behind one small interface."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from covey.algos.base import Task
from covey.connectors.normalize import NormalizeObs
from covey.core import nested, options, spaces
from covey.core.actions import ActionRules
from covey.core.nested import Nested
from covey.core.step import Group, Step, heads_of
from covey.training import seeds
from covey.training.config import RunConfig


class Pilot(nn.Module):
    """One group's part of a policy. Training, evaluation and acting all see the env through `see`."""

    def __init__(self, group: Group, config: RunConfig, device: torch.device) -> None:
        super().__init__()
        self.group = group
        self.rules = ActionRules(group, device)
        self.task = Task(group.observation_space, heads_of(group), group.size, device)
        self.normalizer = NormalizeObs(group.observation_space) if config.algo.normalize_obs else None
        self.actor = config.algo.actor(self.task)
        self.to(device)

    def see(self, obs: Nested, learn_from: Tensor | None = None) -> Nested:
        return obs if self.normalizer is None else self.normalizer(obs, learn_from)


class Policy:
    """What `covey.train` and `covey.load` return.

    It takes raw observations and gives actions that are ready for the env, and never illegal. Acting is
    deterministic unless ``deterministic=False``. `group` may be left out when there is only one.
    """

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self._config = config
        self.device = device
        with seeds.initializing(config.seed, "actors"):
            self._pilots = {name: Pilot(group, config, device) for name, group in config.groups.items()}
        self._modules = nn.ModuleList(self._pilots.values())
        self._generator = seeds.generator(config.seed, "acting", device)

    @property
    def groups(self) -> Mapping[str, Group]:
        """The groups it was trained for. With shared weights, it also serves teams of other sizes."""
        return self._config.groups

    def __call__(self, step: Step, *, deterministic: bool = True, allow_unmasked: bool = False) -> dict[str, Nested]:
        """Every group's actions, ready for `Env.step`."""
        if not isinstance(step, Step):
            raise ValueError(f"a policy is called with a Step, got a {type(step).__name__}. For tensors, use act")
        return {
            name: nested.apply(
                lambda action: action.to(step.done.device),
                self._act(name, frame.obs, frame.mask, frame.acting, deterministic, allow_unmasked),
            )
            for name, frame in step.items()
        }

    def act(
        self,
        obs: Nested,
        mask: Nested = None,
        *,
        group: str | None = None,
        deterministic: bool = True,
        prev_action: Nested = None,
        prev_reward: Any = None,
        allow_unmasked: bool = False,
    ) -> Nested:
        """Actions ``[env, agent, ...]`` for observations and masks of that shape.

        A policy trained with masks refuses to act without one, unless `allow_unmasked`.
        `prev_action` and `prev_reward` matter only to a policy that takes them as inputs.
        """
        return self._act(group, obs, mask, None, deterministic, allow_unmasked)

    def act_single(self, obs: Nested, mask: Nested = None, **keywords: Any) -> Nested:
        """`act` for one agent's observation and mask, as its env gives them. The action comes back as numpy."""
        pilot = self._pilot(keywords.get("group"))
        if pilot.actor.copies > 1:
            raise ValueError("each agent of this policy has its own weights, so use act, with the whole team")
        obs = spaces.conform(pilot.group.observation_space, obs, (), self.device, "obs")
        mask = pilot.rules.heads.conform_mask(mask, (), self.device, "mask")
        action = self.act(*nested.apply(lambda x: x[None, None], (obs, mask)), **keywords)
        return nested.apply(lambda x: x.cpu().numpy()[0, 0], action)

    @torch.no_grad()
    def log_prob(
        self,
        obs: Nested,
        action: Nested,
        mask: Nested = None,
        *,
        group: str | None = None,
        prev_action: Nested = None,
        prev_reward: Any = None,
        allow_unmasked: bool = False,
    ) -> Tensor:
        """``[env, agent]``: how likely ``act(..., deterministic=False)`` is to choose `action`.

        It is minus infinity for an illegal action. For a Box it is the density, before clamping to the range.
        """
        pilot = self._pilot(group)
        obs, mask, everyone = self._read(pilot, obs, mask, None, allow_unmasked)
        return pilot.actor.log_prob(pilot.see(obs), mask, pilot.rules.read(action, everyone, clamp=False))

    def reset(self, where: Any = None) -> None:
        """Forget the episode so far, in every env or in those `where` is true. Calling with a `Step` does this."""

    def __repr__(self) -> str:
        return f"<covey.Policy: {self._config.algo.name} on {self._config.env}>"

    def _fork(self, groups: Mapping[str, Group], seed: int) -> "Policy":
        """The same weights, with random draws of their own, to play an env with `groups`."""
        for name, group in groups.items():
            trained = self._pilot(name).group
            for kind in ("observation_space", "action_space"):
                if getattr(trained, kind) != getattr(group, kind):
                    raise ValueError(
                        f"group {name!r} was trained with the {kind} {getattr(trained, kind)}, but this env has "
                        f"{getattr(group, kind)}. Give the env the options that it had in training"
                    )
        fork = copy.copy(self)
        fork._generator = seeds.generator(seed, "acting", self.device)
        return fork

    @torch.no_grad()
    def _act(
        self, group: str | None, obs: Nested, mask: Nested, acting: Tensor | None, deterministic: bool, unmasked: bool
    ) -> Nested:
        pilot = self._pilot(group)
        obs, mask, acting = self._read(pilot, obs, mask, acting, unmasked)
        values = pilot.actor.act(pilot.see(obs), mask, None if deterministic else self._generator)
        pilot.rules.require_choices(values, mask, acting)
        return pilot.rules.heads.join(pilot.rules.clamp(values))

    def _pilot(self, group: str | None) -> Pilot:
        if group is None and len(self._pilots) > 1:
            raise ValueError(f"this policy has several groups, so pass group=: one of {list(self._pilots)}")
        if group is not None and group not in self._pilots:
            raise options.unknown("group of this policy:", group, self._pilots)
        return self._pilots[group or next(iter(self._pilots))]

    def _read(
        self, pilot: Pilot, obs: Nested, mask: Nested, acting: Tensor | None, unmasked: bool
    ) -> tuple[Nested, Nested, Tensor]:
        """The checked observation and mask, and who is acting: by default, everyone."""
        group, space = pilot.group, pilot.group.observation_space
        name = f"group {group.name!r}"
        batch = spaces.batch_shape(space, obs, f"{name}: obs")
        if pilot.actor.copies not in (1, batch[1]):
            raise ValueError(f"{name} has separate weights for {group.size} agents, got {batch[1]} agents")
        if mask is None and group.name in self._config.masked and not unmasked:
            raise ValueError(f"{name} was trained with action masks: pass mask=, or allow_unmasked=True")
        obs = spaces.conform(space, obs, batch, self.device, f"{name}: obs")
        mask = pilot.rules.heads.conform_mask(mask, batch, self.device, f"{name}: mask")
        acting = torch.ones(batch, dtype=torch.bool) if acting is None else acting
        acting = acting.to(self.device)
        require_finite(obs, f"{name}: obs")
        return obs, mask, acting


def require_finite(obs: Nested, name: str) -> None:
    for part in nested.tensors(obs):
        if part.is_floating_point() and not math.isfinite(part.sum()) and len(bad := (~part.isfinite()).nonzero()):
            raise ValueError(f"{name} must be finite, not NaN or infinity, but is not at {bad[0].tolist()}")
