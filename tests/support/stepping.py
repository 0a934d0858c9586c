"""Comparing a compiled env with an eager one."""

import torch

import covey
from covey.util import nested

GAMES = ("lbf/8x8-2p-2f-coop", "mpe/simple_spread", "overcooked/cramped_room", "rware/tiny-2ag", "smax/3m")
"""One task of each family."""


def everything(step):
    """All of a step's tensors, by name. Of `final`, only the envs that it is valid for."""
    names = ("obs", "mask", "alive", "acting", "reward", "terminated", "truncated")
    frames = {
        group: {name: getattr(frame, name) for name in names} | {"terms": dict(frame.reward_terms)}
        for group, frame in step.items()
    }
    found = {"frames": frames, "done": step.done, "state": step.state, "info": dict(step.info), "first": step.first}
    return nested.flatten(found | {"final": step.final and everything(step.final)})


def with_state(env, step):
    return everything(step) | {name: field for name, field in env.snapshot().items() if name.startswith("inner/")}


def envs_that_differ(ours, theirs, tolerance):
    """Bool ``[env]``, and the names of the tensors that are to blame."""
    assert {k: (v.dtype, v.shape) for k, v in ours.items()} == {k: (v.dtype, v.shape) for k, v in theirs.items()}
    alike = {k: torch.isclose(v.double(), theirs[k].double(), tolerance, tolerance) for k, v in ours.items()}
    odd = {name: ~same.reshape(len(same), same[0].numel()).all(1) for name, same in alike.items()}
    return torch.stack([*odd.values()]).any(0), [name for name, flags in odd.items() if flags.any()]


def assert_steps_alike(compiled, eager, steps, tolerance=1e-5, share=1.0):
    """Each step starts from the same state. A `share` of them must agree in all that they give and store."""
    odd = [envs_that_differ(*(with_state(env, env.reset(seed=3)) for env in (compiled, eager)), tolerance)]
    for _ in range(steps):
        compiled.restore(eager.snapshot())
        actions = eager.sample_actions()
        compiled.sample_actions()
        odd.append(envs_that_differ(*(with_state(env, env.step(actions)) for env in (compiled, eager)), tolerance))
    flags, names = zip(*odd, strict=True)
    assert (~torch.stack(flags)).float().mean() >= share, {name for each in names for name in each}


def compiled_and_eager(scenario, num_envs=21, compile=True, **options):
    """A compiled env and an eager one. `scenario` may be a function that makes one for each."""
    make = scenario if type(scenario).__name__ == "function" else lambda: scenario
    return [covey.make(make(), num_envs, compile=mode, **options) for mode in (compile, False)]


def eager_stages(env):
    return {name for name, reason in env.compiled_parts().items() if reason}
