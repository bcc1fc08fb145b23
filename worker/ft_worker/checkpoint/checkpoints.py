"""A job's hold on its checkpoint folder: claim it, find where to resume, save to it. All ranks call each method."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ft_worker.checkpoint import folder, reader, writer
from ft_worker.checkpoint.lock import FolderLock
from ft_worker.checkpoint.manifest import CheckpointError, DamagedCheckpoint, Manifest
from ft_worker.checkpoint.state import Capture, State
from ft_worker.peers import Peers
from ft_worker.protocol import link
from ft_worker.protocol.reports import report


class Checkpoints:
    def __init__(self, peers: Peers, root: Path, keep: int) -> None:
        self._peers, self._root, self._keep = peers, root, keep
        self._lock: FolderLock | None = None

    def resume(self, state: State) -> tuple[Path, dict[str, Any]] | None:
        """Claim the folder and load its newest valid checkpoint. Return that and this rank's progress, if any."""
        names: list[str] = []
        with self._failing_together():
            if self._peers.rank == 0:
                names = self._claim()
        damage: dict[Path, str] = {}
        for name in self._peers.broadcast(names):
            checkpoint = self._root / name
            manifest, problem = self._verify(checkpoint)
            if manifest is not None:
                progress = self._load(checkpoint, manifest, state)
                self._tidy(damage)
                self._report("resumed", step=manifest.step, path=str(checkpoint))
                return checkpoint, progress
            damage[checkpoint] = problem
        if damage:
            problems = "; ".join(f"{path.name}: {problem}" for path, problem in damage.items())
            raise CheckpointError(
                f"no checkpoint in {self._root} is valid ({problems}). "
                "Restore one, or move them away to start from step 0"
            )
        self._tidy(damage)
        self._report("began", folder=str(self._root))
        return None

    def save(self, step: int, capture: Capture, progress: dict[str, Any]) -> Path:
        began = time.monotonic()
        path = writer.write(self._peers, self._root, step, capture, progress, self._keep)
        self._report("saved", step=step, path=str(path), seconds=time.monotonic() - began)
        return path

    def warn(self, text: str) -> None:
        self._report("warning", text=text)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _claim(self) -> list[str]:
        try:
            folder.create(self._root)
            if link.is_supervised():  # the launcher holds the lock, so that it has no gap between attempts
                answer, _ = link.ask("lock", folder=str(self._root))
                if answer["refusal"]:
                    raise CheckpointError(answer["refusal"])
                is_held = answer["is_held"]
            else:
                self._lock = FolderLock(self._root)
                is_held = self._lock.is_held
            if not is_held:
                self.warn(f"{self._root} is on a file system without locks: a second job in it would go unnoticed.")
            return [entry.path.name for entry in folder.entries(self._root)]
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise CheckpointError(f"cannot keep checkpoints in {self._root}: {error.strerror}") from error

    def _verify(self, checkpoint: Path) -> tuple[Manifest | None, str]:
        manifest, problem = None, ""
        with self._failing_together():
            try:
                manifest = Manifest.read(checkpoint)
                manifest.verify(checkpoint, self._peers.rank, self._peers.size)
            except DamagedCheckpoint as error:
                problem = str(error)
        problem = self._peers.decide(problem, _first)
        return (None if problem else manifest), problem

    def _load(self, checkpoint: Path, manifest: Manifest, state: State) -> dict[str, Any]:
        with self._failing_together(f"cannot resume from {checkpoint}: "):
            if manifest.world_size != self._peers.size:
                raise CheckpointError(
                    f"it was saved by {manifest.world_size} ranks, and this job has {self._peers.size}"
                )
            return reader.restore(checkpoint, self._peers.rank, state)

    def _tidy(self, damage: dict[Path, str]) -> None:
        if self._peers.rank == 0:
            folder.clear_scratch(self._root)
            for checkpoint, problem in damage.items():
                self.warn(f"skipped {checkpoint}: {problem}. It is kept as {folder.set_aside(checkpoint).name}.")

    @contextlib.contextmanager
    def _failing_together(self, prefix: str = "") -> Iterator[None]:
        """Raise a CheckpointError on all ranks if any rank met one in this scope."""
        cause = None
        try:
            yield
        except CheckpointError as error:
            cause = error
        if problem := self._peers.decide(str(cause or ""), _first):
            raise CheckpointError(prefix + problem) from cause

    def _report(self, kind: str, **fields: Any) -> None:
        if self._peers.rank == 0:
            report(kind, **fields)


def _first(problems: list[str]) -> str:
    return next(filter(None, problems), "")
