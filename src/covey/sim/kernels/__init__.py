"""All of covey's Warp code.

The maths (`geometry`, `pieces`, `touches`, `forces`, `motion`, `impacts`, `impulses`, `rays`) is pure functions, which
Warp can differentiate. The fast kernels, and those in `adjoints`, only decide what to call them on, and store
the results. Each fast kernel's thread handles one env, ``first + wp.tid()``, so no env can affect another, and a
batch can be cut anywhere to share it between CPU threads. Each kernel is compiled at its first launch.
`lowering` puts the same kernels in the vector lanes of a compiled step.

Warp inlines nearly everything, which is slow to compile, so large and seldom reached functions say `inline=False`.
Hot loops are written with `while`: on a CPU, Warp's `range` costs more than a short loop body.
"""
