"""The event log: a line of versioned JSON for each thing that the launcher sees or decides."""

import fcntl
import json
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ft_supervisor.config.values import BadInput

VERSION = 1
FILE_NAME = "events.jsonl"
_APPENDING = os.O_RDWR | os.O_APPEND | os.O_CREAT
_MOST_WARNINGS = 100  # that are not said again. A text may be new in each attempt, as a health command's output

Event = dict[str, Any]


class EventLog:
    def __init__(self, folder: str, run_id: str, has_others: bool = False) -> None:
        """Raise BadInput if the folder cannot be written. With /dev/null for a folder, nothing is kept.

        Appending is not atomic on NFS, so of the nodes that share a folder, all but the first have files of their own.
        """
        self.attempt = 0
        self.views: list[Callable[[Event], None]] = []
        self.node = socket.gethostname()
        self._run_id = run_id
        self._path = os.devnull if folder == os.devnull else os.path.join(folder, FILE_NAME)
        self.show_vitals: Callable[[Event], None] | None = None  # for what changes too often to be logged
        self._has_failed = False
        self._warnings = deque[str](maxlen=_MOST_WARNINGS)
        try:
            if folder != os.devnull:
                os.makedirs(folder, exist_ok=True)
            self._fd = os.open(self._path, _APPENDING, 0o666)
            if has_others and folder != os.devnull and not _can_lock(self._fd):
                os.close(self._fd)
                self._path = os.path.join(folder, f"events-{self.node}-{os.getpid()}.jsonl")
                self._fd = os.open(self._path, _APPENDING, 0o666)
            size = os.fstat(self._fd).st_size
            self._is_mid_line = size > 0 and os.pread(self._fd, 1, size - 1) != b"\n"
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise BadInput(f"cannot write to the log folder {folder}: {cause}. Choose another with --log-dir") from None

    def emit(self, kind: str, **fields: Any) -> None:
        event = {"v": VERSION, "time": time.time(), "run": self._run_id, "node": self.node, "attempt": self.attempt}
        event |= {"kind": kind, **fields}
        problem = self._write(json.dumps(event))
        for view in self.views:
            view(event)
        if problem and not self._has_failed:
            self._has_failed = True
            self.emit("warning", text=f"cannot write to {self._path}: {problem}. The job goes on.")

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            self.emit("warning", text=text)

    def _write(self, line: str) -> str | None:
        # A line that a full disk cut short must not spoil the next.
        data = (f"\n{line}\n" if self._is_mid_line else f"{line}\n").encode()
        try:
            self._is_mid_line = os.write(self._fd, data) < len(data)
        except OSError as error:
            return error.strerror
        return "the disk is full" if self._is_mid_line else None


def _can_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
