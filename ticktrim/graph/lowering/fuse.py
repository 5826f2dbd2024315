"""Finds LayerNorm and GELU where an exporter spelt them out in arithmetic.

Every exporter and opset spells them differently, so this goes by what a stretch of layers computes.
"""

import math
from collections.abc import Iterator

import numpy as np

from ticktrim.graph.execute import execute
from ticktrim.graph.layers import Activation, Affine, Combine, Conv, Layer, Normalize, Select, Shape
from ticktrim.graph.network import Network

_MAX_LAYERS = 24  # in one spelling of either function
_MIN_GELU_TANH_LAYERS = 7  # a shorter stretch around a tanh cannot hold GELU's cubic, so it is not worth probing
_FUNCTIONS = ("sqrt", "reciprocal", "relu", "erf", "tanh")  # none has a corner out where no probe would find it
_PROBE_ROWS = 512
_PROBE_EXPONENTS = (-9, 1)  # rows range in size over these powers of ten, so that a wrong epsilon shows
_FIT_TOLERANCE = 1e-5  # as a share of the largest result
_ROUNDING = 3e-7  # a few float32 roundings of 1


def fuse_layernorm_gelu(network: Network, layer: Layer) -> list[Layer] | None:
    """A rewrite: one `Normalize` or GELU and an `Affine`, in place of the arithmetic that ends in `layer`."""
    if not isinstance(layer, Combine) or layer.name in network.doubles:
        return None
    for source, stretch in _stretches(network, layer):
        fused = _guess(network, stretch, f"{layer.name}:fused", source)
        if fused and (affine := _fit_affine(network, layer, fused)):
            return [fused, affine]
    return None


def _guess(network: Network, stretch: list[Layer], name: str, source: str) -> Layer | None:
    """The one layer that the stretch might be, judged by the functions in it."""
    activations = [layer for layer in stretch if isinstance(layer, Activation)]
    functions = [layer.function for layer in activations]
    if functions.count("sqrt") == 1 and any(isinstance(layer, Conv) for layer in stretch):
        root = activations[functions.index("sqrt")]
        under_root = network.by_name.get(root.inputs[0])
        epsilon = float(under_root.shift.flat[0]) if isinstance(under_root, Affine) else 0.0
        return Normalize(name, (source,), epsilon)
    if functions == ["erf"]:
        return Activation(name, (source,), "gelu")
    if functions == ["tanh"] and len(stretch) >= _MIN_GELU_TANH_LAYERS:
        return Activation(name, (source,), "gelu_tanh")
    return None


def _stretches(network: Network, last: Layer) -> Iterator[tuple[str, list[Layer]]]:
    """Each value from which alone plain arithmetic leads to `last`, nearest first, with that arithmetic."""
    stretch: list[Layer] = []
    open_names = {last.name}  # the values that the stretch reads and does not make
    for layer in reversed(network.layers):
        if layer.name not in open_names:
            continue
        if not _is_arithmetic(layer) or len(stretch) == _MAX_LAYERS:
            return
        stretch.append(layer)
        open_names = (open_names - {layer.name}).union(layer.inputs)
        if len(open_names) == 1 and network.shapes[min(open_names)] == network.shapes[last.name]:
            yield min(open_names), stretch


def _is_arithmetic(layer: Layer) -> bool:
    match layer:
        case Activation():
            return layer.function in _FUNCTIONS
        case Affine():
            return layer.per_channel
        case Combine():
            return layer.operation not in ("min", "max")
        case Conv():
            return layer.weight.size == layer.weight.shape[2] and layer.int8 is None  # a sum over channels
    return isinstance(layer, Select)


def _fit_affine(network: Network, layer: Layer, fused: Layer) -> Affine | None:
    """The scale and shift that turn `fused` into `layer` on random probes, if any do."""
    shape = network.shapes[layer.name]
    with_both = network.with_layers([*network.layers, fused])
    results = execute(with_both, {fused.inputs[0]: _probes(shape)}, [fused.name, layer.name])
    x, y = (each.reshape(-1, shape.channels).astype(np.float64) for each in results)
    with np.errstate(all="ignore"):  # least squares for y = x × scale + shift, channel by channel
        centred = x - x.mean(0)
        scale = (centred * y).sum(0) / np.square(centred).sum(0)
        shift = (y - x * scale).mean(0)
        if not np.abs(x * scale + shift - y).max() <= _FIT_TOLERANCE * np.abs(y).max():
            return None
    return Affine(layer.name, (fused.name,), _table(scale, neutral=1), _table(shift, neutral=0))


def _probes(shape: Shape) -> np.ndarray:
    """Random values of this shape, in which each row of channels has a mean and a size of its own.

    One row is zero, since an epsilon that is too small to show anywhere else is what keeps that row finite.
    """
    rng = np.random.default_rng(0)
    rows = (math.ceil(_PROBE_ROWS / (shape.steps * shape.width)), shape.steps, shape.width)
    noise = rng.normal(size=(*rows, shape.channels))
    means = rng.normal(size=(*rows, 1))
    sizes = 10 ** rng.uniform(*_PROBE_EXPONENTS, (*rows, 1))
    sizes.flat[0] = 0
    return (noise + means) * sizes


def _table(fitted: np.ndarray, neutral: float) -> np.ndarray:
    """What differs from `neutral` by rounding alone becomes exactly that, so that the Affine can fold away."""
    return np.where(np.abs(fitted - neutral) < _ROUNDING, neutral, fitted).astype(np.float32)[None, None]
