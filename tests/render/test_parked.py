import numpy as np
import pytest
import torch

import covey
from tests.support.worlds import sandbox

BOUNDS = {"x_bounds": (-1, 1), "y_bounds": (-1, 1)}


def picture(crumb, **settings):
    """Of a robot, with a body at that place or with none."""

    def build(world):
        world.configure(**settings)
        world.add_agents("agents", 1, covey.Disc(0.2))
        if crumb:
            world.add_bodies("crumb", 1, covey.Disc(0.05), pos=crumb, collide=False)

    return sandbox(build, 1).render(size=100)


@pytest.mark.parametrize("place", [(-1000, -1000), (3, 0), (0, 1e30)])
def test_a_body_far_outside_the_bounds_changes_nothing(place):
    assert np.array_equal(picture(place, **BOUNDS), picture(None, **BOUNDS))


def test_one_bounded_axis_is_enough():
    assert np.array_equal(picture((50, 50), x_bounds=(-1, 1)), picture(None, x_bounds=(-1, 1)))


@pytest.mark.parametrize(("place", "settings"), [((1.4, 0), BOUNDS), ((5, 0), {}), ((0, 5), {"x_bounds": (-1, 1)})])
def test_a_body_near_the_bounds_or_beyond_none_is_in_view(place, settings):
    def blue(image):
        return (image[..., 2].astype(int) - image[..., 0] > 60).sum()

    assert blue(picture(place, **settings)) < 0.8 * blue(picture(None, **settings))


def test_a_vmas_body_that_is_parked_in_mid_episode_looks_like_a_hidden_one():
    images = []
    for parked in (True, False):
        env = covey.make("vmas:dispersion")
        env.reset()
        env.render(size=100)
        if parked:
            env.world.landmarks[0].set_pos(torch.tensor([-1000.0, -1000.0]), None)
        else:
            env.world.landmarks[0].is_rendering[:] = False
        images.append(env.render(size=100))
    assert np.array_equal(*images)
