"""The typed layers that every model is lowered to.

Every value has one layout, (steps, width, channels): `steps` runs over time, oldest first, `width` across
the book for two-dimensional convolutions, and `channels` is innermost. A plain vector is (1, 1, channels).
The batch is implicit. A layer writes one value, which carries the layer's name.

To add a kind, subclass `BaseLayer` and add it to `Layer`. Trimming, history, ties and surgery follow from its
methods, and mypy names each back end that still lacks a case for it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np

from ticktrim.graph.dependence import (
    AllSteps,
    ChannelTies,
    CopiedChannels,
    CopiedSteps,
    FixedChannels,
    HeadChannels,
    JoinedChannels,
    JoinedSteps,
    NewChannels,
    QueriedSteps,
    RunningSteps,
    SameChannels,
    SameStep,
    SlidingSteps,
    StepsRead,
)

if TYPE_CHECKING:
    import onnx


class Shape(NamedTuple):
    """The size of one value, for one window."""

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
        """How many input positions lie from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> bool:
        return bool(self.before or self.after)

    def length(self, size: int) -> int:
        """How many outputs an input of `size` positions gives."""
        return (size + self.before + self.after - self.reach) // self.stride + 1

    def positions(self, size: int) -> np.ndarray:
        """(outputs, taps): the input position that each tap reads. Those outside range(size) are padding."""
        first_taps = np.arange(self.length(size)) * self.stride - self.before
        return first_taps[:, None] + np.arange(self.taps) * self.dilation


_POINT = Span()

HIDDEN = -1e9  # no attention score outweighs a mask this low


@dataclass(frozen=True)
class Int8:
    """Marks a layer's products as int8. Its weights stay float here; `graph.int8` rounds them.

    Static int8 has calibrated ranges for what the layer reads and writes; dynamic finds them at run time.
    A layer that an extreme tick can reach has a `limit` on the size of what it reads, beyond which it runs as float.
    """

    input_range: tuple[float, float] | None = None
    output_range: tuple[float, float] | None = None
    limit: float | None = None

    @property
    def static(self) -> bool:
        return self.input_range is not None


@dataclass(frozen=True, eq=False)
class BaseLayer(ABC):
    """What every kind of layer must say about itself. There are no defaults: a wrong guess is a wrong signal."""

    name: str
    inputs: tuple[str, ...]

    @abstractmethod
    def shape(self, *inputs: Shape) -> Shape:
        """The shape of its value, given those of its inputs."""

    @abstractmethod
    def steps_read(self) -> StepsRead:
        """Which steps of its inputs each of its own steps depends on."""

    @abstractmethod
    def channel_ties(self) -> ChannelTies:
        """Which of its own and its inputs' channels can only be removed together."""

    @abstractmethod
    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        """The layer for only the channels that are True in these masks of its first input and its output."""


@dataclass(frozen=True, eq=False)
class _PerChannel(BaseLayer):
    """The kinds that keep each step and channel in its place, and store nothing for either."""

    def shape(self, *inputs: Shape) -> Shape:
        return max(inputs)  # inputs differ only where one has a single step

    def steps_read(self) -> StepsRead:
        return SameStep()

    def channel_ties(self) -> ChannelTies:
        return SameChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Conv(BaseLayer):
    """Every linear map, zero-padded. A per-tick dense layer has one tap; one after a flatten has them all."""

    weight: np.ndarray  # (time taps, width taps, input channels, output channels)
    bias: np.ndarray  # (output channels,)
    time: Span = _POINT
    across: Span = _POINT
    depthwise: bool = False  # then weight is (time taps, width taps, 1, channels)
    int8: Int8 | None = None
    unit_kind: Literal["neurons", "filters"] = "neurons"  # filters, if the model had it as a convolution

    @property
    def only_pads(self) -> bool:
        """Zero padding on its own is a depthwise convolution by 1."""
        pointwise = all(span.taps == span.stride == 1 for span in (self.time, self.across))
        if not (pointwise and self.depthwise and self.int8 is None):
            return False
        return bool((self.weight == 1).all()) and not self.bias.any()

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(self.time.length(inputs[0].steps), self.across.length(inputs[0].width), len(self.bias))

    def steps_read(self) -> StepsRead:
        return SlidingSteps(self.time, self._with_span)

    def channel_ties(self) -> ChannelTies:
        return SameChannels() if self.depthwise else NewChannels(self.unit_kind)

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        weight = self.weight if self.depthwise else self.weight[:, :, reads]
        return replace(self, weight=weight[..., writes], bias=self.bias[writes])

    def _with_span(self, time: Span) -> Self:
        weight = self.weight if time.taps == self.time.taps else self.weight[-time.taps :]
        return replace(self, time=time, weight=weight)


