"""ONNX for the layers that multiply matrices: `Conv`, `Recurrent` and `Attention`, in float and int8."""

import numpy as np

from ticktrim.graph import int8
from ticktrim.graph.builder import CONTRIB, PLAIN, PLANES, ROWS, Builder, Tensor
from ticktrim.graph.layers import Attention, Conv, Pool, Recurrent, Shape, Span, TimeMap

_SEQUENCE = ("s", "n", "wc")  # as ONNX's LSTM and GRU take it
_CELL_OPERATORS = {"lstm": "LSTM", "gru": "GRU", "rnn": "RNN", "relu_rnn": "RNN"}
_BY_HEAD = ("n", "w", "s", "c")  # with attention's heads in the place of the width


def conv(out: Builder, layer: Conv, x: Tensor, planes_follow: bool) -> Tensor:
    """A matrix product where that needs no copy of the input; otherwise onnxruntime's convolution.

    `planes_follow` says that a later layer wants the result as `PLANES`, which a convolution gives.
    """
    shape = layer.shape(x.shape)
    spans = (layer.time, layer.across)
    dynamic = layer.int8 is not None and not layer.int8.static
    if layer.int8 is not None and layer.int8.input_range is not None:
        x = out.quantized(x, int8.grid(layer.int8.input_range))
    else:
        x = out.as_floats(x)
    if layer.only_pads:
        return _padded(out, layer, x)
    if layer.depthwise and dynamic:
        raise ValueError(f"{layer.name}: a depthwise convolution has no dynamic int8 form")
    if layer.depthwise:
        return _convolution(out, layer, x)
    if _covers_once(layer.time, x.shape.steps) and _covers_once(layer.across, x.shape.width):
        order = "".join(x.axes).replace("n", "")  # flatten it as it lies, and order the weights to match
        weight = layer.weight.transpose([*("swc".index(letter) for letter in order), 3])
        return _product(out, layer, out.arranged(x, ("n", order)), weight, shape)
    in_rows = x.dtype == np.float64 or not (x.axes == PLANES or planes_follow)
    if spans == (Span(), Span()) and (in_rows or dynamic):
        return _product(out, layer, out.arranged(x, ROWS), layer.weight, shape)
    if dynamic or x.dtype == np.float64:  # onnxruntime's own convolution is slow for one and lacks the other
        return _product(out, layer, _patches(out, layer, x), layer.weight, shape)
    return _convolution(out, layer, x)


def _covers_once(span: Span, size: int) -> bool:
    """Whether the kernel has exactly one tap for each position, as a dense layer after a flatten does."""
    return span.taps == span.reach == size and not span.padded


def sliding(layer: Conv | Pool) -> dict[str, list[int]]:
    """The attributes of a kernel that slides over `PLANES`."""
    across, time = layer.across, layer.time
    return {
        "kernel_shape": [across.taps, time.taps],
        "strides": [across.stride, time.stride],
        "dilations": [span.dilation if span.taps > 1 else 1 for span in (across, time)],
        "pads": [across.before, time.before, across.after, time.after],
    }


def recurrent(out: Builder, layer: Recurrent, x: Tensor) -> tuple[Tensor, Tensor]:
    """Every step's output, and the final step's alone."""
    x = out.arranged(out.as_floats(x), _SEQUENCE)
    units = len(layer.recurrence)
    bias = np.concatenate([layer.bias.ravel(), layer.recurrence_bias.ravel()], dtype=np.float32)[None]
    options: dict = {"name": layer.name, "outputs": 2, "hidden_size": units}
    options["direction"] = "reverse" if layer.reverse else "forward"
    if layer.cell == "gru":
        options["linear_before_reset"] = int(layer.linear_before_reset)
    if layer.cell == "relu_rnn":
        options["activations"] = ["Relu"]
    first_state = _first_state(out, layer, x)
    matrices = [each.reshape(len(each), -1) for each in (layer.weight, layer.recurrence)]
    if layer.int8 is None:
        weights = [matrix.T[None].astype(np.float32) for matrix in matrices]
        name = out.node(_CELL_OPERATORS[layer.cell], x.name, *weights, bias, *first_state, **options)
    else:
        weight, weight_scale = int8.round_weight(matrices[0])
        recurrence, recurrence_scale = int8.round_recurrence(matrices[1])
        optional = [*(first_state or [""] * 3), ""]  # sequence lengths, first state, first cell state and peepholes
        inputs = (x.name, weight[None], recurrence[None], bias, *optional)
        weight_zero = np.zeros((1, len(weight_scale)), np.int8)
        grids = (weight_scale[None], weight_zero, recurrence_scale[:1], np.zeros(1, np.int8))
        name = out.node("DynamicQuantizeLSTM", *inputs, *grids, domain=CONTRIB, **options)
    steps = Tensor(name, ("s", "w", "n", "c"), layer.shape(x.shape))
    return steps, Tensor(f"{name}.1", ("sw", "n", "c"), Shape(1, 1, units))


def _first_state(out: Builder, layer: Recurrent, x: Tensor) -> list[str]:
    """A cell's inputs from the sequence lengths, which are left out, to its first state. None if that is zero."""
    if layer.first_state is None:
        return []
    one_per_window = out.node("Shape", out.node("Slice", x.name, [0, 0], [1, 1], [0, 2]))  # (1, batch, 1)
    return ["", *(out.node("Expand", row.astype(np.float32), one_per_window) for row in layer.first_state)]


