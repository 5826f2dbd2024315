"""What a reply, a scored row or a recorded one can say about its signal, and for how long.

`gap` and `out_of_range` describe the window, so they last until their cause has left it. `restarted` and `stale`
describe one tick. `burning_in` marks a signal from carried state that has yet to see a window of ticks.
"""

import numpy as np

GAP = 1
RESTARTED = 2
OUT_OF_RANGE = 4
STALE = 8
BURNING_IN = 16
FLAGS = {"gap": GAP, "restarted": RESTARTED, "out_of_range": OUT_OF_RANGE, "stale": STALE, "burning_in": BURNING_IN}


def flag_names(flags: int) -> str:
    """As files hold them: "gap,stale", or "" for none."""
    return ",".join(name for name, bit in FLAGS.items() if flags & bit)


def flags_of(reply: object) -> int:
    """From a reply or an `Answer`, which has a boolean for each."""
    return sum(bit for name, bit in FLAGS.items() if getattr(reply, name))


def gap_lasts(window: int) -> int:
    """How many signals a gap flags: those whose window has ticks from both sides of it, and at least one."""
    return max(1, window - 1)


def lasting(causes: np.ndarray, ticks: int) -> np.ndarray:
    """For each row of one run, whether it or one of the `ticks` - 1 rows before it is a cause.

    A far tick lasts for the window's length, and a gap for `gap_lasts`.
    """
    so_far = np.cumsum(causes)
    so_far[ticks:] -= so_far[:-ticks].copy()
    return so_far > 0
