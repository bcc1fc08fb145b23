"""The files that a killed loader worker or wandb service leaves: its listening socket, and a batch that it shared."""

import contextlib
import os
import re
from collections.abc import Collection

_OWN_FOLDER = r"/\S*/(?:pymp-[^/\s]+|wandb-\d+-\d+-\d+)/[^/\s]+"
_LISTENER = re.compile(rf" (\d+) ({_OWN_FOLDER}|/\S*/wandb_\w+-[\d-]+\.sock)$", re.MULTILINE)  # in /proc/net/unix
_SEGMENT = re.compile(r"torch_(\d+)_\d+_\d+")


class Leftovers:
    def __init__(self) -> None:
        self._pids: set[int] = set()
        self._paths: set[str] = set()

    def note(self, pids: Collection[int]) -> None:
        """Look at processes that are about to be killed."""
        new, listeners = set(pids) - self._pids, {}
        self._pids |= new
        if new:
            with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as table:
                listeners = {f"socket:[{inode}]": path for inode, path in _LISTENER.findall(table.read())}
        for pid in new if listeners else ():
            with contextlib.suppress(OSError):
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError, KeyError):
                        self._paths.add(listeners[os.readlink(f"/proc/{pid}/fd/{fd}")])

    def remove(self, other_pids: Collection[int]) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
                if re.fullmatch(_OWN_FOLDER, path):
                    os.rmdir(os.path.dirname(path))
        pids = {*self._pids, *other_pids}
        with contextlib.suppress(OSError):
            for name in os.listdir("/dev/shm"):
                if (match := _SEGMENT.fullmatch(name)) and int(match[1]) in pids:
                    os.unlink(f"/dev/shm/{name}")
