"""Finds LayerNorm and GELU where an exporter spelt them out in arithmetic.

Every exporter and opset spells them differently, so this goes by what a stretch of layers computes.
"""

import math
from collections.abc import Iterator

import numpy as np

from ticktrim.graph.execute import execute
from ticktrim.graph.layers import Activation, Affine, Combine, Conv, Layer, Normalize, Select
from ticktrim.graph.network import Network

_MAX_LAYERS = 24
_FUNCTIONS = ("sqrt", "reciprocal", "relu", "erf", "tanh")  # none has a corner out where no probe would find it


def spelt_out(network: Network, layer: Layer) -> list[Layer] | None:
    if not isinstance(layer, Combine) or layer.name in network.doubles:
        return None
    for source, stretch in _stretches(network, layer):
        functions = [each.function for each in stretch if isinstance(each, Activation)]
        if functions.count("sqrt") == 1 and any(isinstance(each, Conv) for each in stretch):
            root = next(each for each in stretch if isinstance(each, Activation) and each.function == "sqrt")
            floor = network.by_name.get(root.inputs[0])
            epsilon = float(floor.shift.flat[0]) if isinstance(floor, Affine) else 0.0
            core: Layer = Normalize(f"{layer.name}:core", (source,), epsilon)
        elif functions == ["erf"] or (functions == ["tanh"] and len(stretch) > 6):
            core = Activation(f"{layer.name}:core", (source,), "gelu" if functions == ["erf"] else "gelu_tanh")
        else:
            continue
        if (affine := _rest(network, layer, core)) is not None:
            return [core, affine]
    return None


def _stretches(network: Network, last: Layer) -> Iterator[tuple[str, list[Layer]]]:
    """Each value from which alone plain arithmetic leads to `last`, nearest first, with that arithmetic."""
    open_names, stretch = {last.name}, list[Layer]()
    for layer in reversed(network.layers):
        if layer.name not in open_names:
            continue
        if not _arithmetic(layer) or len(stretch) == _MAX_LAYERS:
            return
        stretch.append(layer)
        open_names = (open_names - {layer.name}).union(layer.inputs)
        if len(open_names) == 1 and network.shapes[min(open_names)] == network.shapes[last.name]:
            yield min(open_names), stretch


def _arithmetic(layer: Layer) -> bool:
    match layer:
        case Activation():
            return layer.function in _FUNCTIONS
        case Affine():
            return layer.per_channel
        case Combine():
            return layer.operation not in ("min", "max")
        case Conv():
            return layer.weight.size == layer.weight.shape[2] and layer.int8 is None  # a sum over channels
    return isinstance(layer, Select)


def _rest(network: Network, layer: Layer, core: Layer) -> Affine | None:
    """The scale and shift that turn `core` into `layer`, if any do."""
    rng, shape = np.random.default_rng(0), network.shapes[layer.name]
    rows = (math.ceil(256 / (shape.steps * shape.width)), shape.steps, shape.width)
    probes = (rng.normal(size=(*rows, shape.channels)) + rng.normal(size=(*rows, 1))) * 10 ** rng.uniform(
        -3, 1, (*rows, 1)
    )
    both = execute(network.with_layers([*network.layers, core]), {core.inputs[0]: probes}, [core.name, layer.name])
    x, y = (each.reshape(-1, shape.channels).astype(np.float64) for each in both)
    with np.errstate(all="ignore"):
        scale = ((x - x.mean(0)) * y).sum(0) / np.square(x - x.mean(0)).sum(0)
        shift = (y - x * scale).mean(0)
        if not np.abs(x * scale + shift - y).max() <= 1e-5 * np.abs(y).max():
            return None
    # What differs from 1 and 0 by rounding alone is 1 and 0, so that the Affine folds away.
    tables = (np.where(np.abs(table - usual) < 3e-7, usual, table) for table, usual in ((scale, 1), (shift, 0)))
    return Affine(layer.name, (core.name,), *(table.astype(np.float32)[None, None] for table in tables))
