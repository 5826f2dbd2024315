"""Drives a server among bad neighbours, over a long day, and with bad messages, and checks every signal."""

import itertools
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2 as triton

from testkit import bad_messages
from testkit.talk import (
    INFER,
    INFER_STREAM,
    Conversation,
    connect,
    describe,
    expected,
    random_rows,
    resident_mb,
    same,
)
from ticktrim.wire import signals_pb2 as pb
from ticktrim.wire.codec import STREAM, PackedReply, encode_tick

PERIOD = 997  # each symbol's rows repeat after this many, so that every signal is known beforehand


def _cycle(model, described):
    """Rows, and for each the signal of the window that it ends when they repeat."""
    rows = random_rows(PERIOD, described.features)
    return rows, expected(model, np.concatenate([rows[1 - described.window :], rows]), described.window)


def _misbehave(address, features, seconds):
    """One client floods with ticks and 64 kB histories; another sends as fast and never reads a reply."""
    tick = encode_tick("X", 0, random_rows(1, features))
    history = encode_tick("X", 0, random_rows(16_384 // features, features), action=pb.ACTION_PRIME)
    sent = Counter()

    def messages(client, cycle):
        for message in itertools.cycle(cycle):
            sent[client] += len(message)
            yield message

    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4096)]  # so that it fills soon
    with connect(address) as one, connect(address, *small_window) as other:
        deaf = other.stream_stream(STREAM)(messages("deaf", [tick] * 9 + [history]))
        flood = one.stream_stream(STREAM)(messages("flood", [tick, history]))
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            next(flood)
        deaf.cancel()
        flood.cancel()
    return dict(sent)


def crowd(served, model, streams, seconds):
    with ExitStack() as stack:
        channels = [stack.enter_context(connect(served.address)) for _ in range(streams)]
        described = describe(channels[0])
        rows, wanted = _cycle(model, described)
        talks = [stack.enter_context(Conversation(channel)) for channel in channels]
        for talk in talks:
            talk.ask(encode_tick("A", 0, rows[-described.window :], action=pb.ACTION_PRIME))
        health = health_pb2_grpc.HealthStub(channels[0])
        bully = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        memory = [resident_mb(served.process)]
        times = {"tick": [], "health": [], "metrics": []}
        wrong = most_streams = 0

        def timed(what, call):
            start = time.perf_counter()
            result = call()
            times[what].append(time.perf_counter() - start)
            return result

        misbehaving = bully.submit(_misbehave, served.address, described.features, seconds)
        while describe(channels[0]).activity.streams < streams + 2 and not misbehaving.done():
            time.sleep(0.01)
        for turn in itertools.count():
            message = encode_tick("A", turn + 1, rows[turn % PERIOD])
            for talk in talks:
                wrong += not same(timed("tick", lambda: talk.ask(message)).signal, wanted[turn % PERIOD])  # noqa: B023
            status = timed("health", lambda: health.Check(health_pb2.HealthCheckRequest(), timeout=30)).status
            wrong += status != health_pb2.HealthCheckResponse.SERVING
            most_streams = max(most_streams, timed("metrics", lambda: served.metric("ticktrim_streams")))
            memory.append(resident_mb(served.process))
            if misbehaving.done():
                break
    sent = misbehaving.result()
    return {"streams": most_streams, "wrong": wrong, "times_s": times, "memory_mb": memory, "sent_bytes": sent}


def soak(served, model, ticks, symbols=50):
    """Back to back on one stream. Every reply's symbol, number and signal is checked."""
    with connect(served.address) as channel:
        described = describe(channel)
        rows, wanted = _cycle(model, described)

        def messages():
            for tick in range(ticks):
                turn, symbol = divmod(tick, symbols)
                yield encode_tick(f"S{symbol}", turn + 1, rows[(turn + symbol) % PERIOD])

        replies = channel.stream_stream(STREAM, None, PackedReply.FromString)(messages())
        answered, wrong, memory, start = 0, 0, [], time.perf_counter()
        while batch := list(itertools.islice(replies, ticks // 50)):
            turns, names = np.divmod(answered + np.arange(len(batch)), symbols)
            full = turns >= described.window - 1
            statuses = np.where(full, pb.STATUS_OK, pb.STATUS_WARMING_UP)
            heads = zip((f"S{name}" for name in names), (turns + 1).tolist(), statuses.tolist(), strict=True)
            bad = np.array([(r.symbol, r.sequence, r.status) != head for r, head in zip(batch, heads, strict=True)])
            signals = b"".join(reply.signal or bytes(wanted[0].nbytes) for reply in batch)
            signals = np.frombuffer(signals, np.float32).reshape(len(batch), -1)
            bad |= full & ~np.isclose(signals, wanted[(turns + names) % PERIOD], rtol=1e-5, atol=1e-5).all(axis=1)
            answered, wrong = answered + len(batch), wrong + int(bad.sum())
            memory.append(resident_mb(served.process))
    seconds = time.perf_counter() - start
    return {"missing": ticks - answered, "wrong": wrong, "memory_mb": memory, "seconds": seconds}


def rubbish(served, model, count):
    """Each bad message names a live symbol or sequence, whose next good tick follows it."""
    random, kinds, unclear, wrong = np.random.default_rng(0), Counter(), [], 0
    with (
        connect(served.address) as channel,
        Conversation(channel) as ours,
        Conversation(channel, INFER_STREAM, triton.ModelStreamInferResponse) as theirs,
    ):
        described = describe(channel)
        rows, wanted = _cycle(model, described)
        history = rows[-described.window :]
        ours.ask(encode_tick("A", 0, history, action=pb.ACTION_PRIME))
        theirs.ask(bad_messages.infer_request(described, history, history.shape, sequence_id=7, sequence_start=True))

        def unary(message):
            try:
                channel.unary_unary(INFER)(message, 30)
            except grpc.RpcError as error:
                return error.details() if error.code() == grpc.StatusCode.INVALID_ARGUMENT else ""
            return ""

        for turn in range(count // 2):
            row, signal = rows[turn % PERIOD], wanted[turn % PERIOD]
            kind, message = bad_messages.native(random, described, "A")
            reply = ours.ask(message)
            errors = [(f"native: {kind}", reply.error.message if reply.status == pb.STATUS_REFUSED else "")]
            kind, message = bad_messages.inference(random, described, 7)
            errors.append((f"inference: {kind}", unary(message) if turn % 2 else theirs.ask(message).error_message))
            kinds.update(kind for kind, _ in errors)
            unclear += [error for error in errors if not 20 < len(error[1]) < 300]
            wrong += not same(ours.ask(encode_tick("A", turn + 1, row)).signal, signal)
            reply = theirs.ask(bad_messages.infer_request(described, row, row.shape, sequence_id=7)).infer_response
            wrong += not same(np.frombuffer(b"".join(reply.raw_output_contents), np.float32), signal)
    return {"kinds": kinds, "unclear": unclear, "wrong": wrong}
