"""The answer to `Describe`: what the model reads and writes, and how the server is doing."""

import time

from ticktrim.runtime.runtime import Runtime
from ticktrim.server.calls import OpenCalls
from ticktrim.wire import signals_pb2 as pb


def describe(runtime: Runtime, calls: OpenCalls, control: pb.Control | None) -> pb.Description:
    signature = runtime.model.signature
    counters = runtime.counters
    return pb.Description(
        name=runtime.name,
        version=runtime.model.version,
        window=signature.window,
        features=signature.features,
        dtype=signature.dtype,
        signal_shape=signature.signal_shape,
        inputs=signature.meaning.inputs,
        outputs=signature.meaning.outputs,
        break_s=runtime.break_s,
        missing=signature.missing,
        budget_us=runtime.budget_us,
        limits=pb.Limits(
            message_bytes=runtime.limits.message_bytes,
            streams=runtime.limits.streams,
            symbols=runtime.most_symbols,
            max_age_s=runtime.limits.max_age_s,
        ),
        activity=pb.Activity(
            uptime_s=time.monotonic() - counters.started_s,
            ticks=counters.ticks,
            errors=sum(counters.errors.values()),
            streams=calls.streams,
            symbols=len(runtime.symbols),
            p50_us=counters.recent_us(0.5),
            p99_us=counters.recent_us(0.99),
            load=counters.load,
        ),
        control=control,
    )
