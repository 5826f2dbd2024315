"""One rule for each kind of layer, which gives its columns from its inputs' columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, assert_never

import numpy as np

from ticktrim.engine.kernels.tables import ACCUMULATIONS, Kernel, whole_vectors
from ticktrim.engine.planner import products, recurrent, trees
from ticktrim.engine.planner.attention import Operands, attention, staged
from ticktrim.engine.planner.rearranging import Rearranged, old_and_new, rearrange, time_map
from ticktrim.engine.planner.series import Column, Op, Series, SeriesSet, constant, padded
from ticktrim.graph.carried import with_burn_in
from ticktrim.graph.layers import (
    Activation,
    Affine,
    Attention,
    Cast,
    Choose,
    Combine,
    Concat,
    Conv,
    Crop,
    Fill,
    Int8,
    Layer,
    Lookup,
    Normalize,
    Opaque,
    Pool,
    Rearrange,
    Recurrent,
    Select,
    Softmax,
    SoftmaxPool,
    Stack,
    TimeMap,
    Trees,
)
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.trim import steps_needed


class Derivation:
    """The `series` that compute the `wanted` values of a network from its `ticks`.

    Each of `results` holds one of those values as a plain (steps, width, channels) array, without padding.
    """

    def __init__(self, network: Network, wanted: Sequence[str]) -> None:
        window = network.signature.window
        if network.signature.carried:  # each value has one column, that of the newest tick
            network = with_burn_in(network, 1)
        layers = network.needed(wanted)
        self.layers = layers
        self._network = network
        self._known = SeriesSet()
        self._reader_counts = Counter([*wanted, *(name for layer in layers for name in layer.inputs)])
        self._writers: dict[str, Op] = {}  # the op that writes a value, where an epilogue can be added to it
        self._after_relu: set[str] = set()  # the values that hold many zeros
        self._steps_needed = steps_needed(network, wanted)
        attended = [name for layer in layers if isinstance(layer, Attention) for name in layer.inputs]
        self._before_attention = {layer.name for layer in network.needed(attended)}
        self._order = 0  # the position of the layer at hand

        tick_size = self._pitch(INPUT)
        self.ticks = Series(pitch=tick_size, size=tick_size)
        self._columns = {INPUT: [Column(self.ticks, lag) for lag in reversed(range(network.signature.window))]}
        for layer in layers:
            self._columns[layer.name] = self._layer(layer)
            self._order += 1
        self.results = [self._as_array(name) for name in wanted]
        self.series = self._known.needed_for(self.results)
        if network.signature.carried:  # a rebuild computes every tick of the burn-in
            for series in self.series:
                series.reach = window - 1

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(np.float64 if name in self._network.doubles else np.float32)

    def waiting_steps(self, name: str) -> int:
        """How many of the value's steps depend on the newest tick."""
        return sum(lag == 0 and series.constant is None for series, lag in self._columns[name])

    def _layer(self, layer: Layer) -> list[Column]:
        """The layer's columns, oldest first."""
        source = layer.inputs[0]
        x = self._columns[source]
        match layer:
            case Crop():
                if source in self._after_relu:
                    self._after_relu.add(layer.name)
                return [x[step] for step in layer.steps_read().steps]
            case Conv() if merged := self._with_layer_before(layer):
                return self._layer(merged)
            case Conv() if parts := self._over_time(layer):
                return self._accumulate(layer.name, "add", *parts)
            case Conv():
                return self._conv(layer)
            case Recurrent() if self._network.signature.carried:
                return [recurrent.carried(self._known, self._order, layer, x[0])]
            case Recurrent(reverse=True):  # it starts from the new tick, so only its input's products are done ahead
                return recurrent.over_window(self._known, self._order, layer, x[::-1])[::-1]
            case Recurrent():
                return recurrent.over_window(self._known, self._order, layer, x)
            case Pool():
                return self._pool(layer)
            case Activation():
                if layer.function == "relu":
                    self._after_relu.add(layer.name)
                return self._as_epilogue(layer, layer.function, [layer.alpha, layer.beta])
            case Softmax():
                return self._as_epilogue(layer, "log_softmax" if layer.log else "softmax", [])
            case Normalize():
                return self._as_epilogue(layer, "normalize", [layer.epsilon])
            case Affine():
                return self._affine(layer)
            case Combine():
                return self._accumulate(layer.name, layer.operation, x, self._columns[layer.inputs[1]])
            case Choose():
                options = [self._columns[name] for name in layer.inputs[1:]]
                return self._step_by_step(self._new_op(layer.name, Kernel.CHOOSE), x, *options)
            case Fill():
                return self._fill(layer)
            case Lookup():
                rows = padded(layer.weight.astype(self.dtype(layer.name)))
                return self._step_by_step(
                    self._new_op(layer.name, Kernel.LOOKUP, weights=rows, weight_rows=len(rows)), x
                )
            case SoftmaxPool():
                channels = self._network.shapes[source].channels
                return [recurrent.softmax_pool(self._known, self._order, channels, x, self._columns[layer.inputs[1]])]
            case Stack():
                return [column for name in layer.inputs for column in self._columns[name]]
            case Concat():
                return self._concat(layer)
            case Select():
                return self._select(layer)
            case Cast():
                return self._step_by_step(self._new_op(layer.name, Kernel.CAST), x)
            case Attention():
                queries, keys, values = (self._columns[name] for name in layer.inputs)
                operands = Operands(queries, keys, values, self._network.shapes[source].channels)
                gather = self._new_gather(layer.name)
                return attention(self._known, gather, layer, operands, self._steps_needed[layer.name])
            case TimeMap():
                return time_map(self._known, self._new_gather(layer.name), layer, x)
            case Trees():
                return self._step_by_step(trees.complete(self._new_op(layer.name, Kernel.TREES), layer), x)
            case Rearrange():
                return rearrange(self._known, self._new_gather(layer.name), self._rearranged(layer))
            case Opaque():
                raise ValueError(f"{layer.name} needs the whole window, and has no rule for a single tick")
            case _:
                assert_never(layer)

    def _conv(self, layer: Conv) -> list[Column]:
        """An int8 layer with a limit must treat an extreme tick as onnxruntime does, which is as float.

        Int8 saves a stream time only where weights are many and each is used once: in a dense layer on the window.
        That takes x as clip(x) + excess. The first part is int8, and the second is float and nearly always zero.
        """
        source = layer.inputs[0]
        x = self._columns[source]
        shape = self._network.shapes[source]

        def product(conv: Conv, columns: list[Column], is_sparse: bool) -> list[Column]:
            op = self._new_op(layer.name, Kernel.ACCUMULATE)
            return products.conv(self._known, op, conv, columns, shape, is_sparse)

        has_zeros = source in self._after_relu and min(shape.channels, len(layer.bias)) >= products.SPARSE_CHANNELS
        if layer.int8 is None or layer.int8.limit is None:
            return product(layer, x, has_zeros)
        in_float = replace(layer, int8=None)
        if layer.depthwise or self._network.shapes[layer.name][:2] != (1, 1):
            return product(in_float, x, has_zeros)
        clipper = self._new_op(source, Kernel.ACCUMULATE, variant=ACCUMULATIONS.index("add"))  # adds nothing
        clipper.epilogue.append(("clip", padded(np.array([-layer.int8.limit, layer.int8.limit], np.float32))))
        clipped = self._step_by_step(clipper, x)
        excess = self._accumulate(source, "sub", x, clipped)
        rounded = product(replace(layer, int8=Int8(), bias=np.zeros_like(layer.bias)), clipped, is_sparse=False)
        return self._accumulate(layer.name, "add", rounded, product(in_float, excess, is_sparse=True))

    def _with_layer_before(self, layer: Conv) -> Conv | None:
        """The layer and the dense one that only it reads, as one. The earlier one's series then go unread."""
        before = self._network.by_name.get(layer.inputs[0])
        if not isinstance(before, Conv) or self._reader_counts[before.name] > 1:
            return None
        return products.in_one(before, layer)

    def _rearranged(self, layer: Rearrange) -> Rearranged:
        return Rearranged(self._columns[layer.inputs[0]], self._network.shapes[layer.inputs[0]], layer.index)

    def _over_time(self, layer: Conv) -> list[list[Column]] | None:
        source = self._network.by_name.get(layer.inputs[0])
        if not isinstance(source, Rearrange):
            return None
        return old_and_new(self._known, self._new_op(layer.name, Kernel.ACCUMULATE), layer, self._rearranged(source))

    def _affine(self, layer: Affine) -> list[Column]:
        if layer.per_channel:
            return self._as_epilogue(layer, "affine", [layer.scale[0, 0], layer.shift[0, 0]])
        x = self._columns[layer.inputs[0]]
        dtype = self.dtype(layer.name)
        has_positions = len(layer.scale) > 1 or len(layer.shift) > 1
        lags = staged(x) if has_positions and layer.name in self._before_attention else None
        for how, table, neutral in (("mul", layer.scale, 1), ("add", layer.shift, 0)):
            if (table != neutral).any():
                x = self._accumulate(layer.name, how, x, [constant(step.astype(dtype)) for step in table], lags=lags)
        return x

    def _fill(self, layer: Fill) -> list[Column]:
        steps, width, channels = self._network.shapes[layer.name]
        table = padded(np.broadcast_to(layer.table, (len(layer.table), width, channels)).astype(self.dtype(layer.name)))
        columns = [Column(Series(self._pitch(layer.name), step.nbytes, constant=step), 0) for step in table]
        return columns * (steps // len(columns))

    def _concat(self, layer: Concat) -> list[Column]:
        channels = np.array([self._network.shapes[name].channels for name in layer.inputs])
        sizes = channels * self.dtype(layer.name).itemsize
        offsets = sizes.cumsum() - sizes
        op = self._new_op(layer.name, Kernel.JOIN, join_targets=np.stack([offsets, sizes], axis=1))
        parts = [self._columns[name] for name in layer.inputs]
        return self._step_by_step(op, parts[0], *parts)  # a join ignores its first operand

    def _select(self, layer: Select) -> list[Column]:
        source = layer.inputs[0]
        position, channel = np.divmod(layer.index, self._network.shapes[source].channels)
        offsets = position * self._pitch(source) + channel * self.dtype(source).itemsize
        op = self._new_gather(layer.name)
        return self._step_by_step(op, [constant(offsets.astype(np.int32))], self._columns[source])

    def _pool(self, layer: Pool) -> list[Column]:
        source = layer.inputs[0]
        _, width, channels = self._network.shapes[layer.name]
        dtype = self.dtype(source)
        is_max = layer.kind == "max"
        neutral = constant(np.full((1, channels), -np.inf if is_max else 0, dtype))
        sources = products.sources_of(layer.across, self._network.shapes[source].width)
        op = self._new_op(
            layer.name,
            Kernel.ACCUMULATE,
            variant=ACCUMULATIONS.index("max" if is_max else "add"),
            sources=sources,
            padding=neutral.series,
            is_splittable=True,
        )
        columns = products.slide(self._known, op, neutral, self._columns[source], layer.time)
        if is_max:
            return columns

        # A mean divides each sum by the taps that it took in time, times those that it took across the book.
        if layer.count_padding:
            time_taps = [layer.time.taps] * len(columns)
            across_taps = np.full(width, layer.across.taps)
        else:
            time_taps = [len(column.series.taps) for column in columns]
            across_taps = (sources >= 0).sum(axis=1)
        per_time_tap = across_taps[:, None].repeat(channels, axis=1)  # (width, channels)
        divisors = {count: constant((count * per_time_tap).astype(dtype)) for count in set(time_taps)}
        return self._accumulate(layer.name, "div", columns, [divisors[count] for count in time_taps])

    def _as_epilogue(self, layer: Layer, function: str, parameters: list[Any]) -> list[Column]:
        """Adds the function to the op that writes the layer's input if nothing else reads that, or else to a copy."""
        source = layer.inputs[0]
        columns = self._columns[source]
        if source in self._writers and self._reader_counts[source] == 1:
            self._writers[layer.name] = self._writers[source]
        else:
            columns = self._accumulate(layer.name, "add", columns)  # with nothing to add, it copies
        self._writers[layer.name].epilogue.append((function, padded(np.array(parameters, self.dtype(source)))))
        return columns

    def _as_array(self, name: str) -> Series:
        """The series that joins all of a value's columns into one array, at every answer."""
        steps, width, channels = self._network.shapes[name]
        row_size = channels * self.dtype(name).itemsize
        offsets = np.arange(steps) * width * row_size
        join_targets = np.stack([offsets, np.full(steps, row_size)], axis=1)
        op = Op(Kernel.JOIN, self._order, width, channels, pitch=row_size, join_targets=join_targets)
        columns = self._columns[name]
        series = self._known.column(op, [columns[-1], *columns], tuple(range(steps)), lag=0).series
        series.size = steps * width * row_size
        return series

    def _accumulate(
        self, name: str, how: str, *operands: Sequence[Column], lags: Sequence[int] | None = None
    ) -> list[Column]:
        op = self._new_op(name, Kernel.ACCUMULATE, variant=ACCUMULATIONS.index(how))
        return self._step_by_step(op, *operands, lags=lags)

    def _step_by_step(self, op: Op, *operands: Sequence[Column], lags: Sequence[int] | None = None) -> list[Column]:
        """The op on the same step of each operand. An operand with a single step meets every step.

        Each step is computed at its place in `lags`, or else as soon as it can be.
        """
        steps = max(map(len, operands))
        taps = tuple(range(len(operands) - 1))
        repeated = [list(columns) * (steps // len(columns)) for columns in operands]
        by_step = zip(*repeated, strict=True)
        return [self._known.column(op, each, taps, lags[step] if lags else None) for step, each in enumerate(by_step)]

    def _new_gather(self, name: str) -> Op:
        """An op that writes the value of this name from offsets that count from the start of one column."""
        return self._new_op(name, Kernel.GATHER, sources=np.zeros((self._network.shapes[name].width, 1), int))

    def _new_op(self, name: str, kernel: Kernel, **settings: Any) -> Op:
        """An op that writes the value of this name."""
        _, width, channels = self._network.shapes[name]
        is_float64 = name in self._network.doubles
        op = Op(kernel, self._order, width, channels, self._pitch(name), is_float64=is_float64, **settings)
        self._writers[name] = op
        return op

    def _pitch(self, name: str) -> int:
        return whole_vectors(self._network.shapes[name].channels * self.dtype(name).itemsize)
