"""Starts each contender on the server's core, on loopback only, and says how to talk to it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import numpy as np
import psutil

from benchmarks.peers import plain
from benchmarks.peers.load import BUILD, Calls
from ticktrim.client.channel import open_channel
from ticktrim.wire import codec
from ticktrim.wire import inference_pb2 as oip
from ticktrim.wire import signals_pb2 as pb

HERE = Path(__file__).parent
INFERENCE = "/inference.GRPCInferenceService/"
CLIENT_CORE, SERVER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Contender:
    calls: Calls
    signal: Callable[[bytes], bytes]  # from a reply
    pid: int

    def memory_mb(self) -> float:
        return sum(process.memory_info().rss for process in _family(self.pid)) / 1e6

    def pause(self) -> None:
        """An idle server's timers would otherwise fall into the others' tails."""
        for process in _family(self.pid):
            process.suspend()

    @contextmanager
    def running(self) -> Iterator[None]:
        _resume(self.pid)
        yield
        self.pause()


class Servers(ExitStack):
    """Leaving the `with` block ends every process that was started."""

    def triton(self, model: Path, windows: np.ndarray, outputs: int) -> Contender:
        folder, port = self._folder(), free_port()
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        packages = BUILD / "peers/triton/lib" / f"python{version}" / "site-packages"
        home = packages / "pytriton/tritonserver"
        stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
        if not (home / "backends/python" / stub.name).exists():
            shutil.copy(stub, home / "backends/python")
        (folder / "m/1").mkdir(parents=True)
        shutil.copy(model, folder / "m/1/model.onnx")
        shutil.copy(HERE / "triton_model.py", folder / "m/1/model.py")
        shutil.copy(HERE / "runtime.py", folder / "m/1")
        # For the least latency: no batching, and one instance on its one core.
        (folder / "m/config.pbtxt").write_text(
            f"""backend: "python" max_batch_size: 0 instance_group [{{count: 1 kind: KIND_CPU}}]
            input [{{name: "window" data_type: TYPE_FP32 dims: {[1, *windows.shape[1:]]}}}]
            output [{{name: "signal" data_type: TYPE_FP32 dims: [1, {outputs}]}}]"""
        )
        command = [home / "bin/tritonserver", f"--model-repository={folder}", f"--backend-directory={home}/backends"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
        command += ["--grpc-infer-allocation-pool-size=128", "--log-info=false", "--exit-timeout-secs=1"]
        environment = {
            # The backend takes the packages of the first Python on PATH. With numpy 2 its outputs are empty.
            "PATH": f"{BUILD / 'peers/triton/bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages}/nvidia_pytriton.libs",
        }
        pid = self._start(command, folder, port, environment)

        def signal_of(reply: bytes) -> bytes:
            return oip.ModelStreamInferResponse.FromString(reply).infer_response.raw_output_contents[0]

        return Contender(_infer_calls(port, windows), signal_of, pid)

    def mlserver(self, model: Path, windows: np.ndarray) -> Contender:
        folder, port = self._folder(), free_port()
        settings = {"host": "127.0.0.1", "grpc_port": port, "http_port": free_port(), "metrics_endpoint": None}
        # No hop to a worker process, and no log line per request.
        settings |= {"parallel_workers": 0, "debug": False, "gzip_enabled": False}
        runtime = {"name": "m", "implementation": "mlserver_model.Model", "parameters": {"uri": str(model)}}
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / "model-settings.json").write_text(json.dumps(runtime))
        for name in ("mlserver_model.py", "runtime.py"):
            shutil.copy(HERE / name, folder)
        command = [BUILD / "peers/mlserver/bin/mlserver", "start", folder]
        pid = self._start(command, folder, port, {"PYTHONPATH": str(folder)})
        return Contender(
            _infer_calls(port, windows),
            lambda reply: oip.ModelInferResponse.FromString(reply).raw_output_contents[0],
            pid,
        )

    def plain(self, model: Path | None, messages: list[bytes]) -> Contender:
        port = free_port()
        command = [sys.executable, "-m", plain.__name__, str(port), *([model] if model else [])]
        pid = self._start(command, self._folder(), port, {"PYTHONPATH": str(BUILD.parent)})
        return Contender(Calls(f"127.0.0.1:{port}", plain.METHOD, messages), bytes, pid)

    def compiled_echo(self, messages: list[bytes]) -> Contender:
        port = free_port()
        pid = self._start([BUILD / "peers/echo", f"127.0.0.1:{port}"], self._folder(), port, {})
        contender = Contender(Calls(f"127.0.0.1:{port}", plain.METHOD, messages), bytes, pid)
        contender.pause()  # it would take half the core from the servers that start next
        return contender

    def ticktrim(self, model: Path, messages: list[bytes], transport: str = "auto") -> Contender:
        folder, port = self._folder(), free_port()
        command = [sys.executable, "-m", "ticktrim", "serve", model, "--listen", f"127.0.0.1:{port}"]
        # The model under test must be the same from the first tick to the last.
        command += ["--metrics", "127.0.0.1:0", *(["--reprune", "off", "--state", folder] if model.is_dir() else [])]
        pid = self._start(command, folder, port, {"TICKTRIM_TRANSPORT": transport}, model.stem)
        calls = Calls(f"127.0.0.1:{port}", codec.STREAM, messages)
        return Contender(calls, _signal, pid)

    def _folder(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory()))

    def _start(self, command: list, folder: Path, port: int, environment: dict, model: str = "m") -> int:
        log = self._folder() / "log"
        process = subprocess.Popen(
            ["taskset", "-c", str(SERVER_CORE), *command],
            cwd=folder,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment,
            stdout=self.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        self.callback(_stop, process)
        with open_channel(grpc, f"127.0.0.1:{port}", None) as channel:
            for _ in range(600):
                if process.poll() is not None:
                    break
                if _ready(channel, model):
                    return process.pid
                time.sleep(0.1)
        raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")


def tick_messages(windows: np.ndarray) -> list[bytes]:
    return [codec.encode_tick("XET", 0, window[-1]) for window in windows]


def window_messages(windows: np.ndarray) -> list[bytes]:
    return [codec.encode_tick("XET", 0, window, action=pb.ACTION_WINDOW) for window in windows]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _signal(message: bytes) -> bytes:
    reply = codec.PackedReply.FromString(message)
    if reply.status != pb.STATUS_OK:
        raise SystemExit(f"ticktrim gave no signal: {reply}")
    return reply.signal


def _infer_calls(port: int, windows: np.ndarray) -> Calls:
    tensor = {"name": "window", "datatype": "FP32", "shape": [1, *windows.shape[1:]]}
    requests = (
        oip.ModelInferRequest(model_name="m", inputs=[tensor], raw_input_contents=[w.tobytes()]) for w in windows
    )
    return Calls(f"127.0.0.1:{port}", INFERENCE + "ModelStreamInfer", [r.SerializeToString() for r in requests])


def _ready(channel: grpc.Channel, model: str) -> bool:
    try:
        reply = channel.unary_unary(INFERENCE + "ModelReady")(oip.ModelRequest(name=model).SerializeToString(), 1)
    except grpc.RpcError as error:
        return error.code() == grpc.StatusCode.UNIMPLEMENTED  # an echo, or the plain server
    return oip.ModelReadyResponse.FromString(reply).ready


def _family(pid: int) -> list[psutil.Process]:
    return [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]


def _resume(pid: int) -> None:
    for process in _family(pid):
        process.resume()


def _stop(process: subprocess.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        _resume(process.pid)
    process.terminate()  # so that Triton frees its shared memory
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
