"""The loop that reads the sockets, gives calls their turns, and spends what time is left on catch-up."""

import asyncio
import select
from collections.abc import Callable
from time import perf_counter_ns, thread_time_ns

from ticktrim.server.polled.core_watch import CoreWatch
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.server.warming import SLOW_MARKET_GAP_S
from ticktrim.system.cores import queued_ns

STINT_NS = 250_000  # after this long, the event loop gets a round for its timers and tasks
POLL_FOR_NS = 1_000_000_000  # after the last tick
NAP_NS = 10_000_000  # asleep, the loop still looks at its sockets this often, which is how it notices a stall
_TIMER_SLACK_NS = 2_000_000  # the event loop's timers keep whole milliseconds
_MOST_EVENTS = 256

OnReady = Callable[[int], None]  # takes the time of the poll before the one that found its socket ready
Turn = Callable[[], None]


class Poller:
    """Runs in stints on the event loop. It polls while ticks flow and the core is its own, and sleeps otherwise."""

    def __init__(self, serving: ServingLoop, *, may_poll: bool, stay_hot: bool) -> None:
        """With `stay_hot` it never sleeps."""
        self._serving = serving
        self._may_poll = may_poll
        self._stay_hot = stay_hot
        self._core = CoreWatch()
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._sockets: dict[int, OnReady] = {}
        self._turns: dict[Turn, None] = {}  # an ordered set
        self._next_turn_ns = 0  # until then, catch-up for clients that are not behind comes first
        self._next_stint: asyncio.Handle | None = None  # None while asleep
        self._nap: asyncio.TimerHandle | None = None
        self._polled_ns = perf_counter_ns()
        self._queued_before_sleep_ns = queued_ns()
        self._polling = False
        self._has_slices = False
        self._ticks = 0
        self._tick_ns = -POLL_FOR_NS  # when the count of ticks last changed
        self._cpu_ns = 0  # the thread's, at the end of the last stint
        serving.background.hand_over(self._expect_slices)
        self._loop.add_reader(self._epoll.fileno(), self._wake_for_sockets)

    def watch(self, descriptor: int, on_ready: OnReady) -> None:
        self._sockets[descriptor] = on_ready
        self._epoll.register(descriptor, select.EPOLLIN)
        self._wake_soon()

    def wait_for(self, descriptor: int, *, writing: bool) -> None:
        self._epoll.modify(descriptor, select.EPOLLOUT if writing else select.EPOLLIN)

    def forget(self, descriptor: int) -> None:
        del self._sockets[descriptor]
        self._epoll.unregister(descriptor)

    def queue(self, turn: Turn) -> None:
        """One queued turn is taken after each poll, so a fresh tick waits for one at most."""
        self._turns[turn] = None
        self._wake_soon()

    def close(self) -> None:
        self._serving.background.hand_over(None)
        self._loop.remove_reader(self._epoll.fileno())
        for handle in (self._next_stint, self._nap):
            if handle:
                handle.cancel()
        self._epoll.close()

    def _expect_slices(self) -> None:
        self._has_slices = True
        self._wake_soon()

    def _wake_soon(self) -> None:
        if self._next_stint is None:
            self._account_for_sleep()
            self._next_stint = self._loop.call_soon(self._stint)

    def _wake_for_sockets(self) -> None:
        if self._next_stint is None:
            self._account_for_sleep()
            self._stint()

    def _end_nap(self) -> None:
        self._nap = None
        self._wake_for_sockets()

    def _account_for_sleep(self) -> None:
        """Bytes wake a sleeping loop at once. So the sockets were empty until it began to queue for its core.

        That does not hold if it has overslept: then it was stopped or held up, and only the last poll is sure.
        """
        woken_ns = perf_counter_ns() - (queued_ns() - self._queued_before_sleep_ns)
        if 0 < woken_ns - self._polled_ns < NAP_NS + _TIMER_SLACK_NS:
            self._polled_ns = woken_ns

    def _stint(self) -> None:
        self._next_stint = self._loop.call_soon(self._stint)
        worked_ns, has_work = self._serve(perf_counter_ns() + STINT_NS)
        was_polling = self._polling
        if was_polling and perf_counter_ns() - self._tick_ns > SLOW_MARKET_GAP_S * 1e9 and not worked_ns:
            self._serving.background.idle()
        self._polling = self._should_poll()
        if was_polling or self._polling:
            cpu_ns = thread_time_ns()
            if was_polling:  # whatever was not work was spinning, which is no load
                self._serving.runtimes.count_spin(max(0, cpu_ns - self._cpu_ns - worked_ns) / 1e9)
            self._cpu_ns = cpu_ns
        if not (has_work or self._polling):
            self._sleep()

    def _serve(self, until_ns: int) -> tuple[int, bool]:
        """Returns how long it worked, and whether work may be left."""
        poll = self._epoll.poll
        sockets = self._sockets
        turns = self._turns
        background = self._serving.background
        worked_ns = 0
        while True:
            now_ns = perf_counter_ns()
            ready = poll(0, _MOST_EVENTS)
            polled_before_ns = self._polled_ns
            if len(ready) < _MOST_EVENTS:  # or else some sockets went unreported
                self._polled_ns = now_ns
            if ready or turns:
                for descriptor, _ in ready:
                    if on_ready := sockets.get(descriptor):
                        on_ready(polled_before_ns)
                if turns:
                    self._share_time()
                self._has_slices = True
                if background.is_overdue():
                    background.run_slice()
            elif self._has_slices:
                self._has_slices = background.run_slice()
            elif self._polling and now_ns < until_ns:
                continue
            else:
                return worked_ns, False
            done_ns = perf_counter_ns()
            worked_ns += done_ns - now_ns
            if done_ns >= until_ns:
                return worked_ns, True

    def _share_time(self) -> None:
        """Gives a call that is behind its turn, or else does catch-up for the others, which may have as long.

        A flood leaves no idle time, so without this each of their ticks would first do its own catch-up.
        """
        runtimes = self._serving.runtimes
        began_ns = perf_counter_ns()
        if began_ns < self._next_turn_ns and runtimes.work_for_prompt_clients():
            return
        turn = next(iter(self._turns))
        del self._turns[turn]
        if self._serving.calls.streams > 1:
            runtimes.answer_backlog(turn)
            ended_ns = perf_counter_ns()
            self._next_turn_ns = ended_ns + min(ended_ns - began_ns, STINT_NS)
        else:
            turn()

    def _should_poll(self) -> bool:
        now_ns = perf_counter_ns()
        ticks = self._serving.runtimes.ticks
        if ticks != self._ticks:
            self._ticks = ticks
            self._tick_ns = now_ns
        if self._stay_hot:
            return True
        if self._may_poll and now_ns - self._tick_ns < POLL_FOR_NS:
            return self._core.may_poll(now_ns)
        self._core.rest()
        return False

    def _sleep(self) -> None:
        assert self._next_stint
        self._next_stint.cancel()
        self._next_stint = None
        self._serving.background.rest()
        if self._sockets and self._nap is None:
            self._nap = self._loop.call_later(NAP_NS / 1e9, self._end_nap)
        self._queued_before_sleep_ns = queued_ns()
