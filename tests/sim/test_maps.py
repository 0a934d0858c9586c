"""What a map does in a world. test_map_files.py has how one is read."""

import copy
import math

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey import dynamics
from tests.support.floors import drawn, noise, on
from tests.support.outlines import SKIN, WEDGE, blocked_area, outlines_of, ray_lengths
from tests.support.worlds import close, push, sandbox


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.integers(0, 99),
    st.floats(0.01, 0.4),
    st.floats(0.05, 0.3),
    st.tuples(*[st.floats(-3, 3, allow_subnormal=False)] * 3),
    st.sampled_from([covey.Disc(0.02), covey.Box(0.03, 0.02), covey.Polygon(np.array(WEDGE.points) / 5)]),
)
def test_rays_distances_and_sight_agree_with_shapely(seed, share, cell, origin, shape):
    cells = noise(seed, share=share)
    world = on(
        cells, shape, 60, agents={"sensors": {"lidar": covey.Lidar(9, 2, sees="walls")}}, cell=cell, origin=origin
    ).world
    me, area = world["agents"], blocked_area(cells, cell, origin)
    assert world.clearance("agents", "walls").min() > 0
    me.pos[30:] += torch.randn(30, 1, 2)  # Some are then inside, and some beyond the map.
    poses = zip(me.pos[:, 0].tolist(), me.angle[:, 0].tolist(), strict=True)
    close(me.sense("lidar")[:, 0], np.stack([ray_lengths(area, *pose, 9, 2) for pose in poses]), 2e-4)
    centres, mine = shapely.points(me.pos[:, 0].numpy()), outlines_of(world, "agents")[:, 0]
    signed = shapely.distance(centres, area.boundary) * np.where(shapely.contains(area, centres), -1, 1)
    close(world.clearance_at(me.pos, "walls")[:, 0, 0], signed - SKIN, 1e-5)
    apart = torch.tensor(shapely.distance(mine, area)) - SKIN - getattr(shape, "radius", 0)
    overlapping = torch.tensor(shapely.intersects(mine, area))
    close(world.clearance("agents", "walls")[~overlapping, 0], apart[~overlapping], 2e-5)
    assert torch.equal(world.touching("agents", "walls", margin=0.05)[:, 0] > 0, apart <= 0.05)
    lines = shapely.linestrings(torch.cat([me.pos, world["goals"].pos], 1).numpy())
    assert (
        world.visible("agents", "goals", blocked_by="walls").flatten().tolist()
        == (~shapely.intersects(lines, area)).tolist()
    )


def test_a_ray_does_not_slip_between_cells_that_meet_at_a_corner():
    world = on(drawn("...", "#..", ".#."), agents={"sensors": {"lidar": covey.Lidar(1, 9, sees="walls")}}, cell=1).world
    world["agents"].pos, world["agents"].angle = 0.5, math.pi / 4
    close(world["agents"].sense("lidar"), math.sqrt(0.5), 1e-5)


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("model", [None, dynamics.DiffDrive()])
@pytest.mark.parametrize("shape", [covey.Disc(0.04), covey.Box(0.1, 0.05), covey.Polygon(np.array(WEDGE.points) / 3)])
def test_walls_one_cell_thick_hold_at_five_metres_a_second(shape, model):
    cells = noise(0, 60, 60, 0.01) | np.eye(60, dtype=bool)
    env = on(cells, shape, 100, 2, agents={"dynamics": model}, cell=0.03, enclosed=True)
    me, area = env.world["agents"], blocked_area(np.pad(cells, 1, constant_values=True), 0.03, (-0.03, -0.03, 0))
    side, travelled = me.pos.sum(-1) > 1.8, 0
    for _ in range(30):
        me.vel = 3 * torch.randn(100, 2, 2)
        env.step(env.sample_actions())
        travelled += (me.pos - me.prev_pos).norm(dim=-1).mean()
        assert not shapely.intersects(outlines_of(env.world, "agents"), area).any()
    assert torch.equal(me.pos.sum(-1) > 1.8, side)
    assert (me.pos - 0.9).abs().max() < 0.9
    assert travelled > 0.5


