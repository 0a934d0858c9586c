"""Driving one agent from the keyboard."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor

from covey.api.opponents import overriding
from covey.api.players import Act
from covey.core import spaces
from covey.core.actions import ActionRules
from covey.core.env import Env
from covey.core.step import Frame
from covey.render.window import Keys, Window
from covey.sim.env import SimEnv
from covey.sim.inspection import Driving, driving_of
from covey.util import nested
from covey.util.nested import Nested

HELP = "arrows or WASD drive, Q and E turn, digits choose or speak, Tab changes agent, R restarts, Esc leaves"


def play(
    env: Env, others: Act, agents: Sequence[tuple[str, int]], *, fps: float, steps: int | None, **shot: Any
) -> None:
    """Env 0, until the user leaves. The user is one of the `agents`, each a group and a column."""
    choices = itertools.cycle(agents)
    (team, column), step, total, last, keys = next(choices), env.reset(), 0.0, "", Keys()
    with Window(fps) as window:
        for _ in itertools.count() if steps is None else range(steps):
            frame, before = step[team], keys
            to_move = env.steps_per_round > 1 and bool(frame.acting[0, column])
            title = f"covey: you are {team}_{column}, return {total:.2f}{last}{'. Your turn' * to_move}"
            keys = window.show(env.render(**shot), title)
            if keys.leave:
                return
            if keys.switch:
                (team, column), total = next(choices), 0.0
            if keys.restart:
                step, total = env.reset(), 0.0
            if to_move and (keys.switch or keys.restart or not _makes_a_move(keys, before, frame, column)):
                continue
            actions, mine = others(step), torch.arange(env.groups[team].size, device=env.device)[None] == column
            step = env.step(actions | {team: overriding(actions[team], mine, pressed(env, team, step[team], keys))})
            total += step[team].reward[0, column].item()
            if step.done[0]:
                total, last = 0.0, f", last episode {total:.2f}"


def standing_by(env: Env) -> Act:
    """Every agent does as if no key were held."""
    return lambda step: {name: pressed(env, name, step[name], Keys()) for name in step}


def _makes_a_move(keys: Keys, before: Keys, frame: Frame, column: int) -> bool:
    """A game of turns waits for a key that is newly pressed, and for a legal choice."""
    if isinstance(frame.mask, Tensor) and frame.mask.ndim == 3:
        return keys.digit != before.digit and keys.digit in frame.mask[0, column].nonzero().flatten().tolist()
    return (keys.digit, keys.axes) != (before.digit, before.axes) and (keys.digit is not None or any(keys.axes))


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
