"""Rules for operators that work number by number, or over one step's channels."""

import math
from functools import reduce
from typing import Any

import numpy as np

from ticktrim.graph.emit import OPERATORS
from ticktrim.graph.layers import Activation, Affine, Cast, Combine, Fill, Function, Layer, Normalize, Softmax
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Rule

SOFTMAX_ONE_AXIS_OPSET = 13  # before it, Softmax took every axis from `axis` on

# ONNX's defaults for attributes.
_EPSILON = 1e-5
_LEAKY_RELU_ALPHA = 0.01
_HARD_SIGMOID_ALPHA = 0.2
_HARD_SIGMOID_BETA = 0.5
_HARD_SWISH_ALPHA = 1 / 6
_SELU_ALPHA = 1.6732632423543772
_SELU_GAMMA = 1.0507009873554805

_EXPONENTS = (0.5, 1, 2, 3, 4)  # those that a root or a few products give, and their negatives


def _per_number(context: NodeContext, view: np.ndarray, kind: type[Layer], *fields: Any) -> np.ndarray:
    """Adds a layer that treats every number alike, and returns the view of its result."""
    order = context.elements.order(view)
    name = context.elements.add(kind, (context.elements.value(view.ravel()[order]),), *fields)
    return context.elements.view(name, order, view.shape)


def activate(
    context: NodeContext, view: np.ndarray, function: Function, alpha: float = 0, beta: float = 0
) -> np.ndarray:
    return _per_number(context, view, Activation, function, float(alpha), float(beta))


def affine(context: NodeContext, view: np.ndarray, scale: Any = 1, shift: Any = 0) -> np.ndarray:
    """The view of view × scale + shift."""
    view, *tables = np.broadcast_arrays(view, scale, shift)
    if np.all(np.equal(scale, 1)) and not np.any(shift):
        return view
    return _with_tables(context, view, Affine, tables)


def fill(context: NodeContext, like: np.ndarray, constant: Any) -> np.ndarray:
    """The view of a constant that is laid out, and has its precision, like this view."""
    like, table = np.broadcast_arrays(like, constant)
    return _with_tables(context, like, Fill, [table])


def _with_tables(context: NodeContext, view: np.ndarray, kind: type[Layer], tables: list[np.ndarray]) -> np.ndarray:
    """Adds a layer with constants for each number. The tables have the view's shape."""
    order = context.elements.order(view)
    source = context.elements.value(view.ravel()[order])
    stacked = np.stack([table.ravel()[order] for table in tables])
    for axis in (1, 2):  # tables that are the same at every step, or across the width, keep one copy
        if (stacked == stacked.take([0], axis)).all():
            stacked = stacked.take([0], axis)
    stacked = stacked.astype(np.float64 if source in context.elements.doubles else np.float32)
    return context.elements.view(context.elements.add(kind, (source,), *stacked), order, view.shape)


