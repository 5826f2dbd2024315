"""The exported library, as a C program meets it."""

import os
import re
import shutil
import subprocess
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ticktrim
from testkit.harness import serving
from testkit.stateful import stateful_lstm
from tests.engine import networks
from tests.engine.networks import deeplob_like, model_of, quantized, random_rows
from tests.engine.signals import pushed
from ticktrim.c_library.export import export
from ticktrim.c_library.program_file import program_file
from ticktrim.engine.kernels.cpu import ARCHITECTURE, CPU
from ticktrim.engine.kernels.file_format import CHECKED_FROM, FILE, OpenError
from ticktrim.engine.kernels.tables import Progress, Status
from ticktrim.graph import layers as L
from ticktrim.graph.emit import emit
from ticktrim.graph.lower import lower
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import adapt

EXERCISE = Path(__file__).with_name("exercise.c")
only_on_x86 = pytest.mark.skipif(ARCHITECTURE != "x86_64", reason="it exports for other CPUs from x86-64")


def with_float64(is_cast):
    draft = networks.Draft(6, 5, dtype="float64")
    draft.conv(7, L.Span(3))
    draft.activation("tanh")
    if is_cast:
        draft.add(L.Cast)
    draft.conv(2, L.Span(4))
    return draft.network()


def guarded_int8():
    """The limit is so low that some ticks pass it and others do not."""
    draft = networks.Draft(6, 20)
    draft.conv(70, L.Span(6), int8=L.Int8(limit=2.0))
    draft.activation("relu")
    draft.conv(64, int8=L.Int8(limit=2.0))
    return draft.network()


NETWORKS = {
    "float": deeplob_like,
    "static int8": lambda: quantized(deeplob_like(), "static"),
    "dynamic int8": lambda: quantized(deeplob_like(), "dynamic"),
    "guarded int8": guarded_int8,
    "float64 ticks": lambda: with_float64(is_cast=True),
    "float64 signal": lambda: with_float64(is_cast=False),
    "carried state": lambda: lower(adapt(stateful_lstm(layers=2))),
    **{f"random {seed}": lambda seed=seed: networks.random_network(seed) for seed in range(30)},
}


def run_example(command, rows):
    text = "".join(", ".join(map(repr, row)) + "\n" for row in rows.tolist())
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return np.loadtxt(done.stdout.splitlines(), ndmin=2)


def build_exercise(library, folder, *flags):
    command = ["cc", "-g", *flags, "-pthread", f"-I{library}", EXERCISE, library / "libticktrim.a", "-lm"]
    subprocess.run([*command, "-o", folder / "exercise"], check=True)
    return folder / "exercise"


