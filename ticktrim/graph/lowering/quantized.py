"""Rules that read back the int8 forms that `emit` writes. Other int8 stays behind walls, exactly as it is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ticktrim.graph.int8 import Grid, round_recurrence, round_weight
from ticktrim.graph.layers import Int8
from ticktrim.graph.lowering import dense, elementwise, recurrent, sliding
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import Partial, Result, Rule, Site

_FOREIGN = "it was quantized by another tool"


@dataclass(frozen=True)
class Bytes(Partial):
    """The numbers of `view` as uint8."""

    grid: Grid
    on_grid: bool  # whether they are rounded already, being a static layer's results


def quantize(site: Site) -> Result:
    return Bytes(site.view(), _grid(site, 1), on_grid=False)


def dequantize(site: Site) -> Result:
    source = site.partial()
    if not isinstance(source, Bytes) or not source.on_grid or source.grid != _grid(site, 1):
        raise Unsupported(_FOREIGN)
    return source.view


def static(site: Site) -> Result:
    """QLinearConv and QGemm."""
    source, is_conv = site.partial(), site.operator == "QLinearConv"
    settings = any(
        site.attributes.get(name, usual) != usual for name, usual in (("transA", 0), ("transB", 0), ("alpha", 1))
    )
    if not isinstance(source, Bytes) or source.grid != _grid(site, 1) or settings:
        raise Unsupported(_FOREIGN)
    rounded, scale, grid = site.constant(3), site.constant(4), _grid(site, 6 if is_conv else 7)
    weight = _weight(rounded.T if is_conv else rounded, scale, site.constant(5))
    sums = site.constant(8 if is_conv else 6, np.zeros(weight.shape[-1]))
    bias, int8 = (sums * np.float64(source.grid.scale) * scale).astype(np.float32), Int8(source.grid.range, grid.range)
    if is_conv:
        view = sliding.convolve(site, source.view, weight.T, bias, int8)
    else:
        view = dense.product(site, source.view, weight, bias, int8)
    # `emit` leaves out a ReLU that the grid performs. Putting it back keeps the layer right in float too.
    return Bytes(elementwise.activate(site, view, "relu") if grid.zero == 0 else view, grid, on_grid=True)


def dynamic_product(site: Site) -> Result:
    view, weight = site.view(0, channel_axis=-1), _weight(site.constant(1), site.constant(2), site.constant(3, 0))
    return dense.product(site, view.reshape(-1, len(weight)), weight, site.constant(4), Int8()).reshape(site.shape)


def dynamic_cell(site: Site) -> list[Result | None]:
    if len(site.constant(1)) > 1:
        raise Unsupported(_FOREIGN)
    weight = _weight(site.constant(1)[0], site.constant(8).ravel(), site.constant(9))
    recurrence = _weight(site.constant(2)[0], site.constant(10).ravel(), site.constant(11), round_recurrence)
    return recurrent.recur(site, weight[None], recurrence[None], Int8())


def _grid(site: Site, position: int) -> Grid:
    scale, zero = site.constant(position), site.constant(position + 1, np.uint8(0))
    if scale is None or scale.size > 1 or zero.dtype != np.uint8:
        raise Unsupported(_FOREIGN)
    return Grid(np.float32(scale.item()), zero.item())


def _weight(rounded: np.ndarray, scale: np.ndarray, zero: np.ndarray, rounding: Callable = round_weight) -> np.ndarray:
    """Float weights, outputs last, that `rounding` turns into these very integers."""
    weight = (rounded * scale).astype(np.float32)
    if np.any(zero) or not np.array_equal(rounding(weight)[0], rounded):
        raise Unsupported(_FOREIGN)
    return weight


RULES: dict[str, Rule] = {
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLSTM": dynamic_cell,
    "DynamicQuantizeMatMul": dynamic_product,
    "QGemm": static,
    "QLinearConv": static,
    "QuantizeLinear": quantize,
}
