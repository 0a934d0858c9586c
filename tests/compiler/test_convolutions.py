import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from covey.compiler.graph import Untraceable
from tests.support.compiling import assert_like_eager, compiled, with_gradients

pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=8)
@given(pairs, pairs, pairs, pairs, st.integers(1, 20), st.integers(1, 2), st.booleans(), st.integers(1, 40))
def test_two_layers_have_eagers_values_and_gradients(kernel, stride, margin, gap, channels, agents, last, rows):
    second = nn.Conv2d(channels, 3, kernel, stride, (margin[0] - 1, margin[1] - 1), gap, bias=last)
    net = nn.Sequential(nn.Conv2d(2, channels, 2), nn.Tanh(), second)

    def features(x):
        x = x.flatten(0, 1)
        return net(x.permute(0, 3, 1, 2) if last else x).flatten(1).unflatten(0, (-1, agents))

    images = torch.randn(rows, agents, *((8, 9, 2) if last else (2, 8, 9)))
    assert_like_eager(with_gradients(features, list(net.parameters())), images, atol=2e-3)


def test_so_have_layers_along_one_axis_over_bytes():
    net = nn.Sequential(nn.Conv1d(2, 5, 4, padding="same", padding_mode="circular"), nn.Tanh(), nn.Conv1d(5, 3, 3, 2))
    rays = torch.randint(256, (37, 2, 12), dtype=torch.uint8)
    function = with_gradients(lambda x: net(x / 255) + (x[:, :1, :5] + x[:, 1:, :5]), list(net.parameters()))
    assert_like_eager(function, rays, atol=1e-3)


@pytest.mark.parametrize("layer", [nn.Conv2d(2, 2, 2, groups=2), nn.ConvTranspose2d(2, 2, 2)])
def test_other_kinds_stay_eager(layer):
    with pytest.raises(Untraceable, match="transposed, grouped"):
        compiled(layer, torch.randn(3, 2, 4, 4))


def test_so_does_a_large_image():
    with pytest.raises(Untraceable, match="images are too large"):
        compiled(nn.Conv2d(4, 2, 8, 4), torch.randn(1, 4, 84, 84))
