"""The models and ticks that every contender gets."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.peers.load import BUILD
from benchmarks.publish import real_data
from benchmarks.shapes import lstm_shape, random_rows
from ticktrim.fidelity import fidelity
from ticktrim.graph.source import signature_of
from ticktrim.market.read import read
from ticktrim.market.windows import split

MODELS = ("deeplob", "lstm", "LSTM A", "LSTM B", "transformer")
MIN_FIDELITY = 0.97
# The models that are also compressed, and the speed-ups to ask for, until one keeps MIN_FIDELITY.
SPEEDUPS = {
    ("deeplob", "stream"): (3, 2, 1.5, 1.2),
    ("deeplob", "window"): (6, 4, 3, 2),
    ("lstm", "stream"): (4, 3, 2),
    ("lstm", "window"): (4, 3, 2),
}
CYCLE = 512  # ticks are sent in a cycle, so that whole windows can be encoded in advance
CACHE = BUILD / "bench"


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    windows: np.ndarray  # (CYCLE, T, features); each is the one before it, moved on by one tick

    @cached_property
    def signals(self) -> np.ndarray:
        return stock_signals(self.model, self.windows)

    def bundle(self, calls: str) -> tuple[Path, float]:
        """The compressed model and its fidelity on the test rows. Kept in build/bench: delete that to redo it."""
        bundle, note = CACHE / f"{self.name}-{calls}", CACHE / f"{self.name}-{calls}.json"
        if not note.exists():
            test = split(read([str(_features())]), self.windows.shape[1]).test
            windows = test.take(np.linspace(0, len(test) - 1, 4000).astype(int))
            dense = stock_signals(self.model, windows)
            for speedup in SPEEDUPS[self.name, calls]:
                command = [sys.executable, "-m", "ticktrim", "compress", self.model, "--data", _features()]
                command += ["--calls", calls, "--speedup", str(speedup), "--min-fidelity", str(MIN_FIDELITY)]
                if (
                    subprocess.run(
                        [*command, "--out", bundle, "--replace", "--no-ladder", "--finetune-steps", "0"]
                    ).returncode
                    == 0
                ):
                    kept = fidelity(stock_signals(bundle / "model.onnx", windows), dense)
                    if kept >= MIN_FIDELITY:
                        note.write_text(json.dumps({"fidelity": kept}))
                        break
            else:
                raise SystemExit(f"{self.name} cannot be compressed at a fidelity of {MIN_FIDELITY}")
        return bundle, json.loads(note.read_text())["fidelity"]


def case(name: str) -> Case:
    CACHE.mkdir(parents=True, exist_ok=True)
    if name.startswith("LSTM"):
        model, rows = CACHE / f"lstm_{name[-1]}.onnx", random_rows(name[-1], CYCLE)
        model.write_bytes(lstm_shape(name[-1]))
    else:
        model, rows = real_data().resolve() / "models" / f"{name}.onnx", read([str(_features())]).rows[-CYCLE:]
    back = np.arange(1 - signature_of(model.read_bytes()).window, 1)
    return Case(name, model, rows.astype(np.float32)[np.arange(CYCLE)[:, None] + back])


def stock_signals(model: Path, windows: np.ndarray) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: np.asarray(w[None], np.float32)})[0] for w in windows])


def require_same(signals: np.ndarray, expected: np.ndarray, who: str, int8: bool = False) -> None:
    """No time is reported for a wrong answer."""
    if signals.shape != expected.shape:
        raise SystemExit(f"{who} gave signals of shape {signals.shape}, not {expected.shape}")
    same = fidelity(signals, expected) >= 0.999 if int8 else np.allclose(signals, expected, 1e-5, 1e-5)
    if not same:
        raise SystemExit(f"{who} differs from onnxruntime by up to {np.abs(signals - expected).max():.2g}")


def _features() -> Path:
    return real_data().resolve() / "models" / "xet_features.parquet"
