from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_tools import protoc
from hypothesis import given
from hypothesis import strategies as st

from ticktrim.wire import codec, inference_pb2
from ticktrim.wire import signals_pb2 as pb

UINT64 = st.integers(0, 2**64 - 1)


@given(st.text(), UINT64, st.integers(1, 100), st.sampled_from(["float32", "float64", "int64"]))
def test_a_tick_is_what_the_generated_code_reads(symbol, sequence, size, dtype):
    values = np.arange(2 * size).astype(dtype)[::2]
    field = {"floats" if dtype == "float32" else "doubles": values.tolist()}
    wanted = pb.Tick(symbol=symbol, sequence=sequence, event_time_ns=-5, send_time_ns=7, action=1, **field)
    assert pb.Tick.FromString(codec.encode_tick(symbol, sequence, values, -5, 7, 1)) == wanted


@given(st.text(), UINT64, UINT64, st.integers(1, 5000))
def test_a_reply_joined_from_parts_is_what_the_generated_code_reads(symbol, sequence, latency_ns, size):
    signal = np.arange(size, dtype=np.float32)
    tail = codec.reply_tail(codec.SEQUENCE_TAG, sequence, codec.LATENCY_TAG, latency_ns)
    reply = codec.reply_head(symbol) + codec.signal_head("v", size) + signal.tobytes() + tail
    assert pb.Reply.FromString(reply) == pb.Reply(
        symbol=symbol, sequence=sequence, status=pb.STATUS_OK, version="v", signal=signal, latency_ns=latency_ns
    )
    assert np.array_equal(codec.signal_of(codec.PackedReply.FromString(reply)), signal)


@pytest.mark.parametrize(("name", "module"), [("signals", pb), ("inference", inference_pb2)])
def test_the_generated_code_is_up_to_date(name, module, tmp_path):
    folder = Path(__file__).parents[2] / "proto"
    assert not protoc.main(["", f"-Iticktrim/wire={folder}", f"-o{tmp_path}/set", f"{folder}/{name}.proto"])
    (file,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    messages = list(file.message_type)
    for message in messages:
        messages.extend(message.nested_type)
        for field in message.field:
            field.ClearField("json_name")
    assert file == descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
