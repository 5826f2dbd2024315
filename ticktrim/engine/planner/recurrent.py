"""The rules for layers that keep a running state: recurrent layers, and softmax pooling."""

from dataclasses import replace

import numpy as np

from ticktrim.engine.kernels.tables import CELLS, SOFTMAX_POOL_ROWS, Kernel
from ticktrim.engine.planner.products import Projection
from ticktrim.engine.planner.series import Column, Op, Series, SeriesSet, constant, padded
from ticktrim.graph import int8
from ticktrim.graph.layers import Recurrent


class _Cell:
    """The ops of state[t] = cell(x[t] @ W, state[t − 1] @ R, state[t − 1]). The state's product has `product_order`."""

    def __init__(self, known: SeriesSet, order: int, product_order: int, layer: Recurrent) -> None:
        self._known = known
        units = len(layer.recurrence)
        # Such a GRU multiplies its third gate's weights by reset × state, and not by the state.
        resets_first = layer.cell == "gru" and not layer.linear_before_reset
        if layer.int8:
            # An input with no bound stays float. The state has one: it lies between −1 and 1.
            weights = int8.round_weight(layer.weight, output_axes=2) if layer.int8.limit is None else (layer.weight,)
            self._from_input = Projection(known, order, layer.bias, *weights)
            recurrence = int8.round_recurrence(layer.recurrence)
            self.from_state = Projection(known, product_order, layer.recurrence_bias, *recurrence)
        else:
            gates = slice(2) if resets_first else slice(None)
            self._from_input = Projection(known, order, layer.bias, layer.weight)
            self.from_state = Projection(known, product_order, layer.recurrence_bias[gates], layer.recurrence[:, gates])

        rows = 2 if layer.cell == "lstm" else 1  # an LSTM's output, and then its memory
        first_state = np.zeros((rows, units)) if layer.first_state is None else layer.first_state
        self.first_state = constant(padded(first_state.astype(np.float32)).reshape(1, -1))
        variant = CELLS.index("gru_after_reset" if resets_first else layer.cell)
        self.op = Op(
            Kernel.CELL, order, positions=1, channels=units, pitch=self.first_state.series.size, variant=variant
        )
        self.taps = (0, 1, 2) if resets_first else (0, 1)
        self._reset = replace(self.op, variant=CELLS.index("gru_reset")) if resets_first else None
        if resets_first:
            self._from_reset = Projection(known, order, layer.recurrence_bias[2:], layer.recurrence[:, 2:])

    def operands(self, x: Column, state_product: Column, state: Column) -> list[Column]:
        """What `op` reads for one step."""
        operands = [self._from_input.of(x, x.lag), state_product, state]
        if self._reset:
            reset_state = self._known.column(self._reset, operands, taps=(0, 1))
            operands.append(self._from_reset.of(reset_state, reset_state.lag))
        return operands


def over_window(known: SeriesSet, order: int, layer: Recurrent, x: list[Column]) -> list[Column]:
    """The layer from its first state at the window's start.

    A state depends on where its window began, so each step is a series of its own: every tick advances all
    the windows that it lies in.
    """
    cell = _Cell(known, order, order, layer)
    state = cell.first_state
    states: list[Column] = []
    for column in x:
        if states:
            # The state's product waits for the tick on which the cell reads it, so that no symbol stores it.
            # But if that tick is the answer's, the product is done a tick ahead.
            state_product = cell.from_state.of(state, lag=min(max(column.lag, 1), state.lag))
        elif layer.first_state is None:
            state_product = cell.from_state.bias
        else:
            state_product = cell.from_state.of(state, column.lag)
        state = known.column(cell.op, cell.operands(column, state_product, state), cell.taps)
        states.append(state)
    return states


def carried(known: SeriesSet, order: int, layer: Recurrent, x: Column) -> Column:
    """The layer as one series that reads its own last column. The state's product is done a tick ahead."""
    cell = _Cell(known, order, order + 1, layer)  # on one tick, the product comes after the cell
    state = Series(cell.op.pitch, cell.op.pitch, first_column=cell.first_state.series.constant)
    previous = Column(state, lag=1)
    state_product = cell.from_state.of(previous, previous.lag)
    state_product.series.first_column = cell.from_state.bias.series.constant  # the first state is zero
    return known.close_loop(state, cell.op, cell.operands(x, state_product, previous), cell.taps)


def softmax_pool(known: SeriesSet, order: int, channels: int, values: list[Column], scores: list[Column]) -> Column:
    """As with a recurrent layer, each window has a running result, and an answer waits only for its last step."""
    empty = np.zeros((SOFTMAX_POOL_ROWS, channels), np.float32)
    empty[-1] = np.finfo(np.float32).min
    state = constant(padded(empty).reshape(1, -1))
    cell = Op(Kernel.CELL, order, 1, channels, state.series.size, variant=CELLS.index("softmax_pool"))
    for value, score in zip(values, scores, strict=True):
        state = known.column(cell, [value, score, state], taps=(0, 1))
    return state
