"""Who may use a sequence, and which gives up its room."""

import pytest

from testkit.clock import Clock
from testkit.models import lstm
from ticktrim.runtime.limits import Limits, Refusal
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.sequences import UNSEEN_CLOSE_S, Connection

IDLE_S = Limits.sequence_idle_s


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def use(clock):
    """On a server with room for two."""
    sequences = Runtime(warmed(lstm(), "lstm"), Limits(symbols=2), clock=clock).sequences
    return lambda key, connection, stream=None, starts=False: sequences.use(key, connection, stream, starts)


def test_only_a_long_quiet_sequence_is_evicted_and_it_then_gets_an_error(use, clock):
    client = Connection()
    use("busy", client, starts=True)
    use("quiet", client, starts=True)
    clock.advance(IDLE_S - 1)
    use("busy", client)
    with pytest.raises(Refusal, match="limit of 2"):
        use("new", client, starts=True)
    clock.advance(1)
    use("new", client, starts=True)
    use("busy", client)
    with pytest.raises(Refusal, match="evicted"):
        use("quiet", client)


def test_a_departed_clients_sequences_make_room_at_once(use):
    staying, leaving = Connection(), Connection()
    symbol = use("quiet", staying, starts=True)
    use("left", leaving, starts=True)
    leaving.close()
    use("new", Connection(), starts=True)
    assert use("quiet", staying) is symbol


def test_a_sequence_whose_stream_is_open_is_never_evicted_or_shared(use, clock):
    client, stream = Connection(), set()
    symbol = use("quiet", client, stream, starts=True)
    use("other", client, stream, starts=True)
    clock.advance(10 * IDLE_S)
    with pytest.raises(Refusal, match="limit of 2"):
        use("new", client, starts=True)
    with pytest.raises(Refusal, match="another client"):
        use("quiet", client, set(), starts=True)
    assert use("quiet", client, stream) is symbol


def test_a_client_that_reconnects_goes_on(use):
    first = Connection()
    symbol = use("ES", first, starts=True)
    first.close()
    assert use("ES", Connection()) is symbol


def test_a_refused_client_never_inherits_the_others_window(use, clock):
    first, second = Connection(), Connection()
    symbol = use("ES", first, starts=True)
    clock.advance(IDLE_S)
    with pytest.raises(Refusal, match="another client"):
        use("ES", second, starts=True)
    first.close()
    with pytest.raises(Refusal, match="another client"):
        use("ES", second)
    assert use("ES", second, starts=True) is not symbol


def test_where_a_close_is_unseen_silence_frees_the_id_and_the_two_still_never_mix(use, clock):
    first, second = Connection(sees_close=False), Connection(sees_close=False)
    use("ES", first, starts=True)
    clock.advance(UNSEEN_CLOSE_S)
    use("ES", second, starts=True)
    clock.advance(UNSEEN_CLOSE_S)
    with pytest.raises(Refusal, match="another client"):
        use("ES", first)
