"""Compiling a function of tensors, and comparing it with eager torch."""

import sys

import pytest
import torch

from covey.compiler.kernel import Binding, trace

breaks_ties_alike = pytest.mark.skipif(sys.platform != "linux", reason="torch orders ties as its C++ library does")


def compiled(function, *examples):
    kernel = trace(lambda tracer: function(*map(tracer.input, examples)))
    kernel.executable.load()
    binding = Binding(kernel, flags := torch.zeros(1, dtype=torch.int32), 0)

    def call(*inputs):
        """None, if it raises its flag."""
        flags.zero_()
        result = binding([(each.contiguous(), False) for each in inputs], len(inputs[0]))
        return None if flags.item() else result

    return call


def with_gradients(function, weights):
    """`function`'s result, and the gradients of a sum of it in which no two entries weigh alike."""

    def both(*inputs):
        result = function(*inputs)
        scale = torch.linspace(0.5, 1.5, result.shape[1:].numel()).view(1, *result.shape[1:])
        return result, torch.autograd.grad((result * scale).sum(), weights, materialize_grads=True)

    return both


def assert_like_eager(function, *inputs, atol=1e-5, rtol=1e-4):
    found, expected = compiled(function, *inputs)(*inputs), function(*inputs)
    torch.testing.assert_close(found, expected, atol=atol, rtol=rtol, equal_nan=True)
