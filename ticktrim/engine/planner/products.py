"""The rules for layers with weights: convolutions, and the products of recurrent layers, in float or int8."""

from dataclasses import replace

import numpy as np

from ticktrim.engine.kernels.tables import (
    ACCUMULATIONS,
    GRID,
    LANES,
    QUANTIZATIONS,
    QUANTIZED,
    Kernel,
    whole_vectors,
)
from ticktrim.engine.planner.series import Column, Op, SeriesSet, constant, padded
from ticktrim.engine.planner.weights import in_groups, in_panels
from ticktrim.graph import int8
from ticktrim.graph.layers import Conv, Shape, Span

_NARROW_OUTPUTS = 4  # up to here, a product with a vector or more of inputs is quicker with those in the lanes
SPARSE_CHANNELS = 64  # below this, finding the zeros costs more than their products


def sources_of(span: Span, size: int) -> np.ndarray:
    """`span.positions` with all padding made negative, as `Op.sources` has it."""
    positions = span.positions(size)
    return np.where(positions < size, positions, -1)


def slide(known: SeriesSet, op: Op, first: Column, x: list[Column], time: Span) -> list[Column]:
    """The op at each place where `time` puts its taps on `x`. Taps that fall on padding are left out."""
    columns = []
    for steps in sources_of(time, len(x)).tolist():
        taps = tuple([tap for tap, step in enumerate(steps) if step >= 0])
        columns.append(known.column(op, [first, *[x[steps[tap]] for tap in taps]], taps))
    return columns


def in_one(first: Conv, second: Conv) -> Conv | None:
    """Two per-tick dense layers in a row as one, if that takes fewer multiplications."""
    for layer in (first, second):
        if layer.depthwise or layer.int8 or (layer.time, layer.across) != (Span(), Span()):
            return None
    if first.weight.shape[2] * len(second.bias) >= first.weight.size + second.weight.size:
        return None
    if not first.weight.all():  # zeros mark a map made by hand, such as exact differences of large prices
        return None
    matrix = second.weight[0, 0].astype(np.float64)
    weight = (first.weight @ matrix).astype(second.weight.dtype)
    bias = (first.bias @ matrix + second.bias).astype(second.bias.dtype)
    return replace(second, inputs=first.inputs, weight=weight, bias=bias)


def conv(known: SeriesSet, op: Op, layer: Conv, x: list[Column], shape: Shape, is_sparse: bool) -> list[Column]:
    """y[t] = bias + Σ over taps of x[t − k] @ weight[k]. It completes `op`, which has only its output's shape."""
    dtype = np.float64 if op.is_float64 else np.float32
    weight = layer.weight.reshape(-1, *layer.weight.shape[2:])  # (time taps × width taps, inputs, outputs)
    bias = layer.bias
    scales = None
    input_grid = None
    if layer.int8:
        weight, scales = int8.round_weight(weight)
        if layer.int8.input_range and layer.int8.output_range:
            input_grid = int8.grid(layer.int8.input_range)
            bias = int8.round_bias(bias, input_grid.scale, scales) * (scales * input_grid.scale)
            op.epilogue.append(_rounding(int8.grid(layer.int8.output_range)))

    if layer.depthwise or op.is_float64:
        # With one product per weight int8 gains nothing, so this computes with the same rounded numbers in float.
        if input_grid:
            rounder = replace(op, positions=shape.width, epilogue=[_rounding(input_grid)])
            x = [known.column(rounder, [column]) for column in x]
        op.variant = ACCUMULATIONS.index("weighted" if layer.depthwise else "matrix")
        op.inner = weight.shape[1]
        op.weights = padded((weight if scales is None else weight * scales).astype(dtype))
    elif scales is None and op.channels <= _NARROW_OUTPUTS and weight.shape[1] >= LANES:
        op.kernel = Kernel.NARROW_PRODUCT
        op.inner = weight.shape[1]
        op.weights = padded(weight.swapaxes(1, 2).astype(np.float32))
    else:
        _make_product(op, weight, scales)
        if layer.int8:
            quantizer = _quantizer(op.layer, shape.width, shape.channels, input_grid)
            x = [known.column(quantizer, [column]) for column in x]
        elif is_sparse:
            op.kernel = Kernel.SPARSE_PRODUCT

    op.sources = sources_of(layer.across, shape.width)
    op.padding = constant(np.zeros((1, x[0].series.pitch), np.uint8)).series
    op.is_splittable = True
    return slide(known, op, constant(bias[None].astype(dtype)), x, layer.time)


class Projection:
    """x @ weight + bias, for one of a recurrent layer's products. `weight` is int8 if it has `scales`."""

    def __init__(
        self, known: SeriesSet, order: int, bias: np.ndarray, weight: np.ndarray, scales: np.ndarray | None = None
    ) -> None:
        self._known = known
        self.bias = constant(bias.reshape(1, -1).astype(np.float32))
        self._op = Op(Kernel.PRODUCT, order, positions=1, channels=bias.size, pitch=self.bias.series.size)
        _make_product(self._op, weight.reshape(1, len(weight), -1), scales)
        self._quantizer = None if scales is None else _quantizer(order, positions=1, channels=len(weight), grid=None)

    def of(self, x: Column, lag: int) -> Column:
        """The product of `x`, computed at `lag`."""
        if self._quantizer:
            x = self._known.column(self._quantizer, [x], lag=lag)
        return self._known.column(self._op, [self.bias, x], taps=(0,), lag=lag)


def _make_product(op: Op, weight: np.ndarray, scales: np.ndarray | None) -> None:
    """Makes `op` multiply by `weight`, (segments, inputs, outputs), which is int8 if it has `scales`."""
    if scales is None:
        op.kernel = Kernel.PRODUCT
        rows = weight.reshape(-1, op.channels).astype(np.float32, copy=False)
    else:
        op.kernel = Kernel.INT8_PRODUCT
        op.scales = padded(scales.reshape(-1))
        rows = in_groups(weight)
    op.inner = weight.shape[1]
    op.weights = in_panels(rows)
    op.weight_rows = len(rows)


def _quantizer(order: int, positions: int, channels: int, grid: int8.Grid | None) -> Op:
    """The op that turns rows to bytes: on this grid, or else on each row's own."""
    padded_channels = whole_vectors(4 * channels) // 4  # the kernel writes a byte for every lane that it reads
    pitch = whole_vectors(QUANTIZED.itemsize + padded_channels)
    variant = QUANTIZATIONS.index("dynamic" if grid is None else "static")
    scales = None if grid is None else np.array([(grid.scale, grid.zero)], GRID)
    return Op(Kernel.QUANTIZE, order, positions, channels, pitch, variant, scales=scales)


def _rounding(grid: int8.Grid) -> tuple[str, np.ndarray]:
    """The epilogue that moves each number to the nearest one that a byte on this grid stands for."""
    return "round", np.array([grid.scale, -grid.zero, 255 - grid.zero], np.float32)
