"""The list of the whole checkpoints that a framework has written for one fit, in its own format.

Frameworks write in place, and overwrite and delete what they have written. So a checkpoint is listed only once all
ranks have finished it, and counts only for as long as its files are as they were then. Only rank 0 uses this module.
"""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Any

import msgspec

from ft_worker.checkpoint import disk
from ft_worker.checkpoint.folder import sync
from ft_worker.errors import CheckpointError
from ft_worker.protocol import client, files

SUBFOLDER = "framework"  # of a fit's folder
_LIST = "checkpoints.json"


class Checkpoint(msgspec.Struct, frozen=True):
    step: int
    path: str  # absolute if the script has asked for it. Otherwise it is inside the subfolder
    files: dict[str, list[int]]  # the size of each, and for the script's its time too. A copy of ours may lose that
    identity: str
    seconds: float  # that it took to write
    written_at: float
    notes: dict[str, Any]  # the adapter's

    @property
    def is_ours(self) -> bool:
        return not os.path.isabs(self.path)


def are_in(fit_folder: Path) -> bool:
    return disk.exists(fit_folder / SUBFOLDER / _LIST)


class FrameworkCheckpoints:
    def __init__(self, fit_folder: Path) -> None:
        self.folder = fit_folder / SUBFOLDER
        self._listed: list[Checkpoint] = []  # the oldest first
        if disk.exists(path := self.folder / _LIST):
            try:
                self._listed = msgspec.json.decode(disk.retry(path, path.read_bytes), type=list[Checkpoint])
            except msgspec.DecodeError as error:
                raise CheckpointError(f"{path} is damaged ({error}). To start anew, remove {self.folder}") from None

    def newest(self) -> Checkpoint | None:
        """Return the newest that is still whole. Raise CheckpointError if there were some of ours, and none is."""
        for each in reversed(self._listed):
            if self._is_whole(each):
                return each
            if each.is_ours:
                client.notice(f"the files of {self.folder / each.path} have changed or are gone, so it is passed over.")
        if any(each.is_ours for each in self._listed):
            raise CheckpointError(f"no checkpoint in {self.folder} is whole. To start anew, remove that folder")
        return None

    def add(self, step: int, path: Path, identity: str, seconds: float, notes: dict[str, Any], keep: int) -> None:
        """List one that all ranks have finished, and unlist those that are not among the `keep` newest."""
        is_ours = path.is_relative_to(self.folder)
        name = str(path.relative_to(self.folder) if is_ours else path.absolute())
        if not (found := self._files_of(name)):
            raise FileNotFoundError(f"nothing was written to {path}")
        for each in found if is_ours else ():
            with open(path / each, "rb") as written:
                os.fsync(written.fileno())
        earlier = [each for each in self._listed if each.step <= step and each.path != name]
        earlier = [each for each in earlier if each.is_ours or self._is_whole(each)]  # its best one may outlive others
        listed = [*earlier, Checkpoint(step, name, found, identity, seconds, time.time(), notes)]
        # The script may delete its own at any time, so they do not take the place of ours.
        kept = [[each for each in listed if each.is_ours == side][-keep:] for side in (True, False)]
        self._listed = [each for each in listed if each in kept[0] + kept[1]]
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(scratch := self.folder / f"{_LIST}.new", "wb", opener=files.open_private) as file:
            file.write(msgspec.json.encode(self._listed))
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(self.folder / _LIST)
        sync(self.folder)

    def remove_unlisted(self) -> None:
        """Call it while no rank writes."""
        wanted = {Path(each.path).parts[0] for each in self._listed}
        for each in disk.glob(self.folder, "step-*"):
            if each.name not in wanted:
                shutil.rmtree(each, ignore_errors=True)

    def _is_whole(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.files.items() <= self._files_of(checkpoint.path).items()

    def _files_of(self, name: str) -> dict[str, list[int]]:
        """A checkpoint is a folder, or one file, which is then called "."."""

        def look(path: Path) -> dict[str, list[int]]:
            with contextlib.suppress(NotADirectoryError):
                return {key: value for each in os.listdir(path) for key, value in look(path / each).items()}
            status = path.stat()
            return {os.path.relpath(path, top): [status.st_size, *[status.st_mtime_ns] * os.path.isabs(name)]}

        top = self.folder / name
        with disk.suppress_answers():
            return disk.retry(top, lambda: look(top))
        return {}
