"""Both clients against real servers. What they share is tested once through each."""

import asyncio
import gc
import inspect
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from testkit import bundles
from testkit.harness import wait_until
from tests.client.tiny import BREAK_S, MEANING, ROWS, T, assert_same, expected, frozen, kill
from ticktrim import AsyncClient, Client, InputError
from ticktrim.client.channel import Tls
from ticktrim.graph.source import with_meaning

PATIENT = {"timeout_s": 60, "failover_s": 30}


class Waited:
    """An AsyncClient behind the blocking client's interface."""

    def __init__(self, *arguments, **options):
        self.runner, self.client = asyncio.Runner(), AsyncClient(*arguments, **options)

    def __enter__(self):
        try:
            self.runner.run(self.client.__aenter__())
        except InputError:
            self.runner.close()
            raise
        return self

    def __exit__(self, *_):
        self.runner.run(self.client.close())
        self.runner.close()

    def __getattr__(self, name):
        member = getattr(self.client, name)
        return (lambda *a, **k: self.runner.run(member(*a, **k))) if inspect.iscoroutinefunction(member) else member


@pytest.fixture(params=[Client, Waited])
def connect(request):
    with ExitStack() as stack:
        yield lambda targets, **options: stack.enter_context(request.param(targets, **(PATIENT | options)))


def pushed(client, rows, symbol="ES"):
    return [client.push(symbol, row).signal for row in rows]


def insist(call):
    """For clients whose timeout is so short that a busy machine can trip it. Repeating `call` must be harmless."""

    def once():
        try:
            return call()
        except TimeoutError:
            return None

    return wait_until(once)


def test_push_predict_prime_and_reset_give_onnxruntimes_signals(server, connect):
    client, wanted = connect(server.address), expected(ROWS[:40])
    assert (client.model.name, client.model.window) == ("tiny", T)
    signals = pushed(client, ROWS[:20])
    assert_same(signals, wanted[:20])
    assert signals[-1].flags.writeable
    assert_same([client.predict(ROWS[3 : 3 + T].tolist()).signal], [wanted[2 + T]])
    client.prime("NQ", ROWS[:30].astype(np.float64))
    assert_same(pushed(client, ROWS[30:40], "NQ"), wanted[30:])
    client.reset("ES")
    client.prime("NQ", ROWS[:0])
    for symbol in ("ES", "NQ"):
        assert_same(pushed(client, ROWS[:10], symbol), wanted[:10])


@pytest.mark.parametrize("bad", [ROWS[0, :3], ROWS[:2], [1, 2, np.nan, 4], [1e300] * 4, "1234", [1, 2, [3], 4], None])
def test_a_bad_tick_raises_and_enters_no_window(server, connect, bad):
    client = connect(server.address)
    pushed(client, ROWS[:10])
    with pytest.raises(InputError, match="the tick"):
        client.push("ES", bad)
    assert_same(pushed(client, ROWS[10:12]), expected(ROWS[:12])[10:])


def test_flags_and_refusals_reach_the_caller(server, connect):
    client = connect(server.address)
    assert not client.push("ES", ROWS[0], sequence=1, event_time_ns=1).gap
    answer = client.push("ES", ROWS[1], sequence=3, event_time_ns=(BREAK_S + 1) * 10**9)
    assert answer.gap and answer.restarted and "gap" in repr(answer) and answer.latency_us > 0
    with pytest.raises(InputError, match="sequence"):
        client.push("ES", ROWS[1], sequence=3)
    with pytest.raises(InputError, match="symbol"):
        client.push("x" * 10**7, ROWS[1])


