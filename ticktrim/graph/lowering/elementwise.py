"""Rules for operators that work number by number, or over one step's channels."""

import math
from functools import reduce
from typing import Any

import numpy as np

from ticktrim.graph.emit import OPERATORS
from ticktrim.graph.layers import Activation, Affine, Cast, Combine, Function, Layer, Normalize, Softmax
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import Rule, Site


def each(site: Site, view: np.ndarray, kind: type[Layer], *fields: Any) -> np.ndarray:
    order = site.ledger.order(view)
    name = site.ledger.add(kind, (site.ledger.value(view.ravel()[order]),), *fields)
    return site.ledger.view(name, order, view.shape)


def activate(site: Site, view: np.ndarray, function: Function, alpha: float = 0, beta: float = 0) -> np.ndarray:
    return each(site, view, Activation, function, float(alpha), float(beta))


def affine(site: Site, view: np.ndarray, scale: Any = 1, shift: Any = 0) -> np.ndarray:
    view, *tables = np.broadcast_arrays(view, scale, shift)
    if np.all(np.equal(scale, 1)) and not np.any(shift):
        return view
    order = site.ledger.order(view)
    source = site.ledger.value(view.ravel()[order])
    both = np.stack([table.ravel()[order] for table in tables])
    for axis in (1, 2):
        both = both.take([0], axis) if (both == both.take([0], axis)).all() else both
    both = both.astype(np.float64 if source in site.ledger.doubles else np.float32)
    return site.ledger.view(site.ledger.add(Affine, (source,), *both), order, view.shape)


