import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from torch import nn

import covey
from covey.connectors import FrameStack, OneHot
from covey.core.images import ImageConventions, layout_of, with_layouts
from covey.policy.facade import mapping_of
from tests.support.tasks import Strict


def pixels(*shape):
    return gym.Box(0, 255, shape, np.uint8)


def trained(obs, algo="ppo", **keywords):
    env = lambda: Strict(gym.Discrete(2), obs=obs)  # noqa: E731
    return covey.train(env, algo, steps=16, num_envs=2, verbose=False, **keywords)


def module_of(policy):
    return mapping_of(policy).modules["agents"]


@pytest.mark.parametrize(
    ("shape", "sides", "channels"),
    [
        ((64, 48, 3), (64, 48), 3),
        ((4, 84, 84), (84, 84), 4),
        ((4, 64, 48, 3), (64, 48), 12),
        ((4, 3, 84, 84), (84, 84), 12),
        ((4, 84, 84, 1), (84, 84), 4),
        ((16, 7, 7, 3), (7, 7), 48),
        ((84, 84, 3, 4), (84, 84), 12),
        ((2, 4, 3, 9, 8), (9, 8), 24),
    ],
)
def test_each_pixel_keeps_its_place(shape, sides, channels):
    layout, image = layout_of(pixels(*shape)), torch.zeros(1, *shape)
    image[(0, *[slice(None)] * layout.rows, 2, 3)] = 1
    planes = layout.to_planes(image)
    assert planes.shape == (1, channels, *sides)
    assert planes[0, :, 2, 3].sum() == planes.sum() == channels
    image = torch.rand(2, *shape)
    assert torch.equal(layout.from_planes(layout.to_planes(image)), image)


def test_a_stack_of_tables_is_no_image():
    assert layout_of(pixels(4, 3, 10, 2)) is None


DREAMER = covey.Dreamer(warmup_steps=8, minibatch_size=4, sequence_length=2, imagined_steps=1, buffer_size=99)


@pytest.mark.parametrize("shape", [(2, 9, 9, 3), (2, 3, 9, 9)])
@pytest.mark.parametrize("algo", ["ppo", DREAMER], ids=["ppo", "dreamer"])
def test_a_stack_reaches_a_cnn_as_bytes_and_more_frames_join_its_channels(shape, algo):
    module = module_of(trained(pixels(*shape), algo, connectors=[FrameStack(2)]))
    assert module.task.observation_space == pixels(*(6 if n == 3 else n for n in shape))
    assert next(each for each in module.modules() if isinstance(each, nn.Conv2d)).in_channels == 12


def test_the_users_own_encoder_gets_a_stack_normalised():
    module = module_of(trained(pixels(2, 9, 9, 3), encoder=nn.Sequential(nn.Flatten(), nn.Linear(486, 4))))
    assert module.task.observation_space == gym.Box(-10, 10, (2, 9, 9, 3))


@pytest.mark.parametrize("sides", [(5, 5), (6, 7), (8, 8), (36, 43), (64, 48)])
def test_the_cnn_sees_every_pixel(sides):
    """Connect four's bottom row is the last of 6."""
    image = torch.rand(20, *sides, 2, requires_grad=True)
    module_of(trained(gym.Box(0, 1, (*sides, 2)))).actor.encoder(image[:, None]).sum().backward()
    assert image.grad.abs().sum((0, 3)).min() > 0


def first_convolution(policy):
    return next((each for each in module_of(policy).modules() if isinstance(each, nn.Conv2d)), None)


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((5, 9, 26), 26),  # Overcooked
        ((9, 5, 26), 26),
        ((4, 5, 26), None),  # too small for a CNN
        ((10, 9, 14), 14),  # xiangqi
        ((8, 8, 111), 111),
        ((6, 7, 2), 2),
        ((20, 10, 8), 8),
        ((17, 19, 19), 17),
        ((2, 6, 7), 2),
        ((3, 8, 40), 3),
        ((4, 16, 128), 4),
        ((12, 48, 64), 12),
    ],
)
def test_the_channels_of_known_boards_are_found(shape, channels):
    layout = layout_of(with_layouts(pixels(*shape), None, None, ImageConventions()))
    assert (layout and layout.channels) == channels


@pytest.mark.parametrize(("axes", "channels"), [(None, 26), ("channels_first", 5), ("flat", None)])
def test_the_run_says_how_it_read_an_image_and_a_setting_decides(axes, channels, tmp_path, capsys):
    env = lambda: Strict(gym.Discrete(2), obs=gym.Box(0, 1, (5, 9, 26)))  # noqa: E731
    covey.train(env, steps=16, num_envs=2, algo_args={"image_axes": axes}, out=tmp_path)
    assert (f"{channels} channels" if channels else "no CNN") in capsys.readouterr().out
    assert getattr(first_convolution(covey.load(tmp_path)), "in_channels", None) == channels


def test_an_image_keeps_its_sides_through_connectors():
    """By their shapes alone, both would then be read with their channels first."""
    assert first_convolution(trained(pixels(10, 20, 3), connectors=[FrameStack(8)])).in_channels == 24
    cells = gym.Box(0, 9, (10, 20, 1), np.uint8)
    assert first_convolution(trained(cells, connectors=[OneHot(depths=[12]), FrameStack(2)])).in_channels == 24


def test_the_setting_makes_an_image_of_a_small_board_and_is_refused_without_one():
    assert first_convolution(trained(pixels(3, 3, 2), algo_args={"image_axes": "channels_last"})).in_channels == 2
    with pytest.raises(ValueError, match="image_axes needs"):
        trained(pixels(9, 9), algo_args={"image_axes": "channels_last"})
