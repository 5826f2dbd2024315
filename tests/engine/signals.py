"""What `score` and the C library must equal."""

import numpy as np

from ticktrim.engine.checks import SignalError


def pushed(model, rows):
    """The signal that a new stream gives for each row, or NaNs."""
    stream = model.stream()
    signals = np.full((len(rows), *model.signature.signal_shape), np.nan)
    for index, row in enumerate(rows):
        try:
            signal = stream.push(row)
        except SignalError:
            continue
        if signal is not None:
            signals[index] = signal
    return signals
