import socket
from time import perf_counter_ns

from ticktrim.server.polled.arrivals import READ_BYTES, Arrivals, TimedReader


def test_a_reads_messages_lie_between_the_empty_poll_and_the_stamp():
    for stamped, last_ns in ((True, 500), (False, 400)):
        arrivals = Arrivals()
        arrivals.note(0, 40, (100, 500, stamped))
        assert [arrivals.time_ns(start, start + 10) for start in (0, 10, 20, 30)] == [100, 200, 300, last_ns]


def test_a_long_message_arrives_with_its_last_read():
    arrivals = Arrivals()
    for received, span in ((10, (0, 1, True)), (20, (1, 2, True)), (30, (5, 9, True))):
        arrivals.note(0, received, span)
    assert arrivals.time_ns(0, 30) == 9


def test_a_trickle_of_reads_takes_bounded_memory_and_keeps_its_order():
    arrivals = Arrivals()
    for number in range(20_000):
        arrivals.note(0, number + 1, (10 * number, 10 * number + 10, False))
    assert len(arrivals._reads) < 5000
    assert [arrivals.time_ns(number, number + 1) for number in range(20_000)] == list(range(0, 200_000, 10))


def test_bytes_left_in_the_socket_are_not_taken_for_new_at_the_next_poll():
    near, far = socket.socketpair()
    with near, far:
        reader = TimedReader(near)
        empty_ns = perf_counter_ns()
        far.sendall(bytes(2 * READ_BYTES))
        reader.read(empty_ns)
        first = reader.span
        reader.read(perf_counter_ns())
    assert first[0] == empty_ns and reader.span[0] == first[1]
