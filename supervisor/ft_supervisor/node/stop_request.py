"""Whether this node has been asked to stop: by a signal to its launcher, or by the job."""

import functools
import math
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence

from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.processes.guard import Guard
from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.signal_sentinel import SignalSentinel

_SAME_MOMENT = 1.0  # seconds by which one signal may reach the sentinel before the launcher
_MIN_TIME = 5.0  # for the state in memory to reach the disk, however short the grace period is
_TIME_TO_EXIT, _SHARE_TO_EXIT = 1.0, 0.1


class StopRequest:
    """It is true once a stop has been asked for."""

    def __init__(
        self, signals: Collection[int], program: Sequence[str], grace: float, guard: Guard, loop: Loop, log: EventLog
    ) -> None:
        self.signal: signal.Signals | None = None
        self.since = 0.0
        self.on_local_request: Callable[[int], None] = lambda _: None
        self._asked: set[int] = set()
        self.command: str | None = None  # the `ftctl` command that has asked for it, if no signal has
        self.sentinel = SignalSentinel(signals, program, loop) if signals else None
        self._grace, self._guard, self._loop, self._log = grace, guard, loop, log
        self._interrupts = 0
        loop.watch(guard.signals_fd, self._read_guard)
        for number in signals:
            loop.on_signal(number, functools.partial(self.request, number))

    def __bool__(self) -> bool:
        return self.signal is not None

    @property
    def cause(self) -> str:
        return self.command or (self.signal or signal.SIGTERM).name

    @property
    def is_urgent(self) -> bool:
        """True after a second Ctrl-C. Only the guard's are counted, since a signal to all processes comes twice."""
        return self._interrupts > 1

    @property
    def deadline(self) -> float:
        """When all waiting must end, for the launcher to have exited within the grace period."""
        return self._end_of(self._grace)

    @property
    def saving_deadline(self) -> float:
        return self._end_of(max(self._grace, _MIN_TIME))

    @property
    def is_out_of_time(self) -> bool:
        """Whether the launcher must exit now, even if state that is only in memory is lost."""
        return self.is_urgent or time.monotonic() >= self.saving_deadline

    @property
    def has_reached_everyone(self) -> bool:
        """Whether the signal was sent to every process of the job, so that the ranks have it already."""
        return bool(self) and self.sentinel is not None and self.sentinel.signalled_at > self.since - _SAME_MOMENT

    def request(self, number: int) -> None:
        """Stop because this node has been asked to."""
        self.follow(number)
        if number not in self._asked:
            self._asked.add(number)
            self.on_local_request(number)

    def follow(self, number: int, rank: int | None = None, source: str = "") -> None:
        """Stop because the job does. `source` names the node that got the request, if that is another one."""
        if self.signal is None:
            self.signal, self.since = signal.Signals(number), time.monotonic()
            name, is_echo = self.signal.name, bool(source)
            self._log.emit(schema.StopRequested(name, rank, self._grace, self.command, source, is_echo=is_echo))

    def _end_of(self, seconds: float) -> float:
        return self.since + seconds - min(_TIME_TO_EXIT, seconds * _SHARE_TO_EXIT) if self else math.inf

    def _read_guard(self) -> None:
        if not (numbers := os.read(self._guard.signals_fd, 4096)):
            self._loop.forget(self._guard.signals_fd)
        for number in numbers:
            if number == signal.SIGCONT:
                self._loop.note_suspension()
            else:
                self._interrupts += number == signal.SIGINT
                self.request(number)
