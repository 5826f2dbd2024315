"""A user's dense model and market data, loaded, matched and split: where `sweep` and `compress` begin."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ticktrim.compression.samples import Sample, evenly
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.fidelity import signal_variance
from ticktrim.graph.export import export
from ticktrim.graph.lower import lower
from ticktrim.graph.network import Network
from ticktrim.graph.source import read_model, signature_of, with_meaning
from ticktrim.market.read import read
from ticktrim.market.ticks import Run, Ticks
from ticktrim.market.windows import Splits, Windows, split

if TYPE_CHECKING:
    import torch

Location = str | os.PathLike[str]
Data = Location | Sequence[Location] | np.ndarray | Ticks

_PROBE_ROWS = 4096
_LEAST_WINDOWS = 50  # in each part: a fidelity over fewer says nothing about the next ticks


@dataclass(frozen=True, eq=False)
class Dataset:
    network: Network
    model: Model  # the dense model, with its columns' names
    ticks: Ticks
    splits: Splits
    least_spread: float  # the dense signal's standard deviation must exceed this share of its size

    def windows(self, part: Windows, count: int) -> np.ndarray:
        return self._spread(part, count).take(slice(None))

    def sample(self, part: Windows, count: int) -> Sample:
        chosen = self._spread(part, count)
        return Sample.of(self.model, chosen.take(slice(None)), chosen.labels)

    def validation(self, count: int) -> Sample:
        """Refuses data that is too short to judge by, or on which the dense signal is nearly constant."""
        for name, part in self.splits._asdict().items():
            if len(part) < _LEAST_WINDOWS:
                raise InputError(
                    f"the {name} part of {self.ticks.source} is too short to measure fidelity: it needs "
                    f"{_LEAST_WINDOWS} windows of {part.window} ticks and has {len(part)}, so give more data"
                )
        sample = self.sample(self.splits.validation, count)
        size = float(np.square(sample.signals, dtype=np.float64).sum()) / len(sample.signals)
        if signal_variance(sample.signals) <= self.least_spread**2 * size:
            raise InputError(
                f"the dense model's signal is nearly constant on {self.ticks.source}, so fidelity would mean "
                "nothing: give the features that it was trained on, scaled as they were in training"
            )
        return sample

    def _spread(self, part: Windows, count: int) -> Windows:
        return part.where(evenly(len(part), count, part.window * self.ticks.rows[0].nbytes))

    @property
    def probe_rows(self) -> np.ndarray:
        window = self.model.signature.window
        return self.ticks.rows[self.splits.validation.ends[0] + 1 - window :][: window + _PROBE_ROWS]

    @property
    def recorded_gaps_s(self) -> np.ndarray | None:
        """The pauses between ticks as one server would meet them, all symbols together."""
        if self.ticks.times_ns is None:
            return None
        gaps_s = np.diff(np.sort(self.ticks.times_ns[self.splits.test.ends])) / 1e9
        return gaps_s if len(gaps_s) else None

    def input_ranges(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Over the training rows."""
        ends = self.splits.train.ends
        stretches = np.split(ends, np.flatnonzero(np.diff(ends) != 1) + 1)
        parts = [self.ticks.rows[run[0] + 1 - self.model.signature.window : run[-1] + 1] for run in stretches]
        low = np.min([part.min(axis=0) for part in parts], axis=0)
        high = np.max([part.max(axis=0) for part in parts], axis=0)
        return tuple(low.tolist()), tuple(high.tolist())


def load_dataset(model: "Location | torch.nn.Module", data: Data, window: int | None = None) -> Dataset:
    ticks = _as_ticks(data)
    if isinstance(model, str | os.PathLike):
        if Path(model).is_dir():
            raise InputError(f"{model} is a folder: give an ONNX file, such as a bundle's dense.onnx")
        onnx, name = read_model(Path(model)), Path(model).stem
    elif not hasattr(model, "parameters"):
        raise InputError(f"the model is of type {type(model).__name__}: give an ONNX file's path or a torch module")
    elif window is None or window < 1:
        raise InputError("a torch module does not say how many ticks it reads: pass window=T")
    else:
        import torch

        dtype = next((weight.dtype for weight in model.parameters()), torch.float32)
        example = torch.zeros((1, window, ticks.rows.shape[1]), dtype=dtype)
        onnx, name = export(model, example), type(model).__name__

    signature = signature_of(onnx)
    ticks = ticks.for_model(signature)
    outputs = tuple(f"{signature.output_name}_{i}" for i in range((1, *signature.signal_shape)[-1]))
    outputs = signature.meaning.outputs or outputs
    break_s = signature.meaning.break_s if ticks.times_ns is None else ticks.break_s
    meaning = replace(signature.meaning, inputs=ticks.names, outputs=outputs, break_s=break_s)
    if meaning != signature.meaning:
        onnx = with_meaning(onnx, meaning)
    network = lower(onnx)
    # Raw prices saturate a model that was trained on features, though seldom entirely.
    least_spread = 0.1 if ticks.is_book and not signature.meaning.inputs else 1e-4
    return Dataset(network, Model(onnx, name, network), ticks, split(ticks, signature.window), least_spread)


def _as_ticks(data: Data) -> Ticks:
    if isinstance(data, Ticks):
        return data
    if isinstance(data, np.ndarray):
        if data.ndim != 2 or data.dtype.kind not in "fiu" or not np.isfinite(data).all():
            raise InputError("an array of ticks must be (rows, features) and hold only finite numbers")
        return Ticks(np.ascontiguousarray(data), (), (Run("", 0, len(data)),))
    return read([os.fspath(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)])
