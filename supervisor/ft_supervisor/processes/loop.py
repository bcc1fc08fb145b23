"""The launcher's one event loop, and the threads beside it.

Signal handlers only enqueue, and the loop acts. As in a trio nursery, an exception that escapes from a thread is raised
in the loop, so the launcher never runs on without one of its threads.
"""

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
from concurrent.futures import Future
from typing import TypeVar

from ft_supervisor.processes import tree

_T = TypeVar("_T")
_LONGEST_CALLBACK = 120.0  # seconds, after which the loop counts as stuck


class ThreadFailed(Exception):
    """A thread has ended on an exception, which is the cause of this one. No `except OSError` can swallow it."""


_thread_failures = collections.deque[ThreadFailed]()
_main_loop: "Loop | None" = None  # the main thread's, which raises them


class Loop:
    def __init__(self) -> None:
        global _main_loop
        self.awake_since = time.monotonic()  # the end of the last suspension
        self.reaped = 0  # children so far, adopted ones too
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._timer_ids = itertools.count()
        self._on_exit: dict[int, Callable[[int], None]] = {}
        self._on_signal: dict[int, Callable[[], None]] = {signal.SIGCONT: self.note_suspension}
        self._from_threads = collections.deque[Callable[[], None]]()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._busy_since = math.inf
        self.watch(self._wakeup, self._run_callbacks_from_threads)
        if threading.current_thread() is threading.main_thread():  # no other thread can handle signals
            _main_loop = self
            self._signals, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
            self.watch(self._signals, self._handle_signals)
            self.on_signal(signal.SIGCHLD, self._reap)

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Any thread may call this, and `is_stuck`."""
        self._from_threads.append(callback)
        os.eventfd_write(self._wakeup, 1)

    def is_stuck(self) -> bool:
        return time.monotonic() > self._busy_since + _LONGEST_CALLBACK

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
        """Undo `on_exit` for a process that another may have reaped. Its pid may by now have another callback."""
        if self._on_exit.get(pid) is callback:
            del self._on_exit[pid]

    def after(self, delay: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._timer_ids), callback))

    def note_suspension(self) -> None:
        self.awake_since = time.monotonic()

    def catch_up(self) -> None:
        """Handle the events that are pending."""
        self._run_once(0.0)

    def until(self, is_done: Callable[[], object], timeout: float = math.inf) -> bool:
        """Handle events until `is_done`, and return True. Return False at the timeout. No callback may call this."""
        deadline = time.monotonic() + timeout
        self.catch_up()
        while not is_done():
            if time.monotonic() >= deadline:
                return False
            self._run_once(min(deadline, self._timers[0][0] if self._timers else math.inf) - time.monotonic())
        return True

    def _run_once(self, wait: float) -> None:
        if _thread_failures and self is _main_loop:
            raise _thread_failures.popleft()
        self._busy_since = math.inf
        ready = self._selector.select(min(max(wait, 0.0), 3600.0))
        self._busy_since = time.monotonic()
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()

    def _run_callbacks_from_threads(self) -> None:
        os.eventfd_read(self._wakeup)
        for _ in range(len(self._from_threads)):
            self._from_threads.popleft()()

    def _handle_signals(self) -> None:
        for number in dict.fromkeys(os.read(self._signals, 4096)):
            if number in self._on_signal:
                self._on_signal[number]()

    def _reap(self) -> None:
        for child, status in tree.exited_children():
            self.reaped += 1
            if callback := self._on_exit.pop(child, None):
                callback(status)


def in_background(name: str, work: Callable[[], _T], catches: tuple[type[Exception], ...] = ()) -> Future[_T]:
    """Run `work` on a thread that takes no signal, and does not keep the launcher from exiting. Its end wakes the loop.

    The future gets its result, or an exception that is one of `catches`. Any other is a bug: the main thread's loop
    raises ThreadFailed, even a loop that is made later, and that ends the job.
    """
    outcome = Future[_T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except catches as error:
            outcome.set_exception(error)
        except Exception as error:
            failure = ThreadFailed(f"the thread ft-{name} raised {type(error).__name__}")
            failure.__cause__ = error
            _thread_failures.append(failure)
            if _main_loop is None:
                raise  # Python prints it, since there may never be a loop
        if _main_loop is not None:
            _main_loop.call_soon(lambda: None)

    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=run, name=f"ft-{name}", daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return outcome
