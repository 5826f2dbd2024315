"""What a compression run found: the pipeline fills these, and the command line and the report read them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from ticktrim.bundle.manifest import Latency, Manifest, Precision
from ticktrim.compression.report.realised import Realised

Kind = Literal["filters", "neurons", "units", "heads", "history", "weights"]


@dataclass(frozen=True)
class Point:
    """The whole model's scores with one layer pruned to one width."""

    ratio: float  # the fraction removed
    width: int  # how many are kept
    fidelity: float
    accuracy: float | None = None  # where there are labels, from 0 to 1


@dataclass(frozen=True)
class Curve:
    """One layer pruned further and further while the others stay dense."""

    layer: str
    kind: Kind  # what a width counts
    dense_width: int
    points: tuple[Point, ...]  # the dense point first


@dataclass(frozen=True)
class LayerChange:
    """One layer before and after. A precision or time is None where there is none, as for history."""

    layer: str
    kind: Kind
    dense_width: int
    width: int
    dense_precision: Precision | None = None
    precision: Precision | None = None
    dense_us: float | None = None
    time_us: float | None = None
    reason: str = ""  # why this precision


@dataclass(frozen=True)
class TradeOff:
    """One point of the trade of speed against fidelity."""

    speedup: float
    fidelity: float  # on validation rows


@dataclass(frozen=True, eq=False)
class Outcome:
    """What `compress` returns: the bundle's manifest, and all that its report shows."""

    name: str
    manifest: Manifest
    speedup_asked: float | None  # None where a budget was given instead, or nothing
    speedup: float  # the dense model's median engine time per tick over the chosen model's
    capacity_hz: float  # the ticks a second that one server keeps up with, estimated from its work per tick
    dense_capacity_hz: float
    curves: tuple[Curve, ...]
    layers: tuple[LayerChange, ...]
    dense_signals: np.ndarray  # (test windows, *signal shape), oldest window first
    signals: np.ndarray  # the chosen model's, on the same windows
    bundle: Path
    labels: np.ndarray | None = None  # (test windows,): 0 down, 1 flat, 2 up, -1 unknown
    realised: Realised = field(default_factory=Realised)  # targets and trades, for the same windows
    trade_off: tuple[TradeOff, ...] = ()  # slowest first
    outlier_fidelity: float | None = None  # on validation windows with one extreme value in each
    recorded: Latency | None = None  # the chosen model with ticks spaced as in the data
    finetuned: bool = False  # False where it was refitted only
    notes: tuple[str, ...] = ()  # what was left alone and why, a sentence each
    simulated: bool = False
