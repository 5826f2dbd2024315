"""Seeded random networks of typed layers, for property tests."""

import numpy as np

from ticktrim.graph.layers import (
    Activation,
    Affine,
    Attention,
    Combine,
    Concat,
    Conv,
    Crop,
    Normalize,
    Pool,
    Recurrent,
    Select,
    Shape,
    Softmax,
    Span,
)
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature

_LAYOUTS = ("batch,time,features", "batch,1,time,features", "batch,features,time")
_FUNCTIONS = ("relu", "leaky_relu", "elu", "clip", "tanh", "sigmoid", "gelu", "gelu_tanh", "erf", "softplus", "abs")


def random_network(seed, blocks=None):
    """A float32 network of 1 to 5 blocks and a head. `blocks` limits their kinds to some of `BLOCKS`."""
    composer = _Composer(seed)
    x = INPUT
    if composer.chance(0.3):
        x = composer.add(Select, x, np.arange(composer.shapes[x].channels).reshape(-1, composer.pick(1, 2)))
    for _ in range(composer.pick(1, 2, 3, 4, 5)):
        x = getattr(composer, composer.pick(*(blocks or BLOCKS)))(x)
    steps, _, channels = composer.shapes[composer.head(x)]
    window, _, features = composer.shapes[INPUT]
    shape = (channels,) if steps == 1 else (steps, channels)
    layout, batch = composer.pick(*_LAYOUTS), composer.pick(1, "batch")
    return Network(
        Signature("window", "signal", window, features, "float32", layout, batch, shape), (*composer.layers,)
    )


BLOCKS = ("conv", "pool", "affine", "normalize", "residual", "branches", "gate", "crop", "shuffle", "cell", "attend")


class _Composer:
    def __init__(self, seed):
        self.rng, self.layers = np.random.default_rng(seed), []
        self.shapes = {INPUT: Shape(self.pick(1, 5, 8, 13, 16, 24), 1, self.pick(2, 4, 6, 8))}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def normal(self, *shape, scale=1.0):
        return self.rng.normal(0, scale, shape).astype(np.float32)

    def add(self, kind, inputs, *fields, **options):
        inputs = (inputs,) if isinstance(inputs, str) else inputs
        layer = kind(f"{kind.__name__.lower()}{len(self.layers)}", inputs, *fields, **options)
        self.layers.append(layer)
        self.shapes[layer.name] = layer.shape(*(self.shapes[name] for name in inputs))
        return layer.name

    def span(self, size, same=False, dilations=(1, 1, 2, 3)):
        """Unpadded, causal or centred."""
        span = Span(self.pick(1, 2, 3, 4), 1 if same else self.pick(1, 1, 1, 2), self.pick(*dilations))
        if span.taps == 1 or (size == 1 and self.chance(0.8)):
            return Span(stride=span.stride if size > 1 else 1)
        if not same and span.reach <= size and self.chance(0.5):
            return span
        before = self.pick(span.reach - 1, span.reach // 2)
        return span._replace(before=before, after=span.reach - 1 - before)

    def linear(self, x, channels, time=None, across=None, depthwise=False):
        time, across = time or Span(), across or Span()
        taps = (time.taps, across.taps, 1 if depthwise else self.shapes[x].channels)
        weight = self.normal(*taps, channels, scale=np.prod(taps) ** -0.5)
        return self.add(Conv, x, weight, self.normal(channels, scale=0.3), time, across, depthwise)

    def activate(self, x):
        function = self.pick(*_FUNCTIONS, "relu", "relu")
        return self.add(
            Activation, x, function, *{"leaky_relu": [0.1], "elu": [1.0], "clip": [-0.8, 1.2]}.get(function, [])
        )

    def narrow(self, x):
        width = self.shapes[x].width
        return x if width == 1 else self.linear(x, self.pick(4, 7), across=Span(width))

    def conv(self, x, channels=None, same=False):
        steps, width, inputs = self.shapes[x]
        depthwise = channels in (None, inputs) and self.chance(0.2)
        channels = inputs if depthwise else channels or self.pick(3, 4, 8, 17)
        return self.activate(self.linear(x, channels, self.span(steps, same), self.span(width, same), depthwise))

    def pool(self, x, same=False):
        spans = (self.span(size, same, dilations=(1,)) for size in self.shapes[x][:2])
        kind = self.pick("max", "mean")
        return self.add(Pool, x, kind, *spans, kind == "mean" and self.chance(0.5))

    def affine(self, x):
        steps, width, channels = self.shapes[x]
        shape = (self.pick(1, 1, steps), self.pick(1, 1, width), channels)
        return self.add(Affine, x, 1 + self.normal(*shape, scale=0.5), self.normal(*shape, scale=0.5))

    def normalize(self, x):
        return self.affine(self.add(Normalize, self.linear(x, 8), 1e-3))

    def residual(self, x):
        other = self.conv(x, self.shapes[x].channels, same=True)
        return self.add(Combine, (x, other), self.pick("add", "add", "sub", "min", "max"))

    def branches(self, x):
        return self.add(Concat, (self.conv(x, same=True), self.pool(x, same=True), self.conv(x, same=True)))

    def gate(self, x):
        steps, _, channels = self.shapes[x]
        source = self.add(Pool, x, "mean", Span(steps)) if self.chance(0.3) else x
        return self.add(Combine, (self.add(Activation, self.linear(source, channels), "sigmoid"), x), "mul")

    def crop(self, x):
        steps = self.shapes[x].steps
        return self.add(Crop, x, self.pick(0, steps // 3), steps - self.pick(0, 0, steps // 4), self.pick(1, 1, 2))

    def shuffle(self, x):
        size = self.shapes[x].width * self.shapes[x].channels
        return self.add(Select, x, self.rng.integers(size, size=(self.pick(1, 1, 2), self.pick(3, 6))))

    def cell(self, x):
        x, cell, units = self.narrow(x), self.pick("lstm", "gru"), self.pick(3, 8, 17)
        gates, inputs = 4 if cell == "lstm" else 3, self.shapes[x].channels
        weights = [self.normal(rows, gates, units, scale=rows**-0.5) for rows in (inputs, units)]
        variant = cell == "gru" and self.chance(0.5)
        return self.add(
            Recurrent, x, cell, *weights, *self.normal(2, gates, units, scale=0.3), self.chance(0.15), variant
        )

    def attend(self, x):
        x, heads, steps = self.narrow(x), self.pick(1, 2, 3), self.shapes[x].steps
        mask = np.triu(np.full((steps, steps), -np.inf, np.float32), 1) if self.chance(0.5) else None
        return self.add(Attention, tuple(self.linear(x, heads * size) for size in (4, 4, 3)), heads, 0.5, mask)

    def head(self, x):
        steps, width, _ = self.shapes[x]
        match self.pick("last", "last", "flatten", "mean", "per tick"):
            case "last":
                x = self.add(Crop, x, steps - 1, steps)
            case "flatten":
                x = self.activate(self.linear(x, 9, Span(steps), Span(width)))
            case "mean":
                x = self.add(Pool, x, "mean", Span(steps))
        x = self.linear(x, 3, across=Span(self.shapes[x].width))
        return self.add(Softmax, x, self.chance(0.2)) if self.chance(0.6) else x
