"""Reaches a run's launcher on this machine, through the socket that its event log names."""

import socket
import time
from pathlib import Path
from typing import Any

import psutil

from ft_supervisor.config.values import BadInput
from ft_supervisor.control import wire
from ft_supervisor.events.log import Event
from ft_supervisor.events.reader import PATTERN, read_events
from ft_worker.protocol import messages
from ft_worker.protocol.messages import Message

_PATIENCE = 60.0  # a launcher that has just started is busy importing torch


class Unreachable(BadInput):
    """No launcher of the run lives on this machine."""


class Remote:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events: list[Event] = []
        self._sizes: object = None
        self._reread()

    def _reread(self) -> None:
        """Keep the events of the run that started last, since a folder may have those of earlier ones."""
        if (sizes := {path: path.stat().st_size for path in self.folder.glob(PATTERN)}) == self._sizes:
            return
        self._sizes = sizes
        events = read_events(self.folder)
        starts = [each for each in events if each["kind"] == "job_started"]
        run = (starts or events or [{}])[-1].get("run")
        self.run = str(run or self.folder.name)
        self.events = [each for each in events if each.get("run") == run]
        self._last = {each["node"]: each for each in self.events if each["kind"] in _MILESTONES}

    @property
    def ending(self) -> Event | None:
        """The last line of the job, unless a launcher has been heard of since."""
        last = max(self._last.values(), key=lambda each: each["time"], default=None)
        return last if last and last["kind"] == "job_ended" and not self._elsewhere_since(last) else None

    @property
    def other_hosts(self) -> list[str]:
        """Those that may still have a launcher."""
        hosts = {str(each.get("host")) for each in self._last.values() if each["kind"] == "listening"}
        return sorted(hosts - {socket.gethostname()})

    @property
    def is_starting(self) -> bool:
        """Whether a launcher lives that does not listen yet."""
        return any(
            each["kind"] == "job_started" and type(each.get("pid")) is int and _is_launcher(each)
            for each in self._last.values()
        )

    def ask(self, kind: str, **fields: Any) -> Message:
        """Raise Unreachable if no launcher answers, and BadInput if one refuses."""
        deadline = time.monotonic() + _PATIENCE
        while self.is_starting and time.monotonic() < deadline:
            time.sleep(0.1)
            self._reread()
        listening = [each for each in self._last.values() if each["kind"] == "listening"]
        # Not by the host's name, which a container may change. A socket's path is random, and exists on one machine.
        for path in (str(each.get("socket")) for each in listening):
            if (answer := self._ask_at(path, {"kind": kind, **fields})) is not None:
                if "refusal" in answer:
                    raise BadInput(answer["refusal"])
                return answer
        self._reread()
        raise Unreachable(self._why_unreachable())

    def _ask_at(self, path: str, request: Message) -> Message | None:
        others = BadInput(f"run {self.run} is another user's, and only its owner can control it")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_PATIENCE)
            try:
                connection.connect(path)
                if not wire.is_own_user(connection):
                    raise others
                messages.send(connection, request)
                return wire.receive_answer(connection)
            except PermissionError:
                raise others from None
            except TimeoutError:
                raise BadInput(f"the launcher of run {self.run} does not answer. Is it suspended?") from None
            except (OSError, EOFError, ValueError):
                return None

    def _elsewhere_since(self, event: Event) -> bool:
        """A node may leave a job that goes on."""
        return any(each["time"] > event["time"] and each["node"] != event["node"] for each in self.events[-1:])

    def _why_unreachable(self) -> str:
        if ending := self.ending:
            return f"run {self.run} has ended, with exit code {ending.get('exit_code')}"
        if hosts := self.other_hosts:
            return f"run {self.run} has no launcher on this machine. Run this on {' or '.join(hosts[:3])}"
        return f"run {self.run} is not running: its launcher has gone without a last line"


_MILESTONES = ("job_started", "listening", "job_ended")


def _is_launcher(started: Event) -> bool:
    """The pid alone could by now be another process's, or be from another machine."""
    try:
        process = psutil.Process(started["pid"])
        return bool(process.status() != psutil.STATUS_ZOMBIE and -2 < started["time"] - process.create_time() < 60)
    except (psutil.Error, ValueError, OverflowError):
        return False
