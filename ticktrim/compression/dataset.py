"""A user's dense model and market data, loaded, matched and split: where `sweep` and `compress` begin."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ticktrim.compression.burn_in import measure_burn_in
from ticktrim.compression.samples import Sample, evenly
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.fidelity import signal_variance
from ticktrim.graph.carried import with_burn_in
from ticktrim.graph.emit import emit
from ticktrim.graph.export import export
from ticktrim.graph.lower import lower
from ticktrim.graph.network import Network
from ticktrim.graph.options import NO_OPTIONS, ModelOptions
from ticktrim.graph.signature import Meaning, Signature
from ticktrim.graph.source import adapt, read_model, signature_of, with_meaning
from ticktrim.market.read import read
from ticktrim.market.ticks import Run, Ticks
from ticktrim.market.windows import Splits, Windows, split

if TYPE_CHECKING:
    import torch

Location = str | os.PathLike[str]
Reader = Callable[..., Ticks]  # takes `meaning` and `allow_nan` as `read` does, once the model is known
Data = Location | Sequence[Location] | np.ndarray | Ticks | Reader

_TIMING_ROWS = 4096
_USUAL_SIZE_ROWS = 100_000
_FREAK_SHARE = 1e-4  # of a column's values, the largest, which do not count towards its usual size
_MOST_PLAUSIBLE = 100  # times the usual size. A tick is flagged within 5 times this.
_EXPORT_WINDOWS = 256  # on which a torch module is compared with its export
_CHECKED_WINDOWS = 24  # on which lowering and the step are compared with onnxruntime
_MIN_WINDOWS = 50  # in each part: a fidelity over fewer says nothing about the next ticks
# The dense signal counts as constant where its standard deviation is below this fraction of its size.
_MIN_VARIATION = 1e-4
_MIN_VARIATION_ON_RAW_BOOK = 0.1  # raw prices saturate a model that was trained on features, though seldom entirely


@dataclass(frozen=True, eq=False)
class Dataset:
    """The dense model with the ticks that it reads, split in time into training, validation and test windows."""

    network: Network
    model: Model  # the dense model, with its columns' names
    ticks: Ticks
    splits: Splits
    min_variation: float  # the dense signal's standard deviation must exceed this fraction of its size

    def windows(self, part: Windows, count: int) -> np.ndarray:
        return self._thinned(part, count).take(slice(None))

    def sample(self, part: Windows, count: int) -> Sample:
        chosen = self._thinned(part, count)
        return Sample.of(self.model, chosen.take(slice(None)), chosen.labels)

    def validation(self, count: int) -> Sample:
        """Refuses data that is too short to judge by, or on which the dense signal is nearly constant."""
        for name, part in self.splits._asdict().items():
            if len(part) < _MIN_WINDOWS:
                raise InputError(
                    f"the {name} part of {self.ticks.source} is too short to measure fidelity: it needs "
                    f"{_MIN_WINDOWS} windows of {part.window} ticks and has {len(part)}, so give more data"
                )
        sample = self.sample(self.splits.validation, count)
        mean_square = float(np.square(sample.signals, dtype=np.float64).sum()) / len(sample.signals)
        if signal_variance(sample.signals) <= self.min_variation**2 * mean_square:
            raise InputError(
                f"the dense model's signal is nearly constant on {self.ticks.source}, so fidelity would mean "
                "nothing: give the features that it was trained on, scaled as they were in training"
            )
        return sample

    def _thinned(self, part: Windows, count: int) -> Windows:
        window_bytes = part.window * self.ticks.rows[0].nbytes
        return part.where(evenly(len(part), count, window_bytes))

    @property
    def timing_rows(self) -> np.ndarray:
        """Consecutive ticks from the start of the validation part, to time models on."""
        window = self.model.signature.window
        start = self.splits.validation.ends[0] + 1 - window
        return self.ticks.rows[start : start + window + _TIMING_ROWS]

    @property
    def recorded_gaps_s(self) -> np.ndarray | None:
        """The pauses between ticks as one server would meet them, all symbols together."""
        if self.ticks.times_ns is None:
            return None
        gaps_s = np.diff(np.sort(self.ticks.times_ns[self.splits.test.ends])) / 1e9
        return gaps_s if len(gaps_s) else None

    def input_ranges(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each input's lowest and highest value over the training rows, cut off where only a freak would reach.

        One bad print in those rows would otherwise keep every later one from being flagged.
        """
        ends = self.splits.train.ends
        stretches = np.split(ends, np.flatnonzero(np.diff(ends) != 1) + 1)
        parts = [self.ticks.rows[run[0] + 1 - self.model.signature.window : run[-1] + 1] for run in stretches]
        # A column that is always missing gets the range of 0 alone.
        low = np.nan_to_num(np.fmin.reduce([np.fmin.reduce(part) for part in parts]))
        high = np.nan_to_num(np.fmax.reduce([np.fmax.reduce(part) for part in parts]))
        sampled = self.ticks.rows[ends[evenly(len(ends), _USUAL_SIZE_ROWS)]]
        largest = np.array([_largest_plausible(column) for column in sampled.T])
        return tuple(np.maximum(low, -largest).tolist()), tuple(np.minimum(high, largest).tolist())


