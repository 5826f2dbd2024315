"""The typed layers as differentiable torch functions, one case per kind.

Tensors keep the layers' own layout, (batch, steps, width, channels), and weights keep the shapes of the
layers' fields, so that nothing is converted on the way in or out.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, assert_never

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ticktrim.graph import layers as L

Weights = dict[str, Tensor]  # a layer's array fields, by name

# cuDNN wants weights in one buffer of its own layout. Ours are small, and are copied there at each step.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous", module=__name__)
_TORCH_GATES = {"lstm": [0, 2, 3, 1], "gru": [1, 0, 2]}  # where torch's gates sit in ONNX's order
_ONE_STATE_CELLS: dict[str, Callable[..., Any]] = {"gru": torch.gru, "rnn": torch.rnn_tanh, "relu_rnn": torch.rnn_relu}


def trained_fields(layer: L.Layer) -> tuple[str, ...]:
    """The names of the layer's arrays that fine-tuning changes."""
    match layer:
        case L.Conv():
            return ("weight", "bias")
        case L.TimeMap():
            return ("weight",)
        case L.Affine():
            return ("scale", "shift")
        case L.Recurrent():
            first_state = () if layer.first_state is None else ("first_state",)
            return ("weight", "recurrence", "bias", "recurrence_bias", *first_state)
        case L.Lookup():
            return ("weight",)
        case L.Choose() | L.Fill() | L.SoftmaxPool() | L.Stack():
            return ()
        case L.Pool() | L.Activation() | L.Softmax() | L.Normalize() | L.Combine() | L.Attention():
            return ()
        case L.Concat() | L.Select() | L.Rearrange() | L.Crop() | L.Cast() | L.Trees() | L.Opaque():
            return ()
        case _:
            assert_never(layer)


class TorchLayers:
    """Some layers of a network, in order, with their own copy of the weights on a device."""

    def __init__(self, layers: Iterable[L.Layer], device: str = "cpu") -> None:
        self.layers = tuple(layers)
        self.weights: dict[str, Weights] = {
            layer.name: {
                field: torch.tensor(array, device=device, dtype=_dtype(array))
                for field, array in vars(layer).items()
                if isinstance(array, np.ndarray)
            }
            for layer in self.layers
        }
        self.parameters: dict[tuple[str, str], Tensor] = {
            (layer.name, field): self.weights[layer.name][field].requires_grad_()
            for layer in self.layers
            for field in trained_fields(layer)
        }

    def __call__(self, given: Mapping[str, Tensor]) -> Tensor:
        """The last layer's value, from the values that these layers read and do not write."""
        values = dict(given)
        for layer in self.layers:
            inputs = (values[name] for name in layer.inputs)
            values[layer.name] = _forward(layer, self.weights[layer.name], *inputs)
        return values[self.layers[-1].name]

    def trained(self) -> list[L.Layer]:
        """The layers with the weights as they are now."""
        return [replace(layer, **self._trained_arrays(layer)) for layer in self.layers]

    def _trained_arrays(self, layer: L.Layer) -> dict[str, Any]:
        return {field: self.weights[layer.name][field].numpy(force=True).copy() for field in trained_fields(layer)}


def _dtype(array: np.ndarray) -> torch.dtype:
    return torch.float32 if array.dtype.kind == "f" else torch.int64


def _padded(x: Tensor, layer: L.Conv | L.Pool, value: float = 0.0) -> Tensor:
    padding = (0, 0, layer.across.before, layer.across.after, layer.time.before, layer.time.after)
    return F.pad(x, padding, value=value) if any(padding) else x


def _slide(x: Tensor, layer: L.Conv | L.Pool, function: Callable[..., Tensor], *args: Any, **more: Any) -> Tensor:
    """Runs one of torch's 2-D operators. The permuted view is its channels-last format: nothing is copied."""
    stride = (layer.time.stride, layer.across.stride)
    dilation = (layer.time.dilation, layer.across.dilation)
    return function(x.permute(0, 3, 1, 2), *args, stride=stride, dilation=dilation, **more).permute(0, 2, 3, 1)


