"""Models with an unusual interface go through pruning, fine-tuning and int8, and keep their signal."""

import numpy as np
import pytest

from tests.graph import texts
from ticktrim.compression.dataset import load_dataset
from ticktrim.compression.finetuning.distiller import Distiller
from ticktrim.compression.pruning.prune import Pruner
from ticktrim.compression.quantization import calibrate, quantize
from ticktrim.engine.model import Model

HIDDEN = " m = MatMul(p, w) t = Tanh(m) o = MatMul(t, v) "


def ordinary(rows):
    return rows


def with_ids(rows):
    return np.column_stack([rows, np.arange(len(rows)) % 3]).astype(np.float32)


def with_gaps(rows):
    return np.where(np.random.default_rng(1).random(rows.shape) < 0.1, np.float32("nan"), rows)


@pytest.mark.parametrize(
    ("body", "source", "prepare"),
    [
        ("p = Identity(x)" + HIDDEN + "y = ReduceSum <keepdims = 0> (o, one)", "float[N, 4] x", ordinary),
        (
            "p = ReduceMean <keepdims = 0> (x, one)" + HIDDEN + "y = ReduceSum <keepdims = 0> (o, one)",
            "float[N, 3, 4] x",
            ordinary,
        ),
        ("e = Gather(table, id) p = Add(x, e)" + HIDDEN + "y = Tanh(o)", "float[N, 4] x, int64[N] id", with_ids),
        ("n = IsNaN(x) p = Where(n, zero, x)" + HIDDEN + "y = Tanh(o)", "float[N, 4] x", with_gaps),
    ],
    ids=["one tick", "no channel axis", "ids", "missing values"],
)
def test_a_model_is_compressed_whatever_its_interface(tmp_path, body, source, prepare):
    weights = {"w": (4, 32), "v": (32, 2), "table": (3, 4), "one": [1], "zero": np.float32(0)}
    (tmp_path / "m.onnx").write_bytes(texts.model(body, source, **weights))
    rows = prepare(np.random.default_rng(0).normal(0, 0.5, (2000, 4)).astype(np.float32))
    dataset = load_dataset(tmp_path / "m.onnx", rows)
    windows = dataset.windows(dataset.splits.train, 500)
    validation = dataset.validation(100)

    pruned = Pruner(dataset.network, windows).prune({"dense1": 16})
    tuned = Distiller(dataset, validation, 4)(pruned)
    model = Model(quantize(tuned, {"dense1": "static"}, calibrate(tuned, windows)), "compressed")
    assert validation.fidelity_of(model) > 0.9
    assert model.streaming.fallback is None
    assert np.isfinite(dataset.input_ranges()).all()
