"""Rules that read back the int8 forms that `emit` writes. Other int8 stays opaque, exactly as it is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ticktrim.graph.int8 import Grid, round_recurrence, round_weight
from ticktrim.graph.layers import Int8
from ticktrim.graph.lowering import dense, elementwise, recurrent, sliding
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Partial, Result, Rule

_OTHER_TOOL = "it was quantized by another tool"


@dataclass(frozen=True)
class QuantizedView(Partial):
    """The numbers of `view` as uint8."""

    grid: Grid
    on_grid: bool  # whether they are rounded already, being a static layer's results


def quantize(context: NodeContext) -> Result:
    return QuantizedView(context.view(), _grid(context, 1), on_grid=False)


def dequantize(context: NodeContext) -> Result:
    source = context.partial()
    if not isinstance(source, QuantizedView) or not source.on_grid or source.grid != _grid(context, 1):
        raise Unsupported(_OTHER_TOOL)
    return source.view


def static_conv(context: NodeContext) -> Result:
    """QLinearConv"""
    return _static(context, sliding.convolve, bias_at=8, output_grid_at=6, outputs_first=True)


def static_product(context: NodeContext) -> Result:
    """QGemm"""
    defaults = {"transA": 0, "transB": 0, "alpha": 1}
    if any(context.attributes.get(name, default) != default for name, default in defaults.items()):
        raise Unsupported(_OTHER_TOOL)
    return _static(context, dense.product, bias_at=6, output_grid_at=7, outputs_first=False)


def _static(
    context: NodeContext, add_layer: Callable, bias_at: int, output_grid_at: int, outputs_first: bool
) -> Result:
    """Both operators' inputs begin: x, its scale and zero, the weights, their scale and zero."""
    source = context.partial()
    if not isinstance(source, QuantizedView) or source.grid != _grid(context, 1):
        raise Unsupported(_OTHER_TOOL)
    rounded = context.constant(3)
    scale = context.constant(4)
    grid = _grid(context, output_grid_at)
    weight = _weight(rounded.T if outputs_first else rounded, scale, zero=context.constant(5))
    bias_int32 = context.constant(bias_at, np.zeros(weight.shape[-1]))
    bias = (bias_int32 * np.float64(source.grid.scale) * scale).astype(np.float32)
    int8 = Int8(source.grid.range, grid.range)
    view = add_layer(context, source.view, weight.T if outputs_first else weight, bias, int8)
    if grid.zero == 0:  # `emit` leaves out a ReLU that the grid performs. With it, the layer is right in float too
        view = elementwise.activate(context, view, "relu")
    return QuantizedView(view, grid, on_grid=True)


def dynamic_product(context: NodeContext) -> Result:
    """DynamicQuantizeMatMul"""
    view = context.view(0, channel_axis=-1)
    weight = _weight(context.constant(1), scale=context.constant(2), zero=context.constant(3, 0))
    rows = view.reshape(-1, len(weight))
    return dense.product(context, rows, weight, bias=context.constant(4), int8=Int8()).reshape(context.shape)


def dynamic_cell(context: NodeContext) -> list[Result | None]:
    """DynamicQuantizeLSTM, in one direction."""
    if len(context.constant(1)) > 1:
        raise Unsupported(_OTHER_TOOL)
    weight = _weight(context.constant(1)[0], scale=context.constant(8).ravel(), zero=context.constant(9))
    recurrence = _weight(
        context.constant(2)[0], scale=context.constant(10).ravel(), zero=context.constant(11), rounding=round_recurrence
    )
    return recurrent.recur(context, weight[None], recurrence[None], Int8())


def _grid(context: NodeContext, position: int) -> Grid:
    """From the scale at `position` and the zero point after it."""
    scale = context.constant(position)
    zero = context.constant(position + 1, np.uint8(0))
    if scale is None or scale.size > 1 or zero.dtype != np.uint8:
        raise Unsupported(_OTHER_TOOL)
    return Grid(np.float32(scale.item()), zero.item())


def _weight(rounded: np.ndarray, scale: np.ndarray, zero: np.ndarray, rounding: Callable = round_weight) -> np.ndarray:
    """Float weights, outputs last, that `rounding` turns into these very integers."""
    weight = (rounded * scale).astype(np.float32)
    if np.any(zero) or not np.array_equal(rounding(weight)[0], rounded):
        raise Unsupported(_OTHER_TOOL)
    return weight


RULES: dict[str, Rule] = {
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLSTM": dynamic_cell,
    "DynamicQuantizeMatMul": dynamic_product,
    "QGemm": static_product,
    "QLinearConv": static_conv,
    "QuantizeLinear": quantize,
}
