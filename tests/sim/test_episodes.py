"""The Env contract, as the simulator keeps it."""

import pytest
import torch

import covey
from covey.util import nested
from tests.support.tasks import robots
from tests.support.worlds import close, push, sandbox, scenario


def counting(make=None):
    """Observes the step count. Env 0 terminates at step 2; env 1 runs to the limit of 3."""
    env = sandbox(
        robots(2),
        2,
        {"max_steps": 3} | (make or {}),
        observe=lambda w: {"t": w.steps[:, None].expand(-1, 2), "pos": (w["agents"].pos,)},
        reward=lambda w: {"time": w.steps.float(), "own": w["agents"].mass},
        terminated=lambda w: (w["agents"].mass[:, 0] > 1) & (w.steps >= 2),
        state=lambda w: w.steps[:, None],
        info=lambda w: {"t": w.steps},
    )
    env.world["agents"].mass[0] = 2
    return env


def tensors_of(step):
    frames = {
        n: [getattr(f, k) for k in ("obs", "mask", "alive", "acting", "reward", "terminated", "truncated")]
        for n, f in step.items()
    }
    terms = [dict(frame.reward_terms) for frame in step.values()]
    return nested.tensors(
        [frames, terms, step.done, step.state, dict(step.info), step.final and tensors_of(step.final)]
    )


def test_a_finished_env_restarts_in_the_same_step_and_final_keeps_its_last_frame():
    env = counting()
    assert push(env).final is None
    step = push(env)
    frame = step["agents"]
    assert step.done.tolist() == [True, False]
    assert frame.obs["t"].tolist() == [[0, 0], [2, 2]]
    assert step.state.tolist() == [[0], [2]]
    assert step.final["agents"].obs["t"][0].tolist() == [2, 2]
    assert step.final.state[0].tolist() == [2]
    assert frame.reward.tolist() == [[4, 4], [3, 3]]
    assert frame.reward_terms["time"].tolist() == [[2, 2], [2, 2]]
    assert step.info["t"].tolist() == [2, 2]
    assert frame.terminated.tolist() == [[True, True], [False, False]]
    assert not frame.truncated.any()
    assert frame.acting.all()


def test_the_time_limit_truncates_and_does_not_terminate():
    env = counting()
    *_, step = (push(env) for _ in range(3))
    assert step["agents"].truncated.tolist() == [[False, False], [True, True]]
    assert not step["agents"].terminated.any()


def test_termination_on_the_last_step_is_not_truncation():
    env = counting({"max_steps": 2})
    *_, step = (push(env) for _ in range(2))
    assert step["agents"].terminated[:, 0].tolist() == [True, False]
    assert step["agents"].truncated[:, 0].tolist() == [False, True]


def test_without_auto_reset_a_finished_env_waits_and_each_flag_is_raised_once():
    env = counting({"auto_reset": False})
    steps = [push(env, (1.0, 0.0)) for _ in range(5)]
    assert [step.done.tolist() for step in steps] == [[False, False], [True, False], *[[True, True]] * 3]
    assert sum(step["agents"].terminated + step["agents"].truncated.int() for step in steps).tolist() == [
        [1, 1],
        [1, 1],
    ]
    assert all(step.final is None for step in steps)
    assert not steps[-1]["agents"].acting.any()
    assert not steps[-1]["agents"].reward.any()
    assert torch.equal(steps[-1]["agents"].obs["pos"][0][0], steps[1]["agents"].obs["pos"][0][0])
    step = env.reset(where=torch.tensor([True, False]))
    assert step.done.tolist() == [False, True]
    assert push(env)["agents"].reward[:, 0].tolist() == [3, 0]


def test_any_subset_of_envs_can_be_reset():
    env = covey.make("navigation", 5)
    env.reset()
    before = env.step(env.sample_actions())["agents"].obs
    step = env.reset(where=[False, True, False, False, True])
    assert (step["agents"].obs == before).all(-1).all(-1).tolist() == [True, False, True, True, False]
    assert env.world.steps.tolist() == [1, 0, 1, 1, 0]
    assert step["agents"].reward.shape == (5, 4)
    assert not step["agents"].reward.any()
    assert not step.done.any()


@pytest.mark.parametrize("where", [[0, 1, 1], [True], "all", torch.ones(3, 1, dtype=torch.bool)])
def test_where_must_be_one_bool_per_env(where):
    with pytest.raises(ValueError, match=r"where must be a bool tensor of shape \[3\]"):
        sandbox(robots(), 3).reset(where)


def test_stepping_before_the_first_reset_is_refused():
    with pytest.raises(ValueError, match=r"call env.reset\(\)"):
        covey.make("navigation").step(torch.zeros(1, 4, 2))


def test_steps_that_were_handed_out_are_never_overwritten():
    env = counting()  # Its hooks return views of the live state.
    steps, copies = [], []
    for i in range(9):
        steps.append(env.reset() if i % 4 == 0 else push(env, (1.0, 0.5)))
        copies.append([tensor.clone() for tensor in tensors_of(steps[-1])])
        env.world["agents"].mass += 0.25
    for step, copy in zip(steps, copies, strict=True):
        assert all(map(torch.equal, tensors_of(step), copy))


