"""The files that a killed loader worker leaves: its listening socket, and the batch that it was just sharing."""

import contextlib
import os
import re
from collections.abc import Collection

_LISTENER = re.compile(r" (\d+) (/\S*/pymp-[^/\s]+/[^/\s]+)$", re.MULTILINE)  # multiprocessing's, in /proc/net/unix
_SEGMENT = re.compile(r"torch_(\d+)_\d+_\d+")


class Leftovers:
    def __init__(self) -> None:
        self._pids: set[int] = set()
        self._listeners: dict[str, str] | None = None
        self._paths: set[str] = set()

    def note(self, pid: int) -> None:
        """Look at a process that is about to be killed."""
        if pid in self._pids:
            return
        self._pids.add(pid)
        with contextlib.suppress(OSError):
            if self._listeners is None:
                with open("/proc/net/unix", errors="surrogateescape") as table:
                    self._listeners = {f"socket:[{inode}]": path for inode, path in _LISTENER.findall(table.read())}
            for fd in os.listdir(f"/proc/{pid}/fd") if self._listeners else ():
                with contextlib.suppress(OSError, KeyError):
                    self._paths.add(self._listeners[os.readlink(f"/proc/{pid}/fd/{fd}")])

    def remove(self, other_pids: Collection[int]) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
                os.rmdir(os.path.dirname(path))
        pids = {*self._pids, *other_pids}
        with contextlib.suppress(OSError):
            for name in os.listdir("/dev/shm"):
                if (match := _SEGMENT.fullmatch(name)) and int(match[1]) in pids:
                    os.unlink(f"/dev/shm/{name}")
