"""Which units to keep. A criterion orders a group's units from the first to go to the last."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ticktrim.compression.pruning.calibration import LayerSamples, weight_layers
from ticktrim.compression.pruning.linear import WeightLayer, matrix, per_input, per_output
from ticktrim.compression.pruning.surgery import Masks
from ticktrim.compression.pruning.ties import NO_UNIT, Group
from ticktrim.graph.network import Network

Criterion = Literal["refit", "l1"]

_UNITS_PER_REMOVAL = 48  # each round removes one in this many of the units left, and at least one
_LEAST_SPREAD = 1e-12  # so that a layer with constant outputs does not divide by zero


def order_by_l1(network: Network, group: Group) -> np.ndarray:
    """By the summed magnitude of the weights that make each unit."""
    scores = np.zeros(group.width)
    for layer in weight_layers(network):
        if layer.name in group.units:
            units = per_output(layer, group.units[layer.name])
            magnitudes = np.abs(matrix(layer)[:-1]).sum(axis=0)
            np.add.at(scores, units[units != NO_UNIT], magnitudes[units != NO_UNIT])
    return np.argsort(scores, kind="stable")


def zero_smallest(weights: np.ndarray, ratio: float) -> np.ndarray:
    """Unstructured magnitude pruning: the same shape, with that share of the weights set to zero."""
    pruned = weights.copy()
    smallest_first = np.argsort(np.abs(weights), axis=None, kind="stable")
    pruned.flat[smallest_first[: round(ratio * weights.size)]] = 0
    return pruned


@dataclass
class _Reader:
    """One layer's regression on a group's channels, as units are eliminated from it (optimal brain surgeon)."""

    inverse_covariance: np.ndarray  # (inputs, inputs), with each unit's inputs next to each other
    weight: np.ndarray  # (inputs, outputs), scaled so that errors are shares of the layer's variance
    output_units: np.ndarray  # the unit that each output belongs to, if any: a recurrent layer reads its own
    inputs_per_unit: int

    def costs(self, units: np.ndarray) -> np.ndarray:
        """The error that losing each unit would add, once the others have made up for it.

        That is trace(B⁻¹·W·Wᵀ), for the unit's weights W and its block B of the inverse covariance.
        """
        rows = self._rows(units)
        weight = self.weight[rows]
        moments = weight @ weight.transpose(0, 2, 1)
        blocks = self.inverse_covariance[rows[:, :, None], rows[:, None, :]]
        return np.trace(np.linalg.solve(blocks, moments), axis1=1, axis2=2)

    def eliminate(self, units: np.ndarray) -> None:
        """Moves the units' weights to the inputs that best predict theirs."""
        rows = self._rows(units).ravel()
        inverse = self.inverse_covariance
        compensation = inverse[:, rows] @ np.linalg.inv(inverse[np.ix_(rows, rows)])
        self.weight -= compensation @ self.weight[rows]
        self.inverse_covariance -= compensation @ inverse[rows]
        self.weight[:, np.isin(self.output_units, units)] = 0

    def _rows(self, units: np.ndarray) -> np.ndarray:
        """(units, inputs of one unit)"""
        return units[:, None] * self.inputs_per_unit + np.arange(self.inputs_per_unit)


def order_by_reconstruction(
    network: Network, group: Group, samples: dict[str, LayerSamples], masks: Masks
) -> np.ndarray:
    """Greedily removes the unit that its readers can best do without. Only their outputs in `masks` count."""
    found = (_reader(layer, network, group, samples[layer.name], masks) for layer in weight_layers(network))
    readers = [reader for reader in found if reader]
    if not readers:
        return order_by_l1(network, group)
    alive = np.arange(group.width)
    order = []
    while len(alive) > 1:
        costs = np.sum([reader.costs(alive) for reader in readers], axis=0)
        count = max(1, len(alive) // _UNITS_PER_REMOVAL)
        going = alive[np.argsort(costs, kind="stable")[:count]]
        for reader in readers:
            reader.eliminate(going)
        order.append(going)
        alive = np.setdiff1d(alive, going)
    return np.concatenate([*order, alive])


def _reader(layer: WeightLayer, network: Network, group: Group, sample: LayerSamples, masks: Masks) -> _Reader | None:
    """None unless the layer reads every unit equally often and is narrow enough for least squares."""
    reads, writes = (
        group.units.get(name, np.full(network.shapes[name].channels, NO_UNIT)) for name in (layer.inputs[0], layer.name)
    )
    input_units = per_input(layer, reads, writes)
    counts = np.bincount(input_units[input_units != NO_UNIT], minlength=group.width)
    if sample.inputs is None or not 0 < counts.min() == counts.max():
        return None
    by_unit = np.argsort(input_units, kind="stable")
    rows = by_unit[input_units[by_unit] != NO_UNIT]
    columns = per_output(layer, masks[layer.name])
    spread = np.sqrt(sample.targets[:, columns].var(axis=0).sum()) + _LEAST_SPREAD
    return _Reader(
        inverse_covariance=sample.inverse_covariance[np.ix_(rows, rows)],
        weight=matrix(layer)[np.ix_(rows, columns)].astype(np.float64) / spread,
        output_units=per_output(layer, writes)[columns],
        inputs_per_unit=counts[0],
    )
