import math

import pytest
import torch
from vmas.simulator import core
from vmas.simulator.joints import Joint

import covey
from tests.support import peer
from tests.support.worlds import close, push, sandbox

ENVS = 300
POSITION, VELOCITY = 1e-5, 5e-4  # for 99% of transitions: a nearly closed pin magnifies rounding
ANCHORS = {"disc": (0.6, -0.5), "line": (-1.0, 0.7), "box": (0.4, 1.0)}
FREE = {"movable": True, "rotatable": True}


def two_bodies(join, a=covey.Disc(), b=covey.Disc(), num_envs=1, make=None, **hooks):  # noqa: B008
    def build(world):
        world.configure(substeps=5)
        world.add_agents("agents", 1, a)
        world.add_bodies("load", 1, b, pos=(0.4, 0.3), mass=2, **FREE)
        join(world)

    return sandbox(build, num_envs, make, **hooks)


@pytest.mark.parametrize(("a", "b"), [("disc", "disc"), ("disc", "box"), ("line", "disc"), ("box", "line")])
@pytest.mark.parametrize(
    ("length", "width", "locked"),
    [(0, 0, (0, 0)), (0, 0, (1, 1)), (0.3, 0, (0, 0)), (0.3, 0.04, (1, 0)), (0.3, 0, (1, 1))],
)
def test_pins_locks_and_rods_match_vmas(a, b, length, width, locked):
    theirs = core.World(ENVS, torch.device("cpu"), substeps=5)
    agent = core.Agent("a", shape=peer.vmas_shape(peer.SHAPES[a]), collide=False)
    load = core.Landmark("b", shape=peer.vmas_shape(peer.SHAPES[b]), mass=2, collide=False, **FREE)
    theirs.add_agent(agent)
    theirs.add_landmark(load)
    held = {"fixed_rotation_a": 0.3, "fixed_rotation_b": 0.3} if locked[0] and not length else {}
    shape = {"dist": length, "width": width, "collidable": bool(width), "mass": 0.5} if length else {}
    joint = Joint(agent, load, ANCHORS[a], ANCHORS[b], not locked[0], not locked[1], **held, **shape)
    theirs.add_joint(joint)

    def build(world):
        world.configure(substeps=5)
        world.add_agents("agents", 1, peer.SHAPES[a], collide=False)
        world.add_bodies("load", 1, peer.SHAPES[b], mass=2, collide=False, **FREE)
        anchors = {"at_a": ANCHORS[a], "at_b": ANCHORS[b]}
        if length:
            world.add_rods("rod", "agents", "load", length, width=width or None, locked=locked, mass=0.5, **anchors)
        else:
            world.add_pins("agents", "load", locked=locked[0], angle=0.3 if locked[0] else None, **anchors)

    env, teams = sandbox(build, ENVS), {"agents": [agent], "load": [load]}
    for entity in (agent, load):
        peer.shake(entity, 0.15)
        entity.state.rot *= 0.05
        entity.set_pos(entity.state.pos, batch_index=None)  # This lays the rod.
    peer.copy_state(teams, env.world)
    env.world.settle_joints()
    if length:
        teams["rod"] = [joint.landmark]
        assert max(map(torch.max, peer.errors(teams, env.world).values())) < POSITION
    errors = []
    for _ in range(10):
        peer.copy_state(teams, env.world)
        agent.state.force = 2 * torch.rand(ENVS, 2) - 1
        env.step(agent.state.force[:, None])
        theirs.step()
        errors.append(peer.errors(teams, env.world))
    for field, tolerance in {"pos": POSITION, "angle": POSITION, "vel": VELOCITY, "spin": VELOCITY}.items():
        assert torch.cat([found[field] for found in errors]).quantile(0.99) < tolerance, field


def test_a_rod_is_laid_between_its_anchors_and_tows_its_load():
    env = two_bodies(lambda world: world.add_rods("rod", "agents", "load", 0.5))
    close(env.world["rod"].pos, [0.2, 0.15])
    close(env.world["rod"].angle, math.atan2(0.3, 0.4))
    for _ in range(50):
        push(env, (-1.0, 0.0))
    assert env.world["load"].pos[0, 0, 0] < 0.1
    close(env.world.distance("agents", "load"), 0.5, 0.02)


