"""A hook that writes where it should not, or raises an error, has the same effect on every back end."""

import pytest
import torch

import covey
from tests.support.worlds import scenario

BACK_ENDS = pytest.mark.parametrize("how", [{"compile": False}, {"compile": "auto"}, {"differentiable": True}], ids=str)
RESULTS = {
    "observe": lambda w: w["agents"].pos,
    "reward": lambda w: w["agents"].angle,
    "terminated": lambda w: w.steps < 0,
    "success": lambda w: w.steps < 0,
    "action_mask": lambda w: None,
    "state": lambda w: w["agents"].angle,
    "info": lambda w: {},
}
WRITES = {
    "through a view": lambda w: w["agents"].pos[:, 0].sub_(0.5),
    "to memory": lambda w: w.memory.__setitem__("count", w.memory["count"] + 1),
    "by a kernel": lambda w: w.scatter("agents", within=(-1, 1)),
}


@pytest.fixture(autouse=True)
def _as_for_a_user(monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE")


def build(world):
    world.add_agents("agents", 2, covey.Disc(), collide=False)
    world.remember("count")


@BACK_ENDS
@pytest.mark.parametrize("hook", RESULTS)
def test_a_hook_that_may_only_read_is_refused_before_any_episode_if_it_writes(hook, how):
    for write in WRITES.values():
        env = covey.make(scenario(build, **{hook: lambda w, write=write: (write(w), RESULTS[hook](w))[1]}), 4, **how)
        with pytest.raises(ValueError, match=rf"{hook} changes the world's .*: do that in before_step or after_step"):
            env.reset()


@BACK_ENDS
@pytest.mark.parametrize("write", WRITES.values(), ids=list(WRITES))
def test_so_is_one_that_begins_to_write_later(write, how):
    writes = []
    env = covey.make(scenario(build, reward=lambda w: ([each(w) for each in writes], w["agents"].angle)[1]), 4, **how)
    env.reset()
    writes.append(write)
    with pytest.raises(ValueError, match="reward changes the world: "):
        env.step(env.sample_actions())


@pytest.mark.parametrize("mode", [False, True])
def test_after_a_hooks_error_the_next_step_waits_for_a_whole_reset_or_a_restore(mode):
    env = covey.make(scenario(build, reward=lambda w: torch.ones(2)[w.memory["count"].long()]), 40, compile=mode)
    env.reset()
    start, still = env.snapshot(), torch.zeros(40, 2, 2)
    env.step(still)
    for recover in (env.reset, lambda: env.restore(start)):
        env.world.memory["count"][35] = 5
        with pytest.raises(IndexError):
            env.step(still)
        env.world.memory["count"][35] = 0
        env.reset(where=torch.arange(40) == 35)
        with pytest.raises(ValueError, match=r"call env.reset\(\) or env.restore"):
            env.step(still)
        recover()
        env.step(still)
        assert env.world.steps.tolist() == [1] * 40