def test_killing_one_of_two_replicas_changes_no_signal(server, start, connect):
    doomed = start()
    client = connect([doomed.address, server.address])
    client.prime("primed", ROWS[:20], sequence=20)
    pushed(client, ROWS[:20], "reset")
    client.reset("reset")
    for i in range(20):  # a break after 17 ticks leaves three in the window
        client.push("halted", ROWS[i], event_time_ns=1 + (i >= 17) * (BREAK_S + 1) * 10**9)
    signals = pushed(client, ROWS[:20]) + pushed(client, ROWS[:3], "young")
    with pytest.raises(InputError):
        client.push("ES", np.full(4, np.nan, np.float32))
    kill(doomed)

    answers = [client.push("ES", row) for row in ROWS[20:40]]
    assert client.address == server.address and not any(answer.version_changed for answer in answers)
    assert_same(signals[:20] + [answer.signal for answer in answers], expected(ROWS[:40]))
    assert_same(pushed(client, ROWS[3:12], "young"), expected(ROWS[:12])[3:])
    assert_same(pushed(client, ROWS[:10], "reset"), expected(ROWS[:10]))
    assert_same(pushed(client, ROWS[20:30], "halted"), expected(ROWS[17:30])[3:])
    with pytest.raises(InputError, match="sequence"):
        client.push("primed", ROWS[20], sequence=20)
    assert_same([client.push("primed", ROWS[20], sequence=21).signal], expected(ROWS[:21])[20:])


def test_spread_symbols_stay_where_they_are_when_another_replica_dies(server, start, connect):
    doomed, symbols = start(), [f"S{number}" for number in range(40)]
    client = connect([doomed.address, server.address], spread=True)
    signals = {symbol: pushed(client, ROWS[:10], symbol) for symbol in symbols}
    moving = [symbol for symbol in symbols if client.address_of(symbol) == doomed.address]
    assert 0 < doomed.metric("ticktrim_symbols") == len(moving) < len(symbols)
    primes = server.metric("ticktrim_actions_total", action="prime")
    kill(doomed)
    for symbol in symbols:
        assert_same(signals[symbol] + pushed(client, ROWS[10:12], symbol), expected(ROWS[:12]))
    assert server.metric("ticktrim_actions_total", action="prime") == primes + len(moving)


def test_a_tick_past_its_deadline_has_no_signal_and_a_wrong_model_is_one_clear_error(server, connect):
    client = connect(server.address, deadline_s=1e-9, model="tiny")
    client.prime("ES", ROWS[:10])
    answer = client.push("ES", ROWS[10])
    assert answer.expired and answer.signal is None and "expired" in repr(answer)
    with pytest.raises(InputError, match="no model 'other': name one of 'tiny'"):
        connect(server.address, model="other")


def test_ticks_sent_during_an_outage_count_and_a_new_version_is_reported(start, connect, tmp_path):
    address, newer = f"unix:{tmp_path}/s", with_meaning(bundles.mlp(16, seed=1), MEANING)
    (tmp_path / "newer.onnx").write_bytes(newer)
    first = start("--listen", address)
    client = connect(address, timeout_s=0.1)
    insist(lambda: client.prime("ES", ROWS[:10]) or True)
    kill(first)
    for row in (ROWS[10], np.full(4, np.inf, np.float32), ROWS[11]):
        with pytest.raises(TimeoutError, match=r"no reply within 0\.1 s"):
            client.push("ES", row)

    start("--listen", address, model=tmp_path / "newer.onnx")
    insist(lambda: client.predict(ROWS[:T]))
    rows = iter(range(12, len(ROWS)))
    answer = insist(lambda: client.push("ES", ROWS[next(rows)]))
    assert answer.version_changed
    assert_same([answer.signal], expected(ROWS[: next(rows)], newer)[-1:])
    assert not insist(lambda: client.push("ES", ROWS[0])).version_changed


def test_a_late_reply_is_not_taken_for_a_later_ticks(server, connect):
    client = connect(server.address, timeout_s=0.1)
    insist(lambda: client.prime("ES", ROWS[:10]) or True)
    with frozen(server):
        for row in ROWS[10:13]:
            with pytest.raises(TimeoutError):
                client.push("ES", row)
    rows = iter(range(13, len(ROWS)))
    answer = insist(lambda: client.push("ES", ROWS[next(rows)]))
    assert_same([answer.signal], expected(ROWS[: next(rows)])[-1:])


