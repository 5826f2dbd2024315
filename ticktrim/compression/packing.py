"""Finished models and their figures, as a bundle's manifest and files."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from ticktrim.bundle import store
from ticktrim.bundle.manifest import FORMAT_VERSION, LATENCY_STARTS, Latency, Manifest
from ticktrim.compression.budget import Score
from ticktrim.compression.candidate import Candidate, Materials
from ticktrim.compression.dataset import Dataset
from ticktrim.compression.goal import Goal, Measurement
from ticktrim.compression.outcome import TradeOff
from ticktrim.compression.samples import evenly
from ticktrim.fidelity import signal_variance
from ticktrim.server.transport import choose_transport

_STORED_BYTES = 8 << 20  # of calibration windows, for re-pruning
_MIN_STORED_WINDOWS = 64
_SPEEDUP_BUDGET = 1.5  # times the measured p99: a tail moves by tens of percent from one minute to the next


@dataclass(frozen=True, eq=False)
class Compressed:
    """The models that one run ends with, and what they were made from."""

    materials: Materials
    dense: Candidate
    chosen: Candidate
    measurement: Measurement  # of the chosen model
    ladder: Sequence[Candidate]  # slowest first, the chosen model among them
    trade_off: tuple[TradeOff, ...] = ()


def pack(
    compressed: Compressed, latencies: Mapping[Candidate, Latency], dataset: Dataset, goal: Goal, test_fidelity: Score
) -> tuple[Manifest, dict[str, bytes]]:
    """The files are all of a bundle's but the report."""
    materials = compressed.materials
    files = {store.DENSE: compressed.dense.model.onnx}
    rungs = []
    for index, candidate in enumerate(compressed.ladder):
        file = store.MODEL if candidate is compressed.chosen else f"rung-{index}.onnx"
        files[file] = candidate.model.onnx
        rungs.append(candidate.rung(file, latencies[candidate], test_fidelity(candidate)))
    files[store.CURVES] = msgspec.json.encode(materials.curves)
    files[store.CALIBRATION] = _calibration_file(materials.pruner.windows)

    input_low, input_high = dataset.input_ranges()
    transport = choose_transport("auto")  # as the server that timed the models did
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        checksums={},  # the store adds them as it writes
        signature=dataset.network.signature,
        input_low=input_low,
        input_high=input_high,
        signal_variance=signal_variance(materials.validation.signals),
        calls=goal.calls,
        rate_hz=goal.rate_hz,
        budget_us=goal.budget_us or float(np.ceil(compressed.measurement.model.p99_us * _SPEEDUP_BUDGET)),
        min_fidelity=goal.min_fidelity,
        cpu=_cpu_name(),
        dense=compressed.dense.rung(store.DENSE, compressed.measurement.dense, test_fidelity=1.0),
        ladder=tuple(rungs),
        chosen=compressed.ladder.index(compressed.chosen),
        float_only=materials.method.precision == "float",
        transport=transport,
        latency_from=LATENCY_STARTS[transport],
    )
    return manifest, files


def _calibration_file(windows: np.ndarray) -> bytes:
    count = max(_MIN_STORED_WINDOWS, _STORED_BYTES // windows[0].nbytes)
    file = io.BytesIO()
    np.save(file, windows[evenly(len(windows), count)])
    return file.getvalue()


def _cpu_name() -> str:
    from llvmlite.binding import get_host_cpu_name, get_process_triple

    return f"{get_host_cpu_name()} ({get_process_triple()})"
