"""With the real tritonclient, in the same process as ticktrim's own copy of the protocol."""

import queue
from dataclasses import replace

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from testkit.harness import wait_until
from testkit.models import BREAK_S, FEATURES, WINDOW, lstm
from testkit.talk import expected, random_rows, same
from ticktrim.bundle.manifest import version_of
from ticktrim.graph.source import signature_of
from ticktrim.server.tensors import input_shape, read_windows
from ticktrim.wire import inference_pb2

MODEL = lstm()
ROWS = random_rows(30, FEATURES)
SIGNALS = expected(MODEL, ROWS, WINDOW)


@pytest.fixture
def client(lstm_server):
    with triton.InferenceServerClient(lstm_server.address) as client:
        yield client


def inputs(values):
    datatype = "FP32" if values.dtype == np.float32 else "FP64"
    return [triton.InferInput("window", values.shape, datatype).set_data_from_numpy(values)]


def test_health_metadata_and_config(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("lstm") and client.is_model_ready("lstm", "1") and not client.is_model_ready("other")
    assert client.get_server_metadata().name == "ticktrim"
    metadata = client.get_model_metadata("lstm")
    tensors = [(t.name, t.datatype, list(t.shape)) for t in (*metadata.inputs, *metadata.outputs)]
    assert tensors == [("window", "FP32", [-1, WINDOW, FEATURES]), ("signal", "FP32", [-1, 3])]
    config = client.get_model_config("lstm", as_json=True)["config"]
    assert config["max_batch_size"] == 256
    assert config["input"] == [{"name": "window", "data_type": "TYPE_FP32", "dims": ["8", "4"]}]
    assert config["output"] == [{"name": "signal", "data_type": "TYPE_FP32", "dims": ["3"]}]
    assert config["sequence_batching"] == {"max_sequence_idle_microseconds": "600000000"}
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*ask for 'lstm'"):
        client.get_model_metadata("other")


def test_a_batch_of_whole_windows(client):
    windows = np.stack([ROWS[i : i + WINDOW] for i in range(5)])
    result = client.infer("lstm", inputs(windows), outputs=[triton.InferRequestedOutput("signal")], request_id="r1")
    assert same(result.as_numpy("signal"), SIGNALS[:5])
    assert (result.get_response().id, result.get_response().model_version) == ("r1", version_of(MODEL))
    with pytest.raises(InferenceServerException, match="at most 256"):
        client.infer("lstm", inputs(np.zeros((257, WINDOW, FEATURES), np.float32)))


def test_typed_contents(channel):
    request = service_pb2.ModelInferRequest(model_name="lstm")
    tensor = request.inputs.add(name="window", datatype="FP32", shape=[1, WINDOW, FEATURES])
    tensor.contents.fp32_contents.extend(ROWS[:WINDOW].ravel())
    response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert same(np.frombuffer(response.raw_output_contents[0], np.float32), SIGNALS[0])


@pytest.mark.parametrize("key", [7, "ES"])
def test_a_sequence_of_unary_calls(client, key):
    results = [
        client.infer("lstm", inputs(row[None, None]), sequence_id=key, sequence_start=i == 0, sequence_end=i == 29)
        for i, row in enumerate(ROWS)
    ]
    assert same(np.concatenate([result.as_numpy("signal") for result in results]), SIGNALS)
    warming = [result.get_response().parameters["warming_up"].bool_param for result in results]
    assert warming == [True] * (WINDOW - 1) + [False] * len(SIGNALS)
    with pytest.raises(InferenceServerException, match="send sequence_start"):
        client.infer("lstm", inputs(ROWS[:1]), sequence_id=key)


def test_history_sequence_numbers_and_breaks(client):
    def call(rows, number, time_s, **more):
        parameters = {"sequence_number": number, "event_time_ns": time_s * 10**9}
        return client.infer("lstm", inputs(rows), sequence_id=8, parameters=parameters, **more)

    assert same(call(ROWS[:10], 10, 1, sequence_start=True).as_numpy("signal"), SIGNALS[2:3])
    for repeat in (ROWS[:1], ROWS[:WINDOW]):
        with pytest.raises(InferenceServerException, match="does not follow 10"):
            call(repeat, 10, 1)
    skipped = call(ROWS[10], 12, 2)
    assert "gap" in skipped.get_response().parameters and same(skipped.as_numpy("signal"), SIGNALS[3:4])
    late = call(ROWS[11], 13, 3 + BREAK_S, sequence_end=True)
    assert "restarted" in late.get_response().parameters and late.as_numpy("signal").shape == (0, 3)


def test_history_says_where_its_gap_is(client):
    first = client.infer(
        "lstm", inputs(ROWS[:10]), sequence_id=3, sequence_start=True, parameters={"rows_after_gap": 5}
    )
    later = [client.infer("lstm", inputs(ROWS[at]), sequence_id=3, sequence_end=at == 12) for at in range(10, 13)]
    assert ["gap" in result.get_response().parameters for result in (first, *later)] == [True, True, True, False]


def test_an_id_that_another_connection_uses_is_refused(lstm_server, client):
    client.infer("lstm", inputs(ROWS[:WINDOW]), sequence_id="NQ", sequence_start=True)
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    with triton.InferenceServerClient(lstm_server.address, channel_args=own_connection) as other:
        for starts in (True, False):
            with pytest.raises(InferenceServerException, match=r"ALREADY_EXISTS.*another client"):
                other.infer("lstm", inputs(ROWS[20]), sequence_id="NQ", sequence_start=starts)
    result = client.infer("lstm", inputs(ROWS[WINDOW]), sequence_id="NQ", sequence_end=True)
    assert same(result.as_numpy("signal"), SIGNALS[1:2])


def test_only_parameters_that_someone_defines_are_taken(client):
    window = inputs(ROWS[None, :WINDOW])
    with pytest.raises(InferenceServerException, match="'event_time' is unknown"):
        client.infer("lstm", window, parameters={"event_time": 1})
    assert same(client.infer("lstm", window, priority=1, timeout=60_000_000).as_numpy("signal"), SIGNALS[:1])


def test_tritons_timeout_is_a_deadline(client):
    late = {"timeout": 1000, "parameters": {"send_time_ns": 1}}
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        client.infer("lstm", inputs(ROWS[None, :WINDOW]), **late)
    skipped = client.infer("lstm", inputs(ROWS[:WINDOW]), sequence_id=4, sequence_start=True, **late)
    assert "expired" in skipped.get_response().parameters and not skipped.as_numpy("signal").size
    following = client.infer("lstm", inputs(ROWS[WINDOW]), sequence_id=4, sequence_end=True)
    assert same(following.as_numpy("signal"), SIGNALS[1:2])


def test_a_stream_outlives_an_error_and_takes_its_sequences_with_it(lstm_server, client):
    replies = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put(error or result))
    for i, row in enumerate(ROWS):
        client.async_stream_infer("lstm", inputs(row[None]), sequence_id=9, sequence_start=i == 0, request_id=str(i))
        client.async_stream_infer("lstm", inputs(row[None] * np.nan), sequence_id=9)
    results, errors = zip(*((replies.get(timeout=60), replies.get(timeout=60)) for _ in ROWS), strict=True)
    client.stop_stream()
    assert same(np.concatenate([result.as_numpy("signal") for result in results]), SIGNALS)
    assert [result.get_response().id for result in results] == [str(i) for i in range(30)]
    assert all(result.get_response().parameters["triton_final_response"].bool_param for result in results)
    assert all("finite" in str(error) for error in errors)
    wait_until(lambda: lstm_server.metric("ticktrim_symbols") == 0)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("batch,time,features", (WINDOW, FEATURES)),
        ("batch,1,time,features", (1, WINDOW, FEATURES)),
        ("batch,features,time", (FEATURES, WINDOW)),
    ],
)
def test_each_layout_is_read_as_the_model_declares_it(layout, shape):
    signature = replace(signature_of(MODEL), layout=layout)
    windows = ROWS[: 2 * WINDOW].reshape(2, WINDOW, FEATURES)
    sent = windows.transpose(0, 2, 1) if shape[0] == FEATURES else windows
    request = inference_pb2.ModelInferRequest(raw_input_contents=[sent.tobytes()])
    request.inputs.add(name="window", datatype="FP32", shape=(2, *shape))
    assert input_shape(signature) == (-1, *shape)
    assert np.array_equal(read_windows(request, signature), windows)
