"""The interface that every task implements."""

from typing import Any, ClassVar

from torch import Tensor

from covey.core.picture import Canvas
from covey.sim.blueprint import Blueprint
from covey.sim.world import World
from covey.util.nested import Nested


class Scenario:
    """A task: subclass it as a dataclass whose fields are its options, and write its hooks in plain torch.

    `build`, `reset`, `observe` and `reward` are required. A step runs `control`, `before_step`, the physics or
    `advance`, `after_step`, `reward`, `terminated` and `observe`, in that order.

    Hooks work on whole teams in every env they are handed, and never see an env index. Only `reset`, `control`,
    `before_step`, `advance` and `after_step` may change the world. An episode's state goes in ``world.memory``.
    With several groups of agents, actions come as a dict keyed by group, and `observe`, `reward`,
    `acting`, `action_mask` and `control` return such dicts.
    """

    max_steps: ClassVar[int] = 100
    """Episodes are truncated after this many steps, unless `covey.make` is told otherwise."""
    continuous_actions: ClassVar[bool] = True
    """The kind of action, unless `covey.make` is told otherwise."""
    version: ClassVar[int] = 1
    """It is raised when a built-in scenario changes so that scores cannot be compared with earlier ones."""

    def build(self, world: Blueprint) -> None:
        """Declare the teams, the constants, and what episodes remember."""
        raise NotImplementedError

    def reset(self, world: World) -> None:
        """Start an episode. Bodies are at rest where `build` put them, and memory is as declared."""
        raise NotImplementedError

    def observe(self, world: World) -> Nested:
        """``[env, agent, ...]``: a tensor, or dicts and tuples of them."""
        raise NotImplementedError

    def reward(self, world: World) -> Any:
        """``[env, agent]``, or ``[env]`` for all alike; or a dict of such terms, to be summed and logged.

        A term may be a pair ``(weight, tensor)``, which in eager torch is quicker than multiplying them yourself.
        """
        raise NotImplementedError

    def terminated(self, world: World) -> Tensor | None:
        """Bool ``[env]``: the episode is over. By default only the time limit ends it."""
        return None

    def success(self, world: World) -> Tensor | None:
        """Bool ``[env]``: an episode that ended now would count as a success."""
        return None

    def acting(self, world: World) -> Tensor | dict[str, Tensor] | None:
        """Bool ``[env, agent]``: whose turn it is. By default, everyone's. Ignore the others' actions in your hooks."""
        return None

    def action_mask(self, world: World) -> Nested:
        """True where a discrete action is legal: bool ``[env, agent, n]``. By default, all are."""
        return None

    def control(self, world: World, actions: Nested) -> Nested:
        """``[env, agent, input]``: the inputs for the dynamics. A group that is left out keeps its own.

        `actions` are the inputs as `Controls` reads them, or else the values of a team's own `action_space`.
        """
        return actions

    def before_step(self, world: World) -> None:
        """Change the world after the dynamics gave their commands, and before the physics."""

    def advance(self, world: World, actions: Nested) -> None:
        """Define this to replace the physics. `actions` are as `control`, noise and delay left them."""

    def after_step(self, world: World) -> None:
        """Change the world after the physics, and before rewards and observations."""

    def state(self, world: World) -> Nested:
        """``[env, ...]``: what a central critic sees. By default it sees every agent's observation."""
        return None

    def info(self, world: World) -> dict[str, Tensor]:
        """``[env, ...]`` tensors to hand out in `Step.info`."""
        return {}

    def draw(self, world: World, canvas: Canvas) -> None:
        """Add to the picture, which already has the bodies. `world` holds just the env being drawn, on the CPU."""

    def heuristic(self, world: World) -> Nested:
        """A hand-written policy's actions, of the usual kind, as a baseline: ``covey.evaluate("heuristic", ...)``."""
        raise NotImplementedError
