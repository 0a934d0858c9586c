import math
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from vmas.simulator import core
from vmas.simulator.controllers.velocity_controller import VelocityController
from vmas.simulator.dynamics import drone, forward, holonomic_with_rot, roatation

import covey
from covey import dynamics
from tests.support import peer
from tests.support.worlds import close, sandbox

ENVS = 100


def robot(model, num_envs=1, world=None, walls=(), **team):
    def build(blueprint):
        blueprint.configure(**world or {})
        blueprint.add_agents("agents", 1, team.pop("shape", covey.Disc()), dynamics=model, **team)
        for i, (pos, angle) in enumerate(walls):
            blueprint.add_bodies(f"wall_{i}", 1, covey.Line(9), pos=pos, angle=angle)

    env = sandbox(build, num_envs)
    return env, env.world["agents"]


def drive(env, inputs, steps=1):
    for _ in range(steps):
        env.step(torch.tensor(inputs, dtype=torch.float32).expand(env.num_envs, 1, -1))


def their_robot(world=None, **agent):
    theirs = core.World(ENVS, torch.device("cpu"), **world or {})
    theirs.add_agent(core.Agent("a", **agent))
    return theirs, theirs.agents[0]


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (dynamics.Holonomic(), 2),
        (dynamics.Holonomic(rotation=True), 3),
        (dynamics.Forward(), 1),
        (dynamics.Rotation(), 1),
        (dynamics.Kinematic(), 2),
        (dynamics.Kinematic(rotation=True), 3),
        (dynamics.DiffDrive(), 2),
        (dynamics.Bicycle(), 2),
        (dynamics.Drone(), 4),
        (dynamics.PositionController(), 2),
    ],
)
@pytest.mark.parametrize("continuous", [True, False])
def test_the_action_space_is_exactly_the_models_inputs_and_each_one_matters(model, inputs, continuous):
    def build(world):
        world.add_agents("agents", 1, covey.Box(), dynamics=model, controls=covey.Controls(multidiscrete=True))

    env = sandbox(build, inputs + 1, {"continuous_actions": continuous})
    space, me = env.groups["agents"].action_space, env.world["agents"]
    assert space.shape == (inputs,)
    flipped = torch.cat([torch.zeros(1, inputs), torch.eye(inputs)])[:, None]  # Env i + 1 reverses input i.
    for _ in range(3):
        env.step((1 - 2 * flipped) * torch.tensor(space.high) if continuous else (2 - flipped).long())
    poses = torch.cat([me.pos[:, 0], me.angle], -1)
    assert ((poses[1:] - poses[0]).abs().amax(-1) > 1e-4).all()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dynamics.Holonomic(rotation=True), holonomic_with_rot.HolonomicWithRotation),
        (dynamics.Forward(), forward.Forward),
        (dynamics.Rotation(), roatation.Rotation),
    ],
)
def test_the_force_models_match_vmas(ours, theirs):
    world, agent = their_robot({"substeps": 3}, dynamics=theirs(), shape=core.Box(0.9, 0.6), mass=2)
    env, _ = robot(ours, ENVS, {"substeps": 3}, shape=covey.Box(0.9, 0.6), mass=2)
    peer.shake(agent, 1.0)
    for _ in range(20):
        peer.copy_state({"agents": [agent]}, env.world)
        actions = env.sample_actions()["agents"]
        env.step(actions)
        agent.action.u = actions[:, 0]
        agent.dynamics.process_action()
        world.step()
        errors = peer.errors({"agents": [agent]}, env.world)
        assert max(errors["pos"].max(), errors["angle"].max()) < peer.POSITION
        assert max(errors["vel"].max(), errors["spin"].max()) < peer.VELOCITY


@pytest.mark.filterwarnings("ignore:Force limits not specified")
@pytest.mark.parametrize(
    ("gains", "limit"), [((2.0, 6.0, 0.002), {}), ((3.0, 0.0, 0.01), {}), ((4.0, 0.05, 0.0), {"max_f": 0.3})]
)
def test_the_velocity_controller_matches_vmas(gains, limit):
    world, agent = their_robot(mass=1.5, **limit)
    controller = VelocityController(agent, world, gains)
    model = dynamics.VelocityController(gain=gains[0], integral_time=gains[1], derivative_time=gains[2])
    env, me = robot(model, ENVS, mass=1.5, max_force=limit.get("max_f"))
    for t in range(40):
        if t % 10 == 0:
            wanted = env.sample_actions()["agents"]
        env.step(wanted)
        agent.action.u = wanted[:, 0].clone()
        controller.process_force()
        close(me.force[:, 0], agent.action.u, 1e-4)
        agent.dynamics.process_action()
        world.step()
        assert peer.errors({"agents": [agent]}, env.world)["vel"].max() < peer.VELOCITY


