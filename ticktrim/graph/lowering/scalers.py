"""Rules for scikit-learn's preprocessing and linear models, which ONNX keeps in its `ai.onnx.ml` domain."""

import numpy as np

from ticktrim.graph.layers import Choose
from ticktrim.graph.lowering import dense, elementwise
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Rule


def _per_feature(context: NodeContext, name: str, default: float) -> np.ndarray:
    """An attribute with one number in all, or one for each position along the input's second axis."""
    numbers = np.float32(context.attributes.get(name, [default]))
    return numbers.reshape(-1, *[1] * (context.example(0).ndim - 2))


def scaler(context: NodeContext) -> np.ndarray:
    """(x − offset) × scale, as float32."""
    centred = elementwise.affine(context, context.view(), shift=-_per_feature(context, "offset", 0))
    return elementwise.narrowed(context, elementwise.affine(context, centred, _per_feature(context, "scale", 1)))


def imputer(context: NodeContext) -> np.ndarray:
    view = context.view()
    missing = context.attributes.get("replaced_value_float", 0.0)
    if np.isnan(missing):
        is_missing = elementwise.activate(context, view, "is_nan")
    else:
        is_missing = elementwise.combine(context, "equal", view, elementwise.fill(context, view, missing))
    stand_in = elementwise.fill(context, view, _per_feature(context, "imputed_value_floats", 0))
    return elementwise.between(context, Choose, [is_missing, stand_in, view])


def linear_regressor(context: NodeContext) -> np.ndarray:
    if context.attributes.get("post_transform", "NONE") != "NONE":
        raise Unsupported("it transforms its result")
    targets = context.attributes.get("targets", 1)
    weight = np.float32(context.attributes["coefficients"]).reshape(targets, -1).T
    rows = elementwise.narrowed(context, context.view(0, channel_axis=-1)).reshape(-1, len(weight))
    bias = np.array(context.attributes.get("intercepts", np.zeros(targets)), np.float32)
    return dense.product(context, rows, weight, bias).reshape(context.shape)


RULES: dict[str, Rule] = {"Imputer": imputer, "LinearRegressor": linear_regressor, "Scaler": scaler}
