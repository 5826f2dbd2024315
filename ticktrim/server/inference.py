"""The Open Inference Protocol (KServe v2), with Triton's streams and sequences."""

import asyncio
from time import perf_counter_ns
from typing import Any

import numpy as np

from ticktrim.runtime.limits import BATCH_WINDOWS, Refusal, check_symbol
from ticktrim.runtime.sequences import Owner
from ticktrim.runtime.symbol import FLAGS
from ticktrim.server import tensors
from ticktrim.server.inference_metadata import check_model, metadata_methods, parse
from ticktrim.server.methods import Bidirectional, Methods, Unary
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.wire import inference_pb2 as oip

SERVICE = "inference.GRPCInferenceService"


def inference_methods(serving: ServingLoop) -> Methods:
    return {
        **metadata_methods(serving),
        "ModelInfer": Unary(InferConversation(serving, owned=None).answer_once),
        "ModelStreamInfer": Bidirectional(lambda: InferConversation(serving, owned=set())),
    }


class InferConversation:
    """Answers `ModelInferRequest`s: those of one stream, or all the unary ones."""

    def __init__(self, serving: ServingLoop, owned: Owner | None) -> None:
        """`owned` collects the sequences that end with the stream. Unary calls own none."""
        self._runtime = serving.runtime
        self._calls = serving.calls
        self._owned = owned
        self._signature = serving.runtime.model.signature  # a swap keeps every name and shape
        self._doubles = self._signature.dtype == "float64"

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
        while self._owned:
            self._runtime.sequences.end(self._owned.pop())

    async def _infer(self, message: bytes, response: oip.ModelInferResponse, received_ns: int) -> None:
        runtime = self._runtime
        model = runtime.model
        request = parse(oip.ModelInferRequest, message)
        response.id = request.id
        response.model_name = runtime.name
        response.model_version = model.version
        check_model(runtime, request.model_name, request.model_version)
        windows = tensors.read_windows(request, self._signature)
        parameters = {name: _value(request.parameters[name]) for name in request.parameters}
        send_time_ns = _integer(parameters, "send_time_ns")
        signals: list[bytes] = []
        flags = 0
        if parameters.get("sequence_id"):
            if len(windows) > 1:
                raise tensors.wrong_shape(request, self._signature)
            signal, flags = self._step(windows[0], parameters)
            if signal is not None:
                signals.append(signal)
            response.parameters["warming_up"].bool_param = signal is None
        else:
            self._check_batch(request, windows, parameters)
            for window in windows:
                if signals:  # each window of a batch is a tick of its own, and others get their turn between
                    runtime.counters.count_answer(received_ns, send_time_ns)
                    await self._let_others_in()
                    received_ns = perf_counter_ns()
                signal, window_flags = runtime.predict(window.tobytes(), self._doubles, model)
                signals.append(signal)
                flags |= window_flags
        shape = (len(signals), *self._signature.signal_shape)
        response.outputs.add(name=self._signature.output_name, datatype="FP32", shape=shape)
        response.raw_output_contents.append(b"".join(signals))
        for name, bit in FLAGS.items():
            if flags & bit:
                response.parameters[name].bool_param = True
        response.parameters["latency_ns"].int64_param = runtime.counters.count_answer(received_ns, send_time_ns)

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

    def _step(self, rows: np.ndarray, parameters: dict[str, Any]) -> tuple[bytes | None, int]:
        """One call of a sequence: a tick, or history whose last row is answered. Returns the signal and its flags."""
        runtime = self._runtime
        key = parameters["sequence_id"]
        if type(key) is str:
            check_symbol(key)
        elif type(key) is not int:
            raise Refusal("malformed", "sequence_id has the wrong type: send an integer or a string")
        starts = parameters.get("sequence_start")
        number = _integer(parameters, "sequence_number")
        event_time_ns = _integer(parameters, "event_time_ns")
        if not starts and 1 < len(rows) < self._signature.window:
            raise Refusal("shape", f"{len(rows)} ticks came at once: send history with sequence_start")
        if starts or len(rows) > 1:
            runtime.checked_rows(rows.tobytes(), self._doubles)  # refuses bad ones before anything is replaced
        if starts:
            runtime.sequences.start(key)
        symbol = runtime.sequences.use(key, self._owned)
        try:
            if len(rows) > 1:
                symbol.check_order(number)
                runtime.prime(symbol, rows[:-1], symbol.sequence, event_time_ns=0)
            return runtime.push(symbol, rows[-1].tobytes(), self._doubles, number, event_time_ns), symbol.flags
        finally:
            if parameters.get("sequence_end"):
                runtime.sequences.end(key)


def _value(parameter: oip.InferParameter) -> Any:
    choice = parameter.WhichOneof("parameter_choice")
    return choice and getattr(parameter, choice)


def _integer(parameters: dict[str, Any], name: str) -> int:
    value = parameters.get(name, 0)
    if type(value) is not int:
        raise Refusal("malformed", f"{name} has the wrong type: send an integer")
    return value
