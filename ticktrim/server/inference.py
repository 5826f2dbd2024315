"""The Open Inference Protocol (KServe v2), with Triton's streams and sequences."""

import asyncio
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from ticktrim.flags import FLAGS
from ticktrim.runtime.counters import is_expired
from ticktrim.runtime.limits import BATCH_WINDOWS, Refusal, check_symbol
from ticktrim.runtime.runtime import Runtime
from ticktrim.runtime.sender_clock import SenderClock
from ticktrim.runtime.sequences import Connection, Owner
from ticktrim.server import tensors
from ticktrim.server.inference_metadata import find_model, metadata_methods, parse
from ticktrim.server.methods import Bidirectional, Methods, Unary
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.wire import inference_pb2 as oip

SERVICE = "inference.GRPCInferenceService"

_PARAMETER_TYPES: dict[str, tuple[type, ...]] = {
    # Triton's. It also keeps for itself all names that begin with "triton_".
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),  # in microseconds
    "headers": (str,),
    "binary_data_output": (bool,),
    # ticktrim's own.
    "sequence_number": (int,),
    "event_time_ns": (int,),
    "send_time_ns": (int,),
    "rows_after_gap": (int,),
}
_TYPE_NAMES = {int: "an integer", str: "a string", bool: "a boolean"}
_NEVER_NEGATIVE = ("timeout", "sequence_number", "rows_after_gap")


class _Answer(NamedTuple):
    signals: list[bytes]
    flags: int
    latency_ns: int


def inference_methods(serving: ServingLoop) -> Methods:
    async def infer(message: bytes, received_ns: int, connection: Connection) -> bytes:
        return await InferConversation(serving, connection, is_stream=False).answer_once(message, received_ns)

    return {
        **metadata_methods(serving),
        "ModelInfer": Unary(infer),
        "ModelStreamInfer": Bidirectional(lambda connection: InferConversation(serving, connection, is_stream=True)),
    }


