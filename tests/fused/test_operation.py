"""When a kernel is used, and that autograd and recordings see it as they do torch's operators."""

from dataclasses import dataclass

import pytest
import torch

from covey.compiler import jit
from covey.compiler.guards import Guard
from covey.fused import launching
from covey.fused.operation import Operation
from tests.support.interpreter import SHARED_MEMORY

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _product(pair, out, size, ERROR: tl.constexpr):
    at = tl.arange(0, 64)
    product = tl.load(pair[0] + at, at < size) * tl.load(pair[1] + at, at < size)
    tl.store(out + at, product + ERROR + tl.sum(tl.zeros((16,), tl.float32)), at < size)


def product(a, b, error=0.0):
    launching.launch(_product, (1,), (a, b), out := torch.empty_like(a), a.numel(), written=[out], ERROR=error)
    return out


@dataclass(frozen=True)
class Product(Operation):
    forward_error: float | str = 0.0
    backward_error: float = 0.0

    def plain(self, a, b):
        return [a * b]

    def forward(self, inputs, needed):
        return [product(*inputs, self.forward_error)], []

    def backward(self, inputs, results, gradients, needed):
        pairs = zip(inputs[::-1], needed, strict=True)
        return [product(gradients[0], other, self.backward_error) if need else None for other, need in pairs]


@pytest.fixture
def pair():
    return [torch.randn(40, requires_grad=True) for _ in range(2)]


def test_a_kernel_is_checked_once_and_gives_values_and_gradients(interpreter, pair):
    a, b = pair
    state = torch.get_rng_state()
    Product()(a, b)
    assert torch.equal(state, torch.get_rng_state())
    interpreter.launched.clear()
    (y,) = Product()(a, b)
    torch.testing.assert_close([y, *torch.autograd.grad(y.sum(), pair)], [a * b, b, a])
    assert len(interpreter.launched) == 3


def test_a_gradient_has_a_gradient(interpreter, pair):
    a = pair[0]
    (slope,) = torch.autograd.grad(Product()(a, a)[0].sum(), a, create_graph=True)
    torch.testing.assert_close([slope, *torch.autograd.grad(slope.square().sum(), a)], [2 * a, 8 * a])


@pytest.mark.parametrize("broken", [Product(0.01), Product(0.0, 0.1), Product(float("nan")), Product("no number")])
def test_a_kernel_that_fails_or_disagrees_is_not_used(interpreter, pair, broken):
    assert broken.attempt(*pair) is None
    interpreter.launched.clear()
    assert torch.equal(broken(*pair)[0], pair[0] * pair[1])
    assert (interpreter.launched, len(interpreter.refusals)) == ([], 1)
    launching.verdicts.clear()


def test_plain_torch_does_what_kernels_cannot(interpreter, pair):
    a, b = pair
    with launching.allowed(False):
        assert Product().attempt(a, b) is None
    with torch.autocast("cpu"):
        assert Product().attempt(a, b) is None
    assert Product().attempt(a.double(), b.double()) is None
    assert Product().attempt(a[:0], b[:0]) is None
    torch.testing.assert_close(torch.func.jvp(lambda a: Product()(a, b)[0], (a,), (torch.ones(40),))[1], b)
    assert not interpreter.launched


def test_a_recording_replays_launches_and_undoes_their_writes(interpreter, pair):
    total, factor = torch.ones(40), torch.full((40,), 2.0)

    def step():
        launching.launch(_product, (1,), (total, factor), total, 40, written=[total], ERROR=0.0)
        return torch.autograd.grad(Product()(pair[0] + 1, pair[1])[0].square().sum(), pair[1])[0]

    captured, _ = jit.capture(step, step, Guard([], suspect=False), torch.zeros(1, dtype=torch.int32))
    assert isinstance(captured, jit.Captured), captured
    pair[0].detach().normal_()
    captured.replay()
    torch.testing.assert_close([total, captured.result], [factor**2, 2 * (pair[0] + 1) ** 2 * pair[1]])


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_a_kernel_builds_with_no_gpu(interpreter, pair, capability):
    interpreter.build_for(capability)
    assert Product().attempt(*pair) is not None
    assert interpreter.shared_memory


def test_products_are_tf32_only_if_torchs_may_be(interpreter):
    cpu = torch.device("cpu")
    assert launching.precision(cpu) == "tf32x3"
    torch.set_float32_matmul_precision("high")
    try:
        assert launching.precision(cpu) == "tf32"
        interpreter.capability = (7, 5)
        assert launching.precision(cpu) == "ieee"
    finally:
        torch.set_float32_matmul_precision("highest")
