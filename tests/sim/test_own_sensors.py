import pytest
import torch

import covey
from tests.support.worlds import sandbox


class Beacon(covey.Sensor):
    def __init__(self, noise=0.0):
        self.gain, self.noise = 1.0, noise

    def read(self, world, me):
        strength = self.gain * me.pos.square().sum(-1, keepdim=True)
        return {"strength": strength + world.normal(len(me), 1, std=self.noise), "place": me.pos}


def carrying(sensor, envs=3, **make):
    def build(world):
        world.add_agents("agents", 2, covey.Disc(), pos=[(1, 2), (3, 0)], sensors={"a": sensor, "b": sensor})

    return sandbox(build, envs, make, observe=lambda world: world["agents"].sense("a"))


@pytest.mark.parametrize("compiled", [False, True])
def test_it_reads_the_world_and_follows_its_own_attributes(compiled):
    env = carrying(sensor := Beacon(), compile=compiled)
    for sensor.gain in (1.0, 1.0, 2.0):
        obs = env.step(torch.zeros(3, 2, 2))["agents"].obs
        assert obs["strength"][0, :, 0].tolist() == [5 * sensor.gain, 9 * sensor.gain]
    env.step(torch.ones(3, 2, 2))
    assert obs["place"][0, 0].tolist() == [1, 2]  # It was a copy.


GAIN = 1.0


def test_a_compiled_step_follows_a_global_that_it_reads(monkeypatch):
    env = carrying(type("Global", (covey.Sensor,), {"read": lambda self, world, me: GAIN * me.pos})(), compile=True)
    for gain in (1.0, 1.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert env.step(torch.zeros(3, 2, 2))["agents"].obs[0, 0, 0] == gain


def test_its_noise_is_its_own_and_holds_for_a_step():
    env = carrying(Beacon(0.5), 2000)
    first, again, other = (env.world["agents"].sense(name)["strength"][:, 0] - 5 for name in "aab")
    later = env.step(torch.zeros(2000, 2, 2))["agents"].obs["strength"][:, 0] - 5
    assert torch.equal(first, again)
    torch.testing.assert_close(torch.cat([first, other, later], 1).T.cov(), torch.eye(3) / 4, atol=0.03, rtol=0)


def test_gradients_pass_through_it():
    env, push = carrying(Beacon(), 1, differentiable=True), torch.zeros(1, 2, 2, requires_grad=True)
    env.step(push)["agents"].obs["strength"].sum().backward()
    torch.testing.assert_close(push.grad[0], 2 * 0.1**2 * torch.tensor([[1.0, 2], [3, 0]]))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="must define read"):
        carrying(covey.Sensor())
    with pytest.raises(ValueError, match=r"Flat.read must give tensors whose shapes start \[env, agent\]"):
        carrying(type("Flat", (covey.Sensor,), {"read": lambda self, world, me: me.pos[:, 0, 0]})())
    with pytest.raises(ValueError, match="only a Lidar or Neighbors"):
        carrying(Beacon()).world["agents"].identify("a")
