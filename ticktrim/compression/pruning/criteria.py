"""Which units to keep. A criterion orders a group's units from the first to go to the last."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ticktrim.compression.pruning.calibration import LayerSamples, weight_layers
from ticktrim.compression.pruning.linear import WeightLayer, matrix, per_input, per_output
from ticktrim.compression.pruning.surgery import Masks
from ticktrim.compression.pruning.ties import Group
from ticktrim.graph.network import Network

Criterion = Literal["refit", "l1"]


def order_by_l1(network: Network, group: Group) -> np.ndarray:
    """By the summed magnitude of the weights that make each unit."""
    scores = np.zeros(group.width + 1)  # the last takes the channels of other groups
    for layer in weight_layers(network):
        if layer.name in group.units:
            np.add.at(scores, per_output(layer, group.units[layer.name]), np.abs(matrix(layer)[:-1]).sum(axis=0))
    return np.argsort(scores[:-1], kind="stable")


def zero_smallest(weights: np.ndarray, ratio: float) -> np.ndarray:
    """Unstructured magnitude pruning: the same shape, with that share of the weights set to zero."""
    pruned = weights.copy()
    pruned.flat[np.argsort(np.abs(weights), axis=None, kind="stable")[: round(ratio * weights.size)]] = 0
    return pruned


@dataclass
class _Reader:
    """One layer's regression on a group's channels, as units are eliminated from it (optimal brain surgeon)."""

    precision: np.ndarray  # (units × k, units × k), for the k inputs that each unit feeds
    weight: np.ndarray  # (units × k, outputs), scaled so that errors are shares of the layer's variance
    makes: np.ndarray  # the unit that each output belongs to, or -1: a recurrent layer reads its own
    k: int

    def costs(self, units: np.ndarray) -> np.ndarray:
        """The error that losing each unit would add, once the others have made up for it."""
        rows = units[:, None] * self.k + np.arange(self.k)
        weight = self.weight[rows]
        moments = weight @ weight.transpose(0, 2, 1)
        blocks = self.precision[rows[:, :, None], rows[:, None, :]]
        return np.trace(np.linalg.solve(blocks, moments), axis1=1, axis2=2)

    def eliminate(self, units: np.ndarray) -> None:
        rows = (units[:, None] * self.k + np.arange(self.k)).ravel()
        share = self.precision[:, rows] @ np.linalg.inv(self.precision[np.ix_(rows, rows)])
        self.weight -= share @ self.weight[rows]
        self.precision -= share @ self.precision[rows]
        self.weight[:, np.isin(self.makes, units)] = 0


def order_by_reconstruction(
    network: Network, group: Group, records: dict[str, LayerSamples], masks: Masks
) -> np.ndarray:
    """Greedily removes the unit that its readers can best do without. Only their outputs in `masks` count."""
    found = (_reader(layer, network, group, records[layer.name], masks) for layer in weight_layers(network))
    readers = [reader for reader in found if reader]
    if not readers:
        return order_by_l1(network, group)
    alive, order = np.arange(group.width), []
    while len(alive) > 1:
        costs = np.sum([reader.costs(alive) for reader in readers], axis=0)
        going = alive[np.argsort(costs, kind="stable")[: max(1, len(alive) // 48)]]
        for reader in readers:
            reader.eliminate(going)
        order.append(going)
        alive = np.setdiff1d(alive, going)
    return np.concatenate([*order, alive])


def _reader(layer: WeightLayer, network: Network, group: Group, record: LayerSamples, masks: Masks) -> _Reader | None:
    reads, writes = (
        group.units.get(name, np.full(network.shapes[name].channels, -1)) for name in (layer.inputs[0], layer.name)
    )
    owners = per_input(layer, reads, writes)
    counts = np.bincount(owners[owners >= 0], minlength=group.width)
    if record.inputs is None or not 0 < counts.min() == counts.max():
        return None
    rows = np.argsort(owners, kind="stable")[-counts.sum() :]
    columns = per_output(layer, masks[layer.name])
    spread = np.sqrt(record.targets[:, columns].var(axis=0).sum()) + 1e-12
    weight = matrix(layer)[np.ix_(rows, columns)].astype(np.float64) / spread
    return _Reader(record.precision[np.ix_(rows, rows)], weight, per_output(layer, writes)[columns], counts[0])
