"""How many ticks rebuild a model's carried state, measured on market data."""

import numpy as np

from ticktrim.compression.samples import evenly
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.engine.stream import Stream
from ticktrim.errors import InputError
from ticktrim.fidelity import fidelity
from ticktrim.graph.carried import with_burn_in
from ticktrim.graph.network import Network
from ticktrim.market.ticks import Ticks

BURN_IN_FIDELITY = 0.99999  # of signals from a rebuilt state, to those from a state that has run all along
BURN_INS = [2**power for power in range(3, 13)]

_MOST_ROWS = 4 * BURN_INS[-1]
_REBUILDS = 128


def measure_burn_in(network: Network, ticks: Ticks) -> int:
    """The shortest of `BURN_INS` that reaches `BURN_IN_FIDELITY`, on the start of the data's longest run."""
    run = max(ticks.runs, key=lambda run: run.stop - run.start)
    rows = ticks.rows[run.start : run.stop][:_MOST_ROWS]
    stream = Model(with_burn_in(network, BURN_INS[-1]), "dense", check=False).stream()
    try:
        running = _running_signals(stream, rows)
        tried = "its longest run is too short"
        for burn_in in (each for each in BURN_INS if 2 * each < len(rows)):
            reached = _rebuilt_fidelity(stream, rows, running, burn_in)
            if reached >= BURN_IN_FIDELITY:
                return burn_in
            tried = f"{burn_in} ticks rebuild its signals only to a fidelity of {reached:.5f}"
    except SignalError:
        raise InputError(
            "the dense model's signal is not finite on this data: give the features that it was trained on"
        ) from None
    raise InputError(
        f"cannot find the model's burn-in on {ticks.source} ({tried}): give longer runs, or choose one with --window"
    )


def rebuilding_loss(model: Model, rows: np.ndarray) -> float:
    """The fidelity that a stream's running signals lose against those of windows, by which a model is scored.

    Pruning and fine-tuning see only windows, so they might leave a model with a longer memory than its burn-in.
    """
    stream = model.stream()
    try:
        return 1 - _rebuilt_fidelity(stream, rows, _running_signals(stream, rows), model.signature.window)
    except SignalError:
        return np.inf


def _running_signals(stream: Stream, rows: np.ndarray) -> np.ndarray:
    return np.array([stream.push(row) for row in rows])


def _rebuilt_fidelity(stream: Stream, rows: np.ndarray, running: np.ndarray, burn_in: int) -> float:
    """Over the second half of the rows, where the running state has the longest past to lose."""
    first = max(burn_in, len(rows) // 2)
    ends = first + evenly(len(rows) - first, _REBUILDS)
    rebuilt = []
    for end in ends:
        stream.prime(rows[end + 1 - burn_in : end])
        rebuilt.append(stream.push(rows[end]))
    return fidelity(np.array(rebuilt), running[ends])