def _conv(layer: L.Conv, w: Weights, x: Tensor) -> Tensor:
    x = _padded(x, layer)
    weight = w["weight"]  # (taps in time, taps across, channels in, channels out)
    time = layer.time
    steps, width = x.shape[1:3]
    if layer.depthwise:
        return _slide(x, layer, F.conv2d, weight.permute(3, 2, 0, 1), w["bias"], groups=x.shape[-1])
    if (steps, width) == weight.shape[:2]:  # a dense layer after a flatten
        patches = x.flatten(1)[:, None, None]
    elif time.taps == layer.across.taps == 1:  # a dense layer per tick
        patches = x[:, :: time.stride, :: layer.across.stride]
    elif width == 1 and time.stride > 1:  # torch's strided convolution takes twice as long as this copy
        starts = range(0, time.reach, time.dilation)
        patches = torch.cat([x[:, start : start + steps - time.reach + 1 : time.stride] for start in starts], -1)
    else:
        return _slide(x, layer, F.conv2d, weight.permute(3, 2, 0, 1), w["bias"])
    return F.linear(patches, weight.flatten(0, 2).T, w["bias"])


def _pool(layer: L.Pool, x: Tensor) -> Tensor:
    taps = (layer.time.taps, layer.across.taps)
    if layer.kind == "max":
        return _slide(_padded(x, layer, -np.inf), layer, F.max_pool2d, taps)

    def total(padded: Tensor) -> Tensor:  # torch's own mean has no dilation and pads only symmetrically
        channels = padded.shape[-1]
        return _slide(padded, layer, F.conv2d, padded.new_ones(channels, 1, *taps), groups=channels)

    counted = _padded(x.new_ones(1, *x.shape[1:3], 1), layer, float(layer.count_padding))
    return total(_padded(x, layer)) / total(counted)


def _as_number(holds: Tensor, source: Tensor) -> Tensor:
    """1 where a test of `source` holds, and 0 elsewhere. Its gradient is zero, and not absent."""
    return source.expand(holds.shape).masked_fill(holds, 1).masked_fill(~holds, 0)


_FUNCTIONS: dict[L.Function, Callable[[Tensor, L.Activation], Tensor]] = {
    "relu": lambda x, _: x.relu(),
    "leaky_relu": lambda x, layer: F.leaky_relu(x, layer.alpha),
    "elu": lambda x, layer: F.elu(x, layer.alpha),
    "clip": lambda x, layer: x.clamp(layer.alpha, layer.beta),
    "tanh": lambda x, _: x.tanh(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
    "erf": lambda x, _: x.erf(),
    "softplus": lambda x, _: F.softplus(x),
    "exp": lambda x, _: x.exp(),
    "log": lambda x, _: x.log(),
    "sqrt": lambda x, _: x.sqrt(),
    "abs": lambda x, _: x.abs(),
    "sign": lambda x, _: x.sign(),
    "reciprocal": lambda x, _: x.reciprocal(),
    "is_nan": lambda x, _: _as_number(x.isnan(), x),
    "trunc": lambda x, _: x.trunc(),
    "floor": lambda x, _: x.floor(),
    "ceil": lambda x, _: x.ceil(),
    "rint": lambda x, _: x.round(),
}
_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
    "less": lambda a, b: _as_number(a < b, a),
    "less_or_equal": lambda a, b: _as_number(a <= b, a),
    "equal": lambda a, b: _as_number(a == b, a),
}


def _recurrent(layer: L.Recurrent, w: Weights, x: Tensor) -> Tensor:
    steps = x[:, :, 0].flip(1) if layer.reverse else x[:, :, 0]  # (batch, steps, channels)
    first_state = w.get("first_state", x.new_zeros(2, len(layer.recurrence)))
    state = first_state[:, None].repeat(1, len(x), 1)  # (1 or 2, batch, units)
    if layer.cell == "gru" and not layer.linear_before_reset:
        outputs = _reset_first_gru(w, steps, state[0])
    else:
        outputs = _fused_recurrence(layer.cell, w, steps, state)
    return (outputs.flip(1) if layer.reverse else outputs)[:, :, None]


