"""benchmarks/survival.py, small."""

from testkit.harness import wait_until
from testkit.models import lstm
from testkit.storm import storm
from testkit.survival import crowd, rubbish, soak


def test_a_flooder_and_a_deaf_client_stop_nobody(lstm_server):
    wait_until(lambda: lstm_server.metric("ticktrim_streams") == 0)
    result = crowd(lstm_server, lstm(), streams=200, seconds=2)
    assert (result["streams"], result["wrong"]) == (202, 0)
    assert max(result["memory_mb"]) - result["memory_mb"][0] < 30
    wait_until(lambda: lstm_server.metric("ticktrim_symbols") == 0)


def test_no_reply_is_wrong_or_missing_in_a_soak(lstm_server):
    result = soak(lstm_server, lstm(), ticks=20_000)
    assert (result["wrong"], result["missing"]) == (0, 0)


def test_the_soak_notices_another_models_signals(lstm_server):
    assert soak(lstm_server, lstm(seed=1), ticks=500)["wrong"] == 150


def test_every_bad_message_gets_an_error_and_changes_no_signal(lstm_server):
    before = lstm_server.metric("ticktrim_errors_total")
    result = rubbish(lstm_server, lstm(), count=1000)
    assert (result["unclear"], result["wrong"], len(result["kinds"])) == ([], 0, 22)
    assert lstm_server.metric("ticktrim_errors_total") == before + 1000
    assert "Traceback" not in lstm_server.output()


def test_no_signal_is_lost_wrong_or_late_without_a_flag_in_a_storm(transport):
    counts = storm(transport["TICKTRIM_TRANSPORT"], rounds=1)
    assert [counts[name] for name in ("lost", "wrong", "wrong flags", "late without a flag")] == [0] * 4
    assert counts["versions"] == 2 and counts["ticks"] > counts["expired"]
