"""The checkpoint folders that this job holds. The launcher keeps the locks, so there is no gap between attempts."""

from pathlib import Path

from ft_worker.checkpoint.lock import FolderLock
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.protocol.messages import Message


class Locks:
    def __init__(self) -> None:
        self._held: list[FolderLock] = []

    def claim(self, folder: str) -> Message:
        """Return the answer to a rank's "lock"."""
        try:
            # Opening and closing the file a second time would drop the lock.
            lock = next((each for each in self._held if each.guards(Path(folder))), None)
            if lock is None:
                self._held.append(lock := FolderLock(Path(folder)))
        except CheckpointError as error:
            return {"refusal": str(error), "is_held": False}
        except OSError as error:
            return {"refusal": f"cannot keep checkpoints in {folder}: {error.strerror}", "is_held": False}
        return {"refusal": None, "is_held": lock.is_held}