def test_the_controllers_reach_their_targets_and_forget_them_on_reset():
    env, me = robot(dynamics.VelocityController())
    drive(env, (0.3, -0.6), 40)
    close(me.vel, [0.3, -0.6], 1e-3)
    env.reset()
    assert not me.memory["integral"].any()

    env, me = robot(dynamics.PositionController(cruise_speed=0.3), controls=covey.Controls(range=5))
    drive(env, (3, -4), 50)
    close(me.vel, [0.18, -0.24], 1e-3)
    drive(env, (3, -4), 200)
    close(me.pos, [3, -4], 1e-3)


def sideways(me, slip=0.0):
    course = me.angle + slip
    return me.vel[..., 1] * course.cos() - me.vel[..., 0] * course.sin()


@pytest.mark.parametrize("substeps", [1, 10])
@pytest.mark.parametrize(("speed", "rate"), [(0.8, 1.0), (-0.3, 0.05), (1.0, -0.7)])
def test_a_differential_drive_follows_its_arc_at_the_commanded_speed(substeps, speed, rate):
    env, me = robot(dynamics.DiffDrive(), world={"substeps": substeps})
    for step in range(1, 61):
        drive(env, (speed, rate))
        turn = rate * step * 0.1
        close(me.pos, [speed / rate * math.sin(turn), speed / rate * (1 - math.cos(turn))], 1e-4)
        close(me.angle, turn, 1e-4)
        close(me.vel.norm(dim=-1), abs(speed))
        close(sideways(me), 0)
    drive(env, (0, 0))
    assert not me.vel.any()


@pytest.mark.parametrize("substeps", [1, 10])
@pytest.mark.parametrize(("speed", "steering"), [(0.8, 0.4), (-0.5, -0.1)])
def test_a_bicycle_circles_the_point_where_its_axles_meet(substeps, speed, steering):
    env, me = robot(dynamics.Bicycle(front=0.15, rear=0.05), world={"substeps": substeps}, pos=(0.05, 0))
    reach = 0.2 / math.tan(steering)  # from the rear axle, which starts at the origin
    for step in range(1, 61):
        drive(env, (speed, steering))
        turn = speed * step * 0.1 / math.hypot(reach, 0.05) * math.copysign(1, reach)
        rear_axle = me.pos - 0.05 * torch.stack([me.angle.cos(), me.angle.sin()], -1)
        close(rear_axle, [reach * math.sin(turn), reach * (1 - math.cos(turn))], 2e-4)
        close(sideways(me) - 0.05 * me.spin, 0, 1e-5)  # The rear wheel does not skid.


@pytest.mark.parametrize("model", [dynamics.DiffDrive(), dynamics.Bicycle()])
def test_wheels_do_not_slide_under_a_side_load_or_along_a_wall(model):
    def build(world):
        world.configure(substeps=4, gravity=(0, -1))
        world.add_agents("agents", 1, covey.Disc(0.1), dynamics=model)
        world.add_bodies("post", 1, covey.Disc(0.1), pos=(0.3, 0.18))
        world.add_bodies("wall", 1, covey.Line(3), pos=(1, 0), angle=1)

    env = sandbox(build)
    drive(env, (1, 0), 40)
    assert env.world["agents"].pos[0, 0, 1] == 0
    assert 0.8 < env.world["agents"].pos[0, 0, 0] < 0.95


def test_a_kinematic_robot_takes_its_velocity_at_once_and_still_pushes_things():
    def build(world):
        world.configure(substeps=5)
        world.add_agents("agents", 1, covey.Disc(0.1), dynamics=dynamics.Kinematic(rotation=True), max_speed=0.5)
        world.add_bodies("ball", 1, covey.Disc(0.1), pos=(0.5, 0), movable=True)

    env = sandbox(build)
    drive(env, (1, 0, -0.4))
    close(env.world["agents"].pos, [0.05, 0])
    close(env.world["agents"].angle, -0.04)
    drive(env, (1, 0, 0), 30)
    assert env.world["ball"].pos[0, 0, 0] > env.world["agents"].pos[0, 0, 0] + 0.15 > 1


