"""The typed layers that every model is lowered to.

Every value has one layout, (steps, width, channels): `steps` runs over time, oldest first, `width` across
the book for two-dimensional convolutions, and `channels` is innermost. A plain vector is (1, 1, channels).
The batch is implicit. A layer writes one value, which carries the layer's name.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import onnx


class Shape(NamedTuple):
    steps: int
    width: int
    channels: int


class Span(NamedTuple):
    """How a kernel slides along one axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> bool:
        return bool(self.before or self.after)

    def length(self, size: int) -> int:
        return (size + self.before + self.after - self.reach) // self.stride + 1


_POINT = Span()


@dataclass(frozen=True)
class Int8:
    """Marks a layer's products as int8. Its weights stay float here; `graph.int8` rounds them.

    Static int8 has calibrated ranges for what the layer reads and writes; dynamic finds them at run time.
    """

    input_range: tuple[float, float] | None = None
    output_range: tuple[float, float] | None = None

    @property
    def static(self) -> bool:
        return self.input_range is not None


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    inputs: tuple[str, ...]

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Conv(Layer):
    """Every linear map, zero-padded. A per-tick dense layer has one tap; one after a flatten has them all."""

    weight: np.ndarray  # (time taps, width taps, input channels, output channels)
    bias: np.ndarray  # (output channels,)
    time: Span = _POINT
    across: Span = _POINT
    depthwise: bool = False  # then weight is (time taps, width taps, 1, channels)
    int8: Int8 | None = None

    @property
    def only_pads(self) -> bool:
        """Zero padding on its own is a depthwise convolution by 1."""
        plain = self.depthwise and self.int8 is None and self.time[:2] == self.across[:2] == (1, 1)
        return plain and bool((self.weight == 1).all()) and not self.bias.any()

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(self.time.length(inputs[0].steps), self.across.length(inputs[0].width), len(self.bias))


@dataclass(frozen=True, eq=False)
class Pool(Layer):
    """Padding never wins a maximum, and counts in a mean only with `count_padding`."""

    kind: Literal["max", "mean"]
    time: Span = _POINT
    across: Span = _POINT
    count_padding: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        steps, width, channels = inputs[0]
        return Shape(self.time.length(steps), self.across.length(width), channels)


@dataclass(frozen=True, eq=False)
class Affine(Layer):
    """x × scale + shift: BatchNorm, constant arithmetic, position embeddings."""

    scale: np.ndarray  # both are (1 or steps, 1 or width, channels)
    shift: np.ndarray

    @property
    def per_channel(self) -> bool:
        return self.scale.shape[:2] == self.shift.shape[:2] == (1, 1)


Function = Literal[
    "relu", "leaky_relu", "elu", "clip", "tanh", "sigmoid", "gelu", "gelu_tanh", "erf", "softplus",
    "exp", "log", "sqrt", "abs", "sign", "reciprocal",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Activation(Layer):
    function: Function
    alpha: float = 0.0  # the slope of leaky_relu, the scale of elu, the floor of clip
    beta: float = 0.0  # the ceiling of clip


@dataclass(frozen=True, eq=False)
class Softmax(Layer):
    """Over channels."""

    log: bool = False


@dataclass(frozen=True, eq=False)
class Normalize(Layer):
    """Zero mean and unit variance over channels. LayerNorm is this and an `Affine`."""

    epsilon: float


@dataclass(frozen=True, eq=False)
class Combine(Layer):
    """Two values of one width and channel count, element by element. A single step meets every step."""

    operation: Literal["add", "sub", "mul", "div", "min", "max"]

    def shape(self, *inputs: Shape) -> Shape:
        return max(inputs)


@dataclass(frozen=True, eq=False)
class Concat(Layer):
    """Along channels."""

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=sum(shape.channels for shape in inputs))


@dataclass(frozen=True, eq=False)
class Select(Layer):
    """Picks, repeats or rearranges numbers within each step."""

    index: np.ndarray  # (width, channels) of positions in the input's flattened step

    def channels(self, source: Shape) -> np.ndarray | None:
        """The input channels that it picks, if it picks the same ones all across an unchanged width."""
        alike = np.array_equal(self.index, self.index[0] + source.channels * np.arange(source.width)[:, None])
        return self.index[0] if alike else None

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].steps, *self.index.shape)


@dataclass(frozen=True, eq=False)
class Crop(Layer):
    """Keeps the steps [start:stop:stride], with 0 <= start < stop <= steps."""

    start: int
    stop: int
    stride: int = 1

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(steps=len(range(self.start, self.stop, self.stride)))


@dataclass(frozen=True, eq=False)
class Recurrent(Layer):
    """One direction of an LSTM or GRU over a width-1 value, from a zero state, with every step's output.

    Gates are in ONNX's order: input, output, forget, cell for an LSTM; update, reset, hidden for a GRU.
    A bidirectional layer is two of these and a `Concat`.
    """

    cell: Literal["lstm", "gru"]
    weight: np.ndarray  # (input channels, gates, units)
    recurrence: np.ndarray  # (units, gates, units)
    bias: np.ndarray  # (gates, units), added to the input's product
    recurrence_bias: np.ndarray  # (gates, units), added to the state's product
    reverse: bool = False
    linear_before_reset: bool = False
    int8: Int8 | None = None  # dynamic, and LSTM only: onnxruntime runs nothing else

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].steps, 1, len(self.recurrence))


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    """softmax(scale × q·kᵀ + mask)·v over steps. Inputs are q, k and v, of width 1, head after head."""

    heads: int
    scale: float
    mask: np.ndarray | None = None  # (query steps, key steps)

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].steps, 1, inputs[2].channels)


@dataclass(frozen=True, eq=False)
class Cast(Layer):
    """float64 to float32: the end of a feature step. Compression leaves everything before it alone."""


@dataclass(frozen=True, eq=False)
class Opaque(Layer):
    """Operators that ticktrim runs but does not understand. Channels that touch it stay."""

    model: "onnx.ModelProto"  # reads and writes (1, steps, width, channels), inputs in order
    output: Shape
    reason: str
    batched: bool = False  # whether `model` also takes several windows at once

    def shape(self, *inputs: Shape) -> Shape:
        return self.output
