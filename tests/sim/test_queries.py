import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vmas.simulator import core

import covey
from tests.support import peer
from tests.support.worlds import close, pair_world, push, sandbox

SKIN = 1 / 150
lengths = st.floats(0.05, 1.0)
shapes = st.one_of(
    st.builds(covey.Disc, lengths),
    st.builds(covey.Line, lengths),
    st.builds(covey.Box, lengths, lengths, hollow=st.booleans()),
)
poses = st.tuples(st.floats(-0.7, 0.7), st.floats(-0.7, 0.7), st.floats(-7, 7) | st.sampled_from([0, math.pi / 2]))


def outline_points(shape, pose):
    """As complex numbers, at most 2 mm apart. A disc is its centre."""
    half_x, half_y = getattr(shape, "length", 0) / 2, getattr(shape, "width", 0) / 2
    corners = torch.tensor([complex(half_x * x, half_y * y) for x, y in [(1, 1), (-1, 1), (-1, -1), (1, -1)]])
    along = torch.linspace(0, 1, 501)[:, None]
    points = (corners * (1 - along) + corners.roll(1) * along).flatten()
    return complex(*pose[:2]) + points * complex(math.cos(pose[2]), math.sin(pose[2]))


def swallows(shape, pose, points):
    if not isinstance(shape, covey.Box) or shape.hollow:
        return False
    local = (points - complex(*pose[:2])) * complex(math.cos(pose[2]), -math.sin(pose[2]))
    return bool(((local.real.abs() < shape.length / 2) & (local.imag.abs() < shape.width / 2)).all())


def placed(a, b, pose_a, pose_b):
    env = pair_world(a, b, 1)
    for team, (x, y, angle) in (("a", pose_a), ("b", pose_b)):
        env.world[team].pos, env.world[team].angle = (x, y), angle
    return env


@given(shapes, shapes, poses, poses)
def test_clearance_equals_a_brute_force_search(a, b, pose_a, pose_b):
    ours, theirs = outline_points(a, pose_a), outline_points(b, pose_b)
    distance = (ours[:, None] - theirs).abs().min().item()
    sign = -1 if swallows(a, pose_a, theirs) or swallows(b, pose_b, ours) else 1
    radii = [shape.radius for shape in (a, b) if isinstance(shape, covey.Disc)]
    expected = sign * distance - sum(radii) - (SKIN if len(radii) < 2 else 0)
    world = placed(a, b, pose_a, pose_b).world
    close(world.clearance("a", "b"), expected, 2e-3)
    close(world.clearance("b", "a"), expected, 2e-3)
    for margin in (expected - 0.01, expected + 0.01):  # This goes through the broad phase.
        assert world.touching("a", "b", margin=margin).item() == (margin > expected)


@given(shapes, shapes, poses, poses)
def test_contacts_conserve_momentum_and_never_act_across_a_gap(a, b, pose_a, pose_b):
    env = placed(a, b, pose_a, pose_b)
    apart = env.world.clearance("a", "b").item() > 1e-5
    push(env)
    close(env.world["a"].vel, -env.world["b"].vel)
    assert not (apart and env.world["a"].vel.any())


def test_a_body_inside_a_solid_box_overlaps_it_and_one_inside_a_hollow_box_does_not():
    for inner in (covey.Disc(0.05), covey.Line(0.2), covey.Box(0.2, 0.1)):
        assert pair_world(covey.Box(1, 1), inner, 1).world.touching("a", "b").item() == 1
        assert pair_world(covey.Box(1, 1, hollow=True), inner, 1).world.touching("a", "b").item() == 0


@pytest.mark.parametrize("shape", ["disc", "line", "hollow"])
def test_clearance_from_points_matches_vmas(shape):
    theirs = core.World(500, torch.device("cpu"))
    theirs.add_landmark(body := core.Landmark("a", shape=peer.vmas_shape(peer.SHAPES[shape])))
    peer.shake(body, 0.3)
    world = pair_world(peer.SHAPES[shape], covey.Disc(), 500).world
    peer.copy_state({"a": [body]}, world)
    points = torch.rand(500, 2, 2) - 0.5
    expected = torch.stack([theirs.get_distance_from_point(body, points[:, k]) for k in range(2)], 1)
    close(world.clearance_at(points, "a")[..., 0], expected)


@pytest.fixture
def crowd():
    def build(world):
        world.add_agents("agents", 4, covey.Disc(0.3), collide=False)
        world.add_bodies("goals", 4, covey.Disc(0.1), collide=False)
        world.add_bodies("home", 1, covey.Disc(0.1), collide=False)

    return sandbox(build, 200, reset=lambda world: world.scatter("agents", "goals", "home", within=(-1, 1)))


def test_queries_between_centres_equal_plain_torch(crowd):
    world = crowd.world
    me, goals, home = (world[team].pos for team in ("agents", "goals", "home"))
    before = (goals - me).norm(dim=-1)
    push(crowd, (1.0, 0.3))
    others = (me[:, None] - me[:, :, None])[:, ~torch.eye(4, dtype=torch.bool)].view(200, 4, 3, 2)
    close(world.offset("agents", "goals"), goals - me)
    close(world.offset("agents", "home"), home - me)
    close(world.offset("agents", "agents", all_pairs=True), others)
    close(world.distance("agents", "goals", all_pairs=True), (goals[:, None] - me[:, :, None]).norm(dim=-1))
    close(world.progress("agents", "goals"), before - (goals - me).norm(dim=-1))
    close(world.nearest("agents"), others.norm(dim=-1).amin(-1))
    close(world.touching("agents"), (others.norm(dim=-1) <= 0.6).sum(-1))
    within = world.all_within("agents", "goals", 1.3)
    assert torch.equal(within, ((goals - me).norm(dim=-1) < 1.3).all(-1))
    assert 0 < within.sum() < 200


def test_inactive_bodies_are_not_touched_and_not_nearest(crowd):
    world = crowd.world
    world["goals"].active[:, 1:] = False
    first = world.distance("agents", "goals", all_pairs=True)[..., 0]
    close(world.nearest("agents", "goals"), first)
    close(world.touching("agents", "goals"), first <= 0.4)
    assert torch.equal(world.all_within("goals", "agents", 1.0), first[:, 0] < 1)


def test_queries_name_their_mistakes(crowd):
    with pytest.raises(ValueError, match=r"unknown team 'goal'. Did you mean 'goals'"):
        crowd.world.distance("agents", "goal")
    with pytest.raises(ValueError, match=r"cannot pair 1 'home' with 4 'goals'.*all_pairs=True"):
        crowd.world.distance("home", "goals")
    with pytest.raises(ValueError, match=r"shape \[200, point, 2\], got \[200, 2\]"):
        crowd.world.clearance_at(torch.zeros(200, 2), "goals")


def test_join_equals_cat(crowd):
    world, wide = crowd.world, torch.randn(200, 4, 11)
    parts = [
        world["agents"].pos,
        wide,
        wide[:, :1, 2:5],
        world["agents"].angle,
        torch.randn(200, 4, 3, 2),
        wide[..., :0],
    ]
    for chosen in (parts, [wide[..., ::2], wide > 0], parts + parts):  # The last two are too odd for the kernel.
        expected = torch.cat([p.reshape(*p.shape[:2], p[0, 0].numel()).expand(-1, 4, -1) for p in chosen], -1)
        for _ in range(2):
            assert torch.equal(world.join(*chosen), expected)
    with pytest.raises(ValueError, match=r"join needs tensors \[env, agent"):
        world.join(wide, wide[:, :2])
