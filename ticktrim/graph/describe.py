"""A model in plain values, for `inspect`."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ticktrim.graph.layers import Layer, Opaque, Recurrent, int8_of
from ticktrim.graph.network import Network


def describe(network: Network) -> dict[str, Any]:
    """The signature's fields, `parameters`, `layers`, and `left_alone`: the opaque layers and why. Ready for JSON."""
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
    arrays = (value for name, value in vars(layer).items() if isinstance(value, np.ndarray) and name != "mask")
    return sum(array.size for array in arrays if array.dtype.kind == "f")


def _precision(layer: Layer, network: Network) -> str:
    if int8 := int8_of(layer):
        return "static int8" if int8.static else "dynamic int8"
    return "float64" if layer.name in network.doubles else "float32"
