"""The optimiser's two launches against torch's Adam."""

import pytest
import torch
from torch import nn

from covey.algos.optimizer import Optimizer
from covey.fused import launching
from tests.support.interpreter import SHARED_MEMORY


def optimizer_of(weights, most, **keywords):
    optimizer = Optimizer(weights, most, **keywords)
    optimizer.lr.fill_(0.1)
    return optimizer


def assert_like_torchs(size, most, steps=3, device="cpu", shared=False):
    ours, theirs = (nn.Parameter(torch.ones(size, device=device)) for _ in range(2))
    optimizer, adam = optimizer_of([ours], most, shared=shared), torch.optim.Adam([theirs], eps=1e-5)
    for step in range(steps):
        theirs.grad = torch.randn_like(ours) * (step != 1)
        adam.param_groups[0]["lr"] = optimizer.lr.fill_(0.1 / (1 + step)).item()
        optimizer.step(theirs.grad, torch.tensor(float(step), device=device))
        norm = nn.utils.clip_grad_norm_(theirs, most or torch.inf)
        assert optimizer.latest.tolist() == pytest.approx([norm.item(), step], rel=1e-4)
        adam.step()
    state = adam.state[theirs]
    expected = {"mean": state["exp_avg"], "square": state["exp_avg_sq"], "steps": state["step"].to(device)}
    torch.testing.assert_close((ours, dict(optimizer.state_dict())), (theirs, expected))


@pytest.mark.parametrize(("size", "most", "steps", "shared"), [(1, None, 35, False), (2500, 0.5, 3, True)])
def test_it_is_torchs_adam_with_norm_clipping(interpreter, size, most, steps, shared):
    assert_like_torchs(size, most, steps, shared=shared)
    assert interpreter.launched == ["_squares", "_adam"] * (2 + steps)  # The first two steps are its check.


def test_a_long_gradient_is_summed_in_rounds(interpreter, monkeypatch):
    from covey.fused import adam_kernels

    monkeypatch.setattr(adam_kernels, "_PARTS", type(adam_kernels._PARTS)(2))
    assert_like_torchs(4100, 10.0, 1)
    assert len(interpreter.launched) == 6


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_leaves_the_weights_alone(interpreter, bad):
    optimizer = optimizer_of([weights := nn.Parameter(torch.zeros(1100))], None)
    optimizer.step(torch.ones(1100), torch.tensor(6.0))
    before = weights.clone()
    optimizer.step(torch.tensor([1.0] * 1099 + [bad]), torch.tensor(7.0))
    for fused in (True, False):  # The first offence stays on record.
        with launching.allowed(fused):
            optimizer.step(torch.ones(1100), torch.tensor(8.0))
        torch.testing.assert_close(optimizer.latest, torch.tensor([bad, 7]), equal_nan=True)
    assert torch.equal(weights, before)
    assert len(interpreter.launched) == 10


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_it_builds_for_each_gpu(interpreter, capability):
    interpreter.build_for(capability)
    assert_like_torchs(40, 1.0, 1)
    assert interpreter.shared_memory
    assert not interpreter.refusals


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("size", [1, 9001, 3_000_000])
def test_so_it_is_on_a_gpu(size, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(launching, "verdicts", {})
    with launching.allowed():
        assert_like_torchs(size, 0.5, 40, "cuda")
    assert set(launching.verdicts.values()) == {None}
