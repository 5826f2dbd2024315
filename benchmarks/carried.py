"""Models that carry state, against onnxruntime on one tick: `python -m benchmarks.carried`."""

import argparse
import gc
from dataclasses import replace

import numpy as np
from onnxruntime import OrtValue

from benchmarks.publish import publish, table
from benchmarks.streaming import ROWS, Subject, against_window, as_times
from testkit.stateful import fed_back, one_window, stateful_lstm
from ticktrim.engine.model import Model
from ticktrim.graph.agreement import agrees
from ticktrim.graph.layers import Int8, Recurrent
from ticktrim.graph.session import denormals_off, session
from ticktrim.graph.source import adapt

HEADER = ("LSTM", "precision", "onnxruntime, µs", "answer, µs", "sooner", "ticks/s")
SHAPES = ((2, 64), (2, 128), (3, 256))  # layers and units, with as many inputs as units
OUTPUTS = 32
TICK_LIMIT = 8.0
CHECKED_TICKS = 500
CALLS_PER_ROUND = 200


class OneTick:
    """onnxruntime on the file as it was given, with every input and output bound. No state is even copied back."""

    def __init__(self, model: bytes) -> None:
        self._session = session(model)
        self._binding = self._session.io_binding()
        self._arrays = {port.name: np.full(one_window(port), 0.1, np.float32) for port in self._session.get_inputs()}
        self._results = self._session.run(None, self._arrays)
        for name, array in self._arrays.items():
            self._binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
        for port, result in zip(self._session.get_outputs(), self._results, strict=True):
            self._binding.bind_ortvalue_output(port.name, OrtValue.ortvalue_from_numpy(result))

    def predict(self, window: np.ndarray) -> None:
        tick = next(iter(self._arrays.values()))
        tick[...] = window[-1]
        self.run()

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)


def checked_subject(model: Model, given: bytes, rows: np.ndarray, int8: bool = False) -> Subject:
    """Ends the run unless a stream's signals are onnxruntime's on the `given` file, with its state fed back."""
    model.warm()
    checked = rows[:CHECKED_TICKS]
    if not agrees(model.score(checked), fed_back(given, checked), int8=int8):
        raise SystemExit(f"{model.name}: its signals differ from onnxruntime's")
    return Subject(model, OneTick(given), rows)


def in_int8(model: Model) -> Model:
    """As `compress` would leave it: the first layer reads the tick itself, so it has a limit."""
    network = model.lowered()
    first, *others = (layer for layer in network.layers if isinstance(layer, Recurrent))
    cells = [replace(first, int8=Int8(limit=TICK_LIMIT)), *(replace(layer, int8=Int8()) for layer in others)]
    return Model(network.replacing(*cells), model.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing for each row")
    parser.add_argument("--dry-run", action="store_true", help="print the table and leave the docs alone")
    options = parser.parse_args()
    gc.disable()
    lines = []
    for layers, units in SHAPES:
        given = stateful_lstm(units, units, layers, OUTPUTS)
        rows = np.random.default_rng(0).normal(size=(ROWS, units)).astype(np.float32)
        dense = Model(adapt(given), f"{layers} × {units}")
        for precision, model in (("float32", dense), ("int8", in_int8(dense))):
            subject = checked_subject(model, given, rows, int8=precision == "int8")
            with denormals_off():
                theirs_us, answer_us, tick_us = against_window(subject, options.seconds, CALLS_PER_ROUND)
            times = [f"{theirs_us:.1f}", f"{answer_us:.1f}", as_times(theirs_us / answer_us)]
            lines.append([model.name, precision, *times, f"{1e6 / tick_us:,.0f}"])
    if options.dry_run:
        print(table(HEADER, lines))
    else:
        publish("benchmarks.md", "carried", table(HEADER, lines))


if __name__ == "__main__":
    main()
