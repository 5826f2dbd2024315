"""Windows over ticks, held as indices, and their split in time."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ticktrim.errors import InputError
from ticktrim.market.ticks import Ticks

_ENDS_PERCENT = (70, 85)  # where the training and validation rows end


@dataclass(frozen=True, eq=False)
class Windows:
    """Some windows of the ticks, each known by its last row. No rows are copied until they are taken."""

    ticks: Ticks
    window: int  # T
    ends: np.ndarray  # (n,) each window's last row, run by run and oldest first

    def __len__(self) -> int:
        return len(self.ends)

    def take(self, positions: np.ndarray | slice) -> np.ndarray:
        """A copy of the chosen windows, (k, T, F). No other window is ever copied."""
        every = sliding_window_view(self.ticks.rows, self.window, axis=0).transpose(0, 2, 1)
        return every[self.ends[positions] - (self.window - 1)]

    @cached_property
    def labels(self) -> np.ndarray | None:
        return None if self.ticks.labels is None else self.ticks.labels[self.ends]

    def where(self, chosen: np.ndarray | slice) -> "Windows":
        return Windows(self.ticks, self.window, self.ends[chosen])


class Splits(NamedTuple):
    """The training, validation and test windows, in time order."""

    train: Windows
    validation: Windows
    test: Windows


def split(ticks: Ticks, window: int, gap: int | None = None) -> Splits:
    """The oldest 70% of the rows, the next 15% and the last 15%, at the same two moments for every symbol.

    A window lies within one part and one run. It also ends at least `gap` ticks before a later part begins,
    so that its label reads none of that part: by default the labels' horizon, or one window if unknown.
    """
    gap = (ticks.horizon or window) if gap is None else gap
    part_of = _parts(ticks)
    ends: tuple[list[np.ndarray], ...] = ([], [], [])
    for _, start, stop in ticks.runs:
        edges = start + np.searchsorted(part_of[start:stop], np.arange(4, dtype=np.int8))
        for part, (first, last) in enumerate(pairwise(edges)):
            ends[part].append(np.arange(first + window - 1, last - (gap if last < stop else 0)))
    splits = Splits(*(Windows(ticks, window, np.concatenate(part)) for part in ends))
    if not all(splits):
        raise _too_few(ticks, window, gap)
    return splits


def _parts(ticks: Ticks) -> np.ndarray:
    """0, 1 or 2 for each row."""
    edges = [0, *(len(ticks) * percent // 100 for percent in _ENDS_PERCENT), len(ticks)]
    in_time_order = np.repeat(np.arange(3, dtype=np.int8), np.diff(edges))
    if ticks.order is None:
        return in_time_order
    parts = np.empty_like(in_time_order)
    parts[ticks.order] = in_time_order
    return parts


def _too_few(ticks: Ticks, window: int, gap: int) -> InputError:
    needed = math.ceil((window + gap + 1) * 100 / (_ENDS_PERCENT[1] - _ENDS_PERCENT[0]))
    if len(ticks) < needed:
        return InputError(
            f"{ticks.source} has {len(ticks):,} rows, but windows of {window} ticks need at least {needed:,} "
            "to fill the training, validation and test parts: give more data"
        )
    return InputError(
        f"the {len(ticks):,} rows of {ticks.source} fall into {len(ticks.runs):,} runs between files, symbols "
        f"and pauses over {ticks.break_s:g} s, and one of the training, validation and test parts has no run "
        f"of {window + gap} ticks: give longer stretches, or raise --break"
    )
