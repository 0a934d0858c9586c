"""Driving one agent from the keyboard."""

import itertools
from typing import Any

import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor

from covey.api.players import Act
from covey.core import nested, spaces
from covey.core.actions import ActionRules
from covey.core.env import Env
from covey.core.nested import Nested
from covey.core.step import Frame
from covey.render.window import Keys, Window
from covey.sim.env import SimEnv
from covey.sim.inspection import Driving, driving_of

HELP = "arrows or WASD drive, Q and E turn, digits choose or speak, Tab changes agent, R restarts, Esc leaves"


def play(env: Env, others: Act | None, *, fps: float, steps: int | None, **shot: Any) -> None:
    """Env 0, until the user leaves. Without `others`, the other agents do as if no key were held."""
    seats = itertools.cycle([(name, i) for name, group in env.groups.items() for i in range(group.size)])
    (team, column), step, total = next(seats), env.reset(), 0.0
    with Window(fps) as window:
        for _ in itertools.count() if steps is None else range(steps):
            keys = window.show(env.render(**shot), f"covey: you are {team}_{column}, return {total:.2f}")
            if keys.leave:
                return
            if keys.switch:
                (team, column), total = next(seats), 0.0
            if keys.restart:
                step, total = env.reset(), 0.0
            actions = others(step) if others else {name: pressed(env, name, step[name], Keys()) for name in step}
            mine = torch.arange(env.groups[team].size, device=env.device) == column

            def choose(ours: Tensor, theirs: Tensor, mine: Tensor = mine) -> Tensor:
                return nested.select(mine[None], ours, theirs)

            step = env.step(actions | {team: nested.apply(choose, pressed(env, team, step[team], keys), actions[team])})
            total = 0.0 if step.done[0] else total + step[team].reward[0, column].item()


def pressed(env: Env, team: str, frame: Frame, keys: Keys) -> Nested:
    """The action that `keys` stand for, for every agent of the group. It is always legal."""
    group = env.groups[team]
    batch = frame.alive.shape
    inputs, channels, facing, table = driving_of(env, team) if isinstance(env, SimEnv) else Driving(inputs=3)
    right, up, turn = keys.axes
    axes = [up, -right, turn] if facing else [right, up, turn]
    wish = torch.tensor([*axes, *[0] * inputs][:inputs] + [float(k == keys.digit) for k in range(channels)])

    def leaf_action(_: nested.Path, leaf: Any) -> Tensor:
        if isinstance(leaf, Box):
            values = torch.cat([wish, torch.zeros(leaf.low.size)])[: leaf.low.size].view(leaf.shape)
            low, high = (torch.tensor(edge).float().nan_to_num(posinf=1, neginf=-1) for edge in (leaf.low, leaf.high))
            return (values.clamp_min(0) * high - values.clamp_max(0) * low).clamp(low, high)
        if table is not None:
            return (table.cpu().sign() - wish).abs().sum(-1).argmin()
        if isinstance(leaf, MultiDiscrete) and (leaf.start < 0).all():  # signed levels, one for each input
            return torch.cat([wish, torch.zeros(leaf.nvec.size)])[: leaf.nvec.size].long().view(leaf.shape)
        count = torch.as_tensor(getattr(leaf, "nvec", 2 if leaf.shape else leaf.n))
        return torch.tensor(keys.digit or 0).expand(leaf.shape).minimum(count - 1) + torch.as_tensor(
            getattr(leaf, "start", 0)
        )

    one = spaces.assemble(group.action_space, leaf_action)
    action = nested.apply(lambda part: part.to(env.device).expand(*batch, *part.shape).clone(), one)
    return action if frame.mask is None else ActionRules(group, env.device).made_legal(action, frame)
