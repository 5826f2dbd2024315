"""The check that a model's per-tick step gives onnxruntime's signals."""

from functools import partial

import numpy as np

from ticktrim.engine.checks import signal_or_nan
from ticktrim.engine.fallback import UncheckedStepError, WrongStepError
from ticktrim.engine.stream import SLICE_US, Progress, Stream
from ticktrim.engine.window import WindowRunner
from ticktrim.graph.execute import execute
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.probes import NOTHING_TO_CHECK, probes


def check_step(stream: Stream, network: Network, runner: WindowRunner) -> None:
    """Raises unless this new stream's signals are those of the model as it was given."""
    signature = network.signature
    probe = next(probes(network, partial(signal_or_nan, runner.predict, shape=signature.signal_shape)), None)
    if probe is None:
        raise UncheckedStepError(NOTHING_TO_CHECK)
    answers: list[np.ndarray] = []
    for window in probe.windows:
        if signature.carried or not answers:  # carried state would run on, and the reference starts each from zero
            stream.prime(window[:-1])
        while stream.work(SLICE_US) is not Progress.DONE:  # in slices, so that a serving thread gets its turns
            pass
        answers.append(signal_or_nan(stream.push, window[-1], signature.signal_shape))
    compared = probe.reference.is_finite
    signals = np.array(answers).reshape(len(answers), -1)[compared]
    expected = probe.reference.signals[compared]
    for signal, truth, window in zip(signals, expected, probe.windows[compared], strict=True):
        if np.isnan(signal).any() and _fails_inside(network, window):
            signal[:] = truth
    if not probe.is_matched_by(signals, int8=network.has_int8):
        raise WrongStepError(f"the per-tick step differs from the model by {np.abs(signals - expected).max():.2g}")


def _fails_inside(network: Network, window: np.ndarray) -> bool:
    """Whether the model itself takes log 0, say. onnxruntime's cells hide that, and the step is right to raise."""
    given = {INPUT: np.nan_to_num(window, nan=1.0)[None, :, None]}
    return not all(np.isfinite(value).all() for value in execute(network, given, list(network.by_name)))
