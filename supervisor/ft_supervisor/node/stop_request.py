"""Whether this node has been asked to stop: by a signal to its launcher, or by the job. And how long it has.

The default grace period is renewed while a save makes progress: whoever has a deadline will send SIGKILL by itself.
One that the user has given is never renewed.
"""

import functools
import math
import os
import signal
import time
from collections.abc import Callable, Collection

from ft_supervisor.config.job_spec import JobSpec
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

    def __init__(self, signals: Collection[int], spec: JobSpec, guard: Guard, loop: Loop, log: EventLog) -> None:
        self.signal: signal.Signals | None = None
        self.since = self.renewed_at = 0.0
        self.grace, self.is_grace_given = spec.grace, spec.is_grace_given
        self.kill_at = math.inf  # the earliest moment at which the scheduler may kill the job, where that is known
        self.exit_by = math.inf  # no renewal goes beyond this, once the scheduler has begun to count down
        self.listeners: list[Callable[[], None]] = []  # called as the stop begins, and for each further signal
        self.on_local_request: Callable[[int], None] = lambda _: None
        self._asked: set[int] = set()
        self.command: str | None = None  # the `ftctl` command that has asked for it, if no signal has
        self.sentinel = SignalSentinel(signals, [spec.program.target, *spec.program.args], loop) if signals else None
        self._guard, self._loop, self._log = guard, loop, log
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
    def grace_began(self) -> float:
        return max(self.since, self.renewed_at)

    @property
    def is_kill_known(self) -> bool:
        return self.kill_at < math.inf

    @property
    def time_left(self) -> float:
        """The seconds that a save can count on, or infinity if nobody has said."""
        return min(self.kill_at, self.deadline if self.is_grace_given else math.inf) - time.monotonic()

    @property
    def deadline(self) -> float:
        """When all waiting must end, for the launcher to have exited within the grace period."""
        return self._end_of(self.grace)

    @property
    def saving_deadline(self) -> float:
        return self._end_of(max(self.grace, _MIN_TIME))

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
        if self:
            self._tell_listeners()
        self.follow(number)
        if number not in self._asked:
            self._asked.add(number)
            self.on_local_request(number)

    def follow(self, number: int, rank: int | None = None, source: str = "") -> None:
        """Stop because the job does. `source` names the node that got the request, if that is another one."""
        if self.signal is None:
            self.signal, self.since = signal.Signals(number), time.monotonic()
            name, is_echo = self.signal.name, bool(source)
            self._log.emit(schema.StopRequested(name, rank, self.grace, self.command, source, is_echo=is_echo))
            self._tell_listeners()

    def renew(self) -> None:
        """Begin the default grace period again."""
        if not self.is_grace_given:
            self.renewed_at = time.monotonic()

    def _tell_listeners(self) -> None:
        for listener in self.listeners:
            listener()

    def _end_of(self, seconds: float) -> float:
        seconds -= min(_TIME_TO_EXIT, seconds * _SHARE_TO_EXIT)
        return max(self.since + seconds, min(self.renewed_at + seconds, self.exit_by)) if self else math.inf

    def _read_guard(self) -> None:
        if not (numbers := os.read(self._guard.signals_fd, 4096)):
            self._loop.forget(self._guard.signals_fd)
        for number in numbers:
            if number == signal.SIGCONT:
                self._loop.note_suspension()
            else:
                # The caller of `launch` passes its own copy on, so a signal to all processes comes twice here too.
                is_copy = self._log.tell_caller and self._interrupts and time.monotonic() < self.since + _SAME_MOMENT
                self._interrupts += number == signal.SIGINT and not is_copy
                self.request(number)
