"""What `covey check` and `covey play` need to know of a scenario's env, beyond the `Env` contract."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from covey.sim import dynamics
from covey.sim.env import SimEnv

_READERS = ("observe", "reward", "terminated", "success", "acting", "action_mask", "state", "info")


class Driving(NamedTuple):
    """How a group's actions move its agents."""

    inputs: int
    channels: int = 0
    """Of its radio."""
    facing: bool = False
    """Its first input drives it the way it faces, and not along x."""
    table: Tensor | None = None
    """``[action, input + channel]``: what each action stands for, if they are one Discrete."""


def driving_of(env: SimEnv, group: str) -> Driving:
    agent, decoder = env._plan.teams[group].agent, env._actuators._decoders.get(group)
    assert agent is not None
    return Driving(
        inputs=len(agent.dynamics.ranges),
        channels=agent.radio.channels if agent.radio else 0,
        facing=agent.dynamics.drive in ("wheels", "steering") or isinstance(agent.dynamics, dynamics.Forward),
        table=None if decoder is None else decoder._table,
    )


def is_over_everywhere(env: SimEnv) -> bool:
    """Whether the scenario's `terminated` is true of every env as it is now."""
    over = env._hooks.flags("terminated", env.world)
    return over is not None and bool(over.all())


def side_effects(env: SimEnv) -> Iterator[tuple[str, str]]:
    """Run the hooks that may only read the world. For each that changes it: its name, and a field that it changed."""
    for hook in _READERS:
        before = env._engine.copy_of_fields()
        env._hooks.call(hook, env.world)
        if changed := env._engine.changed_since(before):
            yield hook, changed
