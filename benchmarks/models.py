"""How long lowering takes, and how fast the emitted model is beside the file that it came from."""

import argparse
import time
from collections.abc import Callable

import numpy as np

from benchmarks.publish import publish, real_data, table
from ticktrim.graph.emit import emit
from ticktrim.graph.lower import lower
from ticktrim.graph.session import session
from ticktrim.graph.signature import Signature
from ticktrim.graph.source import read_model
from ticktrim.graph.trim import trim

LOWERINGS = 3
CALLS_PER_ROUND = 200


def bound_call(model: bytes, signature: Signature) -> Callable[[], None]:
    runner = session(model)
    binding = runner.io_binding()
    window = np.random.default_rng(0).normal(size=(1, signature.window, signature.features)).astype(signature.dtype)
    binding.bind_cpu_input(signature.input_name, np.ascontiguousarray(signature.arrange(window)))
    binding.bind_output(signature.output_name)
    return lambda: runner.run_with_iobinding(binding)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(model: bytes, rounds: int) -> list[str]:
    lowering_ms = 1e3 * np.median([seconds(lambda: lower(model)) for _ in range(LOWERINGS)])
    network = lower(model)
    forms = (model, emit(network), emit(trim(network)))
    times = []
    for _ in range(rounds):  # fresh sessions each round: where a session's weights land in the cache matters
        calls = [bound_call(form, network.signature) for form in forms]
        times.append([np.median([seconds(call) for _ in range(CALLS_PER_ROUND)]) for call in calls])
    original, emitted, trimmed = 1e6 * np.median(times, axis=0)
    return [f"{lowering_ms:.0f}", f"{original:.1f}", f"{emitted:.1f}", f"{trimmed:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    rows = [[path.stem, *measure(read_model(path), rounds)] for path in sorted((real_data() / "models").glob("*.onnx"))]
    header = ["model", "lowering, ms", "original, µs", "emitted, µs", "unread steps dropped, µs"]
    publish("benchmarks.md", "emitted", table(header, rows))


if __name__ == "__main__":
    main()
