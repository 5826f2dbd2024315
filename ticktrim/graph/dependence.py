"""The terms in which a layer says which steps it reads and which channels it ties together.

Passes over time (`trim`, `history`) and over channels (pruning's `ties`) match on these and name no kind of
layer, so a new kind that fits one of each needs no change to them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from ticktrim.graph.layers import Layer, Span


@dataclass(frozen=True)
class SameStep:
    """Step t reads step t of each input. An input that has a single step is read by every step."""

    # Set if the layer has constants for each step: gives the layer that makes only these steps.
    for_steps: "Callable[[range], Layer] | None" = None


@dataclass(frozen=True)
class SlidingSteps:
    """Step t reads the steps of each input that a kernel covers there: row t of `span.positions()`."""

    span: "Span"
    with_span: "Callable[[Span], Layer]"  # given fewer taps, the layer keeps its newest


@dataclass(frozen=True)
class CopiedSteps:
    """Step t is a copy of the input's step `steps[t]`."""

    steps: range


@dataclass(frozen=True)
class JoinedSteps:
    """The steps are those of the inputs, one input after another."""


@dataclass(frozen=True)
class RunningSteps:
    """Step t reads every step up to t, or with `reverse` every step from t on."""

    reverse: bool


@dataclass(frozen=True)
class QueriedSteps:
    """Step t reads step t of the first input (its query) and every step of the others (keys and values)."""

    for_steps: "Callable[[range, range], Layer]"  # gives the layer for only these queries and these keys


@dataclass(frozen=True)
class AllSteps:
    """Any step may read any step, and the number of steps cannot change."""


StepsRead = SameStep | SlidingSteps | CopiedSteps | JoinedSteps | RunningSteps | QueriedSteps | AllSteps

UnitKind = Literal["neurons", "filters", "units", "heads"]  # what reports call the things that pruning removes


@dataclass(frozen=True)
class NewChannels:
    """Weights make each channel from all those read, so inputs and outputs can be removed independently."""

    kind: UnitKind


@dataclass(frozen=True)
class SameChannels:
    """Channel c stays or goes with channel c of every input."""


@dataclass(frozen=True)
class JoinedChannels:
    """The channels are those of the inputs, one input after another."""


@dataclass(frozen=True, eq=False)
class CopiedChannels:
    """Channel c stays or goes with the input's channels at the positions `index[:, c]` of its flattened step.

    If all channels are copies of the same numbers, any of them can go and the input stays as it is.
    """

    index: np.ndarray


@dataclass(frozen=True)
class HeadChannels:
    """The output and every input split evenly into heads, and a head stays or goes as a whole."""

    heads: int


@dataclass(frozen=True)
class FixedChannels:
    """No channel of the output or of any input may be removed."""


ChannelTies = NewChannels | SameChannels | JoinedChannels | CopiedChannels | HeadChannels | FixedChannels
