"""Finished models and their figures, as a bundle's manifest and files."""

import io
from collections.abc import Sequence

import numpy as np

from ticktrim.bundle import store
from ticktrim.bundle.manifest import FORMAT_VERSION, Manifest
from ticktrim.compression.dataset import Dataset
from ticktrim.compression.goal import Measurement
from ticktrim.compression.samples import WORST_FIDELITY, Sample, evenly
from ticktrim.compression.workshop import Candidate
from ticktrim.fidelity import signal_variance
from ticktrim.measure.served import ServerTimer

_STORED_BYTES = 8 << 20  # of calibration windows
_SPEEDUP_BUDGET = 1.5  # times the measured p99: a tail moves by tens of percent from one minute to the next


def pack(
    study: Dataset,
    rehearsal: ServerTimer,
    dense: Candidate,
    ladder: Sequence[Candidate],
    chosen: Candidate,
    verdict: Measurement,
    validation: Sample,
    test: Sample,
    float_only: bool,
) -> tuple[Manifest, dict[str, bytes]]:
    """Times the other rungs and scores every rung on the test rows."""
    goal = rehearsal.goal
    others = [rung for rung in ladder if rung is not chosen]
    timed = rehearsal.latencies([rung.model for rung in others])
    latencies = {chosen: verdict.model, **dict(zip(others, timed, strict=True))}
    names = {rung: store.MODEL if rung is chosen else f"rung-{i}.onnx" for i, rung in enumerate(ladder)}
    scores = {rung: max(test.fidelity_of(rung.model), WORST_FIDELITY) for rung in ladder}
    low, high = study.input_ranges()
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        checksums={},
        signature=study.network.signature,
        input_low=low,
        input_high=high,
        signal_variance=signal_variance(validation.signals),
        calls=goal.calls,
        rate_hz=goal.rate_hz,
        budget_us=goal.budget_us or float(np.ceil(verdict.model.p99_us * _SPEEDUP_BUDGET)),
        min_fidelity=goal.min_fidelity,
        cpu=_cpu_name(),
        dense=dense.rung(store.DENSE, verdict.dense, 1.0),
        ladder=tuple(rung.rung(names[rung], latencies[rung], scores[rung]) for rung in ladder),
        chosen=ladder.index(chosen),
        float_only=float_only,
    )
    return manifest, {store.DENSE: dense.model.onnx, **{names[rung]: rung.model.onnx for rung in ladder}}


def calibration_file(windows: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, windows[evenly(len(windows), max(64, _STORED_BYTES // windows[0].nbytes))])
    return file.getvalue()


def _cpu_name() -> str:
    from llvmlite.binding import get_host_cpu_name, get_process_triple

    return f"{get_host_cpu_name()} ({get_process_triple()})"
