"""Runs the user's health command again and again while the job trains, in callbacks of the event loop."""

import time
from collections.abc import Callable

from ft_supervisor.config.settings import Settings
from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.health.checks import CheckResult, CommandCheck, inconclusive, no_answer
from ft_supervisor.processes.loop import Loop

# It is given the reason, the number of failures in a row, and whether they have lasted for half of the timeout.
# The first healthy answer after them comes as 0 failures.
OnFailure = Callable[[str, int, bool], None]
_BEFORE_CONFIRMING = 1.0  # seconds from a first failure to the next run, at most


class PeriodicCheck:
    """Only the end of one run schedules the next, so runs never overlap, even if one cannot be killed."""

    def __init__(self, settings: Settings, loop: Loop, log: EventLog) -> None:
        self._command, self._timeout = settings.health_command, settings.health_timeout
        self._interval = settings.health_interval or 0.0
        self._loop, self._log = loop, log
        self._running: CommandCheck | None = None  # whose result is still wanted
        self._verdict, self._failures = "healthy", 0
        self._began = self._failing_since = 0.0
        self._next_run: object | None = None  # None during a run, and if there are to be none

    def begin(self, is_training: Callable[[], bool], on_failure: OnFailure) -> None:
        self._is_training, self._on_failure = is_training, on_failure
        if self._command and self._interval:
            self._schedule(self._interval)

    def run_soon(self) -> None:
        """Cut the pause short, unless the command is known to fail."""
        if self._next_run is not None and not self._failures:
            self._schedule(0.0)

    def reset(self) -> None:
        """Give way to the checks between two attempts."""
        if self._running is not None:
            self._running.cancel()
        self._running, self._verdict, self._failures = None, "healthy", 0

    def _schedule(self, delay: float) -> None:
        self._next_run = this_run = object()
        self._loop.after(delay, lambda: self._start() if self._next_run is this_run else None)

    def _start(self) -> None:
        if not self._is_training():
            self._schedule(self._interval)
            return
        self._next_run = None
        self._running = check = CommandCheck(self._command, self._loop, "training", self._on_exit)
        self._began = time.monotonic()
        self._loop.after(self._timeout, lambda: self._conclude(check, no_answer(self._timeout)))
        check.start()

    def _on_exit(self, result: CheckResult) -> None:
        if self._running is not None:
            self._conclude(self._running, result)
        is_unconfirmed = self._verdict == "unhealthy" and self._failures == 1
        self._schedule(min(self._interval, _BEFORE_CONFIRMING) if is_unconfirmed else self._interval)

    def _conclude(self, check: CommandCheck, result: CheckResult) -> None:
        if check is not self._running:
            return
        self._running, now = None, time.monotonic()
        check.cancel()
        if not self._is_training():
            return  # a stop signal may have reached the command too
        if result.verdict != self._verdict:  # or the log would grow with the job's length
            self._verdict = result.verdict
            self._log.emit(schema.Health(result.verdict, now - self._began, [schema.HealthCheck(check.name, *result)]))
        if result.verdict == "unknown":
            self._log.warn_once(inconclusive(check.name, result.reason))
        elif result.verdict == "healthy":
            if self._failures:
                self._on_failure("", 0, False)
            self._failures = 0
        else:
            self._failing_since = self._failing_since if self._failures else now
            self._failures += 1
            self._on_failure(result.reason, self._failures, now - self._failing_since >= self._timeout / 2)
