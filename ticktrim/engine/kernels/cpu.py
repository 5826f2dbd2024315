"""What the CPU that numba compiles for can do. It decides how products are tiled."""

import llvmlite.binding
from numba.core import codegen, config

_chosen = config.CPU_FEATURES  # type: ignore[attr-defined]
_flags = (codegen.get_host_cpu_features() if _chosen is None else _chosen).split(",")

X86 = llvmlite.binding.get_process_triple().startswith("x86_64")
AVX512 = "+avx512f" in _flags
VNNI = "+avx512vnni" in _flags

# A product's tile of sums must fit the registers: at most this many rows, vectors across, and both.
TILE_ROWS, TILE_VECTORS, TILE_SUMS = (6, 5, 25) if AVX512 else (6, 2, 6)

# Rough figures, which only size slices and choose what to keep in a core's own cache.
PRODUCTS_PER_NS = 100 if AVX512 else 40
FETCHED_BYTES_PER_NS = 100
CACHE_BYTES = 2**20
