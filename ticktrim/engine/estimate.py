"""What onnxruntime would spend on a window, and so whether it or the kernels should answer.

The choice decides a signal's last bits, so it rests on the layers' sizes alone: no timing, and nothing about this
machine. The rates are those of a server core with AVX2. On a faster one both sides gain alike.
"""

import math
from collections.abc import Collection, Mapping
from typing import assert_never

from ticktrim.engine.program import AnswerWork
from ticktrim.graph import layers as L
from ticktrim.graph.describe import parameters
from ticktrim.graph.network import Network

_CALL_NS = 5000  # to enter onnxruntime from Python, and to check and copy its signal
_NODE_NS = 700
_NUMBER_NS = 0.3  # for a node to read or write one number
_RECURRENT_STEP_NS = 500
_PRODUCTS_PER_NS = 35
_LONE_ROW_PRODUCTS_PER_NS = 12  # a product of one row waits for its weights to arrive


def window_products(layer: L.Layer, network: Network) -> int:
    """The multiplications in the layer's matrix products, for a whole window."""
    steps, width, channels = network.shapes[layer.name]
    match layer:
        case L.Conv():
            return steps * width * layer.weight.size
        case L.Recurrent():
            return steps * (layer.weight.size + layer.recurrence.size)
        case L.TimeMap():
            return width * channels * layer.weight.size
        case L.Attention():
            keys = network.shapes[layer.inputs[1]].steps
            return 2 * steps * keys * channels  # queries by keys, and scores by values
        case L.Pool() | L.Affine() | L.Activation() | L.Softmax() | L.Normalize() | L.Combine():
            return 0
        case L.Cast() | L.Concat() | L.Select() | L.Rearrange() | L.Crop():
            return 0
        case L.Choose() | L.Fill() | L.Lookup() | L.SoftmaxPool() | L.Stack() | L.Trees():
            return 0
        case L.Opaque():
            return 0  # its own are not known
        case _:
            assert_never(layer)


def window_ns(layer: L.Layer, network: Network) -> float:
    """Roughly, onnxruntime's time for the layer on one window."""
    shapes = [network.shapes[name] for name in (layer.name, *layer.inputs)]
    if isinstance(layer, L.Opaque):  # as if each node wrote the largest of its values, and every step met every weight
        node_ns = _NODE_NS + _NUMBER_NS * max(map(math.prod, shapes))
        products = parameters(layer) * max(shape.steps for shape in shapes)
        return len(layer.model.graph.node) * node_ns + products / _PRODUCTS_PER_NS
    steps, width, _ = shapes[0]
    products = window_products(layer, network)
    total_ns = _pass_ns(layer, network)
    lone_products = products if steps * width == 1 else 0
    if isinstance(layer, L.Recurrent):
        lone_products = steps * layer.recurrence.size
        total_ns += steps * _RECURRENT_STEP_NS
    return total_ns + (products - lone_products) / _PRODUCTS_PER_NS + lone_products / _LONE_ROW_PRODUCTS_PER_NS


def kernels_are_sooner(network: Network, work: Mapping[str, AnswerWork], windowed: Collection[str]) -> bool:
    """Whether kernels with this `work` for their layers beat onnxruntime on the model as it was given.

    The `windowed` layers run in onnxruntime either way. After the kernels, though, the values on both sides of each
    opaque layer have to be laid out anew.
    """
    saved_ns = sum(window_ns(network.by_name[name], network) for name in work)
    if not windowed:
        saved_ns += _CALL_NS
    opaque = [layer for name in windowed if isinstance(layer := network.by_name[name], L.Opaque)]
    added_ns = sum(each.ns for each in work.values()) + sum(_pass_ns(layer, network) for layer in opaque)
    return added_ns < saved_ns


def _pass_ns(layer: L.Layer, network: Network) -> float:
    """For one node to read the layer's inputs and write its value."""
    return _NODE_NS + _NUMBER_NS * sum(math.prod(network.shapes[name]) for name in (layer.name, *layer.inputs))
