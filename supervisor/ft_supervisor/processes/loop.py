"""The launcher's one event loop. Signal handlers only enqueue; the loop acts."""

import collections
import contextlib
import heapq
import itertools
import math
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable

from ft_supervisor.processes import tree

_STUCK = 120.0  # in one piece of work


class Loop:
    def __init__(self) -> None:
        self.awake_since = time.monotonic()  # the end of the last suspension
        self.reaped = 0  # children so far, adopted ones too
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._on_exit: dict[int, Callable[[int], None]] = {}
        self._on_signal: dict[int, Callable[[], None]] = {signal.SIGCONT: self.note_suspension}
        self._handed_over = collections.deque[Callable[[], None]]()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._busy_since = math.inf
        self.watch(self._bell, self._take_handed_over)
        if threading.current_thread() is threading.main_thread():  # no other can hear signals
            self._signals, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
            self.watch(self._signals, self._take_signals)
            self.on_signal(signal.SIGCHLD, self._reap)

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Any thread may call this, and `is_stuck`."""
        self._handed_over.append(callback)
        os.eventfd_write(self._bell, 1)

    def is_stuck(self) -> bool:
        return time.monotonic() > self._busy_since + _STUCK

    def watch(self, source: socket.socket | int, on_readable: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def forget(self, source: socket.socket | int) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def on_signal(self, number: int, callback: Callable[[], None]) -> None:
        self._on_signal[number] = callback
        signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def on_exit(self, child: int, callback: Callable[[int], None]) -> None:
        """Call back with the child's exit code, or minus its signal, while its pid is still taken."""
        self._on_exit[child] = callback

    def forget_exit(self, pid: int, callback: Callable[[int], None]) -> None:
        """For a process that another may have reaped. Its pid may by now be a child's, with another callback."""
        if self._on_exit.get(pid) is callback:
            del self._on_exit[pid]

    def after(self, delay: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), callback))

    def note_suspension(self) -> None:
        self.awake_since = time.monotonic()

    def catch_up(self) -> None:
        """Handle the events that are pending."""
        self._turn(0.0)

    def until(self, is_done: Callable[[], object], timeout: float = math.inf) -> bool:
        """Handle events until `is_done` or the timeout, and return which came first. No callback may call this."""
        deadline = time.monotonic() + timeout
        self.catch_up()
        while not is_done():
            if time.monotonic() >= deadline:
                return False
            self._turn(min(deadline, self._timers[0][0] if self._timers else math.inf) - time.monotonic())
        return True

    def _turn(self, wait: float) -> None:
        self._busy_since = math.inf
        ready = self._selector.select(min(max(wait, 0.0), 3600.0))
        self._busy_since = time.monotonic()
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

    def _take_handed_over(self) -> None:
        os.eventfd_read(self._bell)
        for _ in range(len(self._handed_over)):
            self._handed_over.popleft()()

    def _take_signals(self) -> None:
        for number in dict.fromkeys(os.read(self._signals, 4096)):
            if number in self._on_signal:
                self._on_signal[number]()

    def _reap(self) -> None:
        for child, status in tree.exited_children():
            self.reaped += 1
            if callback := self._on_exit.pop(child, None):
                callback(status)


# Threads beside the event loop.


def in_background(name: str, work: Callable[[], object]) -> None:
    """Run it on a thread that takes no signal, and does not keep the launcher from exiting."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=work, name=f"ft-{name}", daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
