"""The kinds of CPU that the kernels are compiled for. The kind decides how products are tiled."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from ticktrim.errors import InputError

CPU_VARIABLE = "TICKTRIM_CPU"  # in the environment, it names the kind to use in place of this machine's
ARCHITECTURE = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")


@dataclass(frozen=True)
class Cpu:
    """A kind of CPU. All machines of one kind run the same machine code, and so give the same bits."""

    name: str
    architecture: str
    llvm_name: str
    features: tuple[str, ...] = ()  # the instruction sets that it adds to its architecture, as LLVM spells them


_V2 = ("ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi2", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# For each architecture, from the plainest to the fastest.
CPUS = {
    cpu.name: cpu
    for cpu in [
        Cpu("x86-64", "x86_64", "x86-64"),
        Cpu("x86-64-v2", "x86_64", "x86-64-v2", _V2),
        Cpu("x86-64-v3", "x86_64", "x86-64-v3", _V3),
        Cpu("x86-64-v4", "x86_64", "x86-64-v4", _V4),
        Cpu("x86-64-v4-vnni", "x86_64", "x86-64-v4", (*_V4, "avx512vnni")),
        Cpu("aarch64", "aarch64", "generic"),
    ]
}


def _host_features() -> set[str]:
    description = Path("/proc/cpuinfo")
    if description.exists():
        words = description.read_text().split()
        return {word.replace("sse4_", "sse4.").replace("_", "") for word in words}
    from llvmlite.binding import get_host_cpu_features  # only where there is no other way: LLVM takes 50 MB

    return {feature for feature, is_present in get_host_cpu_features().items() if is_present}


def host_cpus() -> list[Cpu]:
    """The kinds whose code this machine can run. The last is the fastest."""
    features = _host_features()
    kinds = [cpu for cpu in CPUS.values() if cpu.architecture == ARCHITECTURE and features.issuperset(cpu.features)]
    return kinds or [Cpu(ARCHITECTURE, ARCHITECTURE, "generic")]


def cpu_named(name: str) -> Cpu:
    """One of `CPUS`, or this machine's kind for "native"."""
    if name in CPUS:
        return CPUS[name]
    fastest = host_cpus()[-1]
    if name not in ("native", fastest.name):
        raise InputError(f"there is no kind of CPU named {name!r}: choose from native, {', '.join(CPUS)}")
    return fastest


# The kind that this process plans programs and generates kernels for.
CPU = cpu_named(os.environ.get(CPU_VARIABLE) or "native")
CPU_NUMBER = [*CPUS, CPU.name].index(CPU.name)  # as a program's file holds it
X86 = CPU.architecture == "x86_64"
AVX2 = "avx2" in CPU.features
AVX512 = "avx512f" in CPU.features
VNNI = "avx512vnni" in CPU.features

# The limits of a product's tile, whose sums must fit the registers.
TILE_ROWS = 6
INT8_TILE_ROWS = 6 if AVX512 else 4  # bytes that must be widened take more registers
TILE_VECTORS = 5 if AVX512 else 2  # across
TILE_SUMS = 25 if AVX512 else 5  # rows × vectors, in a tile of more than one vector

# Rough figures, which only size slices and choose what to keep in a core's own cache.
PRODUCTS_PER_NS = 100 if AVX512 else 40
FETCHED_BYTES_PER_NS = 100
CACHE_BYTES = 2**20

# On huge pages a program's weights need fewer address translations, and spread evenly in the cache.
HUGE_PAGE = 2**21
LEAST_FOR_HUGE_PAGES = HUGE_PAGE // 8
