"""Rules for weighing a window's steps: a softmax over time, and the weighted sum that usually follows it."""

from dataclasses import replace

import numpy as np

from ticktrim.graph.layers import Activation, Affine, Combine, Layer, Pool, Select, SoftmaxPool, Span
from ticktrim.graph.lowering import attention, elementwise, sliding
from ticktrim.graph.lowering.node_context import NodeContext, Result, Rule
from ticktrim.graph.network import Network


def softmax(context: NodeContext) -> Result:
    """Over time it is exp(x − max x) / Σ exp(x − max x), in those layers."""
    if context.partial():
        return attention.softmax(context)
    one_axis = context.opset >= elementwise.SOFTMAX_ONE_AXIS_OPSET
    view = context.view()
    axis = context.attributes.get("axis", -1 if one_axis else 1) % view.ndim
    spans_more_axes = not one_axis and np.prod(view.shape[axis:]) > view.shape[axis]
    if spans_more_axes or not context.elements.runs_over_time(view, axis):
        return elementwise.softmax(context)
    shifted = elementwise.combine(context, "sub", view, _reduced(context, view, axis, "max"))
    powers = elementwise.activate(context, shifted, "exp")
    total = _reduced(context, powers, axis, "sum")
    if context.operator == "LogSoftmax":
        return elementwise.combine(context, "sub", shifted, elementwise.activate(context, total, "log"))
    return elementwise.combine(context, "div", powers, total)


def matmul(context: NodeContext) -> Result:
    """One weight for each step, (1, steps) @ (steps, channels) or its transpose, is a weighted sum over time."""
    views = context.lowering.views
    left, right = (views.get(name) for name in context.node.input)
    if left is None or right is None or min(left.ndim, right.ndim) < 2 or 1 not in (left.shape[-2], right.shape[-1]):
        return attention.matmul(context)
    if not (context.elements.runs_over_time(left, -1) and context.elements.runs_over_time(right, -2)):
        return attention.matmul(context)
    terms = elementwise.combine(context, "mul", left[..., None], right[..., None, :, :])
    return _reduced(context, terms, -2, "sum").reshape(context.shape)


def _reduced(context: NodeContext, view: np.ndarray, axis: int, reduction: str) -> np.ndarray:
    """The axis stays, with a size of 1."""
    lines = np.moveaxis(view, axis, -1)
    result = sliding.reduce_rows(context, lines.reshape(-1, lines.shape[-1]), reduction)
    return np.moveaxis(result.reshape(*lines.shape[:-1], 1), -1, axis)


def fuse_softmax_pool(network: Network, layer: Layer) -> list[Layer] | None:
    """A rewrite: the mean over time of values × softmax(scores) is a `SoftmaxPool`, which a stream can do ahead."""
    product = network.by_name.get(_pooled(network, layer, "mean") or "")
    if not (isinstance(product, Combine) and product.operation == "mul") or layer.name in network.doubles:
        return None
    shape = network.shapes[product.name]
    if shape.width > 1 or any(network.shapes[name] != shape for name in product.inputs):
        return None
    for values, weights in (product.inputs, product.inputs[::-1]):
        spread = network.by_name.get(weights)
        scores = _scores_of(network, spread.inputs[0] if isinstance(spread, Select) else weights)
        if scores is None:
            continue
        layers: list[Layer] = []
        if isinstance(spread, Select):  # several channels share one weight, and so they share its score
            layers.append(replace(spread, name=f"{layer.name}:scores", inputs=(scores,)))
            scores = layers[0].name
        pool = SoftmaxPool(f"{layer.name}:fused", (values, scores), shape.steps)
        share = np.full((1, 1, shape.channels), 1 / shape.steps, np.float32)
        return [*layers, pool, Affine(layer.name, (pool.name,), share, 0 * share)]
    return None


def _pooled(network: Network, layer: Layer | None, kind: str) -> str | None:
    """The value of which the layer takes the maximum or the mean over all steps, if that is what it does."""
    if not isinstance(layer, Pool) or layer.kind != kind or layer.across != Span():
        return None
    return layer.inputs[0] if layer.time == Span(network.shapes[layer.inputs[0]].steps) else None


def _scores_of(network: Network, weights: str) -> str | None:
    """The value whose softmax over time is `weights`, if there is one."""
    find = network.by_name.get
    quotient = find(weights)
    if not (isinstance(quotient, Combine) and quotient.operation == "div"):
        return None
    powers, total = map(find, quotient.inputs)
    if not (isinstance(powers, Activation) and powers.function == "exp" and isinstance(total, Affine)):
        return None
    is_sum = (total.scale == network.shapes[weights].steps).all() and not total.shift.any()
    if not is_sum or _pooled(network, find(total.inputs[0]), "mean") != powers.name:
        return None
    return _before_shift(network, powers.inputs[0]) or powers.inputs[0]


def _before_shift(network: Network, name: str) -> str | None:
    """x, if the value is x − max x."""
    shifted = network.by_name.get(name)
    if not (isinstance(shifted, Combine) and shifted.operation == "sub"):
        return None
    scores, peak = shifted.inputs
    return scores if _pooled(network, network.by_name.get(peak), "max") == scores else None


RULES: dict[str, Rule] = {"LogSoftmax": softmax, "MatMul": matmul, "Softmax": softmax}
