"""Each kernel comes in forms that have no more code than a world needs.

On a CPU, code that never runs still slows the rest, and most of the time to compile would go into it.
"""

import functools
from typing import Any

import warp as wp

from covey.compiler.native import LOADING
from covey.sim.kernels.types import MAP, POLYGON

PUSHED_DISCS = 0  # Only discs collide, and there is nothing that the next but one adds.
PUSHED_SHAPES = 1  # Lines and boxes collide too.
SIMPLE_SHAPES = 2  # There are also joints, crowds, driven or varied teams, or contacts with damping or friction.
EVERYTHING = 3  # There are also polygons or maps. A kernel has this form as it is written.


@wp.func_native(f"#ifdef COVEY_FORM\nreturn COVEY_FORM;\n#else\nreturn {EVERYTHING};\n#endif\n")
def form() -> int:
    """That of the kernel that is being compiled."""


@wp.func(inline=True)
def is_layout(kind: int) -> bool:
    """Whether it is a polygon or a map."""
    return form() == EVERYTHING and kind >= POLYGON


@wp.func(inline=True)
def is_map(kind: int) -> bool:
    return form() == EVERYTHING and kind == MAP


def in_form(kernel: Any, chosen: int = EVERYTHING) -> Any:
    """A copy in a module of its own, since Warp builds all of a module's kernels at the first launch of any."""
    with LOADING:
        return _copy_of(kernel, chosen)


@functools.cache
def _copy_of(kernel: Any, chosen: int) -> Any:
    module, line = wp.get_module(f"{kernel.module.name}.{kernel.key}_{chosen}"), f"#define COVEY_FORM {chosen}"
    preamble = wp.ModuleBuildOptions(extra_cpu_preamble=line, extra_cuda_preamble=line)
    module.options.update(kernel.module.options, extra_build_options=preamble)
    return wp.kernel(kernel.func, module=module)
