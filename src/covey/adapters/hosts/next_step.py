"""Sub-envs whose episodes do not restart in the step that ends them, as in Gymnasium's next-step and disabled modes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from covey.adapters.hosts import hosted_env
from covey.adapters.hosts.sub_envs import SubEnvs
from covey.core.env import can_cut_short
from covey.core.step import Step
from covey.util import nested
from covey.util.nested import Nested


class NextStepSubEnvs(SubEnvs):
    """It turns the env's `auto_reset` off. A finished env spends the next step on restarting, or waits for a reset."""

    def __init__(self, spec: hosted_env.HostedEnvSpec, *, joint: bool, restarts: bool) -> None:
        super().__init__(spec, joint=joint)
        if not can_cut_short(self.env):
            raise ValueError("these envs cannot wait for each other, so autoreset_mode must be 'SameStep'")
        self.env.auto_reset, self._restarts = False, restarts

    def step(self, actions: Mapping[str, Nested]) -> Step:
        due = self.now.done
        if not self._restarts and due.any():
            raise ValueError("an episode has ended, and autoreset_mode is 'Disabled': reset it, with a reset_mask")
        step = super().step(actions)
        if due.any():
            step = _begun(due, self.env.reset(due), step)
        frames = {  # The last observation goes with its own mask, as it does in `Step.final`.
            name: replace(frame, acting=frame.acting | (step.done[:, None] & (frame.terminated | frame.truncated)))
            for name, frame in step.items()
        }
        self.now = replace(step, frames=frames)
        return self.now


def _begun(where: Tensor, fresh: Step, step: Step) -> Step:
    """`step`, in which the envs `where` were held, with the start of their `fresh` episodes."""
    frames = {
        name: replace(
            fresh[name],
            obs=nested.apply(partial(nested.select, where), fresh[name].obs, frame.obs),
            reward=frame.reward,
            terminated=frame.terminated,
            truncated=frame.truncated,
        )
        for name, frame in step.items()
    }
    return replace(fresh, frames=frames, info=step.info)
