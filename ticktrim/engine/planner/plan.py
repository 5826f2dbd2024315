"""A network's step as one block of memory: tables, weights and scratch space."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ticktrim.engine.kernels import tables
from ticktrim.engine.kernels.cpu import CACHE_BYTES, FETCHED_BYTES_PER_NS, PRODUCTS_PER_NS, TILE_ROWS
from ticktrim.engine.kernels.tables import INBOX, Kernel, whole_vectors
from ticktrim.engine.planner.memory import Arena, NoStepError
from ticktrim.engine.planner.placement import Batch, batches, last_readers, ring_depths
from ticktrim.engine.planner.rules import Derivation
from ticktrim.engine.planner.series import Series
from ticktrim.graph.network import Network
from ticktrim.graph.signature import Signature

MAX_STATE_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class Plan:
    signature: Signature
    memory: np.ndarray
    tick_size: int
    state_bytes: int
    levels: int  # of slack
    answer_products: int
    signal: tuple[int, np.dtype] | None  # its offset in each stream's memory, if the step computes it
    values: dict[str, np.ndarray]  # otherwise, what the latest push on any stream delivered


def make_plan(network: Network, wanted: Sequence[str]) -> Plan:
    """The step that computes the `wanted` values at each tick."""
    derived, signature = Derivation(network, wanted), network.signature
    ordered, tick_size = batches(derived.series), derived.ticks.size
    signal = derived.results[0] if list(wanted) == [network.output] else None
    layout = _Layout(derived, ordered, signal, signature.window)
    if layout.private.size > MAX_STATE_BYTES:
        raise NoStepError(f"its open windows would take {layout.private.size / 2**20:.0f} MiB per symbol")

    shared, levels = layout.shared, 1 + max(series.slack for series in derived.series)
    first_weights, costs_ns = shared.size, _costs_ns(ordered, levels)
    for batch in ordered:
        if batch[0].recipe and not batch[0].slack:
            shared.put(batch[0].recipe.weights)  # together, in the order in which an answer reads them
    recall_size = min(shared.size - first_weights, CACHE_BYTES)
    operations = np.array([layout.operation(batch) for batch in ordered], tables.OPERATION)
    # Catch-up that pushes those weights out of the cache ends by fetching them again, if that adds little to it.
    recalls = shared.size > CACHE_BYTES // 2 and recall_size / FETCHED_BYTES_PER_NS < costs_ns[-1] / 20
    header = _entry(
        tables.PLAN,
        window=signature.window,
        tick_size=tick_size,
        double_tick=signature.dtype == "float64",
        outbox=layout.places[signal][0] if signal else 0,
        signal_size=signal.size if signal else 0,
        double_signal=network.output in network.doubles,
        operations=shared.put(operations),
        operation_count=len(operations),
        costs=shared.put(costs_ns),
        first_weights=first_weights,
        recall_size=recall_size if recalls else 0,
        least_levels=TILE_ROWS if any(len(batch) >= TILE_ROWS and _products(batch[0]) for batch in ordered) else 1,
        addresses=shared.reserve(8 * _most(operations, "series_count", "positions", "slots")),
        nonzeros=shared.reserve(8 * _most(operations, "slots", "inner")),
    )
    memory = shared.filled()
    memory[: tables.PLAN.itemsize].view(tables.PLAN)[0] = header
    values = {
        name: np.ndarray((1, *network.shapes[name]), derived.dtype(name), memory, layout.places[series][0])
        for name, series in zip(wanted, derived.results, strict=True)
        if series is not signal
    }
    outbox = (layout.places[signal][0], derived.dtype(network.output)) if signal else None
    answer_products = sum(_products(series) for series in derived.series if not series.slack)
    return Plan(signature, memory, tick_size, layout.private.size, levels, answer_products, outbox, values)


class _Layout:
    """Where each series lies: in a ring of each stream's own, or in scratch space that they share."""

    def __init__(self, derived: Derivation, ordered: list[Batch], signal: Series | None, window: int) -> None:
        tick_size = derived.ticks.size
        self.shared, self.private = Arena(tables.PLAN.itemsize), Arena(INBOX + (window + 3) * tick_size)
        self.places = {derived.ticks: (INBOX + tick_size, window, tick_size)}  # offset, depth, size
        depths = ({signal: 1} if signal else {}) | ring_depths(ordered)
        for series in sorted(depths, key=lambda series: series.slack):  # what an answer reads lies together
            size = whole_vectors(series.size)
            self.places[series] = self.private.reserve(depths[series] * size), depths[series], size

        # Scratch takes the space that was last let go, but a result must outlive the passes after it.
        free: dict[int, list[int]] = defaultdict(list)
        for batch, finished in zip(ordered, last_readers(ordered), strict=True):
            for series in batch:
                if series not in self.places:
                    spare = [] if series in derived.results else free[series.size]
                    self.places[series] = spare.pop() if spare else self.shared.reserve(series.size), 0, 0
            for series in reversed(finished):
                if series.recipe and series not in depths:
                    free[series.size].append(self.places[series][0])

    def _operand(self, series: Series, lag: int) -> tuple[int, ...]:
        """An entry of the operand table for the first position, and the pitch to the others."""
        place = self.places.get(series) or (self.shared.put(series.constant), 0, 0)
        return *place, lag, series.pitch

    def operation(self, batch: Batch) -> tuple[int, ...]:
        recipe, taps, put = batch[0].recipe, batch[0].taps, self.shared.put
        assert recipe
        own = np.arange(recipe.positions)[:, None]
        sources = own if recipe.sources is None else recipe.sources
        across = sources.shape[1]
        # Per slot, which operand it reads; and per position and slot, which of that operand's positions.
        which = np.concatenate([[0, 1], np.arange(2, 2 + len(taps)).repeat(across)])
        position = np.hstack([own, own, np.tile(sources, len(taps))])
        entries = [[self._operand(series, 0), *(self._operand(*x) for x in series.operands)] for series in batch]
        operands = np.array(entries, np.int32)[:, None, which].repeat(recipe.positions, axis=1)
        operands[..., 0] += position * operands[..., 4]
        if recipe.padding and position.min() < 0:
            operands[:, position < 0] = self._operand(recipe.padding, 0)
        segments = (np.array(taps, np.int64)[:, None] * across + np.arange(across)).ravel()
        finishes = [(function, put(parameters)) for function, parameters in recipe.finishes]
        return _entry(
            tables.OPERATION,
            kernel=recipe.kernel,
            variant=recipe.variant,
            double=recipe.double,
            channels=recipe.channels,
            inner=recipe.inner,
            positions=recipe.positions,
            slots=len(which),
            least_slack=batch[0].slack,
            series=put(np.array([(series.slack, series.reach) for series in batch], tables.SERIES)),
            series_count=len(batch),
            operands=put(operands[..., :4]),
            segments=put(segments if recipe.targets is None else recipe.targets.astype(np.int64)),
            weights=put(recipe.weights),
            weight_rows=recipe.weight_rows,
            scales=put(recipe.scales),
            finishes=put(np.array(finishes, tables.FINISH)),
            finish_count=len(finishes),
        )


def _entry(table: np.dtype, **fields: int) -> tuple[int, ...]:
    return tuple(fields[name] for name in table.names or ())


def _most(operations: np.ndarray, *fields: str) -> int:
    return int(np.prod([operations[name] for name in fields], axis=0).max())


def _products(series: Series) -> int:
    recipe = series.recipe
    return recipe.products_per_tap * len(series.taps) if recipe and recipe.weights is not None else 0


def _costs_ns(ordered: list[Batch], levels: int) -> np.ndarray:
    """An estimate of the time for all work below each level of slack."""
    costs = np.zeros(levels + 1)
    for batch in ordered:
        recipe = batch[0].recipe
        assert recipe
        # A row on its own waits for its weights to arrive.
        rate = PRODUCTS_PER_NS / (1 if len(batch) * recipe.positions >= 4 else 4)
        rate *= 3 if recipe.kernel == Kernel.INT8_PRODUCT else 1
        per_channel = 0.7 if recipe.kernel == Kernel.CELL else 0.05 * (1 + len(recipe.finishes))
        cost = 10 + _products(batch[0]) / rate + per_channel * recipe.positions * recipe.channels
        np.add.at(costs, [series.slack + 1 for series in batch], cost)
    return costs.cumsum().astype(np.int64)