def test_failover_completes_though_no_call_waits_long_enough_to_see_it(server, start, connect):
    doomed = start()
    client = connect([doomed.address, server.address], timeout_s=1e-4)
    kill(doomed)
    before, rows = server.metric("ticktrim_ticks_total"), iter(np.tile(ROWS, (10, 1)))

    def reached_the_spare():
        with suppress(TimeoutError):
            client.push("ES", next(rows))
        return server.metric("ticktrim_ticks_total") > before

    wait_until(reached_the_spare)
    assert client.address == server.address


def test_a_silent_replica_is_left_and_one_with_other_inputs_is_passed_over(server, start, connect, tmp_path):
    (tmp_path / "other.onnx").write_bytes(bundles.mlp(16, inputs=("f1", "f0", "f2", "f3")))
    other, spare = start(model=tmp_path / "other.onnx"), start()
    client = connect([server.address, other.address, spare.address], failover_s=1)
    signals = pushed(client, ROWS[:10])
    with frozen(server):
        signals += pushed(client, ROWS[10:20])
    assert_same(signals, expected(ROWS[:20]))
    assert client.address == spare.address


def test_no_server_is_one_clear_error(connect, tmp_path):
    with pytest.raises(InputError, match=r"no server answers.*start `ticktrim serve`"):
        connect(f"unix:{tmp_path}/none", timeout_s=0.1, failover_s=0.1)


def test_mutual_tls(start, connect, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    served = start("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert)
    assert_same(pushed(connect(served.address, tls=Tls(cert, cert, key)), ROWS[:10]), expected(ROWS[:10]))
    with pytest.raises(InputError, match="no server answers"):
        connect(served.address, tls=Tls(cert), timeout_s=0.3, failover_s=0.3)


def test_concurrent_tasks_survive_cancelled_calls_and_a_killed_replica(server, start):
    doomed = start()

    async def feed(client, number):
        rows, signals = ROWS[100 * number :][:60], []
        for i, row in enumerate(rows):
            if (number, i) == (0, 30):
                kill(doomed)
            call = asyncio.ensure_future(client.push(f"S{number}", row))
            await asyncio.sleep(0)
            if i % 7 == number % 7 and call.cancel():
                signals.append(expected(rows)[i])
            else:
                signals.append((await call).signal)
        assert_same(signals, expected(rows))

    async def main():
        async with AsyncClient([doomed.address, server.address], **PATIENT) as client:
            await asyncio.gather(*(feed(client, number) for number in range(10)))
            assert client.address == server.address

    asyncio.run(main())


def test_threads_share_a_client(server):
    with Client(server.address, **PATIENT) as client, ThreadPoolExecutor(4) as pool:
        for n, signals in enumerate(pool.map(lambda n: pushed(client, ROWS[n : n + 50], f"S{n}"), range(4))):
            assert_same(signals, expected(ROWS[n : n + 50]))
    with pytest.raises(InputError, match="not open"):
        client.push("ES", ROWS[0])


def test_ctrl_c_during_a_call_pairs_no_reply_wrongly(server):
    with Client(server.address, **PATIENT) as client:
        pushed(client, ROWS[:10])
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with frozen(server), pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.5)
                client.push("ES", ROWS[10])
        finally:
            signal.signal(signal.SIGALRM, before)
        assert_same(pushed(client, ROWS[11:14]), expected(ROWS[:14])[11:])


def test_a_forgotten_client_frees_its_state_and_lets_python_exit(server):
    client = Client(server.address, **PATIENT)
    client.push("ES", ROWS[0])
    wait_until(lambda: server.metric("ticktrim_symbols") == 1)
    del client
    gc.collect()
    wait_until(lambda: server.metric("ticktrim_symbols") == 0)

    script = f"import ticktrim; c = ticktrim.Client({server.address!r}, timeout_s=60); c.push('ES', [0] * 4)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")
