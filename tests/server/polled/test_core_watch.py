from ticktrim.server.polled.core_watch import CoreWatch

MS = 1_000_000


def polled_share(watch, crowding, milliseconds, queued_share=0.0, preemptions_per_ms=0):
    polled = 0
    for now_ms in milliseconds:
        if watch.may_poll(now_ms * MS):
            polled += 1
            crowding[0] += queued_share * MS
            crowding[1] += preemptions_per_ms
    return polled / len(milliseconds)


def new_watch():
    crowding = [0, 0]
    return CoreWatch(lambda: tuple(crowding)), crowding


def test_it_polls_alone_hardly_beside_a_busy_neighbour_and_again_once_that_has_left():
    watch, crowding = new_watch()
    assert polled_share(watch, crowding, range(5000), queued_share=0.02) == 1
    assert polled_share(watch, crowding, range(5000, 65_000), queued_share=0.5) < 0.005
    assert polled_share(watch, crowding, range(75_000, 80_000)) == 1


def test_a_light_neighbour_that_wakes_often_is_left_the_core_too():
    assert polled_share(*new_watch(), range(60_000), queued_share=0.03, preemptions_per_ms=1) < 0.005


def test_a_passing_process_costs_no_pause_and_one_that_lingers_a_short_one():
    watch, crowding = new_watch()
    polled_share(watch, crowding, range(30), queued_share=0.9)
    assert polled_share(watch, crowding, range(30, 1000)) == 1
    polled_share(watch, crowding, range(1000, 1060), queued_share=0.9)
    assert 0.94 < polled_share(watch, crowding, range(1060, 2060)) < 1