def test_a_refused_action_changes_nothing():
    env = covey.make("navigation", 4)
    env.reset()
    before = env.snapshot()
    with pytest.raises(ValueError, match="NaN"):
        env.step(torch.tensor([1.0, torch.nan]).expand(4, 4, 2))
    assert all(torch.equal(before[name], tensor) for name, tensor in env.snapshot().items())


def test_a_snapshot_replays_the_same_future_in_this_env_or_another():
    def future(env):
        return [tensor for _ in range(12) for tensor in tensors_of(env.step(env.sample_actions()))]

    env = covey.make("balance", 6, seed=3, max_steps=5)
    env.reset()
    future(env)
    now, snapshot = env.observe(), env.snapshot()
    expected = future(env)
    for target in (env, covey.make("balance", 6, seed=99, max_steps=5)):
        assert torch.equal(target.restore(snapshot)["agents"].obs, now["agents"].obs)
        assert all(map(torch.equal, future(target), expected))
    with pytest.raises(ValueError, match="not from an env like this one"):
        covey.make("balance", 7).restore(snapshot)


def test_an_agent_that_leaves_terminates_once_and_a_late_one_joins():
    def after_step(world):
        world["agents"].active = torch.stack([world.steps < 2, (world.steps >= 1) & (world.steps < 4)], -1)

    env = sandbox(robots(2), reset=after_step, after_step=after_step, reward=lambda w: torch.ones(w.num_envs, 2))
    assert env.observe()["agents"].alive.tolist() == [[True, False]]
    steps = [push(env, (1.0, 0.0)) for _ in range(4)]
    assert [(s.final or s)["agents"].alive[0].tolist() for s in steps] == [[1, 1], [0, 1], [0, 1], [0, 0]]
    assert [s["agents"].reward[0].tolist() for s in steps] == [[1, 0], [1, 1], [0, 1], [0, 1]]
    assert [s["agents"].terminated[0].tolist() for s in steps] == [[0, 0], [1, 0], [0, 0], [0, 1]]
    assert [s.done.item() for s in steps] == [False, False, False, True]
    close(steps[2]["agents"].obs[0, :, 0], [0.0275, 0.0275])  # Each was pushed for two steps.


def test_memory_starts_each_episode_as_declared():
    def build(world):
        robots()(world)
        world.remember("visits", 3, dtype=torch.int64, initial=[7, 8, 9])
        world.remember("seen", dtype=torch.bool)

    def after_step(world):
        world.memory["visits"] += 1
        world.memory["seen"] = True

    env = sandbox(build, 2, {"max_steps": 3}, after_step=after_step)
    push(env)
    env.reset(torch.tensor([False, True]))
    push(env), push(env)
    assert env.world.memory["visits"].tolist() == [[7, 8, 9], [9, 10, 11]]
    assert env.world.memory["seen"].tolist() == [False, True]


def test_a_changed_mass_or_option_reaches_the_very_next_episode():
    env = covey.make("navigation", 8, max_steps=4)
    env.reset()
    env.reset(torch.arange(8) < 4)  # By now the others' next episodes are prepared.
    env.world["agents"].mass = 3.0
    for _ in range(3):
        push(env)
    env.reset(torch.arange(8) < 1)
    env.scenario.world_spawning_x = 50.0
    assert push(env).done.tolist() == [False] + [True] * 7
    assert (env.world["agents"].mass == 3).all()
    assert (env.world["agents"].pos[1:, :, 0].abs().amax(1) > 1.5).all()


def test_an_env_can_be_used_in_and_out_of_inference_mode():
    with torch.inference_mode():
        env = covey.make("navigation", 2, max_steps=2)
        env.reset()
        push(env), push(env)
    push(env)
    assert push(env).done.all()


def test_an_attribute_that_is_added_or_edited_in_place_reaches_the_next_episode():
    def reset(world):
        world["agents"].angle = getattr(task, "turn", [0.0])[0]

    task = scenario(robots(), reset=reset)
    env = covey.make(task, 3, max_steps=3)
    env.reset()
    env.world.steps.copy_(torch.tensor([2, 1, 0]))
    push(env)
    task.turn = [1.0]
    push(env)
    task.turn[0] = 2.0
    push(env)
    assert env.world["agents"].angle.flatten().tolist() == [0, 1, 2]


def test_an_agent_removed_between_steps_terminates_and_one_that_joins_is_not_pushed():
    env = sandbox(robots(2))
    env.world["agents"].active[0, 1] = False
    assert push(env)["agents"].terminated.tolist() == [[False, True]]
    env.world["agents"].active[0, 1] = True
    assert push(env, (1.0, 0.0))["agents"].alive.all()
    close(env.world["agents"].vel[0, :, 0], [0.1, 0])
