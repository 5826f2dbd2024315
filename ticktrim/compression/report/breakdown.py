"""Width, precision and time of each layer, before and after."""

from dataclasses import replace

import numpy as np

from ticktrim.bundle.manifest import Calls
from ticktrim.compression.goal import as_model
from ticktrim.compression.outcome import LayerChange
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.linear import WeightLayer
from ticktrim.compression.pruning.prune import HISTORY, Pruner
from ticktrim.compression.pruning.ties import kind_of
from ticktrim.compression.quantization import precision_of
from ticktrim.compression.workshop import Candidate
from ticktrim.graph.layers import Crop, Layer, Select
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature
from ticktrim.measure import engine as probe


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
                chosen.reasons.get(name, ""),
            )
        elif name in pruner.groups:
            rows[name] = LayerChange(name, pruner.groups[name].kind, dense.widths[name], chosen.widths[name])
    return tuple(rows.values())


def _time_alone_us(network: Network, layer: WeightLayer, calls: Calls) -> float:
    """The work per tick of a model that is only this layer, less that of a model that does nothing."""
    steps, width, channels = network.shapes[layer.inputs[0]]
    shaped: tuple[Layer, ...] = ()
    if width > 1:
        shaped = (Select("shaped", (INPUT,), np.arange(width * channels).reshape(width, channels)),)
    alone = replace(layer, inputs=("shaped" if shaped else INPUT,))
    signature = Signature("window", "signal", steps, width * channels, "float32", "batch,time,features", 1, ())
    models = []
    for layers in (shaped, (*shaped, alone)):
        source = layers[-1].name if layers else INPUT
        shape = Network(signature, layers).shapes[source]
        newest = Crop("newest", (source,), shape.steps - 1, shape.steps)
        models.append(as_model(Network(replace(signature, signal_shape=shape[1:]), (*layers, newest))))
    rows = np.random.default_rng(0).standard_normal((2 * steps, width * channels))
    (_, empty_us), (_, work_us) = probe.hot(models, rows, calls)
    return max(work_us - empty_us, 0.0)