def attention(out: Builder, layer: Attention, *inputs: Tensor) -> Tensor:
    def by_head(x: Tensor) -> Tensor:
        shape = Shape(x.shape.steps, layer.heads, x.shape.channels // layer.heads)
        return out.arranged(out.as_floats(x), ROWS)._replace(shape=shape, axes=("ns", "wc"))

    query, key, value = map(by_head, inputs)
    query = out.arranged(query, _BY_HEAD)
    key = out.arranged(key, ("n", "w", "c", "s"))
    value = out.arranged(value, _BY_HEAD)
    scores = out.node("Mul", out.node("MatMul", query.name, key.name), np.float32(layer.scale))
    if layer.mask is not None:
        scores = out.node("Add", scores, layer.mask.astype(np.float32))
    mixed = out.node("MatMul", out.node("Softmax", scores, axis=-1), value.name, name=layer.name)
    merged = out.arranged(Tensor(mixed, _BY_HEAD, value.shape._replace(steps=query.shape.steps)), ("ns", "wc"))
    return Tensor(merged.name, ROWS, layer.shape(*(x.shape for x in inputs)))


def time_map(out: Builder, layer: TimeMap, x: Tensor) -> Tensor:
    x = out.arranged(x, ("n", "s", "wc"))
    return x._replace(name=out.node("MatMul", layer.weight.T.astype(np.float32), x.name))


def _padded(out: Builder, layer: Conv, x: Tensor) -> Tensor:
    spans = {"s": layer.time, "w": layer.across}
    if not any(span.padded for span in spans.values()):
        return x
    x = x if x.axes == PLANES else out.arranged(x, PLAIN)
    by_axis = [spans.get(axis, Span()) for axis in x.axes]
    pads = np.array([span.before for span in by_axis] + [span.after for span in by_axis])
    steps = layer.time.before + x.shape.steps + layer.time.after
    width = layer.across.before + x.shape.width + layer.across.after
    return out.apply("Pad", x, pads)._replace(shape=Shape(steps, width, x.shape.channels))


def _convolution(out: Builder, layer: Conv, x: Tensor) -> Tensor:
    x = out.arranged(x, PLANES)
    shape = layer.shape(x.shape)
    options: dict = {"name": layer.name, "group": shape.channels if layer.depthwise else 1, **sliding(layer)}
    if x.grid is None:
        weight = layer.weight.T.astype(np.float32)
        bias = layer.bias.astype(np.float32)
        return Tensor(out.node("Conv", x.name, weight, bias, **options), PLANES, shape)
    weight, scale = int8.round_weight(layer.weight)
    grid = _output_grid(layer)
    bias = int8.round_bias(layer.bias, x.grid.scale, scale)
    weights = (weight.T, scale, np.zeros(len(scale), np.int8))
    name = out.node("QLinearConv", x.name, *_grid_inputs(x.grid), *weights, *_grid_inputs(grid), bias, **options)
    return Tensor(name, PLANES, shape, grid=grid)


def _product(out: Builder, layer: Conv, rows: Tensor, weight: np.ndarray, shape: Shape) -> Tensor:
    weight = weight.reshape(-1, shape.channels)
    bias = layer.bias.astype(rows.dtype)
    if layer.int8 is None:
        name = out.node("Gemm", rows.name, weight.astype(rows.dtype), bias, name=layer.name)
        return Tensor(name, ROWS, shape, rows.dtype)
    rounded, scale = int8.round_weight(weight)
    options: dict = {"name": layer.name, "domain": CONTRIB}
    if rows.grid is None:
        return Tensor(out.node("DynamicQuantizeMatMul", rows.name, rounded, scale, "", bias, **options), ROWS, shape)
    grid = _output_grid(layer)
    bias = int8.round_bias(bias, rows.grid.scale, scale)
    weights = (rounded, scale, np.zeros(len(scale), np.int8))
    name = out.node("QGemm", rows.name, *_grid_inputs(rows.grid), *weights, bias, *_grid_inputs(grid), **options)
    return Tensor(name, ROWS, shape, grid=grid)


def _patches(out: Builder, layer: Conv, x: Tensor) -> Tensor:
    """One row for each place of the kernel, holding all that it covers."""
    # Positions in the padded value, as (outputs, taps).
    down = layer.time.positions(x.shape.steps) + layer.time.before
    along = layer.across.positions(x.shape.width) + layer.across.before
    x = _padded(out, layer, x)
    steps, width, _ = x.shape
    places = (down[:, None, :, None] * width + along[None, :, None, :]).ravel()
    x = out.arranged(x, ("n", "sw", "c"))
    if not np.array_equal(places, np.arange(steps * width)):
        x = out.apply("Gather", x, places, axis=1)
    return out.apply("Reshape", x, np.array([-1, layer.weight[..., 0].size]))


def _output_grid(layer: Conv) -> int8.Grid:
    if layer.int8 is None or layer.int8.output_range is None:
        raise ValueError(f"{layer.name}: static int8 needs an output range")
    return int8.grid(layer.int8.output_range)


def _grid_inputs(grid: int8.Grid) -> tuple[np.float32, np.uint8]:
    return grid.scale, np.uint8(grid.zero)