def _fused_recurrence(cell: str, w: Weights, steps: Tensor, state: Tensor) -> Tensor:
    """torch's own kernel for the cell, given our weights in its order of gates."""
    order = _TORCH_GATES.get(cell, [0])
    flat = [w[field][:, order].flatten(1).T.contiguous() for field in ("weight", "recurrence")]
    flat += [w[field][order].flatten() for field in ("bias", "recurrence_bias")]
    options: dict[str, Any] = {
        "has_biases": True,
        "num_layers": 1,
        "dropout": 0.0,
        "train": torch.is_grad_enabled(),
        "bidirectional": False,
        "batch_first": True,
    }
    if cell == "lstm":
        return torch.lstm(steps, (state[:1], state[1:]), flat, **options)[0]
    return _ONE_STATE_CELLS[cell](steps, state[:1], flat, **options)[0]


def _reset_first_gru(w: Weights, steps: Tensor, state: Tensor) -> Tensor:
    """ONNX's default GRU, which torch does not have: the reset gate acts before the product."""
    driven = torch.einsum("nsc,cgu->sngu", steps, w["weight"]) + w["bias"] + w["recurrence_bias"]
    gating = w["recurrence"][:, :2].flatten(1)
    hidden = w["recurrence"][:, 2]
    outputs = []
    for step in driven.unbind():
        update, reset = torch.addmm(step[:, :2].flatten(1), state, gating).sigmoid().chunk(2, dim=1)
        candidate = torch.addmm(step[:, 2], reset * state, hidden).tanh()
        state = torch.lerp(candidate, state, update)
        outputs.append(state)
    return torch.stack(outputs, dim=1)


def _attention(layer: L.Attention, w: Weights, *qkv: Tensor) -> Tensor:
    q, k, v = (x[:, :, 0].unflatten(-1, (layer.heads, -1)).transpose(1, 2) for x in qkv)
    mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=w.get("mask"), scale=layer.scale)
    return mixed.transpose(1, 2).flatten(2)[:, :, None]


def _forward(layer: L.Layer, w: Weights, *inputs: Tensor) -> Tensor:
    x = inputs[0]
    match layer:
        case L.Conv():
            return _conv(layer, w, x)
        case L.Pool():
            return _pool(layer, x)
        case L.Affine():
            return torch.addcmul(w["shift"], x, w["scale"])
        case L.Activation():
            return _FUNCTIONS[layer.function](x, layer)
        case L.Softmax():
            return x.log_softmax(-1) if layer.log else x.softmax(-1)
        case L.Normalize():
            return F.layer_norm(x, x.shape[-1:], eps=layer.epsilon)
        case L.Combine():
            return _OPERATIONS[layer.operation](*inputs)
        case L.Choose():
            return torch.where(x != 0, *inputs[1:])
        case L.Fill():
            return w["table"].expand_as(x)
        case L.Lookup():
            return w["weight"][x[..., 0].long()]
        case L.SoftmaxPool():
            return (x * inputs[1].softmax(1)).sum(1, keepdim=True)
        case L.Stack():
            return torch.cat(inputs, dim=1)
        case L.Concat():
            return torch.cat(inputs, dim=-1)
        case L.Select():
            return x.flatten(2).index_select(2, w["index"].flatten()).unflatten(2, layer.index.shape)
        case L.TimeMap():
            return torch.einsum("nswc,st->ntwc", x, w["weight"])
        case L.Rearrange():
            return x.flatten(1).index_select(1, w["index"].flatten()).unflatten(1, layer.index.shape)
        case L.Crop():
            return x[:, layer.start : layer.stop : layer.stride]
        case L.Recurrent():
            return _recurrent(layer, w, x)
        case L.Attention():
            return _attention(layer, w, *inputs)
        case L.Cast() | L.Trees() | L.Opaque():
            raise TypeError(f"{layer.name} has no torch function: it and the layers before it must stay frozen")
        case _:
            assert_never(layer)
