"""Writes the event log: a line of versioned JSON for each thing that the launcher sees or decides."""

import contextlib
import fcntl
import json
import os
import socket
import time
from collections import deque
from collections.abc import Callable

from ft_supervisor.errors import BadInput
from ft_supervisor.events import reader, removed_files, schema
from ft_supervisor.events.redaction import Redactor
from ft_supervisor.events.schema import Event, Record
from ft_worker.protocol.files import open_private

FILE_NAME = "events.jsonl"
_APPENDING = os.O_RDWR | os.O_APPEND | os.O_CREAT
_MAX_REMEMBERED_WARNINGS = 100  # a warning's text may be new in each attempt, as a health command's output is


class EventLog:
    def __init__(self, folder: str, run_id: str, has_others: bool = False) -> None:
        """Raise BadInput if the folder cannot be written. With /dev/null for a folder, nothing is kept.

        Appending is not atomic on NFS, so of the nodes that share a folder, all but the first have files of their own.
        """
        self.attempt = 0
        self.node = socket.gethostname()
        self.redactor = Redactor()
        # Each event goes to these, in this order. Only the console and the caller get it with its secrets.
        self.exporters: list[Callable[[Record], None]] = []
        self.handlers: list[Callable[[Event], None]] = []
        self.console: Callable[[Event], None] = lambda _: None
        self.tell_caller: Callable[[Event], None] | None = None  # set under `ft_supervisor.launch`
        self.send_sample: Callable[[schema.StepSample], None] | None = None  # set while metrics are served
        self._run_id, self._folder, self._has_others = run_id, folder, has_others
        self._has_failed = False
        self._warnings = deque[str](maxlen=_MAX_REMEMBERED_WARNINGS)
        try:
            self._open()
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise BadInput(f"cannot write to the log folder {folder}: {cause}. Choose another with --log-dir") from None

    def emit(self, event: Event) -> None:
        """Stamp the event with the time, run, node and attempt, write it, and pass it on."""
        event.time, event.run, event.node, event.attempt = time.time(), self._run_id, self.node, self.attempt
        record = self.redactor.record(schema.to_record(event))
        if "stacks" in record or isinstance(event, schema.JobEnded):
            self.repair()  # the log folder may have been removed, and the handlers of these events need it
        problem = self._write(json.dumps(record))
        for export in self.exporters:
            export(record)
        redacted = reader.upgrade(record)
        for handle in self.handlers:
            handle(redacted)
        self.console(event)
        if self.tell_caller:
            self.tell_caller(event)
        if problem and not self._has_failed:
            self._has_failed = True
            self.warn(f"cannot write to {self._path}: {problem}. The job goes on.")

    def warn(self, text: str, is_echo: bool = False) -> None:
        self.emit(schema.Warning(text, is_echo=is_echo))

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            self.warn(text)

    def is_intact(self) -> bool:
        return not removed_files.is_removed(self._path, self._fd)

    def repair(self) -> None:
        """Make a removed log again, with all that it held: `ftctl` finds the launcher through its first lines."""
        removed = self._fd
        with contextlib.suppress(OSError):
            if not self.is_intact():
                self._open()
                if not os.fstat(self._fd).st_size:  # else another job shares it, and has done this
                    removed_files.copy(removed, self._fd)
                os.close(removed)

    def _open(self) -> None:
        folder, path = self._folder, os.devnull
        if folder != os.devnull:
            os.makedirs(folder, exist_ok=True)
            path = os.path.join(folder, FILE_NAME)
        fd = _open_shared(path, self._has_others and folder != os.devnull)
        if fd is None:
            path = os.path.join(folder, f"events-{socket.gethostname()}-{os.getpid()}.jsonl")
            fd = open_private(path, _APPENDING)
        size = os.fstat(fd).st_size
        self._is_mid_line: bool = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
        self._path: str = path
        self._fd: int = fd

    def _write(self, line: str) -> str | None:
        # A line that a full disk cut short must not damage the next.
        data = (f"\n{line}\n" if self._is_mid_line else f"{line}\n").encode()
        try:
            self._is_mid_line = os.write(self._fd, data) < len(data)
        except OSError as error:
            return error.strerror
        return "the disk is full" if self._is_mid_line else None


def _open_shared(path: str, must_lock: bool) -> int | None:
    """Return None if it is another user's, or another node has it."""
    try:
        fd = open_private(path, _APPENDING)
    except PermissionError:
        return None
    try:
        if must_lock:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        return None
    return fd
