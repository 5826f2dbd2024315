"""A network's step as one block of memory: tables, weights and scratch space."""

import mmap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ticktrim.engine.kernels import tables
from ticktrim.engine.kernels.cpu import PRODUCTS_PER_NS, TILE_ROWS
from ticktrim.engine.kernels.tables import INBOX, VECTOR_BYTES, Kernel, whole_vectors
from ticktrim.engine.planner.placement import Batch, batches, last_readers, ring_depths
from ticktrim.engine.planner.rules import Derivation
from ticktrim.engine.planner.series import Series
from ticktrim.graph.network import Network

HUGE_PAGE = 2**21
MAX_STATE_BYTES = 2**25


class NoStepError(Exception):
    """Stream calls must run the whole window. The message says why."""


def aligned_zeros(size: int) -> np.ndarray:
    """With a spare vector at the end: kernels read whole vectors, also where a row ends within one."""
    block = np.zeros(size + 2 * VECTOR_BYTES, np.uint8)
    return block[-block.ctypes.data % VECTOR_BYTES :][:size]


def _huge_zeros(size: int) -> np.ndarray:
    """Weights on huge pages need fewer address translations, and spread evenly over the cache."""
    if size < HUGE_PAGE // 8 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_zeros(size)
    pages = mmap.mmap(-1, ((size + VECTOR_BYTES) // HUGE_PAGE + 2) * HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    return block[-block.ctypes.data % HUGE_PAGE :][:size]


class _Arena:
    """Hands out offsets now, and makes the memory once its size is known."""

    def __init__(self, reserved: int) -> None:
        self.size = whole_vectors(reserved)
        self._contents: dict[int, tuple[int, np.ndarray]] = {}

    def reserve(self, size: int) -> int:
        self.size += whole_vectors(size)
        return self.size - whole_vectors(size)

    def put(self, array: np.ndarray | None) -> int:
        if array is None:
            return 0
        if id(array) not in self._contents:
            self._contents[id(array)] = self.reserve(array.nbytes), array
        return self._contents[id(array)][0]

    def filled(self) -> np.ndarray:
        memory = _huge_zeros(self.size)
        for offset, array in self._contents.values():
            memory[offset : offset + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return memory


class Plan:
    """Computes the `wanted` values at each tick. If that is the signal, each stream gets its own copy."""

    def __init__(self, network: Network, wanted: Sequence[str]) -> None:
        derived, signature = Derivation(network, wanted), network.signature
        ordered = batches(derived.series)
        self.signature, self.signal_dtype = signature, derived.dtype(network.output)
        self.tick_size = derived.ticks.size
        self._shared = _Arena(tables.PLAN.itemsize)
        private = _Arena(INBOX + (1 + signature.window) * self.tick_size)
        self._places = {derived.ticks: (INBOX + self.tick_size, signature.window, self.tick_size)}

        is_whole, signal = list(wanted) == [network.output], derived.results[0]
        depths = ({signal: 1} if is_whole else {}) | ring_depths(ordered)
        for series in sorted(depths, key=lambda series: series.slack):  # what an answer reads lies together
            size = whole_vectors(series.size)
            self._places[series] = private.reserve(depths[series] * size), depths[series], size
        self.state_bytes, self.outbox = private.size, self._places[signal][0] if is_whole else 0
        if self.state_bytes > MAX_STATE_BYTES:
            raise NoStepError(f"its open windows would take {self.state_bytes / 2**20:.0f} MiB per symbol")
        self._place_scratch(ordered, derived.results)

        self.levels = 1 + max(series.slack for series in derived.series)
        operations = np.array([self._operation(batch) for batch in ordered], tables.OPERATION)
        header = np.zeros((), tables.PLAN)
        for name, value in {
            "window": signature.window,
            "tick_size": self.tick_size,
            "double_tick": signature.dtype == "float64",
            "outbox": self.outbox,
            "signal_size": signal.size if is_whole else 0,
            "double_signal": self.signal_dtype == np.float64,
            "operations": self._shared.put(operations),
            "operation_count": len(operations),
            "costs": self._shared.put(_costs_ns(ordered, self.levels)),
            "least_levels": TILE_ROWS if any(map(_shares_weights, ordered)) else 1,
            "addresses": self._shared.reserve(8 * _most(operations, "series_count", "positions", "slots")),
            "nonzeros": self._shared.reserve(8 * _most(operations, "slots", "inner")),
        }.items():
            header[name] = value
        self.memory = self._shared.filled()
        self.memory[: header.nbytes].view(tables.PLAN)[0] = header
        self.answer_products = sum(_products(series) for series in derived.series if not series.slack)
        self.values: dict[str, np.ndarray] = {}  # what the latest push delivered, unless it is the signal
        for name, series in zip(wanted, [] if is_whole else derived.results, strict=False):
            content = self.memory[self._places[series][0] :][: series.size]
            self.values[name] = content.view(derived.dtype(name)).reshape(1, *network.shapes[name])

    def _place_scratch(self, ordered: list[Batch], results: list[Series]) -> None:
        """What lives only within a pass belongs to no stream, and takes the space that was last let go."""
        free: dict[int, list[int]] = defaultdict(list)
        scratch = set()
        for batch, finished in zip(ordered, last_readers(ordered), strict=True):
            for series in batch:
                if series not in self._places:
                    # A result outlives the passes that follow it, so it takes no one's space.
                    spare = [] if series in results else free[series.size]
                    self._places[series] = spare.pop() if spare else self._shared.reserve(series.size), 0, 0
                    scratch.add(series)
            for series in reversed(finished):
                if series in scratch:
                    free[series.size].append(self._places[series][0])

    def _operand(self, series: Series, lag: int) -> tuple[int, ...]:
        """An entry of the operand table for the first position, and the pitch to the others."""
        place = self._places.get(series) or (self._shared.put(series.constant), 0, 0)
        return *place, lag, series.pitch

    def _operation(self, batch: Batch) -> tuple[int, ...]:
        recipe, taps, put = batch[0].recipe, batch[0].taps, self._shared.put
        assert recipe
        own = np.arange(recipe.positions)[:, None]
        sources = own if recipe.sources is None else recipe.sources
        across = sources.shape[1]
        # Per position and slot: which operand, and which of its positions.
        which = np.concatenate([[0, 1], np.arange(2, 2 + len(taps)).repeat(across)])
        position = np.hstack([own, own, np.tile(sources, len(taps))])
        entries = [[self._operand(series, 0), *(self._operand(*x) for x in series.operands)] for series in batch]
        operands = np.array(entries, np.int32)[:, None, which].repeat(recipe.positions, axis=1)
        operands[..., 0] += position * operands[..., 4]
        if recipe.padding and position.min() < 0:
            operands[:, position < 0] = self._operand(recipe.padding, 0)
        segments = (np.array(taps, np.int64)[:, None] * across + np.arange(across)).ravel()
        finishes = [(function, put(parameters)) for function, parameters in recipe.finishes]
        fields = {
            **{name: getattr(recipe, name) for name in ("kernel", "variant", "double", "channels", "inner")},
            "positions": recipe.positions,
            "slots": len(which),
            "least_slack": batch[0].slack,
            "series": put(np.array([(series.slack, series.reach) for series in batch], tables.SERIES)),
            "series_count": len(batch),
            "operands": put(operands[..., :4]),
            "segments": put(segments if recipe.targets is None else recipe.targets.astype(np.int64)),
            "weights": put(recipe.weights),
            "weight_rows": recipe.weight_rows,
            "scales": put(recipe.scales),
            "finishes": put(np.array(finishes, tables.FINISH)),
            "finish_count": len(finishes),
        }
        return tuple(fields[name] for name in tables.OPERATION.names or ())


def _most(operations: np.ndarray, *fields: str) -> int:
    return int(np.prod([operations[name] for name in fields], axis=0).max())


def _products(series: Series) -> int:
    recipe = series.recipe
    return recipe.products_per_tap * len(series.taps) if recipe and recipe.weights is not None else 0


def _shares_weights(batch: Batch) -> bool:
    return len(batch) >= TILE_ROWS and _products(batch[0]) > 0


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
