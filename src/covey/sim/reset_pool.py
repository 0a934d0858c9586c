"""Next episodes, prepared in bulk, for a scenario whose restart is not compiled.

Running `reset` and `observe` on the few envs that finish in a step would cost as much in torch calls as the
step itself. So a second world holds every env's next episode, ready to be copied in. It is refilled, all at
once, when an env needs one that is not there. An episode's start depends only on the Python state that the
scenario reaches, and on what outlasts an episode (seed, counters, masses, sizes, gravity). A change forces a refill.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from covey.compiler.purity import all_same
from covey.sim.kernels import tensors
from covey.sim.python_state import PythonState
from covey.sim.stages import Stage, Values, run_eagerly
from covey.sim.state import LASTING
from covey.sim.world import World


class ResetPool:
    def __init__(self, world: World, spare: World, scenario: object, stages: Sequence[Stage]) -> None:
        """The `stages` start the next episode in every env, and look at it."""
        self._engine = engine = world._engine
        self._spare, self._python, self._stages = spare, PythonState(scenario), stages
        self._basis = engine.buffer.clone()  # the live world at the last refill
        self._python_basis: list[Any] = []  # and the Python state
        self._first: Values | None = None
        lasting = engine.storage.spans(LASTING)
        self._compare = engine.bare_launch(tensors.compare_envs, lasting, engine.buffer, self._basis, engine.flags)

    def deliver(self, where: Tensor, *, afresh: bool) -> Values:
        """Start the next episode in the envs `where`. What the stages gave is valid only there."""
        engine, spare = self._engine, self._spare._engine
        python = self._python.read()
        engine.flush()
        self._compare(where)
        stale = engine.take_fault() or not all_same(python, self._python_basis)
        if self._first is None or stale or afresh:
            self._first = None
            spare.copy_from(engine)
            self._first = run_eagerly(self._stages, self._spare, {})
            self._basis.copy_(engine.buffer)
            self._python_basis = python
        engine.adopt(where, spare)
        first = self._first
        self._first = None if engine.differentiable else first  # A history can be handed over only once.
        return first
