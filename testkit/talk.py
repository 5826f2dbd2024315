"""The plainest possible client, and the signals that stock onnxruntime expects it to get."""

import queue
import re
from pathlib import Path

import grpc
import numpy as np
import onnxruntime

from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import DESCRIBE, STREAM

INFER_STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"
INFER = "/inference.GRPCInferenceService/ModelInfer"


def connect(address, *options):
    own_connection = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, [*own_connection, *options])


def describe(channel, timeout=30):
    return channel.unary_unary(DESCRIBE, None, pb.Description.FromString)(b"", timeout)


class Conversation:
    """One open stream, through the generated messages or in raw bytes."""

    def __init__(self, channel, method=STREAM, reply=pb.Reply):
        self._outbox = queue.SimpleQueue()
        self.call = channel.stream_stream(method, None, reply.FromString)(iter(self._outbox.get, None))

    def send(self, message):
        self._outbox.put(message if isinstance(message, bytes) else message.SerializeToString())

    def ask(self, message=None, **tick):
        self.send(pb.Tick(**tick) if message is None else message)
        return next(self.call)

    def push_all(self, symbol, rows, first=1):
        field = "floats" if rows.dtype == np.float32 else "doubles"
        for number, row in enumerate(rows, first):
            self.send(pb.Tick(symbol=symbol, sequence=number, **{field: row}))
        return [next(self.call) for _ in rows]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outbox.put(None)
        self.call.cancel()


def expected(model, rows, window):
    """One signal for each full window of `rows`, by stock onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    name = session.get_inputs()[0].name
    starts = range(len(rows) - window + 1)
    return np.concatenate([session.run(None, {name: rows[None, i : i + window]})[0] for i in starts])


def same(signals, wanted):
    return np.shape(signals) == np.shape(wanted) and np.allclose(signals, wanted, rtol=1e-5, atol=1e-5)


def random_rows(count, features, seed=0):
    return np.random.default_rng(seed).standard_normal((count, features), np.float32)


def resident_mb(process):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
