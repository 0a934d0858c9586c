"""Plain torch, traced into one vector kernel for the CPU. docs/compiling.md says what compiles, and how.

A function of many rows (samples, or envs) runs under `tracing`, which turns each torch operator into nodes of a small
`graph` by the table in `operators`. `codegen` writes those as C++ with the rows in the vector lanes, `native` compiles
and caches that, and an `Executable` calls it. `guards` tells when a trace has gone stale.
"""
