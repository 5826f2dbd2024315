"""Matrix products, in tiles of rows by vectors whose sums stay in registers.

Weights lie in panels one tile wide, so that a tile reads them front to back and the next tile finds them in
cache. Every output adds its terms in the same order in a tile of any shape: results do not depend on how
rows were batched.
"""

from collections.abc import Iterator

from llvmlite import ir

from ticktrim.engine.kernels.cpu import TILE_ROWS, TILE_SUMS, TILE_VECTORS, VNNI
from ticktrim.engine.kernels.simd import FLOAT, FLOATS, INT, WORD, WORDS, Code, Value, Variable, kernel
from ticktrim.engine.kernels.tables import QUANTIZED_HEADER, VECTOR_BYTES


def _panels(code: Code, channels: Value) -> Iterator[tuple[Value, range]]:
    """Each panel's offset in a row, and its vectors' offsets from there."""
    for start, size in code.shares((channels + 15) // 16, TILE_VECTORS):
        for vectors in code.cases(size - 1, range(1, TILE_VECTORS + 1)):
            yield start * VECTOR_BYTES, range(0, vectors * VECTOR_BYTES, VECTOR_BYTES)


def _tiles(code: Code, rows: Value, count: Value, slots: Value, across: range) -> Iterator[list[Value]]:
    """Where the addresses of each row of a tile are."""
    most = min(TILE_ROWS, TILE_SUMS // len(across))
    for start, size in code.shares(count, most):
        for height in code.cases(size - 1, range(1, most + 1)):
            yield [rows + (start + row) * slots * 8 for row in range(height)]


def _start(code: Code, row: Value, left: Value, across: range) -> list[Variable]:
    return [Variable(code.load(FLOATS, code.load(INT, row, 8) + left, at)) for at in across]


def _store(code: Code, row: Value, left: Value, across: range, sums: list[Variable]) -> None:
    out = code.load(INT, row) + left
    for at, total in zip(across, sums, strict=True):
        code.store(total.get(), out, at)


@kernel
def product(
    code: Code, rows: Value, count: Value, slots: Value, channels: Value, inner: Value, segments: Value,
    weights: Value, weight_rows: Value,
) -> None:  # fmt: skip
    for left, across in _panels(code, channels):
        for tile in _tiles(code, rows, count, slots, across):
            sums = [_start(code, row, left, across) for row in tile]
            for segment in code.range((slots - 2) * 8, 8):
                sources = [code.load(INT, row, segment + 16) for row in tile]
                block = weights + left * weight_rows + code.load(INT, segments, segment) * inner * across.stop
                for k in code.range(inner):
                    factors = [code.load(FLOATS, block, k * across.stop + at) for at in across]
                    for source, row_sums in zip(sources, sums, strict=True):
                        x = code.value(FLOATS, code.load(FLOAT, source, k * 4))
                        for factor, total in zip(factors, row_sums, strict=True):
                            total.set(x.times_plus(factor, total.get()))
            for row, row_sums in zip(tile, sums, strict=True):
                _store(code, row, left, across, row_sums)


@kernel
def sparse_product(
    code: Code, row: Value, slots: Value, channels: Value, inner: Value, segments: Value, weights: Value,
    weight_rows: Value, nonzeros: Value,
) -> None:  # fmt: skip
    """`product` for one row that follows a ReLU. Its time goes on fetching weights, and a zero needs none."""
    size = Variable(code.value(INT, 0))
    for segment in code.range((slots - 2) * 8, 8):
        source, first = code.load(INT, row, segment + 16), code.load(INT, segments, segment) * inner
        for k in code.range(inner):
            x = code.load(FLOAT, source, k * 4)
            code.store(x, nonzeros, size.get())
            code.store((first + k).convert("trunc", WORD), nonzeros, size.get() + 4)
            size.set(size.get() + x.differs(0.0).convert("zext", INT) * 8)
    for left, across in _panels(code, channels):
        sums = _start(code, row, left, across)
        for entry in code.range(size.get(), 8):
            x = code.value(FLOATS, code.load(FLOAT, nonzeros, entry))
            offset = code.load(WORD, nonzeros, entry + 4).convert("zext", INT) * across.stop
            for at, total in zip(across, sums, strict=True):
                factor = code.load(FLOATS, weights + left * weight_rows, offset + at)
                total.set(x.times_plus(factor, total.get()))
        _store(code, row, left, across, sums)


def _add_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each 32-bit lane the four products of its unsigned and its signed bytes, exactly."""
    if VNNI:
        return total.code.call("llvm.x86.avx512.vpdpbusd.512", WORDS, total, unsigned, signed)
    halves, wide = ir.VectorType(ir.IntType(16), 32), ir.VectorType(WORD, 32)
    x, w = unsigned.convert("bitcast", halves), signed.convert("bitcast", halves)
    for left, right in ((x & 255, w << 8 >> 8), (x >> 8 & 255, w >> 8)):
        products = left.convert("sext", wide) * right.convert("sext", wide)  # with the next line, vpmaddwd
        total = total + (products.shuffle(range(0, 32, 2)) + products.shuffle(range(1, 32, 2)))
    return total


@kernel
def int8_product(
    code: Code, rows: Value, count: Value, slots: Value, channels: Value, inner: Value, segments: Value,
    weights: Value, weight_rows: Value, scales: Value,
) -> None:  # fmt: skip
    """A segment's weights are their negated sums, for the zero point, and then groups of four inputs."""
    groups = (inner + 3) // 4
    for left, across in _panels(code, channels):
        for tile in _tiles(code, rows, count, slots, across):
            for row in tile:
                _store(code, row, left, across, _start(code, row, left, across))
            for segment in code.range((slots - 2) * 8, 8):
                sources = [code.load(INT, row, segment + 16) for row in tile]
                first = code.load(INT, segments, segment) * (groups + 1)
                block = weights + left * weight_rows + first * across.stop
                sums = [
                    [Variable(code.load(WORDS, block, at) * code.load(WORD, source, 4)) for at in across]
                    for source in sources
                ]
                for k in code.range(groups):
                    factors = [code.load(WORDS, block, (k + 1) * across.stop + at) for at in across]
                    for source, row_sums in zip(sources, sums, strict=True):
                        x = code.value(WORDS, code.load(WORD, source, k * 4 + QUANTIZED_HEADER))
                        for factor, total in zip(factors, row_sums, strict=True):
                            total.set(_add_products(total.get(), x, factor))
                for row, source, row_sums in zip(tile, sources, sums, strict=True):
                    out, scale = code.load(INT, row) + left, code.load(FLOAT, source)
                    for at, total in zip(across, row_sums, strict=True):
                        unit = code.load(FLOATS, scales + left, at) * scale
                        real = total.get().convert("sitofp", FLOATS)
                        code.store(real.times_plus(unit, code.load(FLOATS, out, at)), out, at)
