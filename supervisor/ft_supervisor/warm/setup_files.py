"""The files on which a script's set-up rests. Once one has changed, a restart must run the set-up again.

A script may keep a part of its state by itself, such as its best score, and read that in its set-up. Or its handlers
remove a temporary folder as it fails. In both cases the fork's memory no longer fits what is on the disk.
"""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable

_MOST_PATHS = 2048  # of each kind, since a restart looks at them all. A set-up reads its data before its own state
_FRAMEWORKS_CHECKPOINT = re.compile(r"(\.ckpt|/checkpoint-\d+)(/|$)")
_NO_FILES = ("/proc/", "/sys/", "/dev/pts/", "/dev/fd/")


class SetupFiles:
    def __init__(self) -> None:
        self._read: dict[str, object] = {}  # with what each was at the end of the set-up
        self._asked: dict[str, object] = {}
        self._listed: dict[str, object] = {}
        self._made: dict[str, object] = {}
        self._needed: dict[str, int | None] = {}  # with the inode, for a file that is open
        self._is_fit = False

    def note_read(self, path: object) -> None:
        _add(self._read, path)

    def note_asked(self, path: object) -> None:
        """The script asks whether the file exists. A library that is not watched may then read it."""
        _add(self._asked, path)

    def note_listed(self, path: object) -> None:
        _add(self._listed, path)

    def note_made(self, path: object) -> None:
        _add(self._made, path)

    def note_fit(self, checkpoint: object) -> None:
        """Forget the script's search for a checkpoint of its framework's, since the launcher's own state replaces that.

        The `checkpoint` that it has found must still be there, because the framework opens it first.
        """
        self._is_fit, self._listed = True, {}
        for paths in (self._read, self._asked):
            for path in [*filter(_FRAMEWORKS_CHECKPOINT.search, paths)]:
                del paths[path]
        self._needed = dict.fromkeys(filter(os.path.exists, _absolute(checkpoint)))

    def note_end_of_setup(self, open_files: dict[str, int], logs: Collection[str]) -> None:
        """`logs` are the open files that go on at their end, whatever the script has asked about them."""
        asked = [path for path in self._asked if os.path.realpath(path) not in logs] if logs else self._asked
        self._read = {path: _version_of(path) for path in (*self._read, *asked)}
        self._listed = {path: _names_in(path) for path in self._listed}
        made = [*self._made, *(os.path.join(folder, name) for folder in self._made for name in _names_in(folder))]
        self._needed |= {**dict.fromkeys(filter(os.path.exists, made[:_MOST_PATHS])), **open_files}

    def first_changed(self, since: float) -> str | None:
        """Until the time `since`, other ranks were still in their set-up, and what they wrote then does not count."""
        for path, inode in self._needed.items():
            if not (found := _status_of(path)) or inode not in (None, found.st_ino):
                return path
        for paths, describe in ((self._read, _version_of), (self._listed, _names_in)):
            for path, before in paths.items():
                if describe(path) == before:
                    continue
                found = _status_of(path)
                if not (found and (found.st_ctime <= since or (self._is_fit and stat.S_ISDIR(found.st_mode)))):
                    return path
        return None


def _add(paths: dict[str, object], given: object) -> None:
    for path in _absolute(given):
        paths[path] = None
        if len(paths) > _MOST_PATHS:
            del paths[next(iter(paths))]


def _absolute(given: object) -> Iterable[str]:
    """Return nothing for what is no path of a file, such as a descriptor."""
    with contextlib.suppress(TypeError, OSError):
        path = os.path.abspath(os.fsdecode(given))  # type: ignore[arg-type]
        return [] if path.startswith(_NO_FILES) else [path]
    return []


def _status_of(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        return os.stat(path)
    return None


def _version_of(path: str) -> object:
    """Of a folder, it only matters that it exists."""
    found = _status_of(path)
    return found and (not stat.S_ISREG(found.st_mode) or (found.st_size, found.st_mtime_ns))


def _names_in(folder: str) -> frozenset[str]:
    with contextlib.suppress(OSError, ValueError):
        return frozenset(os.listdir(folder))
    return frozenset()
