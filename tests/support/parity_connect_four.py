"""Playing covey's connect four and PettingZoo's side by side."""

import torch

import covey

REFERENCE = "pettingzoo:classic/connect_four-v3"


def compare(task, act, envs, steps, **options):
    """The number of steps in which the two agreed; it fails at the first difference. The game has no dice."""
    with covey.make(task, envs, compile=True, **options) as env, covey.make(REFERENCE, envs, **options) as reference:
        ours, theirs = env.reset(), reference.reset()
        _require_equal(ours, theirs)
        for _ in range(steps):
            actions = act(ours)
            ours, theirs = env.step(actions), reference.step(actions)
            _require_equal(ours, theirs)
            if (done := theirs.done).any():
                assert torch.equal(ours.final["agents"].obs[done], theirs.final["agents"].obs[done]), (
                    "final obs differs"
                )
    return envs * steps


def _require_equal(ours, theirs):
    for name in ("obs", "mask", "alive", "acting", "reward", "terminated", "truncated"):
        mine, other = getattr(ours["agents"], name), getattr(theirs["agents"], name)
        assert mine.dtype == other.dtype, name
        assert torch.equal(mine, other), f"{name} differs"
    assert torch.equal(ours.done, theirs.done), "done differs"