@dataclass(frozen=True, eq=False)
class Pool(BaseLayer):
    """A sliding maximum or mean. Padding never wins a maximum, and counts in a mean only with `count_padding`."""

    kind: Literal["max", "mean"]
    time: Span = _POINT
    across: Span = _POINT
    count_padding: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        steps, width, channels = inputs[0]
        return Shape(self.time.length(steps), self.across.length(width), channels)

    def steps_read(self) -> StepsRead:
        return SlidingSteps(self.time, lambda time: replace(self, time=time))

    def channel_ties(self) -> ChannelTies:
        return SameChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Affine(BaseLayer):
    """x × scale + shift: BatchNorm, constant arithmetic, position embeddings."""

    scale: np.ndarray  # both are (1 or steps, 1 or width, channels)
    shift: np.ndarray

    @property
    def per_channel(self) -> bool:
        """Whether it is the same at every step and all across the width."""
        return self.scale.shape[:2] == self.shift.shape[:2] == (1, 1)

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def steps_read(self) -> StepsRead:
        return SameStep(self._for_steps)

    def channel_ties(self) -> ChannelTies:
        return SameChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return replace(self, scale=self.scale[..., writes], shift=self.shift[..., writes])

    def _for_steps(self, steps: range) -> Self:
        scale = self.scale[steps] if len(self.scale) > 1 else self.scale
        shift = self.shift[steps] if len(self.shift) > 1 else self.shift
        return replace(self, scale=scale, shift=shift)


Function = Literal[
    "relu", "leaky_relu", "elu", "clip", "tanh", "sigmoid", "gelu", "gelu_tanh", "erf", "softplus",
    "exp", "log", "sqrt", "abs", "sign", "reciprocal", "is_nan", "trunc", "floor", "ceil", "rint",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Activation(_PerChannel):
    """One function of each number."""

    function: Function
    alpha: float = 0.0  # the slope of leaky_relu, the scale of elu, the floor of clip
    beta: float = 0.0  # the ceiling of clip


@dataclass(frozen=True, eq=False)
class Softmax(_PerChannel):
    """Softmax over channels. They share one sum of 1, so none may be removed."""

    log: bool = False

    def channel_ties(self) -> ChannelTies:
        return FixedChannels()


@dataclass(frozen=True, eq=False)
class Normalize(_PerChannel):
    """Zero mean and unit variance over channels. LayerNorm is this and an `Affine`.

    Removing channels shifts the mean and variance a little, which refitting makes up for.
    """

    epsilon: float


COMPARISONS = ("less", "less_or_equal", "equal")  # each gives 1 where it holds, and otherwise 0


@dataclass(frozen=True, eq=False)
class Combine(_PerChannel):
    """Two values of one width and channel count, element by element. A single step meets every step."""

    operation: Literal["add", "sub", "mul", "div", "min", "max", "less", "less_or_equal", "equal"]


@dataclass(frozen=True, eq=False)
class Choose(_PerChannel):
    """The second input where the first is not 0, and the third elsewhere. A single step meets every step."""


@dataclass(frozen=True, eq=False)
class Fill(BaseLayer):
    """Constants in the shape of its input, whose numbers it does not read. Fine-tuning leaves them alone."""

    table: np.ndarray  # (1 or steps, 1 or width, channels)

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def steps_read(self) -> StepsRead:
        return SameStep(lambda steps: replace(self, table=self.table[steps]) if len(self.table) > 1 else self)

    def channel_ties(self) -> ChannelTies:
        return SameChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return replace(self, table=self.table[..., writes])


@dataclass(frozen=True, eq=False)
class Lookup(BaseLayer):
    """An embedding: the row of `weight` for each id in a value of one channel. Negative ids count from the end."""

    weight: np.ndarray  # (ids, channels)

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=self.weight.shape[1])

    def steps_read(self) -> StepsRead:
        return SameStep()

    def channel_ties(self) -> ChannelTies:
        return NewChannels("neurons")

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return replace(self, weight=self.weight[:, writes])


