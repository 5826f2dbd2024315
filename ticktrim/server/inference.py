"""The Open Inference Protocol (KServe v2), with Triton's streams and sequences."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from time import perf_counter_ns
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext

from ticktrim.runtime.counters import FLAGS
from ticktrim.runtime.limits import BATCH_WINDOWS, Refusal, check_symbol
from ticktrim.runtime.runtime import Runtime
from ticktrim.runtime.sequences import SequenceId, Sequences
from ticktrim.server import tensors
from ticktrim.server.calls import refuse, serve_stream
from ticktrim.wire import inference_pb2 as oip
from ticktrim.wire.codec import SYMBOL_BYTES

SERVICE = "inference.GRPCInferenceService"
PLATFORM = "onnxruntime_onnx"  # as Triton and KServe name an ONNX model


class Inference:
    def __init__(self, core: Runtime) -> None:
        self._core = core
        self._signature = core.model.signature  # a swap keeps every name and shape
        self._doubles = self._signature.dtype == "float64"
        self._sequences = Sequences(core)
        self._release = version("ticktrim")

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        core = self._core
        questions: dict[str, Callable[[bytes], Any]] = {
            "ServerLive": lambda _: oip.ServerLiveResponse(live=True),
            "ServerReady": lambda _: oip.ServerReadyResponse(ready=not core.draining),
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
        }
        return {
            **{name: self._unary(question) for name, question in questions.items()},
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer_once),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._infer_stream),
        }

    def _unary(self, question: Callable[[bytes], Any]) -> grpc.RpcMethodHandler:
        async def handle(message: bytes, context: ServicerContext) -> bytes:
            try:
                return question(message).SerializeToString()
            except Refusal as refusal:
                await refuse(self._core, context, refusal)

        return grpc.unary_unary_rpc_method_handler(handle)

    def _server_metadata(self, _: bytes) -> oip.ServerMetadataResponse:
        extensions = ["sequence", "sequence(string_id)", "model_configuration", "parameters"]
        return oip.ServerMetadataResponse(name="ticktrim", version=self._release, extensions=extensions)

    def _serves(self, name: str, model_version: str) -> bool:
        """Triton numbers a model's versions from 1, so its clients may ask for that."""
        return name == self._core.name and model_version in ("", "1", self._core.model.version)

    def _check_model(self, name: str, model_version: str) -> None:
        if not self._serves(name, model_version):
            raise Refusal(
                "unknown_model",
                f"model {name[:SYMBOL_BYTES]!r} at version {model_version[:16]!r} is not served here: "
                f"ask for {self._core.name!r}, at any version or {self._core.model.version!r}",
            )

    def _model_ready(self, message: bytes) -> oip.ModelReadyResponse:
        request = _parse(oip.ModelRequest, message)
        return oip.ModelReadyResponse(ready=self._serves(request.name, request.version) and not self._core.draining)

    def _model_metadata(self, message: bytes) -> oip.ModelMetadataResponse:
        request, signature = _parse(oip.ModelRequest, message), self._signature
        self._check_model(request.name, request.version)
        reply = oip.ModelMetadataResponse(name=request.name, versions=[self._core.model.version], platform=PLATFORM)
        datatype = tensors.DATATYPES[signature.dtype]
        reply.inputs.add(name=signature.input_name, datatype=datatype, shape=tensors.input_shape(signature))
        reply.outputs.add(name=signature.output_name, datatype="FP32", shape=tensors.output_shape(signature))
        return reply

    def _model_config(self, message: bytes) -> oip.ModelConfigResponse:
        request, signature = _parse(oip.ModelRequest, message), self._signature
        self._check_model(request.name, request.version)
        # As in Triton, `dims` leaves out the batch axis exactly when the model takes batches.
        batched = not isinstance(signature.batch, int)
        config = oip.ModelConfigResponse.Config(
            name=request.name, platform=PLATFORM, max_batch_size=BATCH_WINDOWS if batched else 0
        )
        config.input.add(
            name=signature.input_name,
            data_type=f"TYPE_{tensors.DATATYPES[signature.dtype]}",
            dims=tensors.input_shape(signature)[batched:],
        )
        dims = tensors.output_shape(signature)[batched:]
        config.output.add(name=signature.output_name, data_type=oip.TYPE_FP32, dims=dims)
        return oip.ModelConfigResponse(config=config)

    async def _infer_once(self, message: bytes, context: ServicerContext) -> bytes:
        received_ns, response = perf_counter_ns(), oip.ModelInferResponse()
        try:
            await self._infer(message, response, None, received_ns)
        except Refusal as refusal:
            await refuse(self._core, context, refusal)
        self._core.idle.replying = True
        context.add_done_callback(lambda _: self._core.idle.resume())
        return response.SerializeToString()

    async def _infer_stream(self, _: object, context: ServicerContext) -> None:
        owned: set[SequenceId] = set()

        async def answer(message: bytes) -> bytes:
            received_ns, reply = perf_counter_ns(), oip.ModelStreamInferResponse()
            try:
                await self._infer(message, reply.infer_response, owned, received_ns)
            except Refusal as refusal:
                self._core.metrics.errors[refusal.reason] += 1
                reply.error_message = str(refusal)
            reply.infer_response.parameters["triton_final_response"].bool_param = True  # its clients wait for this
            return reply.SerializeToString()

        try:
            await serve_stream(self._core, context, answer)
        finally:
            while owned:
                self._sequences.end(owned.pop())

    async def _infer(
        self, message: bytes, response: oip.ModelInferResponse, owner: set[SequenceId] | None, received_ns: int
    ) -> None:
        core, request, model = self._core, _parse(oip.ModelInferRequest, message), self._core.model
        response.id, response.model_name, response.model_version = request.id, core.name, model.version
        self._check_model(request.model_name, request.model_version)
        windows = tensors.read_windows(request, self._signature)
        parameters = {name: _value(request.parameters[name]) for name in request.parameters}
        send_time_ns = _integer(parameters, "send_time_ns")
        signals, flags = [], 0
        if parameters.get("sequence_id"):
            if len(windows) > 1:
                raise tensors.wrong_shape(request, self._signature)
            signal, flags = self._step(windows[0], parameters, owner)
            signals = [] if signal is None else [signal]
            response.parameters["warming_up"].bool_param = signal is None
        else:
            if parameters.get("sequence_start") or parameters.get("sequence_end"):
                raise Refusal("malformed", "a sequence needs an id: send a sequence_id other than 0")
            if windows.shape[1] != self._signature.window:
                raise tensors.wrong_shape(request, self._signature)
            if len(windows) > BATCH_WINDOWS:
                raise Refusal("limit", f"the batch has {len(windows)} windows: send at most {BATCH_WINDOWS}")
            for window in windows:
                if signals:  # each window of a batch is a tick of its own, and others get their turn between
                    core.answered(received_ns, send_time_ns)
                    await self._let_others_in()
                    received_ns = perf_counter_ns()
                signal, window_flags = core.predict(window.tobytes(), self._doubles, model)
                signals.append(signal)
                flags |= window_flags
        shape = (len(signals), *self._signature.signal_shape)
        response.outputs.add(name=self._signature.output_name, datatype="FP32", shape=shape)
        response.raw_output_contents.append(b"".join(signals))
        for name, bit in FLAGS.items():
            if flags & bit:
                response.parameters[name].bool_param = True
        response.parameters["latency_ns"].int64_param = core.answered(received_ns, send_time_ns)

    async def _let_others_in(self) -> None:
        self._core.writing += 1  # so that SIGTERM waits for the rest of the batch
        try:
            await asyncio.sleep(0)
        finally:
            self._core.writing -= 1

    def _step(
        self, rows: np.ndarray, parameters: dict[str, Any], owner: set[SequenceId] | None
    ) -> tuple[bytes | None, int]:
        """One call of a sequence: a tick, or history whose last row is answered."""
        core, key, starts = self._core, parameters["sequence_id"], parameters.get("sequence_start")
        if type(key) is str:
            check_symbol(key)
        elif type(key) is not int:
            raise Refusal("malformed", "sequence_id has the wrong type: send an integer or a string")
        number, event_time_ns = _integer(parameters, "sequence_number"), _integer(parameters, "event_time_ns")
        if not starts and 1 < len(rows) < self._signature.window:
            raise Refusal("shape", f"{len(rows)} ticks came at once: send history with sequence_start")
        if starts or len(rows) > 1:
            core.rows(rows.tobytes(), self._doubles)  # refuses bad ones before anything is replaced
        if starts:
            self._sequences.start(key)
        symbol = self._sequences.use(key, owner)
        try:
            if len(rows) > 1:
                symbol.check_order(number)
                core.prime(symbol, rows[:-1], symbol.sequence, 0)
            return core.push(symbol, rows[-1].tobytes(), self._doubles, number, event_time_ns), symbol.flags
        finally:
            if parameters.get("sequence_end"):
                self._sequences.end(key)


def _parse(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise Refusal("malformed", f"the bytes are not a whole {kind.__name__}: encode it again") from None


def _value(parameter: oip.InferParameter) -> Any:
    choice = parameter.WhichOneof("parameter_choice")
    return choice and getattr(parameter, choice)


def _integer(parameters: dict[str, Any], name: str) -> int:
    value = parameters.get(name, 0)
    if type(value) is not int:
        raise Refusal("malformed", f"{name} has the wrong type: send an integer")
    return value
