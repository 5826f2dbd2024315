"""A loaded model: window calls, and streams of ticks."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ticktrim.arrays import as_numbers
from ticktrim.bundle.manifest import Calls, Manifest, version_of
from ticktrim.bundle.store import MODEL, read_bundle
from ticktrim.engine.batches import BatchRunner
from ticktrim.engine.checks import SignalError
from ticktrim.engine.fallback import NoStepError, NotWorthStreamingError, UncheckedStepError
from ticktrim.engine.holdups import Holdup, find_holdups
from ticktrim.engine.scoring import Report, push_runs, score_runs
from ticktrim.engine.stream import Stream, WindowStream
from ticktrim.engine.window import WindowRunner
from ticktrim.errors import InputError
from ticktrim.graph.emit import emit
from ticktrim.graph.guard import has_unguarded_dynamic_int8, without_dynamic_int8
from ticktrim.graph.network import Network
from ticktrim.graph.options import ModelOptions
from ticktrim.graph.source import read_model, signature_of

log = logging.getLogger(__name__)

_WARMING_CALLS = 3
_LEAST_MADE_UP_TICKS = 64


@dataclass(frozen=True)
class Streaming:
    """Which layers run per tick, and why the others run on the whole window."""

    streamed: tuple[str, ...]
    windowed: dict[str, str]  # layer: reason
    fallback: str | None  # why nothing streams, if so
    answer_share: float  # of the window's multiplications, those that an answer waits for
    state_bytes: int  # per stream
    holdups: tuple[Holdup, ...]
    int8: bool = False  # whether the step rounds to int8 anywhere

    def __str__(self) -> str:
        if self.fallback:
            return f"stream calls run the whole window in onnxruntime: {self.fallback}"
        share = f"an answer waits for {self.answer_share:.1%} of the window's multiplications"
        if not self.windowed:
            return f"all {len(self.streamed)} layers stream; {share}"
        name, reason = next(iter(self.windowed.items()))
        return f"{len(self.streamed)} layers stream, {len(self.windowed)} do not ({name}: {reason}); {share}"


class _Streams(NamedTuple):
    """How a model makes its streams, and what they do."""

    new: Callable[[], Stream]
    report: Streaming
    step_fault: str | None = None


class Model:
    """A model that gives signals for whole windows, and makes a stream for each symbol.

    Any thread may call it. Each of its streams belongs to one thread at a time.
    """

    def __init__(
        self,
        source: bytes | Network,
        name: str,
        network: Network | None = None,
        *,
        check: bool = True,
        calibration: np.ndarray | None = None,
    ) -> None:
        """`source` is an ONNX file's bytes, or a network, whose ONNX is then emitted only if something needs it.

        With bytes, `network` may give the same model already lowered. The compiled step is compared with
        onnxruntime, on the network's or these `calibration` windows if there are any. Without `check` it is not,
        so streams are good for timing only.
        """
        self.name = name
        self.manifest: Manifest | None = None  # of the bundle that `load` took it from
        self._source = source
        self._check = check
        self._calibration = calibration
        if isinstance(source, Network):
            self._network: Network | None = source
            self.signature = source.signature
        else:
            self._network = network
            self.signature = network.signature if network else signature_of(source)
            self.onnx = source
            self.version = version_of(source)

    @cached_property
    def onnx(self) -> bytes:
        return emit(self._source) if isinstance(self._source, Network) else self._source

    @cached_property
    def version(self) -> str:
        return version_of(self.onnx)

    def predict(self, window: Any) -> np.ndarray:
        """The signal for one window, (T, features), or the signals for a batch of them, (n, T, features)."""
        try:
            is_batch = np.ndim(window) == 3
        except ValueError:  # ragged, as the runner will say
            is_batch = False
        return self._batches.predict(window) if is_batch else self._runner.predict(window)

    def score(self, rows: Any, *, threads: int | None = None) -> np.ndarray:
        """What a new stream would answer to each of one symbol's (n, features) ticks, with NaN for no signal.

        It uses all cores unless told how many `threads`, which never changes the result.
        """
        signature = self.signature
        shape = (None, signature.features)
        numbers = as_numbers(rows, np.dtype(signature.dtype), shape, "the table of ticks", signature.missing)
        return self.score_runs(numbers, [0], threads, report=lambda _: None)

    def score_runs(self, rows: np.ndarray, starts: Sequence[int], threads: int | None, report: Report) -> np.ndarray:
        """`score` for checked rows in the model's precision, with a new stream from each of `starts`."""
        if self.signature.carried:
            runs = {self.stream(): [range(*bounds)] for bounds in pairwise([*starts, len(rows)])}
            return push_runs(runs, self.signature, rows, threads, report)[0]
        return score_runs(self.stream(), lambda: self._batches, self.signature, rows, starts, threads, report)

    def lowered(self) -> Network:
        """The network that its streams run."""
        from ticktrim.graph.lower import lower

        return self._source if isinstance(self._source, Network) else lower(self._served_onnx)

    def predict_aside(self, window: np.ndarray) -> np.ndarray:
        """`predict` for a server's helper threads: it never keeps another call waiting, and checks nothing."""
        return self._runner.predict_aside(window)

    def predict_bytes(self, window: bytes, doubles: bool) -> bytes:
        """`predict` for a server: from float32, or from float64 if `doubles`, to float32, all little-endian."""
        return self._runner.predict_bytes(window, doubles)

    def stream(self) -> Stream:
        """A new, empty stream for one symbol."""
        return self._streams.new()

    @property
    def streaming(self) -> Streaming:
        return self._streams.report

    @property
    def step_fault(self) -> str | None:
        """Why the per-tick step failed its check, if it did."""
        return self._streams.step_fault

    def distrust_step(self, reason: str) -> None:
        """Streams that are made from now on run the whole window in onnxruntime."""
        self._streams = self._window_streams(self.streaming.windowed, (), UncheckedStepError(reason))

    @property
    def state_bytes(self) -> int:
        """The memory that each stream holds."""
        return self.streaming.state_bytes

    def warm(self) -> None:
        """Builds and runs all that a first call of either kind would otherwise wait for."""
        for _ in range(_WARMING_CALLS):
            self.touch("window")
            self.touch("stream")

    def touch(self, calls: Calls = "stream") -> None:
        """Answers a made-up call, to keep an answer's weights and code in cache. Changes no stream."""
        rows = self._made_up_ticks
        doubles = self.signature.dtype == "float64"
        with suppress(SignalError):
            if calls == "window":
                self.predict_bytes(rows[: self.signature.window].tobytes(), doubles)
            else:
                stream = self._touched_stream
                stream.push_bytes(rows[stream.seen % len(rows)].tobytes(), doubles)

    @cached_property
    def _runner(self) -> WindowRunner:
        return WindowRunner(self._served_onnx, self.signature)

    @cached_property
    def _batches(self) -> BatchRunner:
        return BatchRunner(self._served_onnx, self.signature)

    @cached_property
    def _served_onnx(self) -> bytes:
        """The model itself, unless its int8 would give a stream and a window call two answers."""
        if not has_unguarded_dynamic_int8(self.onnx):
            return self.onnx
        from ticktrim.graph.lower import lower

        log.warning(
            "%s has dynamic int8 from ticktrim 0.1.0, which one extreme tick coarsens. Those layers run as float, "
            "more slowly: compress it again",
            self.name,
        )
        return emit(without_dynamic_int8(lower(self.onnx)))

    @cached_property
    def _made_up_ticks(self) -> np.ndarray:
        """They vary, since an answer skips the weights that meet a zero."""
        shape = (max(self.signature.window, _LEAST_MADE_UP_TICKS), self.signature.features)
        return np.random.default_rng(0).standard_normal(shape).astype(self.signature.dtype)

    @cached_property
    def _touched_stream(self) -> Stream:
        stream = self.stream()
        stream.prime(self._made_up_ticks)
        stream.answer_only()
        return stream

    @cached_property
    def _streams(self) -> _Streams:
        # Imported here, so that window calls never wait for the planner's code.
        from ticktrim.engine.compile import build_step, windowed_layers
        from ticktrim.engine.step_check import check_step
        from ticktrim.graph.lower import lower

        network = self._network or lower(self._served_onnx, self._calibration)
        self._network = None  # frees its copy of the weights, once the program has its own
        self._calibration = None
        windowed = windowed_layers(network)
        if network.step_fault and not self._check:  # time what would be served
            return self._window_streams(
                windowed, find_holdups(network, {}, windowed), UncheckedStepError(network.step_fault)
            )
        try:
            step = build_step(network, windowed)
            if self._check:
                check_step(step.new_stream(), network, self._runner)
        except NotWorthStreamingError as reason:
            return self._window_streams(windowed, find_holdups(network, {}, windowed), reason)
        except NoStepError as reason:
            log.warning("%s runs the whole window for each tick: %s", self.name, reason)
            return self._window_streams(windowed, find_holdups(network, {}, windowed), reason)
        streamed = tuple(layer.name for layer in network.needed([network.output]) if layer.name not in windowed)
        report = Streaming(
            streamed,
            windowed,
            fallback=None,
            answer_share=step.answer_share,
            state_bytes=step.state_bytes,
            holdups=step.holdups,
            int8=network.has_int8,
        )
        return _Streams(step.new_stream, report)

    def _window_streams(self, windowed: dict[str, str], holdups: tuple[Holdup, ...], reason: NoStepError) -> _Streams:
        signature = self.signature
        if signature.carried:  # the signals of windows are close to those of a running state, but not the same
            raise InputError(f"{self.name} carries state, which needs the per-tick step, and has none: {reason}")
        window_bytes = signature.window * signature.features * np.dtype(signature.dtype).itemsize
        step_fault = str(reason) if isinstance(reason, UncheckedStepError) else None
        report = Streaming((), windowed, str(reason), answer_share=1.0, state_bytes=window_bytes, holdups=holdups)
        return _Streams(partial(WindowStream, signature, self._runner), report, step_fault)


def load(
    path: str | os.PathLike[str],
    *,
    layout: str | None = None,
    window: int | None = None,
    carried: Mapping[str, str] | None = None,
    missing: bool | None = None,
) -> Model:
    """An ONNX file, or a bundle's model. The options say what a file does not: see `ModelOptions`."""
    path = Path(path)
    options = ModelOptions(layout, window, carried, missing)
    if path.is_dir():
        bundle = read_bundle(path)
        options.check_stored(bundle.manifest.signature)
        model = Model(bundle.files[MODEL], bundle.name, calibration=bundle.calibration)
        model.manifest = bundle.manifest
        return model
    return Model(read_model(path, options), path.stem)
