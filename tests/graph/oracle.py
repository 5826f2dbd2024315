"""What each layer means, in plain float64 numpy, to check the emitted ONNX against."""

import numpy as np
from scipy import special

from ticktrim.graph import int8
from ticktrim.graph import layers as kinds
from ticktrim.graph.network import INPUT

FUNCTIONS = {
    "relu": lambda x, a, b: np.maximum(x, 0),
    "leaky_relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "clip": np.clip,
    "tanh": lambda x, a, b: np.tanh(x),
    "sigmoid": lambda x, a, b: special.expit(x),
    "gelu": lambda x, a, b: x * special.ndtr(x),
    "gelu_tanh": lambda x, a, b: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "erf": lambda x, a, b: special.erf(x),
    "softplus": lambda x, a, b: np.logaddexp(x, 0),
    "abs": lambda x, a, b: np.abs(x),
}
OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "less": np.less,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def values(network, window):
    """Every value for one window, by name."""
    found = {INPUT: window[:, None].astype(np.float64)}
    for layer in network.layers:
        found[layer.name] = apply(layer, *(found[name] for name in layer.inputs))
    return found


def signals(network, windows):
    return np.array([values(network, each)[network.output].reshape(network.signature.signal_shape) for each in windows])


def apply(layer, x, *others):
    match layer:
        case kinds.Conv():
            return conv(layer, x)
        case kinds.Pool():
            covered = patches(layer, x, 0 if layer.count_padding else np.nan)
            return (np.nanmax if layer.kind == "max" else np.nanmean)(covered, axis=(2, 3))
        case kinds.Affine():
            return x * layer.scale + layer.shift
        case kinds.Activation():
            return FUNCTIONS[layer.function](x, layer.alpha, layer.beta)
        case kinds.Softmax():
            return (special.log_softmax if layer.log else special.softmax)(x, axis=2)
        case kinds.Normalize():
            return (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + layer.epsilon)
        case kinds.Combine():
            return OPERATIONS[layer.operation](x, *others)
        case kinds.Choose():
            return np.where(x != 0, *others)
        case kinds.Fill():
            return np.broadcast_to(layer.table, x.shape)
        case kinds.Lookup():
            return layer.weight[x[..., 0].astype(int)]
        case kinds.SoftmaxPool():
            return (x * special.softmax(others[0], axis=0)).sum(0, keepdims=True)
        case kinds.Stack():
            return np.concatenate([x, *others])
        case kinds.Concat():
            return np.concatenate([x, *others], axis=2)
        case kinds.Select():
            return x.reshape(len(x), -1)[:, layer.index]
        case kinds.TimeMap():
            return np.tensordot(layer.weight.T, x, 1)
        case kinds.Rearrange():
            return x.ravel()[layer.index]
        case kinds.Crop():
            return x[layer.start : layer.stop : layer.stride]
        case kinds.Recurrent():
            order = slice(None, None, -1 if layer.reverse else 1)
            return np.array(list(recur(layer, x[order, 0])))[order, None]
        case kinds.Attention():
            return attend(layer, x, *others)
    raise TypeError(f"no oracle for {type(layer).__name__}")


def attend(layer, *inputs):
    query, key, value = (each.reshape(len(each), layer.heads, -1) for each in inputs)
    scores = np.einsum("qhd,khd->hqk", query, key) * layer.scale + (0 if layer.mask is None else layer.mask)
    return np.einsum("hqk,khd->qhd", special.softmax(scores, axis=2), value).reshape(len(query), 1, -1)


def patches(layer, x, padding):
    """(steps, width, time taps, width taps, channels)"""
    time, across = layer.time, layer.across
    padded = np.pad(x, [(time.before, time.after), (across.before, across.after), (0, 0)], constant_values=padding)
    covered = np.lib.stride_tricks.sliding_window_view(padded, (time.reach, across.reach), axis=(0, 1))
    return np.moveaxis(covered[:: time.stride, :: across.stride, :, :: time.dilation, :: across.dilation], 2, -1)


def on_grid(values, grid):
    """Rounded to uint8 and back."""
    rounded = np.clip(np.rint(values / grid.scale) + grid.zero, 0, 255)
    return (rounded.astype(np.float32) - grid.zero) * grid.scale


def conv(layer, x):
    covered, weight, bias = patches(layer, x, 0), layer.weight, layer.bias
    if layer.int8:
        grid, (rounded, scale) = (
            int8.grid(layer.int8.input_range or (covered.min(), covered.max())),
            int8.round_weight(weight),
        )
        covered, weight = on_grid(covered, grid).astype(np.float64), rounded * scale
        bias = int8.round_bias(bias, grid.scale, scale) * (grid.scale * scale) if layer.int8.static else bias
    y = ((covered * weight[:, :, 0]).sum((2, 3)) if layer.depthwise else np.tensordot(covered, weight, 3)) + bias
    if layer.int8 and layer.int8.static:
        grid = int8.grid(layer.int8.output_range)
        return on_grid(y, grid).astype(np.float64)
    return y


def recur(layer, rows):
    state = memory = np.zeros(len(layer.recurrence))
    for row in rows:
        new = np.tensordot(row, layer.weight, 1) + layer.bias
        old = np.tensordot(state, layer.recurrence, 1) + layer.recurrence_bias
        gates = special.expit(new + old)
        if layer.cell == "lstm":
            memory = gates[2] * memory + gates[0] * np.tanh(new[3] + old[3])
            state = gates[1] * np.tanh(memory)
        else:
            late = (gates[1] * state) @ layer.recurrence[:, 2] + layer.recurrence_bias[2]
            proposal = np.tanh(new[2] + (gates[1] * old[2] if layer.linear_before_reset else late))
            state = gates[0] * state + (1 - gates[0]) * proposal
        yield state
