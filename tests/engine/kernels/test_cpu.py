"""The kernels as compiled for other CPUs, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

ROOT = Path(__file__).parents[3]

EXERCISE = """
from tests.engine import networks
from ticktrim.engine.kernels.passes import RUN_PASS, run_pass
if COMPILE:
    run_pass.compile(RUN_PASS.sig)  # past the cache, which keeps no assembly
for seed in range(25):
    networks.assert_same_signals(networks.random_network(seed))
networks.assert_same_int8_signals(networks.quantized(networks.deeplob_like(), "static"))
print(run_pass.inspect_asm(run_pass.signatures[0]) if COMPILE else len(run_pass.stats.cache_misses))
"""

READ_ONLY = """
import os, sys
def refuse_writes(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise OSError(30, "Read-only file system")
import numba, onnxruntime, scipy.linalg
sys.addaudithook(refuse_writes)
"""


def run(program, cache, **target):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache), "XDG_CACHE_HOME": str(cache), **target}
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("features", "instructions"),
    [
        (["avx", "avx2", "fma"], [("vfmadd", "ymm"), ("vpmaddwd", "ymm")]),
        (["avx512f", "avx512bw", "avx512vl", "avx512vnni", "fma"], [("vfmadd", "zmm"), ("vpdpbusd", "zmm")]),
    ],
)
def test_vector_instructions_are_generated_and_right(tmp_path, features, instructions):
    if not all(get_host_cpu_features().get(feature) for feature in features):
        pytest.skip(f"this CPU lacks one of {features}")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in features)}
    lines = run("COMPILE = True" + EXERCISE, tmp_path, **target).splitlines()
    for name, register in instructions:
        assert sum(name in line and register in line for line in lines) > 30


def test_the_plainest_cpu_is_right_and_its_cache_serves_a_read_only_install(tmp_path):
    program = "COMPILE = False" + EXERCISE
    assert run(program, tmp_path, NUMBA_CPU_NAME="generic").strip() == "1"
    assert run(READ_ONLY + program, tmp_path, NUMBA_CPU_NAME="generic").strip() == "0"


def test_with_no_cache_and_nowhere_to_write_it_still_compiles(tmp_path):
    program = "import numba\nfrom ticktrim.engine.kernels.cache import compiled\n"
    program += "from ticktrim.engine.kernels.tables import whole_vectors\n"
    program += "print(compiled(numba.njit(whole_vectors), numba.int64(numba.int64))(65))"
    assert run(READ_ONLY + program, tmp_path).strip() == "128"
