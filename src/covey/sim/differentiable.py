"""The engine's back end for gradients. Its `views` are the tracked copies that `autograd` describes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from covey.sim.autograd import AutogradBridge
from covey.sim.engine import Engine
from covey.sim.plan import Plan


class DifferentiableEngine(Engine):
    differentiable = keeps_to_torch = True

    def __init__(self, plan: Plan, num_envs: int, device: torch.device) -> None:
        super().__init__(plan, num_envs, device)
        self._bridge = AutogradBridge(self.views, self.fields, plan, self.model)

    def launch(self, kernel: Any, *fixed: Any) -> Callable[..., None]:
        launch = super().launch(kernel, *fixed)

        def run(*varying: Any) -> None:
            self.flush()
            launch(*varying)

        return run

    def _with_gradient(self, run: Callable[..., Tensor], slope: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *inputs: slope(self._bridge, run(*inputs), *inputs)

    @property
    def steps(self) -> Tensor:
        return super().steps.clone()

    def write(self, views: dict[str, Tensor], name: str, value: Tensor) -> None:
        views[name] = self.unshared(value)

    def writes(self) -> list[Any]:
        return [self.placements, *((id(x), x._version) for views in self.views.values() for x in views.values())]

    def remodel(self) -> None:
        super().remodel()
        self._bridge.model = self.model

    def clear(self) -> None:
        super().clear()
        self._bridge.pull(lasting=False)

    def note_positions(self) -> None:
        for team in self.teams:
            self.write(self.views[team], "prev_pos", self.views[team]["pos"])

    def command(self, team: str, commands: Tensor, *, noting: bool) -> None:
        if noting:
            self.note_positions()
        views, agent = self.views[team], self.plan.teams[team].agent
        assert agent is not None
        if agent.script is None:
            commands = commands.where(self.acting(team)[..., None], 0.0)
        if agent.dynamics.drive != "force":
            self.write(views, "command", torch.nn.functional.pad(commands, (0, 3 - commands.shape[-1])))
            return
        self.write(views, "force", commands[..., :2])
        if commands.shape[-1] == 3:
            self.write(views, "torque", commands[..., 2])

    def _physics(self) -> Callable[[], None]:
        return functools.partial(self._bridge.simulate, super()._physics())

    def copy_from(self, other: Self) -> None:
        super().copy_from(other)
        self._bridge.inherit(other._bridge)

    def adopt(self, where: Tensor, other: Self) -> None:
        super().adopt(where, other)
        self._bridge.adopt(where, other._bridge)
        self.renew()

    def hold(self, where: Tensor) -> Callable[[], None]:
        put_back, copies = super().hold(where), self._bridge.saved() if where.any() else {}

        def release() -> None:
            self.flush()
            self._bridge.blend(where, copies)
            put_back()

        return release

    def begin(self) -> None:
        self._bridge.drop_spent_history()

    def renew(self) -> None:
        self._bridge.renew()

    def flush(self) -> None:
        self._bridge.push()

    def reload(self) -> None:
        self._bridge.pull()

    def placed(self, teams: Sequence[str], where: Tensor | None) -> None:
        before = [self.views[team]["pos"] for team in teams]
        self._bridge.pull((team, "pos") for team in teams)
        if where is not None:
            for team, old, moved in zip(teams, before, where.split([*map(self.count, teams)], 1), strict=True):
                self.views[team]["pos"] = self.views[team]["pos"].where(moved[..., None].clone(), old)
