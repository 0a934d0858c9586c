import gc
import itertools
import math

import numpy as np
import psutil
import pytest
import torch

import covey
from covey import dynamics
from covey.scenarios import BUILT_IN
from covey.util.colors import PALETTE
from tests.support.worlds import push, sandbox

SQUARE = {"size": 200, "view": (-1, 1)}  # A pixel is 1 cm.


def where(image, color, tolerance=10):
    """The centres of the pixels of that colour, in metres."""
    rows, columns = (np.abs(image.astype(int) - PALETTE.get(color, color)).max(-1) <= tolerance).nonzero()
    return np.stack([columns + 0.5 - 100, 100 - rows - 0.5], -1) / 100


def robots(count=1, num_envs=1, world=None, shape=None, hooks=None, **team):
    def build(blueprint):
        blueprint.configure(**world or {})
        blueprint.add_agents("agents", count, shape or covey.Disc(0.2), collide=False, **team)

    return sandbox(build, num_envs, **hooks or {})


def test_a_body_is_drawn_in_its_place_at_its_size_with_smooth_edges():
    image = robots(pos=(0.5, -0.3)).render(**SQUARE)
    assert (image.shape, image.dtype) == ((200, 200, 3), np.uint8)
    blue = where(image, "blue")
    np.testing.assert_allclose(blue.mean(0), (0.5, -0.3), atol=0.006)
    assert len(blue) == pytest.approx(math.pi * 19**2, rel=0.05)
    assert len(np.unique(image[105:155, 125:175].reshape(-1, 3), axis=0)) > 15


def test_a_box_turns_anticlockwise():
    blue = where(robots(shape=covey.Box(1, 0.1), angle=0.5).render(**SQUARE), "blue")
    assert np.polyfit(*blue.T, 1)[0] == pytest.approx(math.tan(0.5), abs=0.03)


def test_robots_on_one_spot_can_be_told_apart():
    image = robots(4).render(**SQUARE)
    assert all(len(where(image, color)) > 20 for color in list(PALETTE)[:4])


def test_a_heading_is_shown_only_where_it_matters():
    def white_inside(env):
        spots = where(env.render(**SQUARE), (255, 255, 255))
        return spots[np.hypot(*spots.T) < 0.18]

    assert len(white_inside(robots())) == 0
    np.testing.assert_allclose(
        white_inside(robots(dynamics=dynamics.DiffDrive(), angle=math.pi / 2)).mean(0), (0, 0.12), atol=0.02
    )


def test_rays_messages_trails_and_bounds_each_leave_a_mark_in_their_place():
    def marks(env, **keywords):
        return where(np.uint8(255 * (env.render(**SQUARE | keywords) != plain).any(-1, keepdims=True)), (255,) * 3)

    plain = robots().render(**SQUARE)
    assert np.abs(marks(robots(sensors={"lidar": covey.Lidar(1, 0.7)}))).max(0) == pytest.approx((0.7, 0), abs=0.02)
    assert marks(robots(radio=covey.Radio(3)))[:, 1].min() > 0.2
    assert np.abs(marks(robots(world={"x_bounds": (-0.7, 0.7)}))[:, 0]) == pytest.approx(0.7, abs=0.02)
    env = robots(pos=(-0.9, 0.25), dynamics=dynamics.Kinematic(), shape=covey.Disc(0.2))
    for _ in range(9):
        env.render(**SQUARE, trail=6)
        push(env, (1.0, -0.25 / 0.9))
    assert marks(env, trail=6)[:, 0].min() == pytest.approx(-0.6, abs=0.03)


def test_inactive_and_hidden_bodies_are_not_drawn():
    env = robots(2, pos=[(-0.5, 0), (0.5, 0)])
    env.world["agents"].active[0, 1] = False
    assert len(where(env.render(**SQUARE), "orange")) == 0 < len(where(env.render(**SQUARE), "blue"))
    assert len(where(robots(color="hidden").render(**SQUARE), "blue")) == 0


