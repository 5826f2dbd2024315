"""Small real bundles, written in milliseconds, for tests that serve one."""

import io
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ticktrim.bundle.manifest import FORMAT_VERSION, Latency, Manifest, Rung, version_of
from ticktrim.bundle.store import CALIBRATION, CURVES, DENSE, MODEL, REPORT, write_bundle
from ticktrim.fidelity import fidelity, signal_variance
from ticktrim.graph.session import session
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import signature_of, with_meaning

WINDOW, FEATURES = 8, 4


def mlp(width, seed=0, features=FEATURES, inputs=None, classes=(0, 1, 2)):
    """The first `width` units of one wide network, whose later units matter less and less.

    Another `seed` gives a retrained model: its signals differ, and do not run against the first one's.
    """
    random = np.random.default_rng(0)
    size = WINDOW * features
    first = random.normal(size=(4096, size))[:width].T / size**0.5
    second = (random.normal(size=(4096, 3)) / np.arange(1, 4097)[:, None] ** 1.5)[:width]
    if seed:
        second = second * np.random.default_rng(seed).uniform(0.7, 1.3, (4096, 3))[:width]
    second = second[:, list(classes)]
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["window"], ["flat"]),
            helper.make_node("MatMul", ["flat", "first"], ["hidden"]),
            helper.make_node("Relu", ["hidden"], ["active"]),
            helper.make_node("MatMul", ["active", "second"], ["signal"]),
        ],
        "mlp",
        [helper.make_tensor_value_info("window", TensorProto.FLOAT, ["batch", WINDOW, features])],
        [helper.make_tensor_value_info("signal", TensorProto.FLOAT, ["batch", 3])],
        [
            numpy_helper.from_array(first.astype(np.float32), "first"),
            numpy_helper.from_array(second.astype(np.float32), "second"),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    names = tuple(inputs or (f"f{column}" for column in range(features)))
    return with_meaning(model.SerializeToString(), Meaning(inputs=names, outputs=("down", "flat", "up")))


def signals(model, windows):
    """By onnxruntime alone."""
    return session(model).run(None, {"window": np.asarray(windows, np.float32)})[0]


def random_windows(count, seed=0, features=FEATURES):
    return np.random.default_rng(seed).normal(size=(count, WINDOW, features)).astype(np.float32)


def contents(
    *,
    seed=0,
    widths=(64, 32, 16, 8),
    chosen=1,
    features=FEATURES,
    inputs=None,
    classes=(0, 1, 2),
    calls="stream",
    **fields,
):
    """A manifest and its files. The stated latencies are made up: 1 µs per unit. `fields` are the manifest's."""
    windows = random_windows(256, features=features)
    dense = mlp(2 * widths[0], seed, features, inputs, classes)
    reference = signals(dense, windows)
    calibration = io.BytesIO()
    np.save(calibration, windows)
    files = {CALIBRATION: calibration.getvalue(), CURVES: b"[]", REPORT: b"<!doctype html>"}

    def rung(file, width):
        files[file] = mlp(width, seed, features, inputs, classes)
        score = fidelity(signals(files[file], windows), reference)
        latency = Latency(0.8 * width, float(width), 0.8 * width)
        return Rung(file, version_of(files[file]), score, score, latency, WINDOW, {"hidden": width}, {})

    ladder = tuple(
        rung(MODEL if index == chosen else f"rung-{index}.onnx", width) for index, width in enumerate(widths)
    )
    manifest = Manifest(
        **{
            "format_version": FORMAT_VERSION,
            "checksums": {},
            "signature": signature_of(dense),
            "input_low": (-5.0,) * features,
            "input_high": (5.0,) * features,
            "signal_variance": signal_variance(reference),
            "calls": calls,
            "rate_hz": 1000.0,
            "budget_us": 1e6,
            "min_fidelity": 0.95,
            "cpu": "none",
            "transport": "poll",
            "latency_from": "arrival",
            "dense": rung(DENSE, 2 * widths[0]),
            "ladder": ladder,
            "chosen": chosen,
            **fields,
        }
    )
    return manifest, files


def write(path, **options):
    """Writes a bundle at `path`, over any that is there, and returns its manifest."""
    return write_bundle(path, *contents(**options), overwrite=True)


def write_ladder(path, models):
    """A bundle of these models of one signature, slowest first. The first is chosen, and the figures are made up."""
    signature = signature_of(models[0])
    widths = [2 ** (len(models) - index) for index in range(len(models))]
    manifest, files = contents(widths=widths, chosen=0, features=signature.features)
    calibration = io.BytesIO()
    windows = np.random.default_rng(0).normal(size=(256, signature.window, signature.features))
    np.save(calibration, windows.astype(signature.dtype))
    files[CALIBRATION] = calibration.getvalue()

    def holding(rung, model):
        files[rung.file] = model
        return replace(rung, version=version_of(model), fidelity=1.0, test_fidelity=1.0, history=signature.window)

    ladder = tuple(map(holding, manifest.ladder, models))
    manifest = replace(manifest, signature=signature, dense=holding(manifest.dense, models[0]), ladder=ladder)
    return write_bundle(path, manifest, files, overwrite=True)