def test_a_disc_slides_along_a_wall_as_along_a_line():
    def slide(add):
        def build(world):
            world.configure(substeps=2)
            world.add_agents("agents", 1, covey.Disc(0.05), pos=(0.4, 0.06))
            add(world)

        env = sandbox(build)
        return torch.stack([push(env, (0.5 * (t > 20), -1.0))["agents"].obs for t in range(100)])

    on_a_map = slide(lambda world: world.add_map("wall", [[True] * 100], cell=0.05, origin=(0, -0.05)))
    close(on_a_map, slide(lambda world: world.add_walls("wall", [(0, 0), (5, 0)])), 1e-4)


def test_a_robot_put_down_in_a_wall_comes_out_the_nearest_way():
    env = on(np.pad(np.ones((10, 10), bool), 5))
    env.world["agents"].pos = (0.8, 1.0)
    for _ in range(30):
        push(env)
    assert -1 < env.world["agents"].pos[0, 0, 0] < 0.46
    close(env.world["agents"].pos[0, 0, 1], 1.0)


def test_envs_have_the_floor_plans_in_turn_unless_reset_chooses():
    def build(world):
        world.add_agents("agents", 1, covey.Disc(), pos=(0.5, 0.5), sensors={"lidar": covey.Lidar(1, 9)})
        world.add_map("walls", [drawn(".#"), drawn("..#", "..#"), drawn("...#")])

    def observe(world):
        return world["agents"].sense("lidar")

    close(sandbox(build, 4, observe=observe).reset()["agents"].obs.flatten(), [0.5, 1.5, 2.5, 0.5])
    env = sandbox(build, 50, observe=observe, reset=lambda w: setattr(w["walls"], "layout", w.integers(1, below=3)))
    chosen, snapshot = env.world["walls"].layout.clone(), env.snapshot()
    assert set(chosen.flatten().tolist()) == {0, 1, 2}
    close(push(copy.deepcopy(env))["agents"].obs[:, 0], chosen + 0.5)
    env.reset()
    assert not torch.equal(env.world["walls"].layout, chosen)
    close(env.restore(snapshot)["agents"].obs[:, 0], chosen + 0.5)
    env.world["walls"].layout[7] = 3
    with pytest.raises(ValueError, match="layout must be from 0 to 2, got 3"):
        push(env)
    with pytest.raises(ValueError, match="is not a map"):
        env.world["agents"].layout = 0


def test_the_birds_eye_view_and_the_picture_show_the_cells():
    cells = noise(1, 8, 8, 0.3)
    env = on(cells, agents={"sensors": {"eye": covey.BirdsEye(8, 0.4, sees="walls")}})
    me = env.world["agents"]
    me.pos, me.angle = 0.4, 0.0
    close(me.sense("eye")[0, 0, :, :, 0].float(), 255 * cells, 1)
    me.angle = math.pi / 2
    close(me.sense("eye")[0, 0, :, :, 0].float(), 255 * np.rot90(cells, -1), 1)
    me.active = env.world["goals"].active = False
    assert np.array_equal(env.render(size=320, view=(0, 0.8))[15::40, 25::40].mean(-1) < 200, cells)


def test_the_shield_keeps_robots_off_the_walls():
    def touches(shielded):
        def build(world):
            world.add_agents("agents", 2, covey.Disc(0.04))
            world.add_map("walls", noise(2), cell=0.1, enclosed=True)

        def reset(world):
            world.scatter("agents", within="walls", gap=0.1, avoid="walls")

        hooks = {"action_mask": lambda world: world.safe_moves("agents")} if shielded else {}
        env = sandbox(build, 50, {"continuous_actions": False}, reset=reset, **hooks)
        return sum((env.step(env.sample_actions()), env.world.touching("agents", "walls").sum())[1] for _ in range(100))

    assert touches(True) == 0
    assert touches(False) > 100


def test_what_a_map_cannot_do_is_refused():
    world = on(noise(0), count=2).world
    for call, message in [
        (lambda: world.path_distance("agents", "goals", around="goals"), "is not a map"),
        (lambda: world.path_distance("agents", "goals", around="walls", at=torch.zeros(1, 2)), "at must be"),
        (lambda: world.clearance("walls", "walls"), "between two maps"),
        (lambda: world.scatter("walls", within=(0, 1)), "cannot be scattered"),
        (lambda: world.scatter("agents", within="wals"), "walls"),
        (lambda: on(noise(0), movable=True), "a map is fixed"),
        (lambda: on(noise(0), covey.Disc(1), enclosed=True), "cannot place .* clear of walls"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
