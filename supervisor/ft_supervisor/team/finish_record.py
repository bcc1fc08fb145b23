"""The record that a job has finished, for a node that comes too late to hear it. By then the store may be gone.

It is the job's `Mark`, in the log folder and in the store, from the job's end to the first attempt of the next with
that id. A node that finds it cannot tell whether it is late, or the first of the same command run again on purpose.
"""

import contextlib
import os
import zlib

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.team import wire
from ft_supervisor.team.command import Command, Mark
from ft_supervisor.team.store import Store


class FinishRecord:
    def __init__(self, spec: JobSpec, command: Command, prefix: str) -> None:
        assert spec.rendezvous is not None
        self._checks_command, place = spec.rendezvous.checks_command, ascii((spec.rendezvous.name, prefix, spec.role))
        folder, name = spec.logs.folder, f"finished-{zlib.crc32(place.encode()):08x}"
        if spec.is_run_id_new and os.path.basename(folder) == spec.run_id:  # which a late node cannot know
            folder, name = os.path.dirname(folder), f".{name}"
        self._path, self._key = os.path.join(folder, name), f"{prefix}finished/{spec.role!a}"
        self._command = command
        self._at_launch = self._read()
        self._in_store: Mark | None = None
        self._is_own: dict[str, bool] = {}  # by salt

    @property
    def is_new(self) -> bool:
        """Say whether this node's job has finished since this node was launched."""
        found = self._read()
        return found is not None and found.salt != (self._at_launch and self._at_launch.salt) and self._matches(found)

    @property
    def exists(self) -> bool:
        return self._matches(self._read()) or self._matches(self._in_store)

    def fetch(self, store: Store) -> None:
        if store.has(self._key):
            self._in_store = _decoded(store.wait([self._key])[0])

    def write(self, store: Store, token: str) -> None:
        data, temporary = wire.encode(self._command.mark(token)), f"{self._path}.{os.urandom(4).hex()}"
        with contextlib.suppress(OSError):
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
            os.replace(temporary, self._path)
        store.put(self._key, data)

    def clear(self, store: Store) -> None:
        self._in_store = None
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        store.put(self._key, b"null")  # a node that has just seen the key would wait for ever for a deleted one

    def _read(self) -> Mark | None:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            return _decoded(file.read(1 << 16))
        return None

    def _matches(self, mark: Mark | None) -> bool:
        if mark is not None and mark.salt not in self._is_own:
            self._is_own[mark.salt] = not (self._checks_command and self._command.difference(mark))
        return mark is not None and self._is_own[mark.salt]


def _decoded(data: bytes) -> Mark | None:
    with contextlib.suppress(ValueError):
        return wire.decode(data, Mark)
    return None
