"""Noticing that another process holds a core. A kernel's threads then wait for each other, and one alone is quicker."""

STALL_SECONDS = 1e-3
"""A shared call that takes this much longer than it could alone has waited for a core."""
_PAUSE_PER_STALL = 20  # Kernels then run alone for this many times as long as it waited.
_LONGEST_STALL = 0.05  # s

alone_until = 0.0
"""s, by `time.perf_counter`, for all kernels. How many threads they use changes no result."""


def note_stall(now: float, waited: float) -> None:
    global alone_until
    alone_until = now + _PAUSE_PER_STALL * min(waited, _LONGEST_STALL)
