"""Generates the mistakes that a client can make, in both protocols. Each is sure to be one."""

import numpy as np
from tritonclient.grpc import service_pb2 as triton

from ticktrim.wire import signals_pb2 as pb

NOT_FINITE = [np.nan, np.inf, -np.inf]


def _spoilt(random, size, values, dtype):
    row = random.standard_normal(size).astype(dtype)
    row[random.integers(size)] = random.choice(values)
    return row


def _cut(random, message, payload_bytes):
    """Ends inside the message's last field, which holds its values."""
    return message.SerializeToString()[: -int(random.integers(1, payload_bytes))]


def native(random, model, symbol):
    """(kind, bytes) for the tick stream of a float32 `model` (a Description), naming a live `symbol`."""
    width, good = model.features, random.standard_normal(model.features)
    other = int(random.choice([n for n in (0, 1, width - 1, width + 1, 2 * width, 1000 * width + 1) if n != width]))
    size = model.window * width
    late = {"symbol": symbol, "sequence": 1 << 40, "event_time_ns": 1 << 62}  # fatal to the symbol, if accepted
    makers = {
        "wrong width": lambda: pb.Tick(floats=np.ones(other), **late),
        "wrong type": lambda: pb.Tick(floats=good, doubles=good, **late),
        "wrong shape": lambda: pb.Tick(
            floats=np.ones(size + 1), action=int(random.choice([pb.ACTION_PRIME, pb.ACTION_WINDOW])), **late
        ),
        "not finite": lambda: pb.Tick(floats=_spoilt(random, width, NOT_FINITE, "f4"), **late),
        "not finite history": lambda: pb.Tick(
            floats=_spoilt(random, size, NOT_FINITE, "f4"), action=pb.ACTION_PRIME, **late
        ),
        "overflows float32": lambda: pb.Tick(doubles=_spoilt(random, width, [1e39, -1e300], "f8"), **late),
        "empty symbol": lambda: pb.Tick(floats=good),
        "huge symbol": lambda: pb.Tick(symbol="é" * int(random.integers(65, 50_000)), floats=good),
        "unknown action": lambda: pb.Tick(floats=good, action=int(random.integers(4, 1000)), **late),
        "cut off": lambda: _cut(random, pb.Tick(symbol=symbol, floats=good), 4 * width),
    }
    return _pick(random, makers)


def infer_request(model, values, shape, datatype="FP32", name="window", **parameters):
    request = triton.ModelInferRequest(model_name=model.name, raw_input_contents=[values.tobytes()])
    request.inputs.add(name=name, datatype=datatype, shape=shape)
    for key, value in parameters.items():
        kind = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}[type(value)]
        setattr(request.parameters[key], kind, value)
    return request


def inference(random, model, sequence_id):
    """(kind, bytes) for ModelInfer or ModelStreamInfer, naming a live sequence."""
    width, window = model.features, model.window
    good = random.standard_normal(width).astype("f4")
    live = {"sequence_id": sequence_id, "sequence_start": bool(random.integers(2))}
    shapes = [[], [0], [-1, -width], [width, 1], [1, 1, 1, 1, width], [1 << 62, 4], [2, width]]

    def tick(values, shape=(1, 1, width), **changes):
        return infer_request(model, values, shape, **{**live, **changes})

    makers = {
        "wrong width": lambda: tick(np.ones(width + 1, "f4"), (1, 1, width + 1)),
        "wrong type": lambda: tick(good, datatype=str(random.choice(["INT32", "BYTES", "FP16", "", "x" * 9999]))),
        "wrong shape": lambda: tick(good, shapes[random.integers(len(shapes))]),
        "short window": lambda: infer_request(model, np.ones((window - 1) * width, "f4"), (1, window - 1, width)),
        "wrong name": lambda: tick(good, name="x" * int(random.integers(20_000))),
        "not finite": lambda: tick(_spoilt(random, width, NOT_FINITE, "f4")),
        "not finite window": lambda: infer_request(
            model, _spoilt(random, window * width, NOT_FINITE, "f4"), (1, window, width)
        ),
        "overflows float32": lambda: tick(_spoilt(random, width, [1e39, -1e300], "f8"), datatype="FP64"),
        "empty symbol": lambda: tick(good, sequence_id=""),
        "huge symbol": lambda: tick(good, sequence_id="é" * int(random.integers(65, 50_000))),
        "wrong parameter": lambda: tick(good, sequence_id=1.5),
        "cut off": lambda: _cut(random, tick(good), 4 * width),
    }
    return _pick(random, makers)


def _pick(random, makers):
    kind = list(makers)[random.integers(len(makers))]
    message = makers[kind]()
    return kind, message if isinstance(message, bytes) else message.SerializeToString()
