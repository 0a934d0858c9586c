"""All of covey's Warp code.

The maths (`geometry`, `forces`, `rays`) is pure functions of values: no arrays, no loops of unknown
length. Warp can differentiate those. The kernels only fetch values, call them and store the results.
Each kernel's thread handles one env, ``first + wp.tid()``, so no env can affect another, and a batch can be
cut anywhere to share it between CPU threads. Every module with kernels is compiled on first use.

Hot loops are written with `while`: on a CPU, Warp's `range` costs more than a short loop body.
"""
