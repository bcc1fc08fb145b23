"""A Unix socket in a temporary folder, which a cleaner of old files may remove while the job runs."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable

from ft_supervisor.processes.loop import Loop


class Listener:
    def __init__(self, path: str, loop: Loop, on_connection: Callable[[], None]) -> None:
        self._path, self._loop, self._on_connection = path, loop, on_connection
        self._socket = self._listen()

    def accept(self) -> socket.socket:
        """Raise OSError if no connection is waiting."""
        connection, _ = self._socket.accept()
        connection.setblocking(False)
        return connection

    def is_intact(self) -> bool:
        return os.path.exists(self._path)

    def repair(self) -> None:
        if not self.is_intact():
            with contextlib.suppress(OSError):
                fresh = self._listen()
                self._on_connection()  # for the connections that wait on the old socket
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
        self._loop.watch(kept, self._on_connection)
        return kept


def make_private(folder: str) -> None:
    """Raise OSError if it cannot be made, or somebody else has made it."""
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(0, "it is another user's")
    os.chmod(folder, 0o700)
