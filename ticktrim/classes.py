"""Which of a model's outputs means down, which flat and which up. Labels are always numbered in that order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_CLASSES = {2: ("down", "up"), 3: ("down", "flat", "up")}  # by the number of outputs
_WORDS = {
    "down": {"down", "downward", "sell", "short", "bear", "bearish", "fall", "decrease", "negative"},
    "flat": {"flat", "stationary", "stable", "unchanged", "neutral", "hold", "same"},
    "up": {"up", "upward", "buy", "long", "bull", "bullish", "rise", "increase", "positive"},
}
_SIGNS = {"class_-1": "down", "class_0": "flat", "class_1": "up"}  # of a classifier that was fitted to signs


@dataclass(frozen=True)
class ClassOrder:
    """Where a model's signal holds each class."""

    columns: tuple[int, ...]  # of down, of flat if there is one, and of up
    is_named: bool  # False where the outputs have no names, so that the labels' order is only assumed

    @property
    def classes(self) -> tuple[str, ...]:
        return _CLASSES[len(self.columns)]

    def arranged(self, signals: np.ndarray) -> np.ndarray:
        """The signals with their last axis in the labels' order."""
        return signals[..., list(self.columns)]


def class_order(outputs: Sequence[str], count: int) -> ClassOrder | None:
    """From the names of a model's `count` outputs, if it has any. None where they are not these classes."""
    if count not in _CLASSES:
        return None
    if not meaningful_names(outputs):
        return ClassOrder(tuple(range(count)), is_named=False)
    if "class_-1" in outputs:
        meanings = [_SIGNS.get(name) for name in outputs]
    else:
        meanings = [_class_of(name) for name in outputs]
    if len(meanings) != count or set(meanings) != set(_CLASSES[count]):
        return None
    return ClassOrder(tuple(meanings.index(name) for name in _CLASSES[count]), is_named=True)


def meaningful_names(outputs: Sequence[str]) -> tuple[str, ...]:
    """The outputs' names, or none where they only count, as `signal_0`, `signal_1` and so on do."""
    return () if all(name.endswith(f"_{index}") for index, name in enumerate(outputs)) else tuple(outputs)


def _class_of(name: str) -> str | None:
    """The one class that a name such as `p_up`, `probDown` or `SELL` speaks of."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    found = [meaning for meaning, synonyms in _WORDS.items() if words & synonyms]
    return found[0] if len(found) == 1 else None
