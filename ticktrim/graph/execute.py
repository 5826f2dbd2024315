"""Runs any part of a network on many windows, in onnxruntime."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ticktrim.graph.builder import PLAIN, Builder, Tensor
from ticktrim.graph.emit import emit_layers
from ticktrim.graph.layers import Layer, Opaque, Shape, int8_of
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.session import denormals_off, session

_CHUNK_NUMBERS = 2**18  # in a chunk's largest value: enough to fill the products, few enough for the cache


def execute(network: Network, given: Mapping[str, np.ndarray], wanted: Sequence[str]) -> list[np.ndarray]:
    """The `wanted` values from the `given` ones. Each is (windows, steps, width, channels).

    Only the layers between them run, and a window's results do not depend on the other windows. Guarded int8
    layers run as float.
    """
    names = [name for name in dict.fromkeys(wanted) if name not in given]
    if not names:
        return [given[name] for name in wanted]
    layers = network.needed(names, given)
    batch = 1 if any(map(_one_at_a_time, layers)) else None
    runner = session(part(network, given, names, batch))
    inputs = {value.name: value.name.removeprefix("in:") for value in runner.get_inputs()}
    touched = [*inputs.values(), *(layer.name for layer in layers)]
    largest = max(math.prod(network.shapes[name]) for name in touched)
    chunk = batch or max(1, _CHUNK_NUMBERS // largest)
    count = len(next(iter(given.values())))
    results = {name: np.empty((count, *network.shapes[name]), _dtype(network, name)) for name in names}
    with denormals_off():
        for start in range(0, count, chunk):
            rows = slice(start, start + chunk)
            feed = {key: np.ascontiguousarray(given[name][rows], _dtype(network, name)) for key, name in inputs.items()}
            for result, piece in zip(results.values(), runner.run(None, feed), strict=True):
                result[rows] = piece
    return [given[name] if name in given else results[name] for name in wanted]


def part(network: Network, given: Collection[str], wanted: Sequence[str], batch: int | None) -> bytes:
    """A model from `in:NAME`, for each given value that it reads, to `out:NAME` for each wanted one.

    Each is (batch, steps, width, channels), and a `batch` of None is dynamic.
    """
    layers = network.needed(wanted, given)
    read = {*wanted, *(name for layer in layers for name in layer.inputs)}
    inputs = {
        name: Tensor(f"in:{name}", PLAIN, network.shapes[name], _dtype(network, name)) for name in given if name in read
    }
    return _model(layers, inputs, wanted, batch)


def run_layer(layer: Layer, value: np.ndarray) -> np.ndarray:
    """One layer that belongs to no network, on a float32 (windows, steps, width, channels) input."""
    [source] = layer.inputs
    x = Tensor(f"in:{source}", PLAIN, Shape(*value.shape[1:]))
    runner = session(_model([layer], {source: x}, [layer.name], batch=None))
    with denormals_off():
        [result] = runner.run(None, {x.name: np.ascontiguousarray(value, np.float32)})
    return result


def signals(network: Network, windows: np.ndarray) -> np.ndarray:
    """(windows, T, features) to (windows, *signal shape)."""
    [value] = execute(network, {INPUT: windows[:, :, None]}, [network.output])
    return value.reshape(len(windows), *network.signature.signal_shape)


def _model(layers: Sequence[Layer], inputs: dict[str, Tensor], wanted: Sequence[str], batch: int | None) -> bytes:
    out = Builder(batch)
    values = emit_layers(out, layers, inputs, wanted)
    outputs = {name: out.arranged(out.as_floats(values[name]), PLAIN) for name in wanted}
    return out.model(
        [out.declare(x.name, x.dtype, [batch or "batch", *x.shape]) for x in inputs.values()],
        [(x.name, out.declare(f"out:{name}", x.dtype, [batch or "batch", *x.shape])) for name, x in outputs.items()],
    ).SerializeToString()


def _dtype(network: Network, name: str) -> type[np.floating]:
    return np.float64 if name in network.doubles else np.float32


def _one_at_a_time(layer: Layer) -> bool:
    """Dynamic int8 takes its scale from the whole batch, and in service a batch is one window."""
    if int8 := int8_of(layer):
        return not int8.static and int8.limit is None
    return isinstance(layer, Opaque) and not layer.batched
