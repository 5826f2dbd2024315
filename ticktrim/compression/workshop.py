"""Makes one finished model for a given cost: allocate, prune, refit, fine-tune, quantize."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ticktrim.bundle.manifest import Latency, Rung
from ticktrim.compression.allocation.search import Allocation, Plan, Search
from ticktrim.compression.goal import EngineTimer, as_model, check_choice
from ticktrim.compression.outcome import Curve
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.criteria import Criterion
from ticktrim.compression.pruning.prune import HISTORY, Pruner, Widths
from ticktrim.compression.quantization import Choice, Mode, Ranges, calibrate, choose, precision_of, quantize
from ticktrim.compression.samples import Sample
from ticktrim.engine.model import Model
from ticktrim.graph.network import Network

_QUICK_WINDOWS = 384  # enough to rank models and to find ranges
_PLANS_TRIED = 2
_LOSS_PER_LOG_TIME = 2.0  # pruning's loss grows about as the square of the speed-up
_LEAST_PRICE = 0.004


@dataclass(frozen=True)
class Method:
    """How to compress. Beside the defaults are the baselines that the benchmarks compare them with."""

    precision: Mode = "auto"
    criterion: Criterion = "refit"
    allocation: Allocation = "exact"

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, Mode)
        check_choice("criterion", self.criterion, Criterion)
        check_choice("allocation", self.allocation, Allocation)


@dataclass(frozen=True, eq=False)
class Candidate:
    network: Network
    model: Model
    widths: Widths  # every layer's
    fidelity: float  # on validation windows
    share: float  # of the dense model's cost
    reasons: Mapping[str, str]  # for each layer's precision

    def rung(self, file: str, latency: Latency, test_fidelity: float) -> Rung:
        widths = {name: width for name, width in self.widths.items() if name != HISTORY}
        precisions = {layer.name: precision_of(layer) for layer in weight_layers(self.network)}
        return Rung(
            file, self.model.version, self.fidelity, test_fidelity, latency, self.widths[HISTORY], widths, precisions
        )


class Workshop:
    def __init__(
        self,
        pruner: Pruner,
        curves: Sequence[Curve],
        validation: Sample,
        stopwatch: EngineTimer,
        method: Method,
        tuned: bool = False,
    ) -> None:
        """`tuned` says that `make` will be given a fine-tuner, which changes what is cheap to lose."""
        self.search = Search(pruner, curves, stopwatch, method.allocation, tuned)
        self.can_shrink = bool(curves)
        self._pruner, self._validation, self._stopwatch = pruner, validation, stopwatch
        self._mode = method.precision
        self._quick = validation.thinned(_QUICK_WINDOWS)
        self._range_windows = pruner.windows[:: max(1, len(pruner.windows) // _QUICK_WINDOWS)]
        self._choice: Choice | None = None
        self._price = _LEAST_PRICE

    def plans(self, share: float, most_loss: float) -> list[Plan]:
        """The first call also settles where int8 pays at about this size, since that changes the best widths."""
        if self._choice is None:
            network = self._pruner.prune(self.search.plans(share, most_loss)[0].widths)
            loss = min(1 - self._quick.fidelity_of(as_model(network)), most_loss)
            # Under a high floor, even the least price would let rounding alone use up all the room.
            self._price = max(_LOSS_PER_LOG_TIME * loss, min(_LEAST_PRICE, most_loss / 2))
            self._choice, ranges = self._choose_precision(network, None)
            self.search.use_int8(self._choice.precisions, ranges)
        return self.search.plans(share, most_loss)

    def make(self, plans: list[Plan], tune: Callable[[Network], Network] | None) -> tuple[Candidate, Plan]:
        """The curves ignore how layers interact, so the likeliest plans are built and the better one is kept."""
        assert self._choice is not None
        built = [(self._pruner.prune(plan.widths), plan) for plan in plans[:_PLANS_TRIED]]
        if len(built) > 1:
            built.sort(key=lambda pair: -self._quick.fidelity_of(as_model(pair[0])))
        network, plan = built[0]
        if tune and network is not self._pruner.dense:
            network = tune(network)
        choice, ranges = self._choose_precision(network, self._choice)
        network = quantize(network, choice.precisions, ranges)
        model = as_model(network)
        candidate = Candidate(
            network,
            model,
            {**self._pruner.dense_widths, **plan.widths},
            self._validation.fidelity_of(model),
            float(self._stopwatch.shares([model])[0]),
            {**self._choice.reasons, **choice.reasons},
        )
        return candidate, plan

    def _choose_precision(self, network: Network, earlier: Choice | None) -> tuple[Choice, Ranges]:
        """After the first time, only the layers that gained then are weighed again."""
        among = None if earlier is None else earlier.precisions
        needed = self._mode != "float" and among != {}
        ranges = calibrate(network, self._range_windows) if needed else {}
        return choose(network, ranges, self._mode, self._price, self._quick, self._stopwatch, among), ranges
