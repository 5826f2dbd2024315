"""The rules for layers with weights: convolutions and recurrent layers, in float or int8."""

from dataclasses import replace

import numpy as np

from ticktrim.engine.kernels.tables import CELLS, FINISHES, FOLDS, QUANTIZED_HEADER, Kernel, whole_vectors
from ticktrim.engine.planner.series import Column, Recipe, SeriesSet, constant, padded
from ticktrim.engine.planner.weights import in_groups, in_panels
from ticktrim.graph import int8
from ticktrim.graph.layers import Conv, Recurrent, Shape, Span

SPARSE_CHANNELS = 64  # below this, finding the zeros costs more than their products


def positions_read(span: Span, size: int) -> np.ndarray:
    """(outputs, taps) of input positions, with -1 for padding."""
    read = np.arange(span.length(size))[:, None] * span.stride + np.arange(span.taps) * span.dilation - span.before
    return np.where((read >= 0) & (read < size), read, -1)


def slide(known: SeriesSet, recipe: Recipe, first: Column, x: list[Column], time: Span) -> list[Column]:
    """Taps that fall on padding are left out."""
    return [
        known.column(
            recipe,
            [first, *[x[step] for step in steps if step >= 0]],
            tuple([tap for tap, step in enumerate(steps) if step >= 0]),
        )
        for steps in positions_read(time, len(x)).tolist()
    ]


def _as_product(recipe: Recipe, weight: np.ndarray, scales: np.ndarray | None) -> None:
    """`weight` is (segments, inputs, outputs): int8 if it has `scales`."""
    recipe.inner = weight.shape[1]
    if scales is None:
        recipe.kernel, rows = Kernel.PRODUCT, weight.reshape(-1, recipe.channels).astype(np.float32, copy=False)
    else:
        recipe.kernel, rows, recipe.scales = Kernel.INT8_PRODUCT, in_groups(weight), padded(scales.reshape(-1))
    recipe.weights, recipe.weight_rows = in_panels(rows), len(rows)


def _quantizer(order: int, positions: int, channels: int, grid: int8.Grid | None) -> Recipe:
    pitch = whole_vectors(QUANTIZED_HEADER + whole_vectors(4 * channels) // 4)
    numbers = None if grid is None else np.array(grid, np.float32)
    return Recipe(Kernel.QUANTIZE, order, positions, channels, pitch, variant=int(grid is None), scales=numbers)


def _rounding(grid: int8.Grid) -> tuple[int, np.ndarray]:
    return FINISHES.index("round"), np.array([grid.scale, -grid.zero, 255 - grid.zero], np.float32)


def conv(known: SeriesSet, recipe: Recipe, layer: Conv, x: list[Column], shape: Shape, rectified: bool) -> list[Column]:
    dtype = np.float64 if recipe.double else np.float32
    weight, bias, scales, grid = layer.weight.reshape(-1, *layer.weight.shape[2:]), layer.bias, None, None
    if layer.int8:
        weight, scales = int8.round_weight(weight)
        if layer.int8.input_range and layer.int8.output_range:
            grid = int8.grid(layer.int8.input_range)
            bias = int8.round_bias(bias, grid.scale, scales) * (scales * grid.scale)
            recipe.finishes.append(_rounding(int8.grid(layer.int8.output_range)))
    if layer.depthwise or recipe.double:
        if grid:  # one product per weight leaves int8 nothing to gain: the same rounded numbers, in float
            rounder = replace(recipe, positions=shape.width, finishes=[_rounding(grid)])
            x = [known.column(rounder, [column]) for column in x]
        recipe.variant, recipe.inner = FOLDS.index("weighted" if layer.depthwise else "matrix"), weight.shape[1]
        recipe.weights = padded((weight if scales is None else weight * scales).astype(dtype))
    else:
        if layer.int8:
            quantizer = _quantizer(recipe.layer, shape.width, shape.channels, grid)
            x = [known.column(quantizer, [column]) for column in x]
        _as_product(recipe, weight, scales)
        recipe.variant = rectified and min(shape.channels, recipe.channels) >= SPARSE_CHANNELS
    recipe.sources, recipe.accumulates = positions_read(layer.across, shape.width), True
    recipe.padding = constant(np.zeros((1, x[0].series.pitch), np.uint8)).series
    return slide(known, recipe, constant(bias[None].astype(dtype)), x, layer.time)


class _Projection:
    """One of a recurrent layer's products, with its bias. `weight` is int8 if it has `scales`."""

    def __init__(
        self, known: SeriesSet, order: int, bias: np.ndarray, weight: np.ndarray, scales: np.ndarray | None = None
    ) -> None:
        self._known, self.bias = known, constant(bias.reshape(1, -1).astype(np.float32))
        self._recipe = Recipe(Kernel.PRODUCT, order, 1, bias.size, self.bias.series.size)
        self._quantizer = None if scales is None else _quantizer(order, 1, len(weight), None)
        _as_product(self._recipe, weight.reshape(1, len(weight), -1), scales)

    def of(self, x: Column, lag: int) -> Column:
        if self._quantizer:
            x = self._known.column(self._quantizer, [x], lag=lag)
        return self._known.column(self._recipe, [self.bias, x], (0,), lag)


def recurrent(known: SeriesSet, order: int, layer: Recurrent, x: list[Column]) -> list[Column]:
    """Every step is a series, since a state depends on where its window began: all open windows advance."""
    units, resets_first = len(layer.recurrence), layer.cell == "gru" and not layer.linear_before_reset
    gates = slice(2 if resets_first else None)
    weight = int8.round_weight(layer.weight, output_axes=2) if layer.int8 else (layer.weight, None)
    recurrence = int8.round_recurrence(layer.recurrence) if layer.int8 else (layer.recurrence[:, gates], None)
    from_input = _Projection(known, order, layer.bias, *weight)
    from_state = _Projection(known, order, layer.recurrence_bias[gates], *recurrence)
    pitch = whole_vectors(4 * units) * (2 if layer.cell == "lstm" else 1)
    cell = Recipe(Kernel.CELL, order, 1, units, pitch, CELLS.index("gru_after_reset" if resets_first else layer.cell))
    if resets_first:
        reset = replace(cell, variant=CELLS.index("gru_reset"))
        from_reset = _Projection(known, order, layer.recurrence_bias[2:], layer.recurrence[:, 2:])

    state = constant(np.zeros((1, pitch), np.uint8))
    states: list[Column] = []
    for column in x:
        lag, hidden = column.lag, from_state.bias
        if states:
            lag = min(lag, state.lag)
            # Put off until the cell reads it, so that no stream stores it, but never as late as the answer.
            hidden = from_state.of(state, min(max(lag, 1), state.lag))
        operands = [from_input.of(column, column.lag), hidden, state]
        if resets_first:
            operands.append(from_reset.of(known.column(reset, operands, (0, 1)), lag))
        state = known.column(cell, operands, tuple(range(len(operands) - 1)))
        states.append(state)
    return states