def combine(site: Site, operation: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    views = np.broadcast_arrays(left, right)
    order = site.ledger.order(*views)
    grids = [view.ravel()[order] for view in views]
    single = [bool((grid == grid[0]).all()) for grid in grids]
    inputs = tuple(
        site.value(grid[:1] if alone and not all(single) else grid) for grid, alone in zip(grids, single, strict=True)
    )
    return site.ledger.view(site.ledger.add(Combine, inputs, operation), order, views[0].shape)


def over_channels(site: Site, view: np.ndarray, size: int, kind: type[Layer], *fields: Any) -> np.ndarray:
    """A layer whose channels are the view's last `size` numbers."""
    rows = view.reshape(-1, size)
    order = site.ledger.row_order(rows)
    name = site.ledger.add(kind, (site.ledger.value(rows[order]),), *fields)
    return site.ledger.view(name, order[..., None] * size + np.arange(size), view.shape)


def arithmetic(site: Site) -> np.ndarray:
    operation = "add" if site.operator in ("Sum", "Mean") else site.operator.lower()
    positions = range(len(site.node.input))
    result = reduce(lambda a, b: combine(site, operation, a, b), map(site.view, filter(site.varies, positions)))
    for position in positions:
        if not site.varies(position):
            result = _with_constant(site, operation, result, site.constant(position), first=position == 0)
    result = np.broadcast_to(result, site.shape)
    return affine(site, result, scale=1 / len(positions)) if site.operator == "Mean" else result


def _with_constant(site: Site, operation: str, view: np.ndarray, constant: np.ndarray, first: bool) -> np.ndarray:
    match operation:
        case "add":
            return affine(site, view, shift=constant)
        case "mul":
            return affine(site, view, scale=constant)
        case "sub":
            return affine(site, view, -1, constant) if first else affine(site, view, shift=-constant)
        case "div" if first:
            return affine(site, activate(site, view, "reciprocal"), scale=constant)
        case "div":
            with np.errstate(divide="ignore"):
                return affine(site, view, scale=1 / constant)
    if (constant != constant.flat[0]).any():
        return combine(site, operation, view, affine(site, view, 0, constant))
    return _clip(site, view, *((constant.flat[0], None) if operation == "max" else (None, constant.flat[0])))


def _clip(site: Site, view: np.ndarray, low: Any, high: Any) -> np.ndarray:
    limit = np.finfo(site.example(0).dtype).max
    low, high = -limit if low is None else np.ravel(low)[0], limit if high is None else np.ravel(high)[0]
    if low == 0 and high >= limit:
        return activate(site, view, "relu")
    return activate(site, view, "clip", max(low, -limit), min(high, limit))


def power(site: Site) -> np.ndarray:
    view, exponents = np.broadcast_to(site.view(), site.shape), np.unique(site.constant(1))
    if len(exponents) > 1 or abs(exponents[0]) not in (0.5, 1, 2, 3, 4):
        raise Unsupported(f"its exponent is {exponents[0]:g}")
    size = abs(exponents[0])
    factors = [activate(site, view, "sqrt")] if size == 0.5 else [view] * int(size)
    result = reduce(lambda a, b: combine(site, "mul", a, b), factors)
    return activate(site, result, "reciprocal") if exponents[0] < 0 else result


def parametric_relu(site: Site) -> np.ndarray:
    view, slope = site.view(), site.constant(1)
    if (slope == slope.flat[0]).all():
        return activate(site, view, "leaky_relu", slope.flat[0])
    return combine(site, "add", activate(site, view, "relu"), affine(site, _clip(site, view, None, 0), slope))


def hard_sigmoid(site: Site) -> np.ndarray:
    slope = 1 / 6 if site.operator == "HardSwish" else site.attributes.get("alpha", 0.2)
    return activate(site, affine(site, site.view(), slope, site.attributes.get("beta", 0.5)), "clip", 0, 1)


def selu(site: Site) -> np.ndarray:
    inner = activate(site, site.view(), "elu", site.attributes.get("alpha", 1.6732632423543772))
    return affine(site, inner, scale=site.attributes.get("gamma", 1.0507009873554805))


def cast(site: Site) -> np.ndarray:
    before, after = site.example(0).dtype, site.lowering.trace.values[site.node.output[0]].dtype
    if before != after and (before, after) != (np.float64, np.float32):
        raise Unsupported(f"it turns {before} into {after}")
    return site.view() if before == after else each(site, site.view(), Cast)


def batch_normalization(site: Site) -> np.ndarray:
    if site.attributes.get("training_mode") or any(site.node.output[1:]):
        raise Unsupported("it is in training mode")
    view = site.view(0, channel_axis=1)
    epsilon, tall = site.attributes.get("epsilon", 1e-5), (-1, *[1] * (view.ndim - 2))
    gain, bias = site.constant(1).reshape(tall), site.constant(2).reshape(tall)
    if site.varies(3) and site.varies(4):  # how Keras 2 writes LayerNorm
        deviation = activate(site, affine(site, site.view(4).reshape(tall), shift=epsilon), "sqrt")
        centred = combine(site, "sub", view, site.view(3).reshape(tall))
        return affine(site, combine(site, "div", centred, deviation), gain, bias)
    scale = gain / np.sqrt(site.constant(4).reshape(tall) + np.float64(epsilon))
    return affine(site, view, scale, bias - site.constant(3).reshape(tall) * scale)


def layer_normalization(site: Site) -> np.ndarray:
    view, epsilon = site.view(0, channel_axis=-1), site.attributes.get("epsilon", 1e-5)
    size = math.prod(view.shape[site.attributes.get("axis", -1) :])
    return affine(site, over_channels(site, view, size, Normalize, epsilon), site.constant(1), site.constant(2, 0))


def softmax(site: Site) -> np.ndarray:
    log = site.operator == "LogSoftmax"
    if site.opset < 13:  # then it took every axis from `axis` on
        return over_channels(site, site.view(), math.prod(site.shape[site.attributes.get("axis", 1) :]), Softmax, log)
    axis = site.attributes.get("axis", -1)
    view = np.moveaxis(site.view(), axis, -1)
    return np.moveaxis(over_channels(site, view, view.shape[-1], Softmax, log), -1, axis)


def _plain(function: Any, alpha: float = 0) -> Rule:
    return lambda site: activate(site, site.view(), function, site.attributes.get("alpha", alpha))


def _gated(gate: Rule) -> Rule:
    return lambda site: combine(site, "mul", site.view(), np.asarray(gate(site)))


RULES: dict[str, Rule] = {
    **{operator: _plain(function) for function, operator in OPERATORS.items()},
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean"), arithmetic),
    **dict.fromkeys(("Cast", "CastLike"), cast),
    **dict.fromkeys(("Softmax", "LogSoftmax"), softmax),
    "BatchNormalization": batch_normalization,
    "Clip": lambda site: _clip(site, site.view(), site.setting("min", 1), site.setting("max", 2)),
    "Elu": _plain("elu", 1),
    "Gelu": lambda site: activate(
        site, site.view(), "gelu_tanh" if site.attributes.get("approximate") == "tanh" else "gelu"
    ),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": _gated(hard_sigmoid),
    "LayerNormalization": layer_normalization,
    "LeakyRelu": _plain("leaky_relu", 0.01),
    "Mish": _gated(lambda site: activate(site, activate(site, site.view(), "softplus"), "tanh")),
    "Neg": lambda site: affine(site, site.view(), scale=-1),
    "Pow": power,
    "PRelu": parametric_relu,
    "Selu": selu,
}