def test_a_drones_attitude_and_velocity_match_vmas_and_its_body_follows_them():
    world = core.World(ENVS, torch.device("cpu"))
    world.add_agent(agent := core.Agent("a", dynamics=drone.Drone(world), mass=1.3))
    env, me = robot(dynamics.Drone(), ENVS, mass=1.3)
    for _ in range(10):
        actions = env.sample_actions()["agents"]
        env.step(actions)
        agent.action.u = actions[:, 0].clone()
        agent.dynamics.process_action()
        state = agent.dynamics.drone_state
        kept = [me.memory["tilt"], me.angle[..., None], me.memory["rates"], me.memory["velocity"], me.pos]
        close(torch.cat([*kept, me.memory["height"][..., None]], -1)[:, 0], state, 2e-5)
        agent.state.pos, agent.state.rot = state[:, 9:11].clone(), state[:, 2:3].clone()  # where VMAS fails to go
    assert me.pos.abs().max() > 0.1


def test_a_level_drone_hovers_and_keeps_its_speed():
    env, me = robot(dynamics.Drone())
    me.vel = (1.0, 0.0)
    drive(env, (0, 0, 0, 0), 10)
    close(me.pos, [1, 0], 1e-5)
    close(me.memory["height"], 0)


@dataclass
class Lagging(covey.Dynamics):
    drive = "velocity"
    ranges = (2.0,)
    memory: ClassVar = {"speed": ()}

    def command(self, me, inputs, dt):
        me.memory["speed"] = (me.memory["speed"] + inputs[..., 0]) / 2
        return torch.stack([me.memory["speed"], 0 * me.mass], -1)


def test_a_users_own_model_has_its_own_inputs_and_memory():
    env, me = robot(Lagging(), 2)
    drive(env, (5,), 2)
    close(me.pos[:, 0, 0], 0.1 * (1 + 1.5))
    env.reset(where=[True, False])
    close(me.memory["speed"][:, 0], [0, 1.5])


def test_a_model_that_gives_the_wrong_thing_is_named():
    class Wide(covey.Dynamics):
        def command(self, me, inputs, dt):
            return inputs.repeat(1, 1, 2)

    class Undefined(covey.Dynamics):
        def command(self, me, inputs, dt):
            return (0.5 - inputs).sqrt()

    with pytest.raises(ValueError, match=r"Wide.command must give a tensor of shape \[3, 1, 2\]"):
        robot(Wide())
    with pytest.raises(ValueError, match=r"env 0, agent agents_0: Undefined\.command gave NaN"):
        drive(robot(Undefined())[0], (1, 1))
    with pytest.raises(ValueError, match="dynamics must be a Dynamics object"):
        robot(dynamics.DiffDrive)


@pytest.mark.parametrize("model", [dynamics.DiffDrive(), dynamics.Kinematic()])
@pytest.mark.parametrize("mass", [0.03, 1, 50])
@pytest.mark.parametrize(
    ("shape", "speed", "substeps"),
    [(covey.Box(0.2, 0.1), 0.1, 1), (covey.Box(0.2, 0.1), 1, 10), (covey.Disc(0.1), 0.4, 1)],
)
def test_driven_robots_that_meet_head_on_stall_and_stay_still(model, mass, shape, speed, substeps):
    def build(world):
        world.configure(substeps=substeps)
        world.add_agents("agents", 2, shape, pos=[(-0.3, 0), (0.3, 0)], dynamics=model, mass=mass)

    env = sandbox(build)
    for _ in range(60):
        env.step(torch.tensor([[[speed, 0.0], [-speed, 0.0]]]))
    left, right = env.world["agents"].pos[0, :, 0]
    assert 0.14 < right - left < 0.21
    close(env.world["agents"].vel, 0, 1e-3)


def test_a_driven_box_pushes_a_crate():
    def build(world):
        world.configure(substeps=4)
        world.add_agents("agents", 1, covey.Box(0.2, 0.1), dynamics=dynamics.DiffDrive())
        world.add_bodies("crate", 1, covey.Box(0.2, 0.2), pos=(0.3, 0), movable=True, mass=5)

    env = sandbox(build)
    drive(env, (0.3, 0), 100)
    assert env.world["crate"].pos[0, 0, 0] > env.world["agents"].pos[0, 0, 0] + 0.15 > 1


def test_a_controller_does_not_wind_up_while_its_agent_is_away():
    env = sandbox(lambda world: world.add_agents("agents", 2, covey.Disc(), dynamics=dynamics.VelocityController()))
    me = env.world["agents"]
    me.active[0, 0] = False
    env.step(torch.ones(1, 2, 2))
    assert me.memory["integral"].any(-1).flatten().tolist() == [False, True]


def test_a_controller_that_would_swing_ever_wider_is_refused():
    env, me = robot(dynamics.VelocityController(), world={"dt": 0.23})
    drive(env, (0.3, 0), 200)
    close(me.vel, [0.3, 0], 1e-3)
    with pytest.raises(ValueError, match="unstable with dt"):
        robot(dynamics.VelocityController(), world={"dt": 0.25})
