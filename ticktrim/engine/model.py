"""A loaded model: window calls, and streams of ticks."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ticktrim.bundle.manifest import version_of
from ticktrim.bundle.store import MODEL, read_bundle
from ticktrim.engine.checks import as_numbers
from ticktrim.engine.stream import Stream
from ticktrim.engine.window import WindowRunner
from ticktrim.graph.network import Network
from ticktrim.graph.source import read_model, signature_of


@dataclass(frozen=True)
class Streaming:
    """Which layers run per tick, and why the others run on the whole window."""

    streamed: tuple[str, ...]
    windowed: dict[str, str]  # layer: reason
    fallback: str | None  # why nothing streams, if so

    def __str__(self) -> str:
        if self.fallback:
            return f"stream calls run the whole window in onnxruntime: {self.fallback}"
        if not self.windowed:
            return f"all {len(self.streamed)} layers stream"
        name, reason = next(iter(self.windowed.items()))
        return f"{len(self.streamed)} layers stream, {len(self.windowed)} do not ({name}: {reason})"


class Model:
    """Build and `warm()` it on any thread; after that, use it and its streams from one thread at a time."""

    def __init__(self, model: bytes, name: str, network: Network | None = None) -> None:
        """`network` is the model already lowered, for callers that have it."""
        self.name = name
        self.version = version_of(model)
        self.signature = network.signature if network else signature_of(model)
        self._dtype = np.dtype(self.signature.dtype)
        self._shape = (self.signature.window, self.signature.features)
        self._runner = WindowRunner(model, self.signature)

    def predict(self, window: Any) -> np.ndarray:
        """The signal for one window, (T, features)."""
        self._runner.window[...] = as_numbers(window, self._dtype, self._shape, "the window")
        return self._runner.run()

    def stream(self) -> Stream:
        return Stream(self.signature, self._runner)

    def warm(self) -> None:
        """Builds and runs everything that the first tick would otherwise wait for."""
        for _ in range(3):
            self._runner.run_unchecked()

    def touch(self) -> None:
        """Keeps the answer's weights and code in cache. Changes no stream."""
        self._runner.run_unchecked()

    @property
    def state_bytes(self) -> int:
        """The memory that each stream holds."""
        return 2 * self._shape[0] * self._shape[1] * self._dtype.itemsize

    @property
    def streaming(self) -> Streaming:
        return Streaming((), {}, "no step has been planned")


def load(path: str | os.PathLike[str]) -> Model:
    """An ONNX file, or a bundle's model."""
    path = Path(path)
    if path.is_dir():
        bundle = read_bundle(path)
        return Model(bundle.files[MODEL], bundle.name)
    return Model(read_model(path), path.stem)
