"""The kernels as compiled for other kinds of CPU, each in a process of its own."""

import os
import subprocess
import sys

import pytest
from llvmlite.binding import get_host_cpu_features

from ticktrim.engine.kernels.cache import object_files
from ticktrim.engine.kernels.child import environment_for
from ticktrim.engine.kernels.cpu import ARCHITECTURE, CPUS, cpu_named, host_cpus
from ticktrim.errors import InputError

pytestmark = pytest.mark.skipif(ARCHITECTURE != "x86_64", reason="only x86-64 has several kinds")

EXERCISE = """
from tests.engine import networks
for seed in range(25):
    networks.assert_same_signals(networks.random_network(seed))
networks.assert_same_int8_signals(networks.quantized(networks.deeplob_like(), "static"))
"""


def run(program, cpu):
    environment = os.environ | environment_for(cpu)
    return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("x86-64-v3", [("vfmadd", "ymm"), ("vpmaddwd", "ymm")]),
        ("x86-64-v4-vnni", [("vfmadd", "zmm"), ("vpdpbusd", "zmm")]),
    ],
)
def test_vector_instructions_are_generated(tmp_path, name, instructions):
    (tmp_path / "step.o").write_bytes(*object_files(CPUS[name], "step"))
    lines = subprocess.check_output(["objdump", "-d", tmp_path / "step.o"], text=True).splitlines()
    for instruction, register in instructions:
        assert sum(instruction in line and register in line for line in lines) > 30


@pytest.mark.parametrize("name", ["x86-64", "x86-64-v3"])
def test_plainer_kinds_are_right(name):
    if CPUS[name] not in host_cpus()[:-1]:
        pytest.skip("it is no plainer than this machine")
    done = run(EXERCISE, CPUS[name])
    assert done.returncode == 0, done.stderr


def test_this_machine_is_of_the_kinds_that_llvm_finds():
    has = get_host_cpu_features()
    x86 = [cpu for cpu in CPUS.values() if cpu.architecture == "x86_64"]
    assert host_cpus() == [cpu for cpu in x86 if all(has[feature] for feature in cpu.features)]


def test_code_that_cannot_run_here_is_refused():
    assert "this machine cannot run" in run(EXERCISE, CPUS["aarch64"]).stderr
    with pytest.raises(InputError, match="choose from native, x86-64, "):
        cpu_named("pentium")
