"""What the Open Inference Protocol's clients ask about a server and its model."""

from importlib.metadata import version
from typing import Any

from google.protobuf.message import DecodeError

from ticktrim.runtime.limits import BATCH_WINDOWS, Refusal
from ticktrim.runtime.runtime import Runtime
from ticktrim.runtime.runtimes import Runtimes
from ticktrim.server import tensors
from ticktrim.server.methods import Methods, Unary
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.wire import inference_pb2 as oip

PLATFORM = "onnxruntime_onnx"  # as Triton and KServe name an ONNX model
EXTENSIONS = ["sequence", "sequence(string_id)", "model_configuration", "parameters", "schedule_policy"]


def metadata_methods(serving: ServingLoop) -> Methods:
    runtimes = serving.runtimes
    server = oip.ServerMetadataResponse(name="ticktrim", version=version("ticktrim"), extensions=EXTENSIONS)

    def model_ready(message: bytes) -> oip.ModelReadyResponse:
        request = parse(oip.ModelRequest, message)
        try:
            find_model(runtimes, request.name, request.version)
        except Refusal:
            return oip.ModelReadyResponse(ready=False)
        return oip.ModelReadyResponse(ready=not serving.calls.draining)

    def encoded(question: Any) -> Unary:
        return Unary(lambda message, *_: question(message).SerializeToString())

    return {
        "ServerLive": encoded(lambda _: oip.ServerLiveResponse(live=True)),
        "ServerReady": encoded(lambda _: oip.ServerReadyResponse(ready=not serving.calls.draining)),
        "ServerMetadata": encoded(lambda _: server),
        "ModelReady": encoded(model_ready),
        "ModelMetadata": encoded(lambda message: _model_metadata(runtimes, message)),
        "ModelConfig": encoded(lambda message: _model_config(runtimes, message)),
    }


def parse(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise Refusal("malformed", f"the bytes are not a whole {kind.__name__}: encode it again") from None


def find_model(runtimes: Runtimes, name: str, model_version: str) -> Runtime:
    runtime = runtimes.find(name)
    if model_version not in ("", "1", runtime.model.version):  # Triton numbers a model's versions from 1
        raise Refusal(
            "unknown_model",
            f"{runtime.name!r} is not served at version {model_version[:16]!r}: "
            f"ask for any version, or for {runtime.model.version!r}",
        )
    return runtime


def _model_metadata(runtimes: Runtimes, message: bytes) -> oip.ModelMetadataResponse:
    request = parse(oip.ModelRequest, message)
    runtime = find_model(runtimes, request.name, request.version)
    signature = runtime.model.signature
    reply = oip.ModelMetadataResponse(name=request.name, versions=[runtime.model.version], platform=PLATFORM)
    datatype = tensors.DATATYPES[signature.dtype]
    reply.inputs.add(name=signature.input_name, datatype=datatype, shape=tensors.input_shape(signature))
    reply.outputs.add(name=signature.output_name, datatype="FP32", shape=tensors.output_shape(signature))
    return reply


def _model_config(runtimes: Runtimes, message: bytes) -> oip.ModelConfigResponse:
    request = parse(oip.ModelRequest, message)
    runtime = find_model(runtimes, request.name, request.version)
    signature = runtime.model.signature
    takes_batches = not isinstance(signature.batch, int)
    first_axis = 1 if takes_batches else 0  # as in Triton, `dims` then leaves out the batch axis
    config = oip.ModelConfigResponse.Config(
        name=request.name, platform=PLATFORM, max_batch_size=BATCH_WINDOWS if takes_batches else 0
    )
    # perf_analyzer sends sequences only to a model that has this.
    config.sequence_batching.max_sequence_idle_microseconds = round(runtime.limits.sequence_idle_s * 1e6)
    config.input.add(
        name=signature.input_name,
        data_type=f"TYPE_{tensors.DATATYPES[signature.dtype]}",
        dims=tensors.input_shape(signature)[first_axis:],
    )
    config.output.add(
        name=signature.output_name, data_type=oip.TYPE_FP32, dims=tensors.output_shape(signature)[first_axis:]
    )
    return oip.ModelConfigResponse(config=config)