@dataclass(frozen=True, eq=False)
class SoftmaxPool(BaseLayer):
    """Σ values × softmax(scores) over all steps, channel by channel. Both inputs have one shape, of width 1."""

    steps: int

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(steps=1)

    def steps_read(self) -> StepsRead:
        return SlidingSteps(Span(self.steps), lambda span: replace(self, steps=span.taps))

    def channel_ties(self) -> ChannelTies:
        return SameChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Cast(_PerChannel):
    """float64 to float32: the end of a feature step. Compression leaves everything before it alone."""


@dataclass(frozen=True, eq=False)
class Concat(BaseLayer):
    """Joins values along channels."""

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=sum(shape.channels for shape in inputs))

    def steps_read(self) -> StepsRead:
        return SameStep()

    def channel_ties(self) -> ChannelTies:
        return JoinedChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Stack(BaseLayer):
    """Joins values along time: edge padding, a class token, or the steps of a loop that an exporter unrolled."""

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(steps=sum(shape.steps for shape in inputs))

    def steps_read(self) -> StepsRead:
        return JoinedSteps()

    def channel_ties(self) -> ChannelTies:
        return SameChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Select(BaseLayer):
    """Picks, repeats or rearranges numbers within each step."""

    index: np.ndarray  # (width, channels) of positions in the input's flattened step

    def channels(self, source: Shape) -> np.ndarray | None:
        """The input channels that it picks, if it picks the same ones all across an unchanged width."""
        alike = np.array_equal(self.index, self.index[0] + source.channels * np.arange(source.width)[:, None])
        return self.index[0] if alike else None

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].steps, *self.index.shape)

    def steps_read(self) -> StepsRead:
        return SameStep()

    def channel_ties(self) -> ChannelTies:
        return CopiedChannels(self.index)

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return replace(self, index=_without_channels(self.index[:, writes], reads))


@dataclass(frozen=True, eq=False)
class Rearrange(BaseLayer):
    """Moves numbers between time and the other axes, as a linear map or a normalisation over time needs."""

    index: np.ndarray  # (steps, width, channels) of positions in the flattened input

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(*self.index.shape)

    def steps_read(self) -> StepsRead:
        return AllSteps()

    def channel_ties(self) -> ChannelTies:
        return CopiedChannels(self.index.reshape(-1, self.index.shape[2]))

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return replace(self, index=_without_channels(self.index[..., writes], reads))


@dataclass(frozen=True, eq=False)
class TimeMap(BaseLayer):
    """y[t] = Σ over s of x[s] × weight[s, t]: one linear map over time for every channel, so that channels can go."""

    weight: np.ndarray  # (input steps, output steps)

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(steps=self.weight.shape[1])

    def steps_read(self) -> StepsRead:
        return AllSteps()

    def channel_ties(self) -> ChannelTies:
        return SameChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


def _without_channels(index: np.ndarray, stays: np.ndarray) -> np.ndarray:
    """Positions in a flattened value, as they become once it has only the channels that are True in `stays`."""
    row, channel = np.divmod(index, len(stays))
    renumbered = np.cumsum(stays) - 1
    return row * stays.sum() + renumbered[channel]


@dataclass(frozen=True, eq=False)
class Crop(BaseLayer):
    """Keeps the steps [start:stop:stride], with 0 <= start < stop <= steps."""

    start: int
    stop: int
    stride: int = 1

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(steps=len(self.steps_read().steps))

    def steps_read(self) -> CopiedSteps:
        return CopiedSteps(range(self.start, self.stop, self.stride))

    def channel_ties(self) -> ChannelTies:
        return SameChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


Cell = Literal["lstm", "gru", "rnn", "relu_rnn"]