def test_the_view_can_have_a_corner_as_its_origin_or_follow_a_body_and_by_default_holds_everything():
    env = robots(pos=(9, 2), world={"view": ((0, 10), (0, 5))})
    image = env.render(size=200)
    assert image.shape == (100, 200, 3)
    assert tuple(image[60, 180]) == PALETTE["blue"]
    np.testing.assert_allclose(where(env.render(**SQUARE, follow="agents_0"), "blue").mean(0), 0, atol=0.006)
    assert len(where(robots(pos=(-7, 3)).render(size=200), "blue")) > 20


def test_a_scenario_draws_its_own_env_on_the_cpu_with_fields_underneath():
    def draw(world, canvas):
        assert (world.num_envs, world.device.type) == (1, "cpu")
        canvas.field([[0, 0], [0, 1]], ((0, 1), (0, 1)), "red")
        canvas.disc(world["agents"].pos + torch.tensor([[-0.5, 0], [0, -0.5]]), 0.1, torch.tensor([2, 3]))

    env = robots(num_envs=2, hooks={"draw": draw})
    env.world["agents"].pos[1] = 0.1
    image = env.render(1, **SQUARE)
    np.testing.assert_allclose(
        [where(image, c).mean(0) for c in ("green", "purple")], [(-0.4, 0.1), (0.1, -0.4)], atol=0.01
    )
    assert image[10, 190, 2] < 80
    assert image[90, 190, 2] == image[10, 110, 2] == 255


def test_a_grid_has_each_env_in_its_tile():
    env = covey.make("navigation", 5)
    env.reset()
    grid = env.render([0, 2, 4], size=100)
    assert grid.shape == (208, 208, 3)
    assert np.array_equal(grid[106:206, 2:102], env.render(4, size=100))


def test_the_palette_stays_distinct_for_the_colour_blind():
    """Machado, Oliveira and Fernandes (2009) give these for complete protanopia and deuteranopia."""
    protan = [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]]
    deutan = [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]]

    def closest(colors):
        seen = [((np.divide(colors, 255) ** 2.2 @ np.transpose(m)).clip(0, 1)) ** (1 / 2.2) for m in (protan, deutan)]
        return min(math.dist(a, b) for each in seen for a, b in itertools.combinations(each, 2))

    assert closest(list(PALETTE.values())) > 0.14 > closest([(214, 39, 40), (44, 160, 44), (150, 100, 40)])


@pytest.mark.slow_after(12)
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_scenario_draws_and_drawing_changes_nothing(name):
    env = covey.make(name, 2)
    env.reset()
    env.step(env.sample_actions())
    before = env.snapshot()
    assert np.ptp(env.render(1, size=128).astype(int), axis=-1).max() > 100
    assert all(torch.equal(value, before[key]) for key, value in env.snapshot().items())


@pytest.mark.slow
def test_memory_stays_flat_over_ten_thousand_frames():
    env, actions = covey.make("simple", max_steps=10**6), torch.zeros(1, 1, 2)
    env.reset()

    def memory_after(frames):
        for _ in range(frames):
            env.step(actions)
            env.render(size=32, trail=3)
        gc.collect()
        return psutil.Process().memory_info().rss

    start = memory_after(500)
    assert memory_after(10_000) - start < 2e6  # Keeping even each frame's description would take 20 MB.


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"index": 3}, "must be at most 0"),
        ({"size": 5}, "size must be at least 32"),
        ({"view": (1, -1)}, "low end"),
        ({"follow": "agent_0"}, "Did you mean 'agents_0'"),
    ],
)
def test_a_bad_request_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        robots().render(**keywords)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda canvas: canvas.disc((0, 0, 0), 1), r"\[..., 2\]"),
        (lambda canvas: canvas.disc((0, 0), 1, "gren"), "Did you mean 'green'"),
        (lambda canvas: canvas.disc((0, 0), 1, (255, 0, 0)), "as floats"),
        (lambda canvas: canvas.disc([(0, 0), (1, 1)], [1, 2, 3]), "2 marks need"),
    ],
)
def test_a_bad_mark_is_refused(draw, message):
    with pytest.raises(ValueError, match=message):
        robots(hooks={"draw": lambda world, canvas: draw(canvas)}).render()
