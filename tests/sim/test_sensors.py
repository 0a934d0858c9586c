import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.policy.facade import mapping_of
from covey.sim.kernels.grid import CROWD
from tests.support import peer
from tests.support.worlds import close, sandbox


def watcher(sensor, num_envs=1, **teams):
    def build(world):
        world.add_agents("agents", 1, covey.Disc(), sensors={"eye": sensor})
        for name, (shape, positions) in teams.items():
            world.add_bodies(name, len(positions), shape, pos=positions, collide=False)

    env = sandbox(build, num_envs)
    return env.world, env.world["agents"]


def test_lidar_says_what_each_ray_hit():
    posts, crates = (covey.Disc(0.1), [(0.8, 0), (0.5, 0), (-0.9, 0)]), (covey.Box(), [(-0.5, 0), (0, 0.5)])
    world, me = watcher(covey.Lidar(4), posts=posts, crates=crates)
    team, body = me.identify("eye")
    assert [world.teams[t] for t in team[0, 0, :3]] == ["posts", "crates", "crates"]
    assert body.tolist() == [[[1, 1, 0, -1]]]
    assert team[0, 0, 3] == -1


def test_lidar_noise_disturbs_hits_only_and_sensing_twice_agrees():
    _, me = watcher(covey.Lidar(2, noise=0.02), 10_000, post=(covey.Disc(0.1), [(0.5, 0)]))
    hit, miss = me.sense("eye")[:, 0].T
    close(torch.stack([hit.mean(), hit.std()]), [0.4, 0.02], 1e-3)
    close(miss, 1)
    assert torch.equal(me.sense("eye")[:, 0, 0], hit)


@pytest.mark.parametrize(("frame", "nearest"), [("world", [0, 0.3, -1, 0]), ("body", [0.3, 0, 0, 1])])
def test_neighbors_come_nearest_first_within_range_and_in_either_frame(frame, nearest):
    sensor = covey.Neighbors(3, 1.0, sees=("posts", "crates"), frame=frame)
    _, me = watcher(sensor, posts=(covey.Disc(), [(0.6, 0), (1.1, 0)]), crates=(covey.Box(), [(0, 0.3)]))
    me.angle, me.vel = math.pi / 2, (1, 0)
    seen = me.sense("eye")
    assert seen["present"].tolist() == [[[True, True, False]]]
    close(seen["items"][0, 0, 0], nearest)
    close(seen["items"][0, 0, 2], 0)
    assert [part.tolist() for part in me.identify("eye")] == [[[[2, 1, -1]]], [[[0, 0, -1]]]]


def test_a_birds_eye_picture_has_each_team_in_its_place_and_at_its_area():
    teams = {"post": (covey.Disc(0.2), [(0.5, 0.5)]), "crate": (covey.Box(0.6, 0.2), [(-0.25, 0)])}
    world, me = watcher(covey.BirdsEye(40, sees=("post", "crate")), 3, **teams)
    me.angle[1] = math.pi / 2
    world["post"].active[2] = False
    image = me.sense("eye")[:, 0]
    assert (image.dtype, image.shape) == (torch.uint8, (3, 40, 40, 2))
    cover = image / 255 * 0.05**2  # m^2
    close(cover.sum((1, 2)), [[math.pi * 0.04, 0.12], [math.pi * 0.04, 0.12], [0, 0.12]], 2e-3)
    ticks = (torch.arange(40) + 0.5) * 0.05 - 1
    x, y = (cover.sum(1) * ticks[:, None]).sum(1), -(cover.sum(2) * ticks[:, None]).sum(1)
    centres = torch.stack([x, y], -1) / cover.sum((1, 2))[..., None]
    close(centres[:2], [[[0.5, 0.5], [-0.25, 0]], [[0.5, -0.5], [0, 0.25]]], 2e-3)


def test_a_picture_beside_a_vector_reaches_the_model_unflattened():
    seen = []

    class Spy(torch.nn.Module):
        def forward(self, obs):
            seen.append({key: part.shape[1:] for key, part in obs.items()})
            return obs["self"]

    def build(world):
        world.add_agents("agents", 2, covey.Disc(), sensors={"eye": covey.BirdsEye(12)})

    env = sandbox(build, 2, observe=lambda world: {"self": world["agents"].pos, "map": world["agents"].sense("eye")})
    covey.train(env, steps=64, encoder=Spy(), verbose=False)
    assert seen[-1] == {"self": (2,), "map": (12, 12, 1)}
    assert len(mapping_of(covey.train(env, steps=64, verbose=False)).modules["agents"].state_dict()) > 10


def crowd(pieces, shape, spread, seed):
    """The same bodies as one team, which gets a grid, or as teams too small for one."""
    count, torch_seed = 2 * CROWD, torch.Generator().manual_seed(seed)
    poses = (torch.rand(2, count, 3, generator=torch_seed) - 0.5) * torch.tensor([spread, spread, 6])
    crates = tuple(f"crates_{i}" for i in range(pieces))
    sensors = {"lidar": covey.Lidar(6, 0.4, sees=crates), "near": covey.Neighbors(3, 0.5, sees=crates)}
    sensors["map"] = covey.BirdsEye(6, 0.3, sees=crates)

    def build(world):
        world.configure(solid=False)  # A heap's impacts depend on the teams' order. test_solids.py has their grid.
        world.add_agents("agents", count, covey.Disc(), pos=poses[0, :, :2], angle=poses[0, :, 2], sensors=sensors)
        for name, part in zip(crates, poses[1].chunk(pieces), strict=True):
            world.add_bodies(name, len(part), shape, pos=part[:, :2], angle=part[:, 2], movable=True, rotatable=True)

    env = sandbox(build, 1, {"continuous_actions": False})
    world, me = env.world, env.world["agents"]
    me.active[0, 3] = world["crates_0"].active[0, 5] = False
    me.vel = torch.randn(count, 2, generator=torch_seed) / 3
    found = [me.sense("lidar"), me.sense("near")["items"], me.sense("map").amax(-1), world.safe_moves("agents")]
    found.append(sum(world.touching("agents", name, margin=0.02) for name in crates))
    env.step(torch.zeros(1, count, dtype=torch.long))
    return [*found, me.vel, torch.cat([world[name].vel for name in crates], 1)]


@given(st.sampled_from(list(peer.SHAPES.values())), st.sampled_from([1.0, 4.0, 12.0]), st.integers(0, 1000))
def test_the_grid_finds_all_that_trying_every_pair_does(shape, spread, seed):
    for gridded, plain in zip(crowd(1, shape, spread, seed), crowd(4, shape, spread, seed), strict=True):
        close(gridded.float(), plain.float(), 1e-4)
