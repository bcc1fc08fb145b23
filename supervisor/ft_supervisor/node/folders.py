"""What the launcher holds for each checkpoint folder, so that it outlives the ranks: its lock, and its buffers."""

import os
import resource
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ft_supervisor.config.job_spec import JobSpec
from ft_worker.checkpoint.lock import FolderLock
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.protocol.messages import BUFFERS_PER_RANK, Message

_SHARED_MEMORY = "/dev/shm"


@dataclass
class _Folder:
    path: Path
    lock: FolderLock
    size: int = 0  # of the process group, which a script that spawns ranks chooses
    buffers: dict[int, list[int]] = field(default_factory=dict)  # by rank


class Folders:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._held: list[_Folder] = []

    def claim(self, folder: str) -> Message:
        """Return the answer to a rank's "lock"."""
        try:
            # Opening and closing the file a second time would drop the lock.
            if (held := self._find(folder)) is None:
                self._held.append(held := _Folder(Path(folder), FolderLock(Path(folder))))
        except CheckpointError as error:
            return {"refusal": str(error), "is_held": False}
        except OSError as error:
            return {"refusal": f"cannot keep checkpoints in {folder}: {error.strerror}", "is_held": False}
        for each in self._held:
            if not each.lock.guards(each.path):  # whoever removed the folder wants to start again
                _close(each)
        return {"refusal": None, "is_held": held.lock.is_held}

    def memory_settings(self, size: int) -> Message:
        settings, problem = self._spec.settings, None
        if not os.access(_SHARED_MEMORY, os.W_OK):
            problem = f"{_SHARED_MEMORY} cannot be written"
        # Each rank opens the buffers of all, and maps some.
        elif 2 * BUFFERS_PER_RANK * size > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            problem = "snapshots need more open files than `ulimit -n` allows"
        return {"snapshot_budget": settings.snapshot_budget, "rescue": settings.rescue, "problem": problem}

    def buffers(self, folder: str, rank: int, size: int) -> list[int]:
        """Return descriptors that stay the launcher's. The files start empty, and have no name to leave behind."""
        if (held := self._find(folder)) is None or not 0 <= rank < size:
            raise ValueError("it asks for buffers that this job does not have")
        if size != held.size:
            _close(held)
            held.size = size
        files = held.buffers.setdefault(rank, [])
        while len(files) < BUFFERS_PER_RANK:
            with tempfile.TemporaryFile(prefix="ft-", dir=_SHARED_MEMORY) as file:
                files.append(os.dup(file.fileno()))
        return files

    def release(self, folder: str) -> None:
        if held := self._find(folder):
            _close(held)

    def unsaved(self) -> dict[Path, list[list[int]]]:
        """Return each rank's buffers, for the folders whose newest state may be in memory only."""
        return {
            each.path: [each.buffers[rank] for rank in range(each.size)]
            for each in self._held
            if each.size
            and each.lock.guards(each.path)
            and all(any(os.fstat(fd).st_size for fd in each.buffers.get(rank, ())) for rank in range(each.size))
        }

    def _find(self, folder: str) -> _Folder | None:
        return next((each for each in self._held if each.lock.guards(Path(folder))), None)


def _close(folder: _Folder) -> None:
    while folder.buffers:
        for fd in folder.buffers.popitem()[1]:
            os.close(fd)
