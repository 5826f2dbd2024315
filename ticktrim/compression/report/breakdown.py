"""Width, precision and time of each layer, before and after."""

from dataclasses import replace

import numpy as np

from ticktrim.bundle.manifest import Calls
from ticktrim.compression.candidate import Candidate
from ticktrim.compression.outcome import LayerChange
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.linear import WeightLayer
from ticktrim.compression.pruning.prune import HISTORY, Pruner
from ticktrim.compression.pruning.ties import kind_of
from ticktrim.compression.quantization import precision_of
from ticktrim.engine.model import Model
from ticktrim.graph.layers import Crop, Layer, Select
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature
from ticktrim.measure.engine import time_back_to_back


def layer_changes(pruner: Pruner, dense: Candidate, chosen: Candidate, calls: Calls) -> tuple[LayerChange, ...]:
    rows = {HISTORY: LayerChange(HISTORY, "history", dense.widths[HISTORY], chosen.widths[HISTORY])}
    after = {layer.name: layer for layer in weight_layers(chosen.network)}
    for before in dense.network.layers:
        name = before.name
        if isinstance(before, WeightLayer) and name in after:
            rows[name] = LayerChange(
                name,
                kind_of(before),
                dense.network.shapes[name].channels,
                chosen.network.shapes[name].channels,
                precision_of(before),
                precision_of(after[name]),
                _time_alone_us(dense.network, before, calls),
                _time_alone_us(chosen.network, after[name], calls),
                chosen.precision_reasons.get(name, ""),
            )
        elif name in pruner.groups:
            rows[name] = LayerChange(name, pruner.groups[name].kind, dense.widths[name], chosen.widths[name])
    return tuple(rows.values())


def _time_alone_us(network: Network, layer: WeightLayer, calls: Calls) -> float:
    """The work per tick of a model that is only this layer, less that of a model that does nothing."""
    steps, width, channels = network.shapes[layer.inputs[0]]
    shaped: tuple[Layer, ...] = ()
    if width > 1:  # a tick is flat, so it is first given the shape that the layer reads
        shaped = (Select("shaped", (INPUT,), np.arange(width * channels).reshape(width, channels)),)
    alone = replace(layer, inputs=("shaped" if shaped else INPUT,))
    signature = Signature("window", "signal", steps, width * channels, "float32", "batch,time,features", 1, ())
    models = [_newest_step_of(signature, shaped), _newest_step_of(signature, (*shaped, alone))]
    rows = np.random.default_rng(0).standard_normal((2 * steps, width * channels))
    without_layer, with_layer = time_back_to_back(models, rows, calls)
    return max(with_layer.work_us - without_layer.work_us, 0.0)


def _newest_step_of(signature: Signature, layers: tuple[Layer, ...]) -> Model:
    """A model whose signal is the newest step of the last layer, or of the input if there is no layer."""
    source = layers[-1].name if layers else INPUT
    shape = Network(signature, layers).shapes[source]
    newest = Crop("newest", (source,), shape.steps - 1, shape.steps)
    return Model(Network(replace(signature, signal_shape=shape[1:]), (*layers, newest)), source)
