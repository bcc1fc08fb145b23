"""The launcher's one event loop. Signal handlers only enqueue; the loop acts."""

import contextlib
import heapq
import itertools
import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable

# A wait that ends this much later than asked means that the launcher itself was not running.
_OVERSLEPT = 0.5


class Loop:
    def __init__(self) -> None:
        self.awake_since = time.monotonic()  # the end of the last suspension
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._on_signal: dict[int, Callable[[], None]] = {signal.SIGCONT: self.note_suspension}
        self._signals, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.watch(self._signals, self._take_signals)

    def watch(self, source: socket.socket | int, on_readable: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def forget(self, source: socket.socket | int) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def on_signal(self, number: int, callback: Callable[[], None]) -> None:
        self._on_signal[number] = callback
        signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def after(self, delay: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), callback))

    def note_suspension(self) -> None:
        self.awake_since = time.monotonic()

    def until(self, is_done: Callable[[], object], timeout: float = math.inf) -> bool:
        """Handle events until `is_done` or the timeout, and return which came first. All that is pending is handled."""
        deadline = time.monotonic() + timeout
        self._turn(0.0)
        while not is_done():
            if time.monotonic() >= deadline:
                return False
            self._turn(min(deadline, self._timers[0][0] if self._timers else math.inf) - time.monotonic())
        return True

    def _turn(self, wait: float) -> None:
        wait = min(max(wait, 0.0), 3600.0)
        began = time.monotonic()
        ready = self._selector.select(wait)
        if time.monotonic() - began > wait + _OVERSLEPT:  # a frozen cgroup gets no SIGCONT
            self.note_suspension()
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

    def _take_signals(self) -> None:
        for number in dict.fromkeys(os.read(self._signals, 4096)):
            if number in self._on_signal:
                self._on_signal[number]()