class InferConversation:
    """Answers `ModelInferRequest`s: those of one stream, or one unary call."""

    def __init__(self, serving: ServingLoop, connection: Connection, is_stream: bool) -> None:
        self._runtimes = serving.runtimes
        self._runtime = serving.runtime  # of the request in hand
        self._calls = serving.calls
        self._connection = connection
        self._is_stream = is_stream
        self._sender = SenderClock() if is_stream else None
        self._owned: dict[Runtime, Owner] = {}  # the sequences that end with the stream

    async def answer_once(self, message: bytes, received_ns: int) -> bytes:
        response = oip.ModelInferResponse()
        await self._infer(message, response, received_ns)
        return response.SerializeToString()

    async def answer(self, message: bytes, received_ns: int) -> bytes:
        reply = oip.ModelStreamInferResponse()
        try:
            await self._infer(message, reply.infer_response, received_ns)
        except Refusal as refusal:
            self._runtime.counters.errors[refusal.reason] += 1
            reply.error_message = str(refusal)
        reply.infer_response.parameters["triton_final_response"].bool_param = True  # its clients wait for this
        return reply.SerializeToString()

    def close(self) -> None:
        for runtime, keys in self._owned.items():
            while keys:
                runtime.sequences.end(keys.pop())

    async def _infer(self, message: bytes, response: oip.ModelInferResponse, received_ns: int) -> None:
        request = parse(oip.ModelInferRequest, message)
        response.id = request.id
        runtime = self._runtime = find_model(self._runtimes, request.model_name, request.model_version)
        model = runtime.model
        self._signature = model.signature
        self._doubles = model.signature.dtype == "float64"
        response.model_name = runtime.name
        response.model_version = model.version
        windows = tensors.read_windows(request, self._signature)
        parameters = _parameters(request)
        send_time_ns = parameters.get("send_time_ns", 0)
        timeout_ns = 1000 * parameters.get("timeout", 0)
        expired = timeout_ns != 0 and is_expired(timeout_ns, received_ns, send_time_ns)
        if parameters.get("sequence_id"):
            if len(windows) > 1:
                raise tensors.wrong_shape(request, self._signature)
            answer = self._step(windows[0], parameters, received_ns, expired)
            response.parameters["warming_up"].bool_param = not answer.signals and not expired
            if expired:  # not an error, after which a client would send the tick again
                runtime.counters.expired += 1
                response.parameters["expired"].bool_param = True
        else:
            self._check_batch(request, windows, parameters)
            if expired:
                raise Refusal("expired", f"the request waited longer than its timeout of {timeout_ns // 1000} µs")
            answer = await self._batch(windows, received_ns, send_time_ns)
        shape = (len(answer.signals), *self._signature.signal_shape)
        response.outputs.add(name=self._signature.output_name, datatype="FP32", shape=shape)
        response.raw_output_contents.append(b"".join(answer.signals))
        response.parameters["latency_ns"].int64_param = answer.latency_ns
        for name, bit in FLAGS.items():
            if answer.flags & bit:
                response.parameters[name].bool_param = True

    async def _batch(self, windows: np.ndarray, received_ns: int, send_time_ns: int) -> _Answer:
        """Each window is a tick of its own, and others get their turn between. The flags are those of any."""
        runtime = self._runtime
        model = runtime.model
        signals: list[bytes] = []
        all_flags = 0
        for window in windows:
            if signals:
                await self._let_others_in()
                received_ns = perf_counter_ns()
            signal, flags = runtime.predict(window.tobytes(), self._doubles, model)
            latency_ns, stale = runtime.counters.count_answer(received_ns, send_time_ns, self._sender, "window")
            signals.append(signal)
            all_flags |= flags | stale
        return _Answer(signals, all_flags, latency_ns)

    def _check_batch(self, request: oip.ModelInferRequest, windows: np.ndarray, parameters: dict[str, Any]) -> None:
        if parameters.get("sequence_start") or parameters.get("sequence_end"):
            raise Refusal("malformed", "a sequence needs an id: send a sequence_id other than 0")
        if windows.shape[1] != self._signature.window:
            raise tensors.wrong_shape(request, self._signature)
        if len(windows) > BATCH_WINDOWS:
            raise Refusal("limit", f"the batch has {len(windows)} windows: send at most {BATCH_WINDOWS}")

    async def _let_others_in(self) -> None:
        self._calls.begin_reply()  # so that SIGTERM waits for the rest of the batch
        try:
            await asyncio.sleep(0)
        finally:
            self._calls.end_reply()

    def _step(self, rows: np.ndarray, parameters: dict[str, Any], received_ns: int, expired: bool) -> _Answer:
        """One call of a sequence: a tick, or history whose last row is answered."""
        runtime = self._runtime
        key = parameters["sequence_id"]
        if type(key) is str:
            check_symbol(key)
        starts = parameters.get("sequence_start", False)
        number = parameters.get("sequence_number", 0)
        if not starts and 1 < len(rows) < self._signature.window:
            raise Refusal("shape", f"{len(rows)} ticks came at once: send history with sequence_start")
        if starts or len(rows) > 1:
            runtime.checked_rows(rows.tobytes(), self._doubles)  # refuses bad ones before anything is replaced
        owner = self._owned.setdefault(runtime, set()) if self._is_stream else None
        symbol = runtime.sequences.use(key, self._connection, owner, starts)
        try:
            if len(rows) > 1:
                symbol.check_order(number)
                after_gap = parameters.get("rows_after_gap")  # it counts the last row too
                runtime.prime(symbol, rows[:-1], 0, 0, after_gap - 1 if after_gap else None)
            row = rows[-1].tobytes()
            signal = runtime.push(symbol, row, self._doubles, number, parameters.get("event_time_ns", 0), expired)
            send_time_ns = parameters.get("send_time_ns", 0)
            latency_ns, stale = runtime.counters.count_answer(received_ns, send_time_ns, self._sender)
            symbol.flags |= stale
            runtime.record(symbol, row, signal)
            return _Answer([] if signal is None else [signal], symbol.flags, latency_ns)
        finally:
            if parameters.get("sequence_end"):
                runtime.sequences.end(key)


def _parameters(request: oip.ModelInferRequest) -> dict[str, Any]:
    """Refuses an unknown one: a misspelt name would turn off a check in silence."""
    values = {}
    for name in request.parameters:
        if name.startswith("triton_"):
            continue
        if name not in _PARAMETER_TYPES:
            raise Refusal("malformed", f"the parameter {name[:32]!r} is unknown: use {', '.join(_PARAMETER_TYPES)}")
        parameter = request.parameters[name]
        choice = parameter.WhichOneof("parameter_choice")
        value: Any = choice and getattr(parameter, choice)
        if type(value) not in _PARAMETER_TYPES[name]:
            wanted = " or ".join(_TYPE_NAMES[kind] for kind in _PARAMETER_TYPES[name])
            raise Refusal("malformed", f"{name} has the wrong type: send {wanted}")
        if name in _NEVER_NEGATIVE and value < 0:
            raise Refusal("malformed", f"{name} is {value}: send 0 or more")
        if name.endswith("_ns") and value >= 2**63:
            raise Refusal("malformed", f"{name} is {value}: send a signed 64-bit integer")
        values[name] = value
    return values
