"""A job's hold on its checkpoint folder: claim it, and find the newest valid checkpoint. All ranks call each method."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ft_worker.checkpoint import folder
from ft_worker.checkpoint.lock import FolderLock
from ft_worker.checkpoint.manifest import CheckpointError, DamagedCheckpoint, Manifest
from ft_worker.peers import Peers
from ft_worker.protocol import link, variables
from ft_worker.protocol.reports import report


class Checkpoints:
    def __init__(self, peers: Peers, root: Path) -> None:
        self.root, self.peers = root, peers
        self.newest_step = 0  # of the checkpoints that were there when the folder was claimed, less the damaged
        self._is_claimed = False
        self._lock: FolderLock | None = None
        self._found: list[tuple[int, str]] = []
        self._name = self._node = ""  # of the folder, which is the same on all nodes that share it, and of this node
        self._was_held = False  # by this node, in an earlier attempt
        self._damage: dict[Path, str] = {}

    def claim(self) -> None:
        """A second call does nothing."""
        if self._is_claimed:
            return
        with self.failing_together():
            if self.peers.rank == 0:
                self._found = self._claim()
        self._found, name = self.peers.broadcast([self._found, self._name])
        if variables.job():
            with self.failing_together():
                if self.peers.rank != 0:
                    self._claim()
            own = [self._name, self._was_held, self._node]
            if misfits := self.peers.decide(own, _misfits):
                self._wait_for_restart(self._node in misfits)
            if stranger := self.peers.first_problem("" if self._name == name else self._node):
                raise CheckpointError(
                    f"the nodes do not share {self.root}: {stranger} does not see what the first node has written there"
                )
        self._is_claimed = True

    def newest_valid(self, above: int | None) -> tuple[Path, Manifest] | None:
        """Look at the steps `above` the one in memory. With nothing there, all damaged is an error and not a None."""
        for step, name in self._found:
            self.newest_step = step
            if above is not None and step <= above:
                return None
            manifest, problem = self._verify(self.root / name)
            if manifest is not None:
                return self.root / name, manifest
            self._damage[self.root / name] = problem
        self.newest_step = 0
        if self._damage and above is None:
            problems = "; ".join(f"{path.name}: {problem}" for path, problem in self._damage.items())
            raise CheckpointError(
                f"no checkpoint in {self.root} is valid ({problems}). "
                "Restore one, or move them away to start from step 0"
            )
        return None

    def tidy(self) -> None:
        """Call it only once the resume has worked: a job that is refused must leave the folder as it was."""
        if self.peers.rank == 0:
            folder.clear_scratch(self.root)
            for checkpoint, problem in self._damage.items():
                report(
                    "warning",
                    text=f"skipped {checkpoint}: {problem}. It is kept as {folder.set_aside(checkpoint).name}.",
                )

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    @contextlib.contextmanager
    def failing_together(self, prefix: str = "") -> Iterator[None]:
        """Raise a CheckpointError on all ranks if any rank met one in this scope."""
        cause = None
        try:
            yield
        except CheckpointError as error:
            cause = error
        if problem := self.peers.first_problem(str(cause or "")):
            raise CheckpointError(prefix + problem) from cause

    def _wait_for_restart(self, is_misfit: bool) -> NoReturn:
        """The job goes on without the nodes that have come late, and cannot see its folder."""
        if is_misfit:
            link.tell("unfit", reason=f"it does not see what the others have written to {self.root}")
        while True:
            time.sleep(60)

    def _claim(self) -> list[tuple[int, str]]:
        try:
            folder.create(self.root)
            os.listdir(self.root)  # which makes NFS forget that a file was not there
            if link.is_supervised():  # the launcher holds the lock, so that it has no gap between attempts
                answer, _ = link.ask("lock", folder=str(self.root))
                if answer["refusal"]:
                    raise CheckpointError(answer["refusal"])
                is_held, self._name, self._node = answer["is_held"], answer["name"], answer["node"]
                self._was_held = answer["was_held"]
            else:
                self._lock = FolderLock(self.root)
                is_held = self._lock.is_held
            if not is_held:
                report(
                    "notice", text=f"{self.root} is on a file system without locks: a second job would go unnoticed."
                )
            return [(entry.step, entry.path.name) for entry in folder.entries(self.root) if self.peers.rank == 0]
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise CheckpointError(f"cannot keep checkpoints in {self.root}: {error.strerror}") from error

    def _verify(self, checkpoint: Path) -> tuple[Manifest | None, str]:
        manifest, problem = None, ""
        with self.failing_together():
            try:
                manifest = Manifest.read(checkpoint)
                manifest.verify(checkpoint, self.peers.rank, self.peers.size)
            except DamagedCheckpoint as error:
                problem = str(error)
        problem = self.peers.first_problem(problem)
        return (None if problem else manifest), problem


def _misfits(by_rank: list[list[Any]]) -> list[str]:
    """Take each rank's name of the folder, whether its node has held that before, and the node."""
    held = {name for name, was_held, _ in by_rank if was_held}
    return sorted({node for name, _, node in by_rank if name not in held}) if len(held) == 1 else []