def test_resetting_one_env_leaves_the_rods_and_locks_of_the_others():
    def reset(world):
        world["agents"].angle = world.uniform(1)

    def play(disturb):
        env = two_bodies(
            lambda w: w.add_rods("rod", "agents", "load", 0.5, locked=True), covey.Box(), covey.Box(), 2, reset=reset
        )
        for t in range(10):
            push(env, (0.0, 1.0))
            if disturb and t == 5:
                env.reset(where=[True, False])
        return env.world["rod"].angle

    calm, disturbed = play(False), play(True)
    assert calm[0] != disturbed[0]
    assert calm[1] == disturbed[1]


def test_an_anchor_beyond_a_discs_rim_lies_on_it():
    env = two_bodies(lambda world: world.add_rods("rod", "agents", "load", 0.5, at_a=(1, 1)))
    rim = 0.05 / math.sqrt(2)
    close(env.world["rod"].pos, [(0.4 + rim) / 2, (0.3 + rim) / 2])


@pytest.mark.parametrize(("angle", "held"), [(None, 0.5), (1, 1.0)])
def test_a_lock_holds_a_whole_number_of_radians_or_else_the_starting_angle(angle, held):
    def reset(world):
        world["agents"].angle = 0.5

    box = covey.Box(0.6, 0.3)
    env = two_bodies(lambda world: world.add_pins("agents", "load", locked=True, angle=angle), box, box, reset=reset)
    for _ in range(100):
        push(env)
    close(env.world["agents"].angle - env.world["load"].angle, held, 1e-3)


def test_bodies_that_share_a_pin_do_not_collide_and_an_inactive_one_lets_go():
    env = two_bodies(lambda world: world.add_pins("agents", "load"), num_envs=2)
    env.world["load"].active[1] = False
    for _ in range(100):
        push(env)
    close(env.world.distance("agents", "load")[:, 0], [0, 0.5], 2e-3)


def test_a_chain_joins_members_of_one_team_and_hangs_straight():
    def build(world):
        world.configure(substeps=10, gravity=(0, -0.2), joint_stiffness=300)
        world.add_agents("agents", 1, covey.Disc(), movable=False)
        links = [(0.1 + 0.2 * i, 0) for i in range(3)]
        world.add_bodies("links", 3, covey.Line(0.2), pos=links, collide=False, drag=0.1, **FREE)
        world.add_pins(("links", 0), "agents", at_a=(-1, 0))
        world.add_pins(("links", slice(1, None)), ("links", [0, 1]), at_a=(-1, 0), at_b=(1, 0))

    env = sandbox(build)
    for _ in range(600):
        push(env)
    close(env.world["links"].pos, [[0, -0.1], [0, -0.3], [0, -0.5]], 0.01)


@pytest.mark.parametrize(
    ("join", "message"),
    [
        (lambda world: world.add_pins("agents", "lod"), "Did you mean 'load'"),
        (lambda world: world.add_pins("load", "load"), "joined to itself"),
        (lambda world: world.add_pins(("agents", 3), "load"), "has 1 bodies"),
        (lambda world: world.add_pins("agents", "load", at_a=(2, 0)), "each from -1 to 1"),
        (lambda world: world.add_pins("agents", "load", angle=1), "only a locked joint"),
        (lambda world: world.add_rods("rod", "agents", "load", 0), "length must be above 0"),
        (lambda world: (world.add_pins("agents", "load"), world.configure(substeps=1)), "2 or more"),
    ],
)
def test_a_bad_joint_is_refused(join, message):
    with pytest.raises(ValueError, match=message):
        two_bodies(join)


def test_a_lock_that_diverges_is_reported():
    env = two_bodies(lambda world: world.add_rods("rod", "agents", "load", 0.5, locked=True))
    env.world["agents"].torque = 50
    with pytest.raises(ValueError, match="diverged, raise substeps"):
        [push(env) for _ in range(20)]