@dataclass(frozen=True, eq=False)
class Recurrent(BaseLayer):
    """One direction of an LSTM, a GRU or a plain RNN over a width-1 value, with every step's output.

    Gates are in ONNX's order: input, output, forget, cell for an LSTM; update, reset, hidden for a GRU.
    A plain RNN has one, with tanh or ReLU. A bidirectional layer is two of these and a `Concat`.
    """

    cell: Cell
    weight: np.ndarray  # (input channels, gates, units)
    recurrence: np.ndarray  # (units, gates, units)
    bias: np.ndarray  # (gates, units), added to the input's product
    recurrence_bias: np.ndarray  # (gates, units), added to the state's product
    reverse: bool = False
    linear_before_reset: bool = False
    int8: Int8 | None = None  # dynamic, and LSTM only: onnxruntime runs nothing else
    first_state: np.ndarray | None = None  # unless it is zero: (1, units), or with an LSTM's memory (2, units)

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].steps, 1, len(self.recurrence))

    def steps_read(self) -> StepsRead:
        return RunningSteps(self.reverse)

    def channel_ties(self) -> ChannelTies:
        return NewChannels("units")

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return replace(
            self,
            weight=self.weight[reads][..., writes],
            recurrence=self.recurrence[writes][..., writes],
            bias=self.bias[:, writes],
            recurrence_bias=self.recurrence_bias[:, writes],
            first_state=None if self.first_state is None else self.first_state[:, writes],
        )


@dataclass(frozen=True, eq=False)
class Attention(BaseLayer):
    """softmax(scale × q·kᵀ + mask)·v over steps. Inputs are q, k and v, of width 1, head after head."""

    heads: int
    scale: float
    mask: np.ndarray | None = None  # (query steps, key steps)

    def shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].steps, 1, inputs[2].channels)

    def steps_read(self) -> StepsRead:
        return QueriedSteps(self._for_steps)

    def channel_ties(self) -> ChannelTies:
        return HeadChannels(self.heads)

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        head_stays = writes.reshape(self.heads, -1)[:, 0]
        return replace(self, heads=int(head_stays.sum()))

    def _for_steps(self, queries: range, keys: range) -> Self:
        return self if self.mask is None else replace(self, mask=self.mask[np.ix_(queries, keys)])


@dataclass(frozen=True, eq=False)
class Trees(BaseLayer):
    """For each row of channels, the sum of the votes of the leaves that it reaches in some decision trees.

    Nodes are numbered through all trees, one tree after another. A leaf's children are the leaf itself.
    """

    roots: np.ndarray  # (trees,)
    features: np.ndarray  # (nodes,): the channel that each looks at
    thresholds: np.ndarray  # (nodes,)
    children: np.ndarray  # (nodes, 3): where to go if that is at most the threshold, above it, and missing
    votes: np.ndarray  # (nodes, output channels)

    def depths(self) -> np.ndarray:
        """For each tree, the most splits on the way to a leaf."""
        depths = np.zeros(len(self.roots), int)
        nodes = self.roots
        while len(splits := nodes[self.children[nodes, 0] != nodes]):
            depths[np.searchsorted(self.roots, splits, side="right") - 1] += 1
            nodes = np.unique(self.children[splits])
        return depths

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=self.votes.shape[1])

    def steps_read(self) -> StepsRead:
        return SameStep()

    def channel_ties(self) -> ChannelTies:
        return FixedChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Opaque(BaseLayer):
    """Operators that ticktrim runs but does not understand. Channels that touch it stay."""

    model: "onnx.ModelProto"  # reads and writes (1, steps, width, channels), inputs in order
    output: Shape
    reason: str
    batched: bool = False  # whether `model` also takes several windows at once

    def shape(self, *inputs: Shape) -> Shape:
        return self.output

    def steps_read(self) -> StepsRead:
        return AllSteps()

    def channel_ties(self) -> ChannelTies:
        return FixedChannels()

    def with_channels(self, reads: np.ndarray, writes: np.ndarray) -> Self:
        return self


# A closed set, so that a `match` over layers can end in `assert_never`.
Layer = (
    Conv | Pool | Affine | Activation | Softmax | Normalize | Combine | Cast | Concat | Select | Crop | Recurrent
    | Attention | Rearrange | TimeMap | Trees | Choose | Fill | Lookup | SoftmaxPool | Stack | Opaque
)  # fmt: skip


def int8_of(layer: Layer) -> Int8 | None:
    """How the layer's products are quantized, if it has any and they are."""
    return layer.int8 if isinstance(layer, Conv | Recurrent) else None
