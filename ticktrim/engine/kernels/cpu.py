"""What the CPU that numba compiles for can do. It decides how products are tiled."""

import llvmlite.binding
from numba.core import codegen, config

_chosen = config.CPU_FEATURES  # type: ignore[attr-defined]
_flags = (codegen.get_host_cpu_features() if _chosen is None else _chosen).split(",")

X86 = llvmlite.binding.get_process_triple().startswith("x86_64")
AVX512 = "+avx512f" in _flags
VNNI = "+avx512vnni" in _flags

# The limits of a product's tile, whose sums must fit the registers.
TILE_ROWS = 6
TILE_VECTORS = 5 if AVX512 else 2  # across
TILE_SUMS = 25 if AVX512 else 6  # rows × vectors

# Rough figures, which only size slices and choose what to keep in a core's own cache.
PRODUCTS_PER_NS = 100 if AVX512 else 40
FETCHED_BYTES_PER_NS = 100
CACHE_BYTES = 2**20
