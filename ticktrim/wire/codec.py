"""Ticks and replies as bytes.

A packed `repeated float` and a `bytes` field are the same on the wire. The `Packed` classes are the messages
of `proto/` with the one retyped as the other, so an array crosses protobuf as a single copy.
"""

import struct
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ticktrim.wire import signals_pb2 as pb

SERVICE = "ticktrim.v1.SignalService"
STREAM = f"/{SERVICE}/Stream"
DESCRIBE = f"/{SERVICE}/Describe"


def _packed_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    for message in file.message_type:
        for field in message.field:
            if field.label == field.LABEL_REPEATED and field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
                field.label, field.type = field.LABEL_OPTIONAL, field.TYPE_BYTES
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{file.package}.{n}")) for n in names]


PackedTick, PackedWindow, PackedReply = _packed_classes("Tick", "Window", "Reply")


def encode_tick(
    symbol: str,
    sequence: int,
    values: np.ndarray,
    event_time_ns: int = 0,
    send_time_ns: int = 0,
    action: int = pb.ACTION_PUSH,
) -> bytes:
    """One row or several, as `floats` if they are float32 and as `doubles` otherwise.

    Without an event time or an action, the result is also a `Window`.
    """
    tick = PackedTick(symbol=symbol, sequence=sequence)
    if values.dtype == np.float32:
        tick.floats = values.tobytes()
    else:
        tick.doubles = np.asarray(values, np.float64).tobytes()
    if event_time_ns:
        tick.event_time_ns = event_time_ns
    if send_time_ns:
        tick.send_time_ns = send_time_ns
    if action:
        tick.action = action
    return tick.SerializeToString()


def signal_of(reply: Any) -> np.ndarray:
    """A `PackedReply`'s signal: flat and read-only."""
    return np.frombuffer(reply.signal, np.float32)


# Serialized messages merge when they are joined, so the server encodes a reply's constant fields once:
#     reply_head(symbol) + signal_head(version, size) + signal.tobytes() + reply_tail(...)


def reply_head(symbol: str) -> bytes:
    return pb.Reply(symbol=symbol).SerializeToString()


def signal_head(version: str, size: int) -> bytes:
    """A good reply up to the `size` float32 values of its signal."""
    signal = PackedReply(signal=bytes(4 * size)).SerializeToString()
    return pb.Reply(status=pb.STATUS_OK, version=version).SerializeToString() + signal[: -4 * size]


_FIXED64 = 1  # the wire type
SEQUENCE_TAG = pb.Reply.SEQUENCE_FIELD_NUMBER << 3 | _FIXED64
LATENCY_TAG = pb.Reply.LATENCY_NS_FIELD_NUMBER << 3 | _FIXED64
reply_tail = struct.Struct("<BQBQ").pack  # (SEQUENCE_TAG, sequence, LATENCY_TAG, latency_ns)

_TICK_SEQUENCE_TAG = pb.Tick.SEQUENCE_FIELD_NUMBER << 3 | _FIXED64
_EVENT_TIME_TAG = pb.Tick.EVENT_TIME_NS_FIELD_NUMBER << 3 | _FIXED64
_SEND_TIME_TAG = pb.Tick.SEND_TIME_NS_FIELD_NUMBER << 3 | _FIXED64
_pack_tick_tail = struct.Struct("<BQBqBq").pack


def tick_tail(sequence: int, event_time_ns: int, send_time_ns: int) -> bytes:
    """The fields of a tick that change with each one, other than its values."""
    return _pack_tick_tail(_TICK_SEQUENCE_TAG, sequence, _EVENT_TIME_TAG, event_time_ns, _SEND_TIME_TAG, send_time_ns)
