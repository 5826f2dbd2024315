"""Networks for the engine's tests: made by hand or at random, and judged by stock onnxruntime."""

import math
from dataclasses import replace

import numpy as np
import onnx.parser
import onnxruntime

from tests.engine.signals import assert_c_and_score_give
from ticktrim.engine.model import Model
from ticktrim.fidelity import fidelity
from ticktrim.graph import layers as L
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import execute
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature

SMOOTH = ["relu", "leaky_relu", "elu", "clip", "tanh", "sigmoid", "gelu", "gelu_tanh", "erf", "softplus", "abs"]


class Draft:
    """Each method adds a layer, by default on top of the last, and returns its name."""

    def __init__(self, window, features, seed=0, dtype="float32"):
        self.random = np.random.default_rng(seed)
        self.signature = Signature("window", "signal", window, features, dtype, "batch,time,features", "batch", ())
        self.layers, self.shapes, self.top = [], {INPUT: L.Shape(window, 1, features)}, INPUT
        self.dtype = dtype

    def add(self, kind, *settings, on=None, **more):
        inputs = (on or self.top,) if not isinstance(on, tuple) else on
        layer = kind(f"{kind.__name__.lower()}{len(self.layers)}", inputs, *settings, **more)
        self.layers.append(layer)
        self.shapes[layer.name], self.top = layer.shape(*(self.shapes[name] for name in inputs)), layer.name
        self.dtype = "float32" if kind is L.Cast else self.dtype
        return layer.name

    @property
    def shape(self):
        return self.shapes[self.top]

    def numbers(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(self.dtype)

    def conv(self, channels, time=L.Span(), across=L.Span(), on=None, depthwise=False, int8=None):  # noqa: B008
        inner = 1 if depthwise else self.shapes[on or self.top].channels
        weight = self.numbers(time.taps, across.taps, inner, channels, scale=(time.taps * across.taps * inner) ** -0.5)
        return self.add(L.Conv, weight, self.numbers(channels, scale=0.3), time, across, depthwise, int8, on=on)

    def recurrent(self, cell, units, **settings):
        gates, inner = 4 if cell == "lstm" else 3, self.shape.channels
        weights = [self.numbers(rows, gates, units, scale=rows**-0.5) for rows in (inner, units)]
        biases = [self.numbers(gates, units, scale=0.5) for _ in range(2)]
        return self.add(L.Recurrent, cell, *weights, *biases, **settings)

    def activation(self, function):
        return self.add(L.Activation, function, -0.5 if function == "clip" else 0.2, 0.7)

    def affine(self, steps=1, width=1):
        shape = (steps, width, self.shape.channels)
        return self.add(L.Affine, 1 + self.numbers(*shape, scale=0.2), self.numbers(*shape, scale=0.3))

    def opaque(self):
        """An arctangent, for which there is no rule."""
        sizes = ",".join(map(str, self.shape))
        graph = f"g (float[batch,{sizes}] x) => (float[batch,{sizes}] y) {{ y = Atan(x) }}"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {graph}')
        return self.add(L.Opaque, model, self.shape, "Atan: there is no rule for it", True)

    def last(self):
        return self.add(L.Crop, self.shape.steps - 1, self.shape.steps)

    def network(self):
        signal_shape = (math.prod(self.shape),)
        return Network(replace(self.signature, signal_shape=signal_shape), tuple(self.layers))

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def span(self, size, pooling=False, same=False):
        """Any way to slide along `size`; if `same`, one that keeps the size."""
        taps = self.pick(1, 2, 3, 3, 5)
        dilation = 1 if pooling else self.pick(1, 1, 2, 3)
        pad = (taps - 1) * dilation
        before, after = self.pick((pad, 0), (pad // 2, pad - pad // 2), (0, pad), *[(0, 0)] * (0 if same else 2))
        span = L.Span(taps, 1 if same else self.pick(1, 1, 1, 2, 3), dilation, before, after)
        return span if span.length(size) >= 1 else L.Span()

    def grow(self):
        """Adds one random block."""
        steps, width, channels = self.shape
        source, size = self.top, self.pick(1, 3, 8, 16, 17, 40, 70, 100)
        match self.pick(*["conv"] * 3, "depthwise", "pool", "function", "affine", "residual", "branches", "recurrent",
                        "recurrent", "crop", "reshape", "normalize", "anchor"):  # fmt: skip
            case "conv":
                self.conv(size, self.span(steps), self.span(width) if width > 1 else L.Span())
                self.activation(self.pick("relu", *SMOOTH))
            case "depthwise":
                self.conv(channels, self.span(steps), self.span(width), depthwise=True)
            case "pool":
                spans = self.span(steps, pooling=True), self.span(width, pooling=True)
                self.add(L.Pool, self.pick("max", "mean"), *spans, self.pick(False, True))
            case "function":
                self.activation(self.pick(*SMOOTH))
            case "affine":
                self.affine(self.pick(1, 1, steps), self.pick(1, width))
            case "residual":
                self.conv(channels, self.span(steps, same=True))
                self.add(L.Combine, self.pick("add", "sub", "mul", "min", "max"), on=(self.activation("tanh"), source))
            case "branches":
                parts = [self.conv(self.pick(2, 16, 21), self.span(steps, same=True), on=source) for _ in range(2)]
                self.add(L.Concat, on=(*parts, source))
            case "recurrent" if width == 1:
                self.recurrent(self.pick("lstm", "gru"), min(size, 40), linear_before_reset=self.pick(False, True))
            case "crop":
                start = int(self.random.integers(steps // 2 + 1))
                self.add(L.Crop, start, max(start + 1, steps - self.pick(0, 0, 1, 3)), self.pick(1, 1, 2))
            case "reshape":
                rows = self.pick(1, 2, 5) if width == 1 else 1
                self.add(L.Select, self.random.integers(width * channels, size=(rows, min(size, 20))))
            case "normalize" if channels > 7:
                self.add(*self.pick((L.Normalize, 1e-2), (L.Softmax, False), (L.Softmax, True)))
            case "anchor" if steps > 1:
                step = self.pick(0, steps - 1)
                self.add(L.Combine, "sub", on=(source, self.add(L.Crop, step, step + 1)))

    def head(self):
        steps, width, _ = self.shape
        kind = self.pick("last", "last", "flatten", "pool", "every")
        if kind == "last":
            self.last()
        if kind == "pool":
            self.add(L.Pool, self.pick("max", "mean"), L.Span(steps))
        self.conv(3, L.Span(steps if kind == "flatten" else 1), L.Span(width))


def random_network(seed):
    random = np.random.default_rng(seed)
    draft = Draft(int(random.choice([1, 2, 7, 12, 20, 33])), int(random.choice([1, 4, 20])), seed)
    for _ in range(random.integers(1, 7)):
        draft.grow()
    draft.head()
    return draft.network()


def deeplob_like():
    """Convolutions, a centre-padded inception block and an LSTM: every kind of column at once."""
    draft = Draft(24, 8)
    draft.add(L.Select, np.arange(8).reshape(8, 1))
    draft.conv(16, across=L.Span(2, 2))
    draft.conv(16, L.Span(4), L.Span(4))
    trunk = draft.activation("leaky_relu")
    parts = [draft.conv(24, L.Span(taps, before=taps // 2, after=taps // 2), on=trunk) for taps in (3, 5)]
    draft.add(L.Concat, on=(*parts, draft.add(L.Pool, "max", L.Span(3, before=1, after=1), on=trunk)))
    draft.recurrent("lstm", 20)
    draft.last()
    draft.conv(3)
    draft.add(L.Softmax)
    return draft.network()


def quantized(network, method):
    """With every layer that onnxruntime can run in int8 made so. Static ranges come from random windows."""
    signature, names = network.signature, [layer.name for layer in network.layers]
    windows = random_rows(network, 30 * signature.window).reshape(30, signature.window, 1, -1)
    values = {INPUT: windows, **dict(zip(names, execute(network, {INPUT: windows}, names), strict=True))}
    ranges = {name: (float(value.min()), float(value.max())) for name, value in values.items()}
    layers = []
    for layer in network.layers:
        if isinstance(layer, L.Conv) and method == "static":
            layer = replace(layer, int8=L.Int8(ranges[layer.inputs[0]], ranges[layer.name]))
        elif (isinstance(layer, L.Conv) and not layer.depthwise) or getattr(layer, "cell", None) == "lstm":
            layer = replace(layer, int8=L.Int8())
        layers.append(layer)
    return network.with_layers(layers)


def model_of(network):
    """Unchecked, so that a wrong step fails its test instead of falling back."""
    model = Model(network, "test", check=False)
    assert model.streaming.fallback is None
    return model


def random_rows(network, count, seed=1):
    signature = network.signature
    return np.random.default_rng(seed).standard_normal((count, signature.features)).astype(signature.dtype)


def stock_signals(model, signature, rows):
    """From every full window of `rows`, one at a time."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"], sess_options=_one_thread())
    windows = (rows[None, start : start + signature.window] for start in range(len(rows) - signature.window + 1))
    return np.array([session.run(None, {signature.input_name: signature.arrange(w)})[0][0] for w in windows])


def _one_thread():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def streamed(stream, rows, between=lambda stream: stream.prepare()):
    signals = []
    for row in rows:
        signals.append(stream.push(row))
        between(stream)
    return np.array([signal for signal in signals if signal is not None])


def in_random_slices(seed=0):
    random = np.random.default_rng(seed)

    def between(stream):
        for _ in range(random.integers(3)):
            stream.work(random.choice([0, 0.3, 2]))

    return between


def assert_same_signals(network, ticks=30):
    """As onnxruntime's, and identical whenever the left-over work is done."""
    model, rows = model_of(network), random_rows(network, network.signature.window + ticks)
    signals = streamed(model.stream(), rows)
    np.testing.assert_allclose(signals, stock_signals(emit(network), network.signature, rows), 1e-5, 1e-5)
    assert_timing_never_matters(model, rows, signals)


def assert_timing_never_matters(model, rows, signals):
    """Nor does the way of asking. So every layer that the engine's tests cover is covered in C and in `score`."""
    assert_timing_never_matters_to(model.stream, model.signature.window, rows, signals)
    assert_c_and_score_give(signals, model, rows)


def assert_timing_never_matters_to(new_stream, window, rows, signals):
    np.testing.assert_array_equal(streamed(new_stream(), rows, lambda _: None), signals)
    np.testing.assert_array_equal(streamed(new_stream(), rows, in_random_slices()), signals)
    primed, history = new_stream(), window + 2
    primed.prime(rows[:history])
    np.testing.assert_array_equal(streamed(primed, rows[history:], in_random_slices()), signals[3:])


def assert_same_int8_signals(network, ticks=200):
    model, rows = model_of(network), random_rows(network, network.signature.window + ticks, seed=2)
    signals = streamed(model.stream(), rows)
    assert fidelity(signals, stock_signals(emit(network), network.signature, rows)) >= 0.999
    assert_timing_never_matters(model, rows, signals)
