"""Finds the matrix products that are a `TimeMap`.

Any linear map over time can be a `Rearrange`, which makes the steps channels, and a `Conv`. Pruning can then remove
the map's outputs, and no longer the channels before it. So that form is for where the outputs are worth more.
"""

import numpy as np

from ticktrim.graph.dependence import NewChannels, SameChannels
from ticktrim.graph.layers import Layer, TimeMap
from ticktrim.graph.lowering.element_map import OTHER_WINDOW, ElementMap


def as_time_map(elements: ElementMap, rows: np.ndarray, weight: np.ndarray) -> np.ndarray | None:
    """A view of rows @ weight, if each row is one channel of a value through all its steps, and channels can go."""
    own = np.flatnonzero(rows[:, 0] != OTHER_WINDOW)
    source = elements.first_source(rows[own])
    steps, width, channels = elements.shapes[source]
    own = own[np.argsort(rows[own, 0])]
    if steps == 1 or not np.array_equal(rows[own].T, elements.ids(source).reshape(steps, -1)):
        return None
    carriers = _carriers(elements, source)
    outputs = weight.shape[1]
    if carriers is None or source in elements.doubles:
        return None
    if outputs > steps and not any(isinstance(layer, TimeMap) for layer in carriers):
        return None  # the hidden layer of an MLP over time, which holds most of its weights
    name = elements.add(TimeMap, (source,), np.ascontiguousarray(weight))
    order = own.reshape(width, channels) * outputs + np.arange(outputs)[:, None, None]
    return elements.view(name, order, (len(rows), outputs))


def _carriers(elements: ElementMap, name: str) -> list[Layer] | None:
    """The layers that carry the value's channels from the weights that make them. None unless weights make all."""
    carriers = []
    open_names = {name}
    for layer in reversed(elements.layers):
        if layer.name not in open_names:
            continue
        ties = layer.channel_ties()
        if not isinstance(ties, NewChannels | SameChannels):
            return None
        open_names.remove(layer.name)
        if isinstance(ties, SameChannels):
            carriers.append(layer)
            open_names.update(layer.inputs)
    return None if open_names else carriers
