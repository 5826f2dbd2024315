"""From widths to a smaller network."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ticktrim.compression.pruning.calibration import LayerSamples, sample_layers, weight_layers, windows_that_fit
from ticktrim.compression.pruning.criteria import Criterion, order_by_l1, order_by_reconstruction
from ticktrim.compression.pruning.refit import refit, refit_readers
from ticktrim.compression.pruning.surgery import Masks, masks_for, remove_channels
from ticktrim.compression.pruning.ties import Group, find_groups
from ticktrim.graph.history import shorten
from ticktrim.graph.network import Network
from ticktrim.graph.trim import trim

HISTORY = "history"  # among widths, the name for how many ticks of the window are read
CALIBRATION_WINDOWS = 8192  # at most: a network with large values takes fewer
Widths = Mapping[str, int]  # by layer, history included; a layer that is not named stays whole


class Pruner:
    """A dense network with the calibration that is needed to cut it any number of ways."""

    def __init__(self, network: Network, windows: np.ndarray, criterion: Criterion = "refit") -> None:
        self.dense = trim(network)
        self.groups = {group.name: group for group in find_groups(self.dense)}
        self.criterion = criterion
        stride = math.ceil(len(windows) / windows_that_fit(self.dense))
        self.windows = np.ascontiguousarray(windows[::stride])
        self._orders: dict[str, np.ndarray] = {}  # by group, its order while all else stays whole

    @cached_property
    def samples(self) -> dict[str, LayerSamples]:
        return sample_layers(self.dense, self.windows)

    @property
    def dense_widths(self) -> dict[str, int]:
        widths = {name: group.width for name, group in self.groups.items()}
        return {HISTORY: self.dense.signature.window, **widths}

    def continuing_from(self, smaller: Network) -> "Pruner":
        """A pruner that cuts `smaller`, which was made from this dense network and perhaps fine-tuned.

        Its last layer is refitted to the dense network's products, so that it does not just repeat `smaller`'s errors.
        """
        pruner = Pruner(smaller, self.windows, self.criterion)
        last = weight_layers(pruner.dense)[-1].name
        own = pruner.samples[last]
        if last in self.samples and self.dense.shapes[last] == pruner.dense.shapes[last]:
            pruner.samples[last] = replace(own, targets=self.samples[last].targets)
        return pruner

    def allows_history(self, history: int) -> bool:
        return shorten(self.dense, history) is not None

    def unfitted(self, widths: Widths) -> Network:
        """The right shapes with unfitted weights: enough to time."""
        kept = {group: np.arange(widths[name]) for name, group in self.groups.items() if name in widths}
        return trim(self._cut(masks_for(self.dense, kept), widths))

    def prune_one(self, name: str, width: int) -> Network:
        """One group cut and its readers refitted. Layers that this leaves alone are the dense ones themselves."""
        group = self.groups[name]
        if name not in self._orders:
            self._orders[name] = self._order(group, masks_for(self.dense, {}))
        masks = masks_for(self.dense, {group: self._orders[name][-width:]})
        pruned = remove_channels(self.dense, masks)
        return refit_readers(pruned, self.dense, masks, self.samples) if self.criterion == "refit" else pruned

    def prune(self, widths: Widths) -> Network:
        """Chooses the units to keep, removes the others and the oldest ticks, and refits every layer."""
        if all(widths.get(name, width) == width for name, width in self.dense_widths.items()):
            return self.dense
        kept: dict[Group, np.ndarray] = {}
        for name, group in reversed(self.groups.items()):  # a unit matters only to the readers that stay
            if widths.get(name, group.width) < group.width:
                kept[group] = self._order(group, masks_for(self.dense, kept))[-widths[name] :]
        masks = masks_for(self.dense, kept)
        pruned = self._cut(masks, widths)
        return trim(refit(pruned, masks, self.samples, self.windows) if self.criterion == "refit" else pruned)

    def _order(self, group: Group, masks: Masks) -> np.ndarray:
        """The group's units, from the first to go to the last."""
        if self.criterion == "l1":
            return order_by_l1(self.dense, group)
        return order_by_reconstruction(self.dense, group, self.samples, masks)

    def _cut(self, masks: Masks, widths: Widths) -> Network:
        history = widths.get(HISTORY, self.dense.signature.window)
        network = shorten(remove_channels(self.dense, masks), history)
        if network is None:
            raise ValueError(f"this network cannot run on a history of {history}")
        return network
