"""All that ticktrim promises for a model whose operators have rules."""

import io
import warnings

import numpy as np

from tests.graph import zoo
from ticktrim.compression.finetuning.distiller import finetune
from ticktrim.compression.pruning.prune import HISTORY, Pruner
from ticktrim.compression.samples import Sample
from ticktrim.engine.compile import build_step
from ticktrim.fidelity import fidelity
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Opaque
from ticktrim.graph.lower import lower
from ticktrim.graph.network import INPUT
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import with_meaning

T, F = 12, 8


def exported(build, dynamo=False, dtype="float32"):
    """The seeded module that `build` returns, which takes (batch, T, F), by either of torch's exporters."""
    import torch

    torch.manual_seed(0)
    module = build().eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = torch.rand(1, T, F, dtype=getattr(torch, dtype))
        if dynamo:
            model = torch.onnx.export(module, (example,), verbose=False).model_proto.SerializeToString()
        else:
            file = io.BytesIO()
            axes = {"window": {0: "batch"}}
            torch.onnx.export(module, (example,), file, input_names=["window"], dynamic_axes=axes, dynamo=False)
            model = file.getvalue()
    return with_meaning(model, Meaning(), "batch,time,features")


def random_rows(count=3 * T, features=F):
    return np.random.default_rng(5).normal(size=(count, features)).astype(np.float32)


def windows_of(rows, window):
    return np.stack([rows[start : start + window] for start in range(len(rows) - window + 1)])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)


def typed(model, rows=None):
    """The lowered model, once it has given stock onnxruntime's signals: typed, emitted, read back and streamed."""
    network = lower(model)
    assert [layer.reason for layer in network.layers if isinstance(layer, Opaque)] == []
    rows = random_rows(features=network.signature.features) if rows is None else rows
    windows = windows_of(rows, network.signature.window)
    expected = zoo.reference(model, windows)
    assert_close(signals(network, windows), expected)
    assert_close(zoo.reference(emit(network), windows), expected)
    assert_streams(network, rows, expected)
    assert_streams(lower(emit(network)), rows, expected)
    return network


def assert_streams(network, rows, expected):
    """In the kernels, whichever engine a loaded model would choose."""
    assert not any(isinstance(layer, Opaque) for layer in network.layers)
    stream = kernel_stream(network)
    answers = [stream.push(row) for row in rows]
    assert_close(answers[-len(expected) :], expected)


def kernel_stream(network):
    return build_step(network, {}).new_stream()


def assert_compresses(network, rows, widths):
    """It has groups of these widths. Halved and with less history it still runs, the same in every back end."""
    import torch

    from ticktrim.compression.finetuning.torch_backend import TorchLayers

    window = network.signature.window
    windows = windows_of(rows, window)
    pruner = Pruner(network, windows)
    assert sorted(group.width for group in pruner.groups.values()) == sorted(widths)
    halves = {name: group.width // 2 for name, group in pruner.groups.items()}
    pruned = pruner.prune({**halves, HISTORY: window - 3})
    expected = zoo.reference(emit(pruned), windows)
    assert_streams(lower(emit(pruned)), rows, expected)
    in_torch = TorchLayers(pruned.layers)({INPUT: torch.tensor(windows[:, :, None])})
    assert_close(in_torch.detach().numpy().reshape(expected.shape), expected)

    dense = Sample(windows, signals(network, windows))
    untrained = pruner.unfitted(halves)
    tuned = finetune(untrained, dense, dense, steps=12)
    assert fidelity(signals(tuned, windows), dense.signals) > fidelity(signals(untrained, windows), dense.signals)
