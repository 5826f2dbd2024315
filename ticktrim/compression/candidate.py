"""The steps from a target to one finished model, which `compress` and re-pruning both take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ticktrim.bundle.manifest import Latency, Rung
from ticktrim.compression.allocation.search import Allocation, Search, Target
from ticktrim.compression.burn_in import rebuilding_loss
from ticktrim.compression.goal import Method, TimeCosts
from ticktrim.compression.outcome import Curve
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.prune import HISTORY, Pruner, Widths
from ticktrim.compression.quantization import Int8Selection, Probes, choose_int8_layers, precision_of, quantize
from ticktrim.compression.samples import Sample
from ticktrim.engine.model import Model
from ticktrim.graph.network import Network

Allocate = Callable[[Target], list[Allocation]]  # `Search.allocate`

_PROBE_WINDOWS = 384  # enough to rank models and to find ranges
_ALLOCATIONS_TRIED = 2
_LOSS_EXPONENT = 2.0  # pruning's loss grows about as the square of the speed-up: d loss / d log time = 2 × loss
_MIN_LOSS_PER_LOG_TIME = 0.004  # so that int8 has a chance in a model that pruning has cost nothing yet


@dataclass(frozen=True, eq=False)
class Materials:
    """What every candidate of one run is made from and scored on."""

    pruner: Pruner
    curves: Sequence[Curve]
    validation: Sample
    timing_rows: np.ndarray  # consecutive ticks
    time_costs: TimeCosts
    method: Method

    @cached_property
    def probes(self) -> Probes:
        stride = max(1, len(self.pruner.windows) // _PROBE_WINDOWS)
        range_windows = self.pruner.windows[::stride]
        return Probes(range_windows, self.validation.thinned(_PROBE_WINDOWS), self.timing_rows, self.time_costs)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A finished model, with its scores."""

    network: Network
    model: Model
    allocation: Allocation  # what it was built to, with the cost and loss that were expected
    widths: Widths  # every layer's
    fidelity: float  # on validation windows
    relative_cost: float  # as a fraction of the dense model's
    precision_reasons: Mapping[str, str]  # by layer

    @classmethod
    def dense(cls, network: Network, model: Model, widths: Widths) -> "Candidate":
        """The user's model, untouched."""
        allocation = Allocation(widths, relative_cost=1.0, loss=0.0)
        return cls(network, model, allocation, widths, fidelity=1.0, relative_cost=1.0, precision_reasons={})

    def rung(self, file: str, latency: Latency, test_fidelity: float) -> Rung:
        """Its entry in a manifest."""
        widths = {name: width for name, width in self.widths.items() if name != HISTORY}
        precisions = {layer.name: precision_of(layer) for layer in weight_layers(self.network)}
        return Rung(
            file, self.model.version, self.fidelity, test_fidelity, latency, self.widths[HISTORY], widths, precisions
        )


def choose_int8(materials: Materials, target: Target, finetuned: bool = False) -> tuple[Int8Selection, Allocate]:
    """The layers where int8 pays in a model of about the target's cost, and an allocator that times them so.

    This comes before any candidate, since int8 changes the layers' costs and with them the best widths.
    """

    def search_with(int8: Int8Selection | None) -> Search[Model]:
        build = partial(unfitted_model, materials.pruner, int8)
        return Search(materials.curves, build, materials.time_costs, materials.method.allocation, finetuned)

    search = search_with(None)
    in_float = search.allocate(target)[0]
    network = materials.pruner.prune(in_float.widths)
    loss = min(_probed_loss(materials, network), target.max_loss)
    # Under a high floor, the usual minimum would let rounding alone use up all the loss that is allowed.
    minimum = min(_MIN_LOSS_PER_LOG_TIME, target.max_loss / 2)
    loss_per_log_time = max(_LOSS_EXPONENT * loss, minimum)
    int8 = choose_int8_layers(network, materials.method.precision, loss_per_log_time, materials.probes)
    if int8.precisions:  # otherwise the timings so far still hold
        search = search_with(int8)
    return int8, partial(search.allocate, start=in_float)


def unfitted_model(pruner: Pruner, int8: Int8Selection | None, widths: Widths) -> Model:
    """The right shapes and precisions with meaningless weights: quick to make, and good only for timing."""
    network = pruner.unfitted(widths)
    if int8 is not None:
        network = quantize(network, int8.precisions, int8.ranges)
    return Model(network, "unfitted", check=False)


def prune_and_refit(materials: Materials, allocations: Sequence[Allocation]) -> tuple[Allocation, Network]:
    """The curves ignore how layers interact, so the first few allocations are built and the best is kept."""
    tried = allocations[:_ALLOCATIONS_TRIED]
    pruned = [(allocation, materials.pruner.prune(allocation.widths)) for allocation in tried]
    if len(pruned) == 1:
        return pruned[0]
    return min(pruned, key=lambda pair: _probed_loss(materials, pair[1]))


def quantize_and_score(
    materials: Materials, int8: Int8Selection, allocation: Allocation, network: Network
) -> Candidate:
    """The layers of `int8` are calibrated and weighed again, in this network. The others stay float."""
    final = choose_int8_layers(
        network, materials.method.precision, int8.loss_per_log_time, materials.probes, among=int8.precisions
    )
    network = quantize(network, final.precisions, final.ranges)
    model = Model(network, "candidate")
    unseen_by_windows = rebuilding_loss(model, materials.timing_rows) if network.signature.carried else 0
    return Candidate(
        network,
        model,
        allocation,
        widths={**materials.pruner.dense_widths, **allocation.widths},
        fidelity=materials.validation.fidelity_of(model) - unseen_by_windows,
        relative_cost=float(materials.time_costs([model])[0]),
        precision_reasons={**int8.reasons, **final.reasons},
    )


def _probed_loss(materials: Materials, network: Network) -> float:
    return 1 - materials.probes.sample.fidelity_of(Model(network, "candidate"))