def _largest_plausible(column: np.ndarray) -> float:
    """A multiple of its root mean square. Zeros are left out, so that a column of rare events keeps its range."""
    sizes = np.abs(column, dtype=np.float64)
    freaks = math.ceil(_FREAK_SHARE * len(sizes))
    usual = np.sort(sizes[sizes > 0])[:-freaks]  # NaN is left out too
    return _MOST_PLAUSIBLE * math.sqrt(np.square(usual).mean()) if len(usual) else math.inf


def load_dataset(model: "Location | torch.nn.Module", data: Data, options: ModelOptions = NO_OPTIONS) -> Dataset:
    name = Path(model).stem if isinstance(model, str | os.PathLike) else type(model).__name__
    if isinstance(model, str | os.PathLike):
        if Path(model).is_dir():
            raise InputError(f"{model} is a folder: give an ONNX file, such as a bundle's dense.onnx")
        onnx = read_model(Path(model), options)
        signature = signature_of(onnx)
        ticks = _as_ticks(data, signature.meaning, signature.missing)
    else:
        ticks = _as_ticks(data, None, bool(options.missing))
        onnx = _exported(model, options, ticks)
        signature = signature_of(onnx)
    ticks = ticks.for_model(signature)
    if not signature.missing and np.isnan(ticks.rows).any():
        raise InputError(f"{ticks.source} holds NaN: give only finite numbers, or pass --missing if the model takes it")
    meaning = _completed_meaning(signature, ticks)
    if meaning != signature.meaning:
        onnx = with_meaning(onnx, meaning)
    window = signature.window
    if signature.carried and options.window is None:
        provisional = lower(onnx)
        window = measure_burn_in(provisional, ticks)
        onnx = emit(with_burn_in(provisional, window))
    splits = split(ticks, window)
    calibration = splits.train.where(evenly(len(splits.train), _CHECKED_WINDOWS)).take(slice(None))
    network = lower(onnx, calibration)
    dense = Model(onnx, name, network)
    network = replace(network, step_fault=dense.step_fault)
    may_expect_features = ticks.is_book and not signature.meaning.inputs
    min_variation = _MIN_VARIATION_ON_RAW_BOOK if may_expect_features else _MIN_VARIATION
    return Dataset(network, dense, ticks, splits, min_variation)


def _exported(model: "torch.nn.Module", options: ModelOptions, ticks: Ticks) -> bytes:
    if not hasattr(model, "parameters"):
        raise InputError(f"the model is of type {type(model).__name__}: give an ONNX file's path or a torch module")
    options = replace(options, layout=options.layout or "batch,time,features")
    axes = options.axes[0]
    if options.window is None and "time" in axes:
        raise InputError("a torch module does not say how many ticks it reads: pass window=T")
    is_double = any(weight.element_size() == np.float64().itemsize for weight in model.parameters())
    examples = _export_examples(ticks, options.window or 1).astype(np.float64 if is_double else np.float32)
    return adapt(export(model, examples, axes=axes), options)


def _export_examples(ticks: Ticks, window: int) -> np.ndarray:
    """Windows from all over the data, and those that end in each column's lowest and highest value."""
    if len(ticks.rows) < window:
        raise InputError(f"{ticks.source} has {len(ticks.rows)} rows, fewer than one window: give more data")
    newest = ticks.rows[window - 1 :]
    spread = evenly(len(newest), _EXPORT_WINDOWS, window * ticks.rows[0].nbytes)
    starts = np.unique([*spread, *newest.argmin(axis=0), *newest.argmax(axis=0)])
    return ticks.rows[starts[:, None] + np.arange(window)]


def _completed_meaning(signature: Signature, ticks: Ticks) -> Meaning:
    """The model's own description of its columns, filled in from the data."""
    stated = signature.meaning
    output_count = signature.signal_shape[-1] if signature.signal_shape else 1
    outputs = stated.outputs or tuple(f"{signature.output_name}_{i}" for i in range(output_count))
    break_s = stated.break_s if ticks.times_ns is None else ticks.break_s
    columns = tuple(ticks.columns.items()) or stated.columns
    return replace(stated, inputs=ticks.names, outputs=outputs, break_s=break_s, columns=columns)


def _as_ticks(data: Data, meaning: Meaning | None, allow_nan: bool) -> Ticks:
    if callable(data):
        return data(meaning=meaning, allow_nan=allow_nan)
    if isinstance(data, Ticks):
        return data
    if isinstance(data, np.ndarray):
        if data.ndim != 2 or data.dtype.kind not in "fiu" or np.isinf(data).any():
            raise InputError("an array of ticks must be (rows, features) and hold only finite numbers")
        return Ticks(np.ascontiguousarray(data), (), (Run("", 0, len(data)),))
    paths = [data] if isinstance(data, str | os.PathLike) else data
    return read([os.fspath(path) for path in paths], meaning=meaning, allow_nan=allow_nan)
