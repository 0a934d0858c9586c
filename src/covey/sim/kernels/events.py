"""A log of which pieces met in a step, from which a backward pass replays it. Other steps keep none.

An env's log has how many events there have been, the present substep, and then as many of the events as fit.
"""

import warp as wp

from covey.sim.kernels.types import Work

HEADER = 2  # ints
FIELDS = 9  # ints of an event in a log: its substep, and then the `Event`

# What happened. The first two are contacts, and the others impacts.
TOUCHED = 1
EXPELLED = 2
BOTH_YIELDED = 3
FIRST_YIELDED = 4
SECOND_YIELDED = 5
BOTH_STOPPED = 6


@wp.struct
class Choice:
    """Which parts of two bodies meet."""

    ours: int  # a piece of the first
    theirs: int  # a piece of the second
    post: int  # the fixed body on the other side of a slit, or -1
    post_piece: int
    variant: int  # for a slit, which end of the move it was found from; otherwise 1 if flat faces are held


@wp.struct
class Event:
    what: int
    first: int  # a body
    second: int
    choice: Choice


@wp.func(inline=True)
def begin(work: Work, substep: int) -> None:
    if work.log_size > 0:
        work.log[1] = substep


@wp.func(inline=True)
def note(work: Work, event: Event) -> None:
    if work.log_size > 0:
        k = HEADER + FIELDS * work.log[0]
        work.log[0] = work.log[0] + 1
        if k + FIELDS <= work.log_size:
            work.log[k] = work.log[1]
            work.log[k + 1] = event.what
            work.log[k + 2] = event.first
            work.log[k + 3] = event.second
            work.log[k + 4] = event.choice.ours
            work.log[k + 5] = event.choice.theirs
            work.log[k + 6] = event.choice.post
            work.log[k + 7] = event.choice.post_piece
            work.log[k + 8] = event.choice.variant


@wp.func
def read(events: wp.array3d[int], env: int, k: int) -> Event:
    """`events` is ``[env, event, field]``."""
    choice = Choice(events[env, k, 4], events[env, k, 5], events[env, k, 6], events[env, k, 7], events[env, k, 8])
    return Event(events[env, k, 1], events[env, k, 2], events[env, k, 3], choice)
