"""Runs the user's command for each event, one at a time and in order."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading

from ft_supervisor.events.console import say
from ft_supervisor.events.schema import Record
from ft_worker.protocol import ipc
from ft_worker.protocol.files import open_private

_MAX_WAITING = 1000
_TIME_FOR_EARLIER, _TIME_FOR_LAST = 5.0, 30.0  # after the launcher has died
_TOO_FREQUENT = ("steps", "step_sample", "losses")


class EventCommand:
    def __init__(self, command: str, timeout: float) -> None:
        self._command, self._timeout, self._output = command, timeout, os.devnull
        self._waiting = queue.Queue[Record](_MAX_WAITING)
        self._is_starting = threading.Lock()
        self._group: int | None = None
        self._has_warned = False
        threading.Thread(target=self._work, daemon=True).start()

    def handle(self, record: Record) -> None:
        if record["kind"] == "job_started" and record["logs"] != os.devnull:
            self._output = os.path.join(str(record["logs"]), "event-command.log")
        if record["kind"] in _TOO_FREQUENT or record.get("is_echo"):
            return
        if self._waiting.full():
            with contextlib.suppress(queue.Empty):
                self._report_failure(
                    self._waiting.get_nowait(), f"was skipped, since {_MAX_WAITING} events were waiting"
                )
                self._waiting.task_done()
        self._waiting.put(record)

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether every command has ended."""
        with self._waiting.all_tasks_done:
            return self._waiting.all_tasks_done.wait_for(lambda: not self._waiting.unfinished_tasks, timeout)

    def handle_death(self, end: Record) -> None:
        """Run the command for this last event, also where the earlier ones would take too long."""
        if not self.wait(_TIME_FOR_EARLIER):
            with contextlib.suppress(queue.Empty):
                while True:
                    self._report_failure(self._waiting.get_nowait(), "was skipped, since the launcher has died")
                    self._waiting.task_done()
            with self._is_starting:
                self._kill()
        self.handle(end)
        self.wait(_TIME_FOR_LAST)

    def abandon(self) -> None:
        """End the command that is running, and start no other."""
        self._has_warned = True  # the launcher has printed its last line
        self._is_starting.acquire()
        self._kill()

    def _work(self) -> None:
        while True:
            record = self._waiting.get()
            try:
                if problem := self._run(record):
                    self._report_failure(record, problem)
            except Exception as error:  # this thread must outlive any one event
                self._report_failure(record, f"could not be started: {error}")
            self._waiting.task_done()

    def _run(self, record: Record) -> str | None:
        """The event goes in through a file, which a command is free not to read."""
        given = ipc.file_of(f"{json.dumps(record)}\n".encode())
        with open(given, "rb"), open(self._output, "ab", opener=open_private) as output, self._is_starting:
            process = subprocess.Popen(
                self._command, shell=True, stdin=given, stdout=output, stderr=output, start_new_session=True
            )
            self._group = process.pid
        try:
            return f"exited with {code}" if (code := process.wait(self._timeout)) else None
        except subprocess.TimeoutExpired:
            return f"was killed after {self._timeout:g} s"
        finally:
            self._kill()  # also what it has left in the background
            process.wait()

    def _kill(self) -> None:
        if group := self._group:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        self._group = None

    def _report_failure(self, record: Record, problem: str) -> None:
        line = f"the event command for {record['kind']} {problem}."
        with contextlib.suppress(OSError), open(self._output, "a", opener=open_private) as output:
            print(f"ft: {line}", file=output)
        if not self._has_warned:
            self._has_warned = True
            say(f"{line} Its output, and any further failures: {self._output}")