def combine(context: NodeContext, operation: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return between(context, Combine, [left, right], operation)


def between(context: NodeContext, kind: type[Layer], operands: list[np.ndarray], *fields: Any) -> np.ndarray:
    """Adds a layer that reads one number of each operand for each that it writes."""
    views = np.broadcast_arrays(*operands)
    order = context.elements.order(*views)
    grids = [view.ravel()[order] for view in views]
    repeats = [bool((grid == grid[0]).all()) for grid in grids]
    if not all(repeats):  # an operand that is the same at every step is passed as a single step
        grids = [grid[:1] if repeated else grid for grid, repeated in zip(grids, repeats, strict=True)]
    inputs = tuple(map(context.value, grids))
    return context.elements.view(context.elements.add(kind, inputs, *fields), order, views[0].shape)


def over_channels(context: NodeContext, view: np.ndarray, size: int, kind: type[Layer], *fields: Any) -> np.ndarray:
    """A layer whose channels are the view's last `size` numbers."""
    rows = view.reshape(-1, size)
    order = context.elements.row_order(rows)
    name = context.elements.add(kind, (context.value(rows[order]),), *fields)
    return context.elements.view(name, order[..., None] * size + np.arange(size), view.shape)


def arithmetic(context: NodeContext) -> np.ndarray:
    operation = "add" if context.operator in ("Sum", "Mean") else context.operator.lower()
    positions = range(len(context.node.input))
    views = (context.view(position) for position in positions if context.varies(position))
    result = reduce(lambda a, b: combine(context, operation, a, b), views)
    for position in positions:
        if not context.varies(position):
            result = _with_constant(context, operation, result, context.constant(position), first=position == 0)
    result = np.broadcast_to(result, context.shape)
    return affine(context, result, scale=1 / len(positions)) if context.operator == "Mean" else result


def _with_constant(
    context: NodeContext, operation: str, view: np.ndarray, constant: np.ndarray, first: bool
) -> np.ndarray:
    """`first` says that the constant is the left operand."""
    # An Affine divides by multiplying, and merges with the one before. Either could move a number across a threshold.
    if context.node.output[0] in context.lowering.before_thresholds:
        after_affine = isinstance(context.elements.maker(view), Affine)
        if operation == "div" or (operation == "mul" and after_affine):
            operands = [view, fill(context, view, constant)]
            return between(context, Combine, operands[::-1] if first else operands, operation)
    match operation:
        case "add":
            return affine(context, view, shift=constant)
        case "mul":
            return affine(context, view, scale=constant)
        case "sub":
            return affine(context, view, -1, constant) if first else affine(context, view, shift=-constant)
        case "div" if first:
            return affine(context, activate(context, view, "reciprocal"), scale=constant)
        case "div":
            with np.errstate(divide="ignore"):
                return affine(context, view, scale=1 / constant)
    # What is left is min and max.
    if (constant != constant.flat[0]).any():
        return combine(context, operation, view, fill(context, view, constant))
    if operation == "max":
        return _clip(context, view, low=constant.flat[0], high=None)
    return _clip(context, view, low=None, high=constant.flat[0])


def _clip(context: NodeContext, view: np.ndarray, low: Any, high: Any) -> np.ndarray:
    limit = np.finfo(context.example(0).dtype).max
    low = -limit if low is None else np.ravel(low)[0]
    high = limit if high is None else np.ravel(high)[0]
    if low == 0 and high >= limit:
        return activate(context, view, "relu")
    return activate(context, view, "clip", max(low, -limit), min(high, limit))


def power(context: NodeContext) -> np.ndarray:
    view = np.broadcast_to(context.view(), context.shape)
    exponents = np.unique(context.constant(1))
    if len(exponents) > 1 or abs(exponents[0]) not in _EXPONENTS:
        raise Unsupported(f"its exponent is {exponents[0]:g}")
    size = abs(exponents[0])
    factors = [activate(context, view, "sqrt")] if size == 0.5 else [view] * int(size)
    result = reduce(lambda a, b: combine(context, "mul", a, b), factors)
    return activate(context, result, "reciprocal") if exponents[0] < 0 else result


def parametric_relu(context: NodeContext) -> np.ndarray:
    view = context.view()
    slope = context.constant(1)
    if (slope == slope.flat[0]).all():
        return activate(context, view, "leaky_relu", slope.flat[0])
    positive = activate(context, view, "relu")
    negative = _clip(context, view, low=None, high=0)
    return combine(context, "add", positive, affine(context, negative, slope))


def hard_sigmoid(context: NodeContext) -> np.ndarray:
    slope = context.attributes.get(
        "alpha", _HARD_SWISH_ALPHA if context.operator == "HardSwish" else _HARD_SIGMOID_ALPHA
    )
    line = affine(context, context.view(), slope, context.attributes.get("beta", _HARD_SIGMOID_BETA))
    return activate(context, line, "clip", 0, 1)


def selu(context: NodeContext) -> np.ndarray:
    inner = activate(context, context.view(), "elu", context.attributes.get("alpha", _SELU_ALPHA))
    return affine(context, inner, scale=context.attributes.get("gamma", _SELU_GAMMA))


def gelu(context: NodeContext) -> np.ndarray:
    approximate = context.attributes.get("approximate") == "tanh"
    return activate(context, context.view(), "gelu_tanh" if approximate else "gelu")


def cast(context: NodeContext) -> np.ndarray:
    before = context.example(0).dtype
    after = context.dtype
    if before != after and (before, after) != (np.float64, np.float32):
        raise Unsupported(f"it turns {before} into {after}")
    return context.view() if before == after else narrowed(context, context.view())


def narrowed(context: NodeContext, view: np.ndarray) -> np.ndarray:
    """The view as float32."""
    return _per_number(context, view, Cast) if context.elements.is_double(view) else view


def batch_normalization(context: NodeContext) -> np.ndarray:
    if context.attributes.get("training_mode") or any(context.node.output[1:]):
        raise Unsupported("it is in training mode")
    view = context.view(0, channel_axis=1)
    epsilon = context.attributes.get("epsilon", _EPSILON)
    per_channel = (-1, *[1] * (view.ndim - 2))  # the shape that broadcasts along axis 1
    gain = context.constant(1).reshape(per_channel)
    bias = context.constant(2).reshape(per_channel)
    if context.varies(3) and context.varies(4):  # how Keras 2 writes LayerNorm
        deviation = activate(context, affine(context, context.view(4).reshape(per_channel), shift=epsilon), "sqrt")
        centred = combine(context, "sub", view, context.view(3).reshape(per_channel))
        return affine(context, combine(context, "div", centred, deviation), gain, bias)
    scale = gain / np.sqrt(context.constant(4).reshape(per_channel) + np.float64(epsilon))
    return affine(context, view, scale, bias - context.constant(3).reshape(per_channel) * scale)


def layer_normalization(context: NodeContext) -> np.ndarray:
    view = context.view(0, channel_axis=-1)
    size = math.prod(view.shape[context.attributes.get("axis", -1) :])
    normalized = over_channels(context, view, size, Normalize, context.attributes.get("epsilon", _EPSILON))
    return affine(context, normalized, context.constant(1), context.constant(2, 0))


def instance_normalization(context: NodeContext) -> np.ndarray:
    """Each channel over all its steps. Exporters also write GroupNorm so, between two Reshapes."""
    view = context.view(0, channel_axis=1)
    epsilon = context.attributes.get("epsilon", _EPSILON)
    normalized = over_channels(context, view, math.prod(view.shape[2:]), Normalize, epsilon)
    gain, bias = (context.constant(position).reshape(-1, *[1] * (view.ndim - 2)) for position in (1, 2))
    return affine(context, normalized, gain, bias)


def softmax(context: NodeContext) -> np.ndarray:
    log = context.operator == "LogSoftmax"
    if context.opset < SOFTMAX_ONE_AXIS_OPSET:
        size = math.prod(context.shape[context.attributes.get("axis", 1) :])
        return over_channels(context, context.view(), size, Softmax, log)
    axis = context.attributes.get("axis", -1)
    view = np.moveaxis(context.view(), axis, -1)
    return np.moveaxis(over_channels(context, view, view.shape[-1], Softmax, log), -1, axis)


def _plain(function: Any, alpha: float = 0) -> Rule:
    """The rule for an operator that is one `Activation`."""
    return lambda context: activate(context, context.view(), function, context.attributes.get("alpha", alpha))


def _gated(gate: Rule) -> Rule:
    """The rule for x × gate(x)."""
    return lambda context: combine(context, "mul", context.view(), np.asarray(gate(context)))


RULES: dict[str, Rule] = {
    **{operator: _plain(function) for function, operator in OPERATORS.items()},
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean"), arithmetic),
    **dict.fromkeys(("Softmax", "LogSoftmax"), softmax),
    "BatchNormalization": batch_normalization,
    "Clip": lambda context: _clip(context, context.view(), context.setting("min", 1), context.setting("max", 2)),
    "Elu": _plain("elu", 1),
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": _gated(hard_sigmoid),
    "InstanceNormalization": instance_normalization,
    "LayerNormalization": layer_normalization,
    "LeakyRelu": _plain("leaky_relu", _LEAKY_RELU_ALPHA),
    "Mish": _gated(lambda context: activate(context, activate(context, context.view(), "softplus"), "tanh")),
    "Neg": lambda context: affine(context, context.view(), scale=-1),
    "Pow": power,
    "PRelu": parametric_relu,
    "Selu": selu,
}
