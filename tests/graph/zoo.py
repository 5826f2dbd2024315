"""Small models with random weights, for any test: exported ones by name, and randomly composed networks."""

import io
import warnings
from functools import cache

import numpy as np

from tests.graph.composer import random_network
from ticktrim.graph.lower import lower
from ticktrim.graph.session import ort
from ticktrim.graph.source import signature_of

__all__ = ["NAMES", "PARTLY_OPAQUE", "TYPED", "model", "network", "random_network", "reference", "windows"]

# Named here, so that collecting tests does not import torch. `architectures.py` has the modules.
TYPED = (
    "mlp", "lstm", "gru", "bidirectional", "both_ends", "tcn", "chomp", "causal_pad", "deeplob", "gated", "depthwise",
    "grouped", "pooled", "layernorm", "per_tick", "scalar", "per_level", "two_towers", "transformer", "post_norm",
    "masked_attention", "fused_attention", "book", "group_norm", "mixer", "steps_last", "choice", "replicate",
    "bilinear", "inverted", "patches", "revin",
    "attention_pool", "class_token",
)  # fmt: skip
PARTLY_OPAQUE = ("unknown",)
NAMES = TYPED + PARTLY_OPAQUE


@cache
def model(name, *, dynamo=False, batch=None, opset=20):
    """ONNX bytes. A `batch` of None is dynamic. The dynamo exporter takes about a second, the other milliseconds."""
    import torch

    from tests.graph.architectures import build

    module, example = build(name)
    example = example[[0] * (batch or 2)]
    options = {"input_names": ["window"], "output_names": ["signal"], "opset_version": opset}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = None if batch else ({0: torch.export.Dim("batch")},)
            program = torch.onnx.export(module, (example,), dynamic_shapes=shapes, verbose=False, **options)
            return program.model_proto.SerializeToString()
        file, axes = io.BytesIO(), None if batch else {"window": {0: "batch"}, "signal": {0: "batch"}}
        torch.onnx.export(module, (example,), file, dynamic_axes=axes, dynamo=False, **options)
        return file.getvalue()


def named_or_random(which):
    """A network of `NAMES`, or for a number the random network of that seed."""
    return network(which) if isinstance(which, str) else random_network(which)


@cache
def network(name):
    return lower(model(name))


def windows(signature, count, seed=0):
    """(count, T, features)"""
    shape = (count, signature.window, signature.features)
    return np.random.default_rng(seed).normal(size=shape).astype(signature.dtype)


def reference(model, windows):
    """What stock onnxruntime gives, one window at a time."""
    signature, options = signature_of(model), ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)
    rows = signature.batch if isinstance(signature.batch, int) else 1
    batches = (signature.arrange(window[None].repeat(rows, 0)).astype(signature.dtype, order="C") for window in windows)
    return np.array([session.run(None, {signature.input_name: batch})[0][0] for batch in batches])
