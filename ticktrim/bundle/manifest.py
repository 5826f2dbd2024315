"""`manifest.json`: what a bundle holds and what was measured."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from ticktrim.graph.signature import Signature

FORMAT_VERSION = 2  # 1 lacks only fields that have defaults here, but its readers would ignore carried state
HEADROOM = 0.8  # compression and climbing back aim at this share of the budget

Calls = Literal["stream", "window"]
TransportName = Literal["poll", "grpcio"]
LatencyStart = Literal["arrival", "handler"]  # from when a tick's latency counts
LATENCY_STARTS: dict[TransportName, LatencyStart] = {"poll": "arrival", "grpcio": "handler"}
Precision = Literal["float", "static", "dynamic"]


def version_of(model: bytes) -> str:
    """A model's content hash."""
    return hashlib.sha256(model).hexdigest()[:12]


@dataclass(frozen=True)
class Header:
    """What every stored JSON file starts with. It is read first, so that a newer format gets a clear error."""

    format_version: int


@dataclass(frozen=True)
class Latency:
    """Tick latency with ticks spaced as in life."""

    p50_us: float
    p99_us: float
    work_us: float  # median engine time per tick, catch-up included


@dataclass(frozen=True)
class Rung:
    """One model of a bundle, and what was measured of it."""

    file: str  # relative to the bundle
    version: str
    fidelity: float  # on validation rows
    test_fidelity: float
    latency: Latency
    history: int
    widths: dict[str, int]  # by layer
    precisions: dict[str, Precision]  # by weight-bearing operator


@dataclass(frozen=True)
class Manifest:
    """A bundle's models, the goal that they were made for, and the data's ranges."""

    format_version: int
    checksums: dict[str, str]  # SHA-256 of every other file
    signature: Signature
    input_low: tuple[float, ...]  # per input, over the calibration rows
    input_high: tuple[float, ...]
    signal_variance: float  # the dense signal's, on validation rows: divides live fidelity
    calls: Calls
    rate_hz: float
    budget_us: float
    min_fidelity: float
    cpu: str
    dense: Rung
    ladder: tuple[Rung, ...]  # slowest and most faithful first
    chosen: int  # the rung that is `model.onnx`
    float_only: bool = False  # `--precision float`, which binds re-pruning too
    # How the latencies were measured, and so what the budget bounds. The defaults are those of older bundles.
    transport: TransportName = "grpcio"
    latency_from: LatencyStart = "handler"

    @property
    def model(self) -> Rung:
        return self.ladder[self.chosen]
