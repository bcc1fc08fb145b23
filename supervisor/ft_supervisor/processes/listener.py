"""A Unix socket in a temporary folder, which a cleaner of old files may remove while the job runs."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable

from ft_supervisor.processes.loop import Loop

_MAX_SILENT = 256  # connections that have sent nothing yet


class Listener:
    def __init__(self, path: str, loop: Loop, read: Callable[[socket.socket], None]) -> None:
        """`read` gets each connection, and closes it. If it raises BlockingIOError, it gets it again when readable."""
        self._path, self._loop, self._read = path, loop, read
        self._silent: dict[socket.socket, None] = {}  # the oldest first
        self._socket = self._listen()

    def is_intact(self) -> bool:
        return os.path.exists(self._path)

    def repair(self) -> None:
        if not self.is_intact():
            with contextlib.suppress(OSError):
                fresh = self._listen()
                self._accept()  # for the connections that wait on the old socket
                self._loop.forget(self._socket)
                self._socket.close()
                self._socket = fresh

    def _listen(self) -> socket.socket:
        make_private(os.path.dirname(self._path))
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as fresh:
            fresh.bind(self._path)
            fresh.listen(socket.SOMAXCONN)
            kept = fresh.dup()
        kept.setblocking(False)
        self._loop.watch(kept, self._accept)
        return kept

    def _accept(self) -> None:
        for _ in range(_MAX_SILENT):  # not for ever, or a flood would keep the loop from everything else
            try:
                connection, _ = self._socket.accept()
            except OSError:
                return
            connection.setblocking(False)
            self._serve(connection)

    def _serve(self, connection: socket.socket) -> None:
        try:
            self._read(connection)
        except BlockingIOError:
            if len(self._silent) >= _MAX_SILENT:
                self._forget(next(iter(self._silent))).close()
            self._silent[connection] = None
            self._loop.watch(connection, lambda: self._serve(self._forget(connection)))

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._silent[connection]
        self._loop.forget(connection)
        return connection


def make_private(folder: str) -> None:
    """Raise OSError if it cannot be made, or somebody else has made it."""
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(0, "it is another user's")
    os.chmod(folder, 0o700)
