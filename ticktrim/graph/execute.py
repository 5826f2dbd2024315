"""Runs any part of a network on many windows, in onnxruntime."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ticktrim.graph.builder import PLAIN, Builder, Tensor
from ticktrim.graph.emit import emit_layers
from ticktrim.graph.layers import Conv, Layer, Opaque, Recurrent, Shape
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.runtime import denormals_off, session

_CHUNK_NUMBERS = 2**18  # in a chunk's largest value: enough to fill the products, few enough for the cache


def execute(network: Network, given: Mapping[str, np.ndarray], wanted: Sequence[str]) -> list[np.ndarray]:
    """The `wanted` values from the `given` ones. Each is (windows, steps, width, channels).

    Only the layers between them run, and a window's results do not depend on the other windows.
    """
    layers, names = network.needed(wanted, given), [name for name in dict.fromkeys(wanted) if name not in given]
    if not names:
        return [given[name] for name in wanted]
    read = {name for layer in layers for name in layer.inputs}
    inputs = {
        name: Tensor(f"in:{name}", PLAIN, Shape(*value.shape[1:]), _dtype(network, name))
        for name, value in given.items()
        if name in read
    }
    out = Builder(1 if any(map(_one_at_a_time, layers)) else None)
    values = emit_layers(out, layers, inputs, names)
    outputs = [out.arranged(out.real(values[name]), PLAIN) for name in names]
    model = out.model(
        [out.declare(x.name, x.dtype, [out.batch or "batch", *x.shape]) for x in inputs.values()],
        [(x.name, out.declare(f"out:{name}", x.dtype, None)) for name, x in zip(names, outputs, strict=True)],
    )
    runner, count = session(model.SerializeToString()), len(given[next(iter(inputs))])
    chunk = out.batch or max(1, _CHUNK_NUMBERS // max(math.prod(x.shape) for x in values.values()))
    results = [np.empty((count, *x.shape), x.dtype) for x in outputs]
    for start in range(0, count, chunk):
        rows = slice(start, start + chunk)
        feed = {x.name: np.ascontiguousarray(given[name][rows], x.dtype) for name, x in inputs.items()}
        with denormals_off():
            parts = runner.run(None, feed)
        for result, part in zip(results, parts, strict=True):
            result[rows] = part
    found = {**given, **dict(zip(names, results, strict=True))}
    return [found[name] for name in wanted]


def signals(network: Network, windows: np.ndarray) -> np.ndarray:
    """(windows, T, features) to (windows, *signal shape)."""
    [value] = execute(network, {INPUT: windows[:, :, None]}, [network.output])
    return value.reshape(len(windows), *network.signature.signal_shape)


def _dtype(network: Network, name: str) -> type:
    return np.float64 if name in network.doubles else np.float32


def _one_at_a_time(layer: Layer) -> bool:
    """Dynamic int8 takes its scale from the whole batch, and in service a batch is one window."""
    if isinstance(layer, Conv | Recurrent):
        return layer.int8 is not None and not layer.int8.static
    return isinstance(layer, Opaque) and not layer.batched
