"""Matrix products: output = first + Σ segment × weights, for (inner,) segments and (inner, channels) weights.

The output is computed in tiles, a few rows high and a few vectors wide, whose sums stay in registers.
Weights lie in panels a few vectors wide, so that a tile reads them front to back and the next tile finds them in
cache. Every output adds its terms in the same order in a tile of any shape, so results do not depend on how
rows were batched.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from llvmlite import ir

from ticktrim.engine.kernels.call import Call, Row, op_kernel
from ticktrim.engine.kernels.cpu import AVX2, AVX512, INT8_TILE_ROWS, TILE_ROWS, TILE_SUMS, TILE_VECTORS, VNNI
from ticktrim.engine.kernels.simd import FLOAT, FLOATS, HALF_FLOATS, INT, WORD, WORDS, Code, Value, Variable
from ticktrim.engine.kernels.tables import LANES, NONZERO, QUANTIZED, VECTOR_BYTES, ceil_div, offset_of, whole_vectors


@dataclass(frozen=True)
class _Panel:
    """The weights of a few adjacent vectors of output channels: (weight_rows, vectors × LANES)."""

    left: Value  # the offset of those channels in an output row
    weights: Value
    vectors: range  # the offset of each vector within the panel's width
    pitch: Value | int  # bytes from one row of weights to the next
    floats: ir.VectorType = FLOATS  # `HALF_FLOATS` if the channels end within the first half of its one vector

    def weight_row(self, index: Value) -> Value:
        return self.weights + index * self.pitch

    def load(self, kind: ir.Type, address: Value) -> list[Value]:
        return [address.code.load(kind, address, at) for at in self.vectors]

    def start_sums(self, row: Row) -> list[Variable]:
        return [Variable(first) for first in self.load(self.floats, row.first() + self.left)]

    def store_sums(self, row: Row, sums: list[Variable]) -> None:
        output = row.output() + self.left
        for at, total in zip(self.vectors, sums, strict=True):
            output.code.store(total.get(), output, at)


def _panels(code: Code, call: Call, skipped: Value | int = 0) -> Iterator[_Panel]:
    """Generates a loop over the panels, with a body for each width. It leaves out the first `skipped` vectors."""
    for start, size in code.shares(ceil_div(call.channels, LANES) - skipped, TILE_VECTORS):
        left = (start + skipped) * VECTOR_BYTES
        weights = call.weights + left * call.weight_rows
        if AVX512:
            for vectors in _widths(code, size):
                yield _Panel(left, weights, vectors, vectors.stop)
            continue
        # Narrower registers hold a panel's sums for a row or two. More rows take it one vector at a time.
        strip = (call.row_count > TILE_SUMS // TILE_VECTORS).where(1, size)
        for at in code.range(size * VECTOR_BYTES, strip * VECTOR_BYTES):
            for vectors in _widths(code, strip):
                yield _Panel(left + at, weights + at, vectors, size * VECTOR_BYTES)


def _widths(code: Code, count: Value) -> Iterator[range]:
    """Generates a body for each number of vectors across a tile, with the offsets of those vectors."""
    widths = range(1, TILE_VECTORS + 1)
    return code.cases(count - 1, [range(0, width * VECTOR_BYTES, VECTOR_BYTES) for width in widths])


def _tiles(code: Code, call: Call, panel: _Panel, most_rows: int) -> Iterator[list[Row]]:
    """Generates a loop over a panel's tiles, with a body for each height."""
    width = len(panel.vectors)
    most = most_rows if width == 1 else min(most_rows, TILE_SUMS // width)
    for start, size in code.shares(call.row_count, most):
        for height in code.cases(size - 1, range(1, most + 1)):
            yield [call.row(start + index) for index in range(height)]


def _lone_row(code: Code, call: Call) -> Value:
    """If there is just one row, takes its panels two at a time, and returns how many vectors that covered.

    In narrow registers one panel has too few sums to keep the multipliers busy.
    """
    pitch = TILE_VECTORS * VECTOR_BYTES
    pairs = (call.row_count > 1).where(0, ceil_div(call.channels, LANES) // (2 * TILE_VECTORS))
    row = call.row(0)
    for index in code.range(pairs):
        pair = (call.variant > 0).where(pairs - 1 - index, index)  # see `PANEL_ORDERS`
        lefts = [(2 * pair + half) * pitch for half in range(2)]
        vectors = range(0, pitch, VECTOR_BYTES)
        panels = [_Panel(left, call.weights + left * call.weight_rows, vectors, pitch) for left in lefts]
        sums = [panel.start_sums(row) for panel in panels]
        for segment in call.each_segment():
            source = row.segment(segment)
            first_row = call.weight_block(segment) * call.inner
            for k in code.range(call.inner):
                x = code.value(FLOATS, code.load(FLOAT, source, k * 4))
                for panel, panel_sums in zip(panels, sums, strict=True):
                    factors = panel.load(FLOATS, panel.weight_row(first_row + k))
                    for factor, total in zip(factors, panel_sums, strict=True):
                        total.set(x.times_plus(factor, total.get()))
        for panel, panel_sums in zip(panels, sums, strict=True):
            panel.store_sums(row, panel_sums)
    return pairs * (2 * TILE_VECTORS)


@op_kernel
def product(code: Code, call: Call) -> None:
    for whole in _panels(code, call, skipped=0 if AVX512 else _lone_row(code, call)):
        for panel in _narrowed(code, call, whole):
            for tile in _tiles(code, call, panel, TILE_ROWS):
                _multiply(code, call, panel, tile)


def _narrowed(code: Code, call: Call, panel: _Panel) -> Iterator[_Panel]:
    """Where a vector takes several registers, generates a second body for a last vector that is at most half full."""
    if AVX512 or len(panel.vectors) > 1:
        return iter([panel])
    is_over_half_full = call.channels * 4 - panel.left > VECTOR_BYTES // 2
    return code.cases(is_over_half_full.convert("zext", INT), [replace(panel, floats=HALF_FLOATS), panel])


def _multiply(code: Code, call: Call, panel: _Panel, tile: list[Row]) -> None:
    sums = [panel.start_sums(row) for row in tile]
    for segment in call.each_segment():
        sources = [row.segment(segment) for row in tile]
        first_row = call.weight_block(segment) * call.inner
        for k in code.range(call.inner):
            factors = panel.load(panel.floats, panel.weight_row(first_row + k))
            for source, row_sums in zip(sources, sums, strict=True):
                x = code.value(panel.floats, code.load(FLOAT, source, k * 4))
                for factor, total in zip(factors, row_sums, strict=True):
                    total.set(x.times_plus(factor, total.get()))
    for row, row_sums in zip(tile, sums, strict=True):
        panel.store_sums(row, row_sums)


@op_kernel
def narrow_product(code: Code, call: Call) -> None:
    """`product` with the inputs in the lanes, which so few outputs would not fill. Weights are transposed."""
    size = call.inner * 4
    pitch = whole_vectors(size)
    for row in call.each_row():
        for channel in code.range(call.channels):
            total = Variable(code.value(FLOATS, 0.0))
            for segment in call.each_segment():
                source = row.segment(segment)
                weights = call.weights + (call.weight_block(segment) * call.channels + channel) * pitch
                for at in code.range(size, VECTOR_BYTES):
                    x = code.lanes_before(FLOATS, size - at).where(code.load(FLOATS, source, at), 0.0)
                    total.set(x.times_plus(code.load(FLOATS, weights, at), total.get()))
            result = code.load(FLOAT, row.first(), channel * 4) + total.get().across(operator.add).first()
            code.store(result, row.output(), channel * 4)


@op_kernel
def sparse_product(code: Code, call: Call) -> None:
    """`product` for one row that follows a ReLU. Its time goes on fetching weights, and a zero needs none."""
    row = call.row(0)
    count = _list_nonzeros(code, call, row)
    for panel in _panels(code, call):
        sums = panel.start_sums(row)
        for index in code.range(count):
            entry = call.nonzeros + index * NONZERO.itemsize
            x = code.value(FLOATS, code.load(FLOAT, entry, offset_of(NONZERO, "value")))
            factors = panel.load(FLOATS, panel.weight_row(code.field(NONZERO, entry, "weight_row")))
            for factor, total in zip(factors, sums, strict=True):
                total.set(x.times_plus(factor, total.get()))
        panel.store_sums(row, sums)


def _list_nonzeros(code: Code, call: Call, row: Row) -> Value:
    """Lists the row's inputs that are not zero, and counts them. To avoid a branch, a zero is overwritten."""
    count = Variable(code.value(INT, 0))
    for segment in call.each_segment():
        source = row.segment(segment)
        first_row = call.weight_block(segment) * call.inner
        for k in code.range(_is_all_zero(code, source, call.inner * 4).where(0, call.inner)):
            x = code.load(FLOAT, source, k * 4)
            entry = count.get() * NONZERO.itemsize
            code.store(x, call.nonzeros, entry + offset_of(NONZERO, "value"))
            code.store((first_row + k).convert("trunc", WORD), call.nonzeros, entry + offset_of(NONZERO, "weight_row"))
            count.set(count.get() + x.differs(0.0).convert("zext", INT))
    return count.get()


def _is_all_zero(code: Code, source: Value, size: Value) -> Value:
    """Of `size` bytes. A guarded int8 layer's excess nearly always is, and whole vectors show that quickly."""
    marks = Variable(code.value(INT, 0))
    for start in code.range(size, VECTOR_BYTES):
        marks.set(marks.get() + code.load_first(size - start, source + start).differs(0).as_bits())
    return marks.get().equals(0)


def _add_byte_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each 32-bit lane the four products of its unsigned and its signed bytes, exactly."""
    if VNNI:
        return total.code.call("llvm.x86.avx512.vpdpbusd.512", WORDS, total, unsigned, signed)
    if AVX2:
        return total + _sums_of_byte_products(unsigned, signed)
    count = 2 * LANES
    x = unsigned.convert("bitcast", ir.VectorType(ir.IntType(16), count))
    w = signed.convert("bitcast", x.type)
    low_bytes = (x & 255, w << 8 >> 8)
    high_bytes = (x >> 8 & 255, w >> 8)
    wide = ir.VectorType(WORD, count)
    for left, right in (low_bytes, high_bytes):
        # On x86, LLVM makes one pmaddwd of this multiplication and the sum of neighbours.
        products = left.convert("sext", wide) * right.convert("sext", wide)
        total = total + (products.shuffle(range(0, count, 2)) + products.shuffle(range(1, count, 2)))
    return total


def _sums_of_byte_products(unsigned: Value, signed: Value) -> Value:
    """By AVX2's own instructions. The first adds pairs in 16 bits, which `int8.WEIGHT_LIMIT` keeps from saturating."""
    code = unsigned.code
    half = LANES // 2
    as_bytes = ir.VectorType(ir.IntType(8), 4 * half)
    as_pairs = ir.VectorType(ir.IntType(16), 2 * half)
    halves = []
    for start in (0, half):
        x, w = (each.shuffle(range(start, start + half)).convert("bitcast", as_bytes) for each in (unsigned, signed))
        pairs = code.call("llvm.x86.avx2.pmadd.ub.sw", as_pairs, x, w)
        halves.append(code.call("llvm.x86.avx2.pmadd.wd", ir.VectorType(WORD, half), pairs, pairs.like(1)).ir)
    return Value(code, code.builder.shuffle_vector(*halves, WORDS(list(range(LANES)))))


@op_kernel
def int8_product(code: Code, call: Call) -> None:
    """output = first + Σ over segments of (zero × −Σₖ w[k] + Σₖ x[k] × w[k]) × the segment's scale × `scales`.

    A segment's weights are one row of −Σₖ w[k], and then one row for each group of four inputs.
    """
    groups = ceil_div(call.inner, 4)
    for panel in _panels(code, call):
        for tile in _tiles(code, call, panel, INT8_TILE_ROWS):
            for row in tile:
                panel.store_sums(row, panel.start_sums(row))
            for segment in call.each_segment():
                sources = [row.segment(segment) for row in tile]
                first_row = call.weight_block(segment) * (groups + 1)
                negated_sums = panel.load(WORDS, panel.weight_row(first_row))
                zeros = [code.load(WORD, source, offset_of(QUANTIZED, "zero")) for source in sources]
                sums = [[Variable(negated * zero) for negated in negated_sums] for zero in zeros]
                for k in code.range(groups):
                    factors = panel.load(WORDS, panel.weight_row(first_row + 1 + k))
                    for source, row_sums in zip(sources, sums, strict=True):
                        x = code.value(WORDS, code.load(WORD, source, k * 4 + QUANTIZED.itemsize))
                        for factor, total in zip(factors, row_sums, strict=True):
                            total.set(_add_byte_products(total.get(), x, factor))
                for row, source, row_sums in zip(tile, sources, sums, strict=True):
                    output = row.output() + panel.left
                    input_scale = code.load(FLOAT, source, offset_of(QUANTIZED, "scale"))
                    for at, total in zip(panel.vectors, row_sums, strict=True):
                        scale = code.load(FLOATS, call.scales + panel.left, at) * input_scale
                        real = total.get().convert("sitofp", FLOATS)
                        code.store(real.times_plus(scale, code.load(FLOATS, output, at)), output, at)
