"""Gives every series its place in scratch or in the state, and writes the program."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ticktrim.engine.fallback import NoStepError
from ticktrim.engine.kernels import tables
from ticktrim.engine.kernels.tables import PANEL_ORDERS, Block, Kernel, Slot, whole_vectors
from ticktrim.engine.planner import costs
from ticktrim.engine.planner.arena import Arena
from ticktrim.engine.planner.placement import Batch, in_batches, last_read, ring_depths
from ticktrim.engine.planner.rules import Derivation
from ticktrim.engine.planner.series import Column, Op, Series
from ticktrim.engine.program import AnswerWork, ArrayPlace, Program, huge_page_zeros
from ticktrim.graph.network import Network

MAX_STATE_BYTES = 2**25


def make_program(network: Network, wanted: Sequence[str]) -> Program:
    """The program that computes the `wanted` values at each tick: the network's output, or else a prefix's."""
    signature = network.signature
    derived = Derivation(network, wanted)
    batches = in_batches(derived.series)
    levels = 1 + max(series.slack for series in derived.series)
    signal = derived.results[0] if list(wanted) == [network.output] else None

    layout = _Layout()
    layout.place_ring(derived.ticks, signature.window)
    state_carried = layout.state.size
    first_carried = layout.place_carried(batches)
    layout.place_rings(batches, signal)
    layout.place_temporaries(batches, derived.results)
    program, scratch, state = layout.program, layout.scratch, layout.state
    if state.size > MAX_STATE_BYTES:
        raise NoStepError(f"its open windows would take {state.size / 2**20:.0f} MiB per symbol")

    answer_weights = program.size
    for batch in batches:
        if batch.series[0].slack == 0:
            program.put(batch.op.weights)  # together, in the order in which an answer reads them
    answer_weight_bytes = program.size - answer_weights
    ops = np.array([layout.op_entry(batch) for batch in batches], tables.OP)
    costs_ns = costs.cumulative_ns(batches, levels)
    most_addresses = tables.MAX_TOGETHER * _largest_product(ops, "series_count", "positions", "slots")
    most_inputs = _largest_product(ops, "slots", "inner")

    header = _entry(
        tables.PROGRAM,
        window=signature.window,
        least_ticks=1 if signature.carried else signature.window,
        features=signature.features,
        tick_is_float64=signature.dtype == "float64",
        missing=signature.missing,
        tick_size=derived.ticks.size,
        signal_is_float64=network.output in network.doubles,
        signal_size=signal.size if signal else 0,
        levels=levels,
        least_levels=costs.least_levels(batches),
        answer_weights=answer_weights,
        prefetch_size=costs.prefetch_size(answer_weight_bytes, program.size + scratch.size, costs_ns[-1]),
        op_count=len(ops),
        ops=program.put(ops),
        costs=program.put(costs_ns),
        scratch_tick=scratch.reserve(derived.ticks.size),
        scratch_rows=scratch.reserve(most_addresses * np.dtype(np.int64).itemsize),
        scratch_nonzeros=scratch.reserve(most_inputs * tables.NONZERO.itemsize),
        scratch_size=scratch.block_size,
        state_ticks=layout.places[derived.ticks].offset,
        state_carried=state_carried,
        carried_size=first_carried.nbytes,
        first_carried=program.put(first_carried),
        state_signal=layout.places[signal].offset if signal else 0,
        state_size=state.block_size,
    )
    memory = huge_page_zeros(program.block_size)
    memory[: tables.PROGRAM.itemsize].view(tables.PROGRAM)[0] = header
    program.copy_into(memory)
    memory.flags.writeable = False

    prefix_values = {
        name: ArrayPlace(layout.places[series].offset, (1, *network.shapes[name]), derived.dtype(name))
        for name, series in zip(wanted, derived.results, strict=True)
        if series is not signal
    }
    answer_products = sum(series.products for series in derived.series if series.slack == 0)
    answer_ns = costs.answer_ns(batches, len(derived.layers))
    answer_work = {
        layer.name: AnswerWork(derived.waiting_steps(layer.name), ns)
        for layer, ns in zip(derived.layers, answer_ns, strict=False)
    }
    return Program(signature, memory, answer_products, answer_work, prefix_values)


class _Place(NamedTuple):
    """Where a series lies: the first fields of a `tables.OPERAND`."""

    block: Block
    offset: int
    depth: int = 1  # columns kept
    size: int = 0  # from one of those to the next


class _Layout:
    """Constants lie in the program, series that later passes read in the state, and all others in scratch."""

    def __init__(self) -> None:
        self.program = Arena(tables.PROGRAM.itemsize)
        self.scratch = Arena()
        self.state = Arena(tables.STATE.itemsize)
        self.places: dict[Series, _Place] = {}
        self._calls: Counter[Op] = Counter()

    def place_ring(self, series: Series, depth: int) -> None:
        size = whole_vectors(series.size)
        self.places[series] = _Place(Block.STATE, self.state.reserve(depth * size), depth, size)

    def place_carried(self, batches: list[Batch]) -> np.ndarray:
        """Places the rings of carried state end to end. Returns the bytes that they hold before the first tick."""
        columns = [np.empty(0, np.uint8)]
        for series, depth in ring_depths(batches).items():
            if series.first_column is not None:
                self.place_ring(series, depth)
                columns += [series.first_column.ravel().view(np.uint8)] * depth
        return np.concatenate(columns)

    def place_rings(self, batches: list[Batch], signal: Series | None) -> None:
        depths = ({signal: 1} if signal else {}) | ring_depths(batches)
        for series in sorted(depths, key=lambda series: series.slack):  # what an answer reads lies together
            if series not in self.places:
                self.place_ring(series, depths[series])

    def place_temporaries(self, batches: list[Batch], results: list[Series]) -> None:
        """Each takes the space of its size that was last let go, which is likeliest to be in cache.

        A result takes fresh space, since it is read after the step returns.
        """
        free: dict[int, list[int]] = defaultdict(list)  # offsets, by size
        for batch, no_longer_read in zip(batches, last_read(batches), strict=True):
            for series in batch.series:
                if series not in self.places:
                    can_reuse = free[series.size] and series not in results
                    offset = free[series.size].pop() if can_reuse else self.scratch.reserve(series.size)
                    self.places[series] = _Place(Block.SCRATCH, offset)
            for series in reversed(no_longer_read):
                if series.op and self.places[series].block == Block.SCRATCH:
                    free[series.size].append(self.places[series].offset)

    def op_entry(self, batch: Batch) -> tuple[int, ...]:
        """Puts the batch's tables and weights in the program, and returns its `tables.OP`."""
        op = batch.op
        put = self.program.put
        operands = self._operand_table(batch)
        epilogue = [(tables.EPILOGUE_FUNCTIONS.index(name), put(parameters)) for name, parameters in op.epilogue]
        return _entry(
            tables.OP,
            kernel=op.kernel,
            variant=self._variant(op),
            is_float64=op.is_float64,
            channels=op.channels,
            inner=op.inner,
            positions=op.positions,
            slots=operands.shape[-1],
            least_slack=batch.series[0].slack,
            series_count=len(batch.series),
            series=put(np.array([(series.slack, series.reach) for series in batch.series], tables.SERIES)),
            operands=put(operands),
            segments=put(_segment_table(batch)),
            weights=put(op.weights),
            weight_rows=op.weight_rows,
            scales=put(op.scales),
            epilogue_count=len(epilogue),
            epilogue=put(np.array(epilogue, tables.EPILOGUE)),
        )

    def _variant(self, op: Op) -> int:
        """The calls of one product, such as a recurrent layer's steps, take the `PANEL_ORDERS` in turn."""
        if op.kernel != Kernel.PRODUCT:
            return op.variant
        earlier_calls = self._calls[op]
        self._calls[op] += 1
        return earlier_calls % len(PANEL_ORDERS)

    def _operand_table(self, batch: Batch) -> np.ndarray:
        """`tables.OPERAND`s of shape (series, positions, slots)."""
        op = batch.op
        tap_count = len(batch.taps)
        # (series, 2 + taps): each series' output, its first operand, and a column for each tap.
        columns = [[Column(series, 0), *series.operands] for series in batch.series]
        entries = np.array([[self._operand(column) for column in each] for each in columns], tables.OPERAND)
        pitches = np.array([[column.series.pitch for column in each] for each in columns], np.int32)

        # (slots,): the column that each slot reads. A tap has one slot for each position that it reads.
        tap_columns = Slot.SEGMENTS + np.arange(tap_count).repeat(op.segments_per_tap)
        slot_columns = np.concatenate([[Slot.OUTPUT, Slot.FIRST], tap_columns])
        # (positions, slots): the position that it reads in that column.
        own = np.arange(op.positions)[:, None]
        slot_positions = np.hstack([own, own, np.tile(own if op.sources is None else op.sources, tap_count)])

        table = entries[:, None, slot_columns].repeat(op.positions, axis=1)
        table["offset"] += slot_positions * pitches[:, None, slot_columns]
        is_padding = slot_positions < 0
        if op.padding and is_padding.any():
            table[:, is_padding] = self._operand(Column(op.padding, 0))
        return table

    def _operand(self, column: Column) -> tuple[int, ...]:
        """The `tables.OPERAND` for a column's first position."""
        place = self.places.get(column.series) or _Place(Block.PROGRAM, self.program.put(column.series.constant))
        return (*place, column.lag)


def _segment_table(batch: Batch) -> np.ndarray:
    op = batch.op
    if op.join_targets is not None:
        return op.join_targets.astype(np.int64)
    # Weights have a block for each tap in time and, within that, for each tap across the book.
    first_blocks = np.array(batch.taps, np.int64) * op.segments_per_tap
    return (first_blocks[:, None] + np.arange(op.segments_per_tap)).ravel()


def _entry(table: np.dtype, **fields: int) -> tuple[int, ...]:
    return tuple(fields[name] for name in table.names or ())


def _largest_product(ops: np.ndarray, *fields: str) -> int:
    return int(np.prod([ops[name] for name in fields], axis=0).max())
