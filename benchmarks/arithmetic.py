"""How near a gradient step comes to the most arithmetic that one core can do."""

import statistics
import time
from unittest import mock

import torch
from common import Table
from release import elsewhere
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

MULTIPLY_ADDS = """
extern "C" void run(float* x) {
    Native sums[12], factor = x[12], term = x[13];
    UNROLL for (int i = 0; i < 12; i++) sums[i] = x[i];
    for (int n = 0; n < 10000000; n++) UNROLL for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + term;
    UNROLL for (int i = 0; i < 12; i++) store(x + 16 + LANES * i, sums[i]);
}
"""


class FlopCounter(TorchDispatchMode):
    """torch's own also follows modules, which `autograd.grad` does not allow."""

    flops = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if count := flop_registry.get(operator.overloadpacket):
            self.flops += count(*args, **kwargs or {}, out_val=result)
        return result


def peak():
    """FLOP/s, in a loop of nothing but multiply-adds."""
    from covey.compiler import native

    loop, numbers, times = native.load(MULTIPLY_ADDS), torch.ones(256), []
    for _ in range(5):
        start = time.perf_counter()
        loop(numbers.data_ptr())
        times.append(time.perf_counter() - start)
    return 24e7 * native.vector_lanes() / statistics.median(times)


def update_rate(train):
    """FLOP/s in the kernels of the losses and gradients that `train` runs.

    torch counts the matrix products of the same step in eager, so what a kernel computes twice counts once.
    """
    from covey.algos.learner import Learner
    from covey.compiler.kernel import Binding

    call, run, seconds, flops, rates = Learner._call, Binding.__call__, [], {}, []

    def timed(binding, *given):
        start = time.perf_counter()
        result = run(binding, *given)
        seconds.append(time.perf_counter() - start)
        return result

    def counted(learner, part, function, batch):
        result = call(learner, part, function, batch)
        if part not in ("values", "prepare"):
            spent, key = seconds[-1], (part, len(batch.valid))
            if key not in flops:
                with FlopCounter() as counter:
                    function(batch)
                flops[key] = counter.flops
            rates.append(flops[key] / spent)
        return result

    unrecorded = mock.patch("covey.algos.compilation.Compilation._may_capture", return_value=False)
    with unrecorded, mock.patch.object(Binding, "__call__", timed), mock.patch.object(Learner, "_call", counted):
        train()
    return statistics.median(rates)


def print_shares(flops, names):
    """`flops` gives `peak` and `update_rate` for a name, in a process of its own with one thread."""
    table = Table("run", "peak of one core, GFLOP/s", "loss and gradients", "share")
    for name in names:
        most, ours = elsewhere(flops, name, threads=1)
        table.row(name, f"{1e-9 * most:.0f}", f"{1e-9 * ours:.0f}", f"{ours / most:.0%}")
