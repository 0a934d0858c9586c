"""From an action to a command: noise, delay, scripts, `control` and `advance`."""

import gymnasium.spaces as gym
import pytest
import torch

import covey
from covey import dynamics
from tests.support.worlds import close, push, sandbox


def robots(**team):
    return lambda world: world.add_agents("agents", 1, covey.Disc(), **team)


def test_noise_may_differ_between_inputs_and_is_added_after_scaling():
    env = sandbox(robots(controls=covey.Controls(noise=[0.1, 0.5], scale=2)), 20_000)
    push(env, (1.0, 0.0))
    first = env.world["agents"].force[:, 0].clone()
    close(first.mean(0), [2, 0], 0.02)
    close(first.std(0), [0.1, 0.5], 0.01)
    push(env, (1.0, 0.0))
    assert not torch.equal(first, env.world["agents"].force[:, 0])


def test_a_delayed_input_arrives_late_and_not_in_the_next_episode():
    env, applied = sandbox(robots(controls=covey.Controls(delay=2)), make={"max_steps": 5}), []
    for t in range(1, 9):
        push(env, (t / 8, 0.0))
        applied.append(8 * env.world["agents"].force[0, 0, 0].item())
    assert applied == [0, 0, 1, 2, 0, 0, 0, 6]  # The fifth is read after the restart.


def test_a_scripted_team_moves_by_itself_and_is_no_group():
    def build(world):
        robots()(world)
        world.add_agents(
            "dog",
            1,
            covey.Disc(),
            pos=(1, 0),
            script=lambda w: w.offset("dog", "agents"),
            dynamics=dynamics.Kinematic(),
        )

    env = sandbox(build)
    assert list(env.groups) == ["agents"]
    for _ in range(3):
        push(env)
    close(env.world["dog"].pos, [0.9**3, 0])


def test_control_maps_an_action_space_of_the_scenarios_own_to_inputs():
    stations = torch.tensor([[3.0, 0.0], [0.0, -2.0]])
    team = robots(action_space=gym.Discrete(2, start=5), dynamics=dynamics.PositionController(cruise_speed=1))
    env = sandbox(team, 2, control=lambda world, actions: stations[actions - 5])
    for _ in range(100):
        env.step(torch.tensor([[5], [6]]))
    close(env.world["agents"].pos[:, 0], stations, 1e-3)


def test_control_may_edit_its_actions_without_touching_the_callers():
    env, actions = sandbox(robots(), control=lambda world, actions: actions.mul_(-3)), torch.ones(1, 1, 2)
    env.step(actions)
    close(env.world["agents"].force, -3)
    close(actions, 1)


def test_advance_replaces_the_physics_and_time_still_passes():
    def advance(world, actions):
        world["agents"].pos += torch.tensor([[1.0, 0.0], [0.0, 1.0]])[actions]

    def build(world):
        world.configure(gravity=(0, -9))
        world.add_agents("agents", 1, covey.Disc(), action_space=gym.Discrete(2))
        world.add_bodies("goal", 1, covey.Disc(), pos=(5, 0))

    env = sandbox(build, 1, {"max_steps": 3}, advance=advance, reward=lambda world: world.progress("agents", "goal"))
    steps = [env.step(torch.tensor([[move]])) for move in (0, 0, 1)]
    assert [step["agents"].reward.item() for step in steps[:2]] == [1, 1]
    assert steps[2].final["agents"].obs.tolist() == [[[2, 1]]]


def test_advance_gets_the_inputs_after_their_delay():
    got = []
    env = sandbox(
        robots(controls=covey.Controls(delay=1)), advance=lambda world, inputs: got.append(inputs.sum().item())
    )
    push(env, (0.5, 0.0)), push(env, (1.0, 0.0))
    assert got[-2:] == [0, 0.5]


@pytest.mark.parametrize(
    ("team", "hooks", "message"),
    [
        ({"action_space": gym.Discrete(2)}, {}, "needs control or advance"),
        ({}, {"control": lambda world, actions: actions[..., :1]}, "control must give a tensor of shape"),
        ({"script": lambda world: None}, {}, "the scenario has no agents"),
        ({"controls": covey.Controls(noise=(1, 2, 3))}, {}, r"noise must be one value, or 2"),
        ({"action_space": gym.Discrete(2), "controls": covey.Controls(scale=2)}, {}, "only the noise and delay"),
        ({"dynamics": dynamics.DiffDrive(), "max_force": 1}, {}, "no use for max_force"),
        ({"dynamics": dynamics.Static()}, {}, "has no inputs"),
        ({"dynamics": dynamics.DiffDrive(), "rotatable": False}, {}, "movable and rotatable"),
    ],
)
def test_parts_that_do_not_fit_are_refused_by_make(team, hooks, message):
    with pytest.raises(ValueError, match=message):
        sandbox(robots(**team), **hooks)
