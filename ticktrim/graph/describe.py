"""A model in plain values, for `inspect`."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ticktrim.graph.layers import Conv, Layer, Opaque, Recurrent
from ticktrim.graph.network import Network


def describe(network: Network) -> dict[str, Any]:
    """The signature's fields, `parameters`, `layers`, and `left_alone`: the walls and why. Ready for JSON."""
    layers = [
        {
            "name": layer.name,
            "kind": layer.cell if isinstance(layer, Recurrent) else type(layer).__name__.lower(),
            "inputs": list(layer.inputs),
            **network.shapes[layer.name]._asdict(),
            "parameters": parameters(layer),
            "precision": _precision(layer, network),
        }
        for layer in network.layers
    ]
    return {
        **asdict(network.signature),
        "parameters": sum(map(parameters, network.layers)),
        "layers": layers,
        "left_alone": [
            {"layer": layer.name, "reason": layer.reason} for layer in network.layers if isinstance(layer, Opaque)
        ],
    }


def parameters(layer: Layer) -> int:
    """Weights, biases and gains, without masks and indices."""
    if isinstance(layer, Opaque):
        weights = (each for each in layer.model.graph.initializer if each.data_type not in (each.INT64, each.BOOL))
        return sum(int(np.prod(each.dims)) for each in weights)
    tables = ("weight", "recurrence", "bias", "recurrence_bias", "scale", "shift")
    return sum(value.size for name, value in vars(layer).items() if name in tables and isinstance(value, np.ndarray))


def _precision(layer: Layer, network: Network) -> str:
    if isinstance(layer, Conv | Recurrent) and layer.int8 is not None:
        return "static int8" if layer.int8.static else "dynamic int8"
    return "float64" if layer.name in network.doubles else "float32"
