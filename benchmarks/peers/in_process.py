"""No network: onnxruntime, OpenVINO and ticktrim called from Python, on the same core."""

import sys
from collections.abc import Callable
from time import perf_counter_ns, sleep

import numpy as np

import ticktrim
from benchmarks.peers.cases import CYCLE, Case, require_same
from benchmarks.peers.load import BUILD
from benchmarks.peers.runtime import Runtime

ONNXRUNTIME, OPENVINO = PEERS = ("onnxruntime", "OpenVINO")
PREDICT, PUSH, WORK = "ticktrim `predict`", "ticktrim `push`", "`push` and its catch-up"
BLOCK = 32


def measure(case: Case, scale: float) -> dict[str, list[float]]:
    """µs per call. A sleep of 1 ms comes before each, as between ticks; contenders take turns by blocks."""
    model = ticktrim.load(case.model)
    model.warm()
    stream = model.stream()
    stream.prime(case.windows[-1])
    stream.prepare()
    runtime = Runtime(case.model)
    calls: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        ONNXRUNTIME: runtime,
        OPENVINO: _openvino(case),
        PREDICT: model.predict,
        PUSH: lambda window: stream.push(window[-1]),
    }
    times_us: dict[str, list[float]] = {name: [] for name in [*calls, WORK]}
    for start in range(0, max(round(CYCLE * scale), BLOCK), BLOCK):
        places = np.arange(start, start + BLOCK) % CYCLE
        for name, call in calls.items():
            signals = []
            for window in case.windows[places]:
                sleep(0.001)
                began_ns = perf_counter_ns()
                signals.append(call(window))
                times_us[name].append((perf_counter_ns() - began_ns) / 1e3)
                if name == PUSH:
                    stream.prepare()
                    times_us[WORK].append((perf_counter_ns() - began_ns) / 1e3)
            require_same(np.reshape(signals, (BLOCK, -1)), case.signals[places], f"{name} on {case.name}")
    return times_us


def onnxruntime_us(case: Case) -> float:
    """Back to back, which is its best."""
    runtime, moments_ns = Runtime(case.model), []
    for window in case.windows[:200]:
        runtime(window)
        moments_ns.append(perf_counter_ns())
    return float(np.median(np.diff(moments_ns))) / 1e3


def _openvino(case: Case) -> Callable[[np.ndarray], np.ndarray]:
    sys.path.insert(0, str(BUILD / "peers/openvino"))
    import openvino

    core = openvino.Core()
    model = core.read_model(case.model)
    model.reshape([1, *case.windows.shape[1:]])
    # Left to itself it may compute in bfloat16, which gives other signals.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    source, result = request.get_input_tensor().data, request.get_output_tensor().data

    def run(window: np.ndarray) -> np.ndarray:
        source[0] = window
        request.infer(share_outputs=True)
        return result.copy()

    return run
