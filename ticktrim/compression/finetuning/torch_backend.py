"""The typed layers as differentiable torch functions, one entry per kind.

Tensors keep the layers' own layout, (batch, steps, width, channels), and weights keep the shapes of the
layers' fields, so that nothing is converted on the way in or out.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ticktrim.graph import layers as L

Weights = dict[str, Tensor]  # a layer's array fields, by name

TRAINED: dict[type[L.Layer], tuple[str, ...]] = {
    L.Conv: ("weight", "bias"),
    L.Affine: ("scale", "shift"),
    L.Recurrent: ("weight", "recurrence", "bias", "recurrence_bias"),
}
# cuDNN wants weights in one buffer of its own layout. Ours are small, and are copied there at each step.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous", module=__name__)
_TORCH_GATES = {"lstm": [0, 2, 3, 1], "gru": [1, 0, 2]}  # where torch's gates sit in ONNX's order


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
            for field in TRAINED.get(type(layer), ())
        }

    def __call__(self, given: Mapping[str, Tensor]) -> Tensor:
        """The last layer's value, from the values that these layers read and do not write."""
        values = dict(given)
        for layer in self.layers:
            inputs = (values[name] for name in layer.inputs)
            values[layer.name] = _FORWARD[type(layer)](layer, self.weights[layer.name], *inputs)
        return values[self.layers[-1].name]

    def trained(self) -> list[L.Layer]:
        """The layers with the weights as they are now."""
        return [
            replace(
                layer,
                **{
                    field: self.weights[layer.name][field].numpy(force=True).copy()
                    for field in TRAINED.get(type(layer), ())
                },
            )
            for layer in self.layers
        ]


def _dtype(array: np.ndarray) -> torch.dtype:
    return torch.float32 if array.dtype.kind == "f" else torch.int64


def _padded(x: Tensor, layer: L.Conv | L.Pool, value: float = 0.0) -> Tensor:
    padding = (0, 0, layer.across.before, layer.across.after, layer.time.before, layer.time.after)
    return F.pad(x, padding, value=value) if any(padding) else x


def _slide(x: Tensor, layer: L.Conv | L.Pool, function: Callable[..., Tensor], *args: Any, **more: Any) -> Tensor:
    """Runs one of torch's 2-D operators. The permuted view is its channels-last format: nothing is copied."""
    time, across = layer.time, layer.across
    stride, dilation = (time.stride, across.stride), (time.dilation, across.dilation)
    return function(x.permute(0, 3, 1, 2), *args, stride=stride, dilation=dilation, **more).permute(0, 2, 3, 1)


def _conv(layer: L.Conv, w: Weights, x: Tensor) -> Tensor:
    x, weight, time = _padded(x, layer), w["weight"], layer.time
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


def _pool(layer: L.Pool, w: Weights, x: Tensor) -> Tensor:
    taps = (layer.time.taps, layer.across.taps)
    if layer.kind == "max":
        return _slide(_padded(x, layer, -np.inf), layer, F.max_pool2d, taps)

    def total(padded: Tensor) -> Tensor:  # torch's own mean has no dilation and pads only symmetrically
        channels = padded.shape[-1]
        return _slide(padded, layer, F.conv2d, padded.new_ones(channels, 1, *taps), groups=channels)

    counted = _padded(x.new_ones(1, *x.shape[1:3], 1), layer, float(layer.count_padding))
    return total(_padded(x, layer)) / total(counted)


_FUNCTIONS: dict[str, Callable[[Tensor, L.Activation], Tensor]] = {
    "leaky_relu": lambda x, layer: F.leaky_relu(x, layer.alpha),
    "elu": lambda x, layer: F.elu(x, layer.alpha),
    "clip": lambda x, layer: x.clamp(layer.alpha, layer.beta),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
    "softplus": lambda x, _: F.softplus(x),
}
_OPERATIONS = {"min": "minimum", "max": "maximum"}


def _activation(layer: L.Activation, w: Weights, x: Tensor) -> Tensor:
    if layer.function in _FUNCTIONS:
        return _FUNCTIONS[layer.function](x, layer)
    return getattr(torch, layer.function)(x)  # the rest have torch's names


def _recurrent(layer: L.Recurrent, w: Weights, x: Tensor) -> Tensor:
    steps = x[:, :, 0].flip(1) if layer.reverse else x[:, :, 0]  # (batch, steps, channels)
    state = x.new_zeros(1, len(x), len(layer.recurrence))
    if layer.cell == "gru" and not layer.linear_before_reset:
        outputs = _reset_first_gru(w, steps, state[0])
    else:
        order = _TORCH_GATES[layer.cell]
        flat = [w[field][:, order].flatten(1).T.contiguous() for field in ("weight", "recurrence")]
        flat += [w[field][order].flatten() for field in ("bias", "recurrence_bias")]
        fused, start = (torch.lstm, (state, state)) if layer.cell == "lstm" else (torch.gru, state)
        outputs = fused(
            steps, start, flat, has_biases=True, num_layers=1, dropout=0.0,
            train=torch.is_grad_enabled(), bidirectional=False, batch_first=True,
        )[0]  # fmt: skip
    return (outputs.flip(1) if layer.reverse else outputs)[:, :, None]


def _reset_first_gru(w: Weights, steps: Tensor, state: Tensor) -> Tensor:
    """ONNX's default GRU, which torch does not have: the reset gate acts before the product."""
    driven = torch.einsum("nsc,cgu->sngu", steps, w["weight"]) + w["bias"] + w["recurrence_bias"]
    gating, hidden = w["recurrence"][:, :2].flatten(1), w["recurrence"][:, 2]
    outputs = []
    for step in driven.unbind():
        update, reset = torch.addmm(step[:, :2].flatten(1), state, gating).sigmoid().chunk(2, dim=1)
        state = torch.lerp(torch.addmm(step[:, 2], reset * state, hidden).tanh(), state, update)
        outputs.append(state)
    return torch.stack(outputs, dim=1)


def _attention(layer: L.Attention, w: Weights, *qkv: Tensor) -> Tensor:
    q, k, v = (x[:, :, 0].unflatten(-1, (layer.heads, -1)).transpose(1, 2) for x in qkv)
    mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=w.get("mask"), scale=layer.scale)
    return mixed.transpose(1, 2).flatten(2)[:, :, None]


def _select(layer: L.Select, w: Weights, x: Tensor) -> Tensor:
    return x.flatten(2).index_select(2, w["index"].flatten()).unflatten(2, layer.index.shape)


_FORWARD: dict[type[L.Layer], Callable[..., Tensor]] = {
    L.Conv: _conv,
    L.Pool: _pool,
    L.Affine: lambda layer, w, x: torch.addcmul(w["shift"], x, w["scale"]),
    L.Activation: _activation,
    L.Softmax: lambda layer, w, x: x.log_softmax(-1) if layer.log else x.softmax(-1),
    L.Normalize: lambda layer, w, x: F.layer_norm(x, x.shape[-1:], eps=layer.epsilon),
    L.Combine: lambda layer, w, a, b: getattr(torch, _OPERATIONS.get(layer.operation, layer.operation))(a, b),
    L.Concat: lambda layer, w, *xs: torch.cat(xs, dim=-1),
    L.Select: _select,
    L.Crop: lambda layer, w, x: x[:, layer.start : layer.stop : layer.stride],
    L.Recurrent: _recurrent,
    L.Attention: _attention,
}
