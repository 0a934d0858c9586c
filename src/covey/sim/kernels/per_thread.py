"""A compiled graph with a row in each thread, as a Warp kernel: the form that a GPU runs."""

from collections.abc import Callable
from typing import Any

import torch
import warp as wp
from torch import Tensor

from covey.compiler import native
from covey.compiler.executable import Call, Executable
from covey.compiler.graph import Graph
from covey.sim.kernels.launch import Launch
from covey.sim.kernels.types import FORWARD_ONLY

_TARGET = native.Target(lanes=1, tile=1, fused=False)
_RUN = """
    const covey::Call* call = (const covey::Call*)slots.data;
    if (!call->flags[0] && (!call->where || call->where[row])) covey::run(call, row);
"""


class PerThread(Executable):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, _TARGET)
        self.device = graph.device

    def load(self, announce: Callable[[], None] | None = None) -> None:
        """Warp compiles it at its first launch."""
        source = f"namespace covey {{\n{_TARGET.preamble()}\n{self.source}\n}}"
        options = wp.ModuleBuildOptions(extra_cuda_preamble=source, extra_cpu_preamble=source)

        @wp.func_native(_RUN)
        def run_row(slots: wp.array[wp.int64], row: int) -> None: ...

        def run_rows(first: int, slots: wp.array[wp.int64]) -> None:
            run_row(slots, first + wp.tid())

        with native.LOADING:
            self.kernel = wp.kernel(
                run_rows, module="unique", module_options=FORWARD_ONLY | {"extra_build_options": options}
            )

    def call(self, flags: Tensor, mark: int = 1) -> Call:
        return _Launches(self, flags, mark)


class _Launches(Call):
    """A chain is a launch for each of its kernels, with no wait between them."""

    def __init__(self, executable: PerThread, flags: Tensor, mark: int) -> None:
        super().__init__(executable, flags, mark)
        self._kernel = executable.kernel
        self._host = torch.frombuffer(self.slots, dtype=torch.int64)
        self._copy = torch.empty_like(self._host, device=executable.device)
        self._launch: Any = None

    def lead(self, following: Call) -> None:
        self._following = following

    def run(self) -> None:
        self._launch = self._launch or Launch(self._kernel, self.header.rows, self._copy.device, self._copy)
        self._copy.copy_(self._host)
        self._launch()
        if self._following is not None:
            self._following.run()
