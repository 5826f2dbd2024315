"""Attention for a block of queries: softmax(scale × q·kᵀ + mask)·v, head by head.

Each lane of a vector is one query, and a *group* is a vector's worth of queries. So the softmax needs no sum across
lanes, heads may have any size, keys and values are read where they lie, and no query's result depends on another's.
"""

import math
from collections.abc import Iterator

from ticktrim.engine.kernels.call import Call, Row, op_kernel
from ticktrim.engine.kernels.cpu import TILE_ROWS
from ticktrim.engine.kernels.functions import exp_below_one
from ticktrim.engine.kernels.simd import FLOAT, FLOATS, Code, Value, Variable
from ticktrim.engine.kernels.tables import ATTENTION, LANES, VECTOR_BYTES, ceil_div, offset_of


@op_kernel
def attend(code: Code, call: Call) -> None:
    """The first operand is the mask, (groups, keys, LANES). The segments are the queries, the keys and the values.

    The output is (groups, channels, LANES), and is followed by room for one group's queries and one head's scores.
    """
    for row in call.each_row():
        block = _Block(code, call, row)
        for group in code.range(block.groups):
            block.transpose_queries(group)
            for head in code.range(block.heads):
                peak = block.score(group, head)
                total = block.exponentiate(peak)
                block.mix_values(group, head, 1.0 / total)


def _tiles(code: Code, count: Value) -> Iterator[list[Value]]:
    """Generates a loop over range(count) in runs whose sums fit the registers, with a body for each length."""
    for start, size in code.shares(count, TILE_ROWS):
        for length in code.cases(size - 1, range(1, TILE_ROWS + 1)):
            yield [start + index for index in range(length)]


class _Block:
    """Generates the stages of attention for one row's queries."""

    def __init__(self, code: Code, call: Call, row: Row) -> None:
        self._code = code
        self._row = row
        self._channels = call.channels
        self.heads = code.field(ATTENTION, call.scales, "heads")
        self._queries = code.field(ATTENTION, call.scales, "queries")
        self._keys = code.field(ATTENTION, call.scales, "keys")
        self._key_size = code.field(ATTENTION, call.scales, "key_size")
        self._value_size = call.channels // self.heads
        self._mask_stride = code.field(ATTENTION, call.scales, "mask_stride")
        self._scale = code.load(FLOAT, call.scales, offset_of(ATTENTION, "scale"))
        self.groups = ceil_div(self._queries, LANES)
        self._mask = row.first()
        self._output = row.output()
        self._transposed = self._output + self.groups * call.channels * VECTOR_BYTES
        self._scores = self._transposed + self.heads * self._key_size * VECTOR_BYTES

    def transpose_queries(self, group: Value) -> None:
        """Lays the group's scaled queries out as (channels, LANES). Lanes past the last query hold no meaning."""
        code = self._code
        first = group * LANES
        for lane in code.range((self._queries - first).at_most(LANES)):
            query = self._row.segment(first + lane)
            target = self._transposed + lane * 4
            for channel in code.range(self.heads * self._key_size):
                code.store(code.load(FLOAT, query, channel * 4) * self._scale, target, channel * VECTOR_BYTES)

    def score(self, group: Value, head: Value) -> Value:
        """Writes each key's score, and returns the greatest."""
        code = self._code
        first_channel = head * self._key_size
        queries = self._transposed + first_channel * VECTOR_BYTES
        mask = self._mask + group * self._mask_stride
        peak = Variable(code.value(FLOATS, -math.inf))
        for tile in _tiles(code, self._keys):
            keys = [self._row.segment(self._queries + key) + first_channel * 4 for key in tile]
            sums = [Variable(code.load(FLOATS, mask, key * VECTOR_BYTES)) for key in tile]
            for channel in code.range(self._key_size):
                query = code.load(FLOATS, queries, channel * VECTOR_BYTES)
                for key, total in zip(keys, sums, strict=True):
                    total.set(query.times_plus(code.load(FLOAT, key, channel * 4), total.get()))
            for key, total in zip(tile, sums, strict=True):
                code.store(total.get(), self._scores, key * VECTOR_BYTES)
                peak.set(peak.get().at_least(total.get()))
        return peak.get()

    def exponentiate(self, peak: Value) -> Value:
        """Turns each score into exp(score − peak), and returns their sum."""
        code = self._code
        total = Variable(code.value(FLOATS, 0.0))
        for at in code.range(self._keys * VECTOR_BYTES, VECTOR_BYTES):
            weight = exp_below_one(code.load(FLOATS, self._scores, at) - peak)
            code.store(weight, self._scores, at)
            total.set(total.get() + weight)
        return total.get()

    def mix_values(self, group: Value, head: Value, factor: Value) -> None:
        """Writes factor × Σ weight × value for each of the head's channels."""
        code = self._code
        for tile in _tiles(code, self._value_size):
            first_channel = head * self._value_size + tile[0]
            sums = [Variable(code.value(FLOATS, 0.0)) for _ in tile]
            for key in code.range(self._keys):
                weight = code.load(FLOATS, self._scores, key * VECTOR_BYTES)
                value = self._row.segment(self._queries + self._keys + key) + first_channel * 4
                for index, total in enumerate(sums):
                    total.set(weight.times_plus(code.load(FLOAT, value, index * 4), total.get()))
            output = self._output + (group * self._channels + first_channel) * VECTOR_BYTES
            for index, total in enumerate(sums):
                code.store(total.get() * factor, output, index * VECTOR_BYTES)