def run_exercise(command, program, rows, folder):
    """The description's fields, and the signals."""
    rows.astype(np.float32).tofile(folder / "ticks")
    done = subprocess.run([*command, program, folder / "ticks", str(len(rows))], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    description, _, signals = done.stdout.partition(b"\n")
    return description.decode().split("|"), np.frombuffer(signals, np.float32).reshape(len(rows), -1)


@pytest.fixture(scope="module")
def exercise(library, tmp_path_factory):
    return build_exercise(library, tmp_path_factory.mktemp("exercise"), "-fsanitize=address")


def written(network, folder, name="test"):
    (folder / "model.program").write_bytes(program_file(network, name, "0123456789ab"))
    return folder / "model.program"


@pytest.mark.parametrize("name", NETWORKS)
def test_every_way_of_asking_gives_the_bits_of_push(name, library, exercise, tmp_path):
    network = NETWORKS[name]()
    program = written(network, tmp_path)
    rows = random_rows(network, network.signature.window + 20).astype(np.float32)
    expected = pushed(model_of(network), rows).reshape(len(rows), -1)
    np.testing.assert_array_equal(run_example([library / "example", program], rows), expected)
    np.testing.assert_array_equal(run_exercise([exercise], program, rows, tmp_path)[1], expected.astype(np.float32))


def test_every_network_gives_the_servers_replies(library, tmp_path):
    files = [tmp_path / f"{name.replace(' ', '_')}.onnx" for name in NETWORKS if name != "float64 signal"]
    for file in files:
        file.write_bytes(emit(NETWORKS[file.stem.replace("_", " ")]()))
    with serving(*files) as served:
        for file in files:
            model = ticktrim.load(file)
            program = written(model.lowered(), tmp_path)
            rows = random_rows(model, model.signature.window + 3)
            with ticktrim.Client(served.address, model=file.stem) as client:
                replies = [client.push("A", row).signal for row in rows][-4:]
            np.testing.assert_array_equal(run_example([library / "example-shared", program], rows)[-4:], replies)


def test_the_example_finds_the_exported_program(model, library):
    rows = random_rows(model, 30)
    np.testing.assert_array_equal(run_example([library / "example"], rows), pushed(model, rows))
    assert model.version.encode() in (library / "model.program").read_bytes()


def test_names_stay_text(exercise, tmp_path):
    network = with_float64(is_cast=True)
    meaning = Meaning(("bid", "ask %s", '"; */', "量", "e"), ("down", "up"), break_s=1.5)
    network = replace(network, signature=replace(network.signature, meaning=meaning))
    program = written(network, tmp_path, "$(model)")
    description, _ = run_exercise([exercise], program, random_rows(network, 9), tmp_path)
    assert description == ["$(model)", "0123456789ab", "6", "1500000000", *meaning.inputs, *meaning.outputs]


def test_the_machine_code_stays_within_its_memory(model, tmp_path):
    """The address sanitizer sees only code that it compiled, and valgrind runs no AVX-512."""
    export(model, tmp_path, "x86-64-v3" if "avx512f" in CPU.features else None)
    command = ["valgrind", "-q", "--leak-check=full", "--error-exitcode=1", build_exercise(tmp_path, tmp_path)]
    rows = random_rows(model, 30)
    _, signals = run_exercise(command, tmp_path / "model.program", rows, tmp_path)
    np.testing.assert_allclose(signals, pushed(model, rows), atol=1e-5)


@only_on_x86
def test_an_arm_build_runs_under_qemu(model, tmp_path):
    export(model, tmp_path, "aarch64")
    subprocess.run(["make", "-C", tmp_path, "example", "example-shared"], check=True)
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    rows = random_rows(model, 40)
    np.testing.assert_allclose(run_example([*qemu, tmp_path / "example-shared"], rows), pushed(model, rows), atol=1e-5)

    int8 = model_of(quantized(deeplob_like(), "static"))
    export(int8, tmp_path, "aarch64", replace=True)
    np.testing.assert_allclose(run_example([*qemu, tmp_path / "example"], rows), pushed(int8, rows), atol=0.02)


@only_on_x86
def test_a_cpu_that_lacks_the_instructions_is_told_so(model, tmp_path):
    export(model, tmp_path, "x86-64-v3")
    subprocess.run(["make", "-C", tmp_path, "example"], check=True)

    def run_on(cpu):
        return subprocess.run(["qemu-x86_64", "-cpu", cpu, tmp_path / "example"], input=b"", capture_output=True)

    assert run_on("max").returncode == 0
    for cpu in ("qemu64", "Nehalem", "max,-avx2", "max,-xsave"):
        done = run_on(cpu)
        assert done.returncode == 1
        assert b"this CPU lacks the instructions of x86-64-v3" in done.stderr


def with_field(name, value):
    def change(file):
        changed = bytearray(file)
        header = np.ndarray((), FILE, changed)
        header[name] = value
        header["checksum"] = zlib.crc32(changed[CHECKED_FROM:])
        return changed

    return change


def with_flipped_bit(at):
    return lambda file: file[:at] + bytes([file[at] ^ 1]) + file[at:][1:]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda file: b"", "not a program"),
        (lambda file: b"\x08\x09 an ONNX file" * 100, "not a program"),
        (lambda file: file[:20], "damaged or cut short"),
        (lambda file: file[:-1], "damaged or cut short"),
        (lambda file: file + b"\n", "damaged or cut short"),
        *[(with_flipped_bit(at), "damaged") for at in (16, 23, 24, CHECKED_FROM, FILE.itemsize, 5000, -1)],
        (with_field("format_version", 2), "different formats"),
        (with_field("tables", 1), "different formats"),
        (with_field("cpu", 99), f"export it with --cpu {CPU.name}"),
    ],
)
def test_a_bad_program_is_a_clear_error(library, tmp_path, change, complaint):
    (tmp_path / "bad").write_bytes(change((library / "model.program").read_bytes()))
    done = subprocess.run([library / "example", tmp_path / "bad"], input="", capture_output=True, text=True)
    assert done.returncode == 1
    assert complaint in done.stderr


@pytest.mark.parametrize(("name", "complaint"), [("missing", "No such file"), (".", "Is a directory")])
def test_errno_says_why_a_file_cannot_be_read(library, tmp_path, name, complaint):
    assert complaint in subprocess.run([library / "example", tmp_path / name], capture_output=True, text=True).stderr


@pytest.mark.parametrize("line", ["1 2 3", "1 " * 9, "1 " * 7 + "x", "1 " * 6 + "1-1", ""])
def test_the_example_stops_at_a_bad_line(library, line):
    done = subprocess.run([library / "example"], input="0 " * 8 + f"\n{line}\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (1, "nan nan nan\n", "line 2: a tick must be 8 numbers\n")


def test_the_header_has_the_steps_numbers(library):
    declared = dict(re.findall(r"TICKTRIM_(\w+) = (-?\d+)", (library / "ticktrim.h").read_text()))
    defined = {each.name.replace("ANSWERED", "OK"): str(each.value) for each in (*Status, *Progress, *OpenError)}
    assert declared == defined


def test_the_library_offers_only_its_header_and_needs_only_libc_and_libm(library, tmp_path):
    def output(*command):
        return subprocess.check_output(command, text=True, cwd=tmp_path, env={**os.environ, "LC_ALL": "C"})

    header = (library / "ticktrim.h").read_text()
    offered = output("nm", "-D", "--defined-only", "-j", library / "libticktrim.so").split()
    assert sorted(offered) == sorted(re.findall(r"(ticktrim_\w+)\(", header))
    needed = re.findall(r"NEEDED +(\S+?)\.so", output("objdump", "-p", library / "libticktrim.so"))
    assert set(needed) == {"libc", "libm"}

    # All that a push can reach is in the step, which so can neither allocate, lock nor print.
    output("ar", "x", library / "libticktrim.a", "step.o")
    called = set(output("nm", "-u", "-j", "step.o").split()) - {"memset", "memcpy", "memmove"}
    mathematics = output("nm", "-D", "--defined-only", "-j", output("cc", "-print-file-name=libm.so.6").strip())
    assert called <= {name.partition("@")[0] for name in mathematics.split()}


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_cpp_can_link_it(library, tmp_path):
    source = "#include \"ticktrim.h\"\nint main() { return *ticktrim_message(TICKTRIM_OK) != 's'; }"
    command = ["c++", "-Wall", "-Werror", f"-I{library}", "-xc++", "-", "-xnone", library / "libticktrim.a"]
    subprocess.run([*command, "-o", tmp_path / "main"], input=source, text=True, check=True)
    subprocess.run([tmp_path / "main"], check=True)
