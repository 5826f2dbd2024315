import pytest

from ticktrim.runtime.sender_clock import SenderClock

MS = 10**6
S = 10**9


@pytest.mark.parametrize("skew_s", [-3600, 0, 1_700_000_000])
@pytest.mark.parametrize("drift", [-500e-6, 0, 500e-6])
def test_a_queue_is_a_wait_and_neither_skew_nor_drift_is(skew_s, drift):
    clock = SenderClock()

    def wait_ns(sent_s, queued_ms):
        return clock.wait_ns(round(sent_s * S * (1 + drift)) + skew_s * S, sent_s * S + queued_ms * MS)

    assert max(wait_ns(sent_s, queued_ms=0) for sent_s in range(1000)) == 0
    assert wait_ns(1000, queued_ms=50) == pytest.approx(50 * MS, abs=2 * MS)
    assert wait_ns(1001, queued_ms=0) == 0
