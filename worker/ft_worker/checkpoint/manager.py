"""A job's hold on its checkpoint folder: claim it, and find the newest valid checkpoint. All ranks call each method."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from ft_worker.checkpoint import folder, retention
from ft_worker.checkpoint.folder import Entry, FolderLock
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.checkpoint.reader import CheckpointReader
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, DamagedCheckpoint
from ft_worker.protocol import client, env_vars


class CheckpointManager:
    def __init__(self, peers: Peers, root: Path) -> None:
        self.root, self.peers = root, peers
        self.newest_step = 0  # of the checkpoints that were there when the folder was claimed, less the damaged
        self.lineage = ""  # of this training, once `valid` has looked
        self._is_claimed = False
        self._lock: FolderLock | None = None
        self._found: list[Entry] = []  # on rank 0
        self._name = self._node = ""  # of the folder, which is the same on all nodes that share it, and of this node
        self._was_held = False  # by this node, in an earlier attempt
        self._damage: dict[Path, str] = {}

    def claim(self) -> None:
        """Lock the folder, and check that all nodes share it. A second call does nothing."""
        if self._is_claimed:
            return
        with self.failing_together():
            if self.peers.rank == 0:
                self._take_lock()
        name = self.peers.broadcast(self._name)
        if env_vars.job():
            with self.failing_together():
                if self.peers.rank != 0:
                    self._take_lock()
            if late_nodes := self.peers.decide((self._name, self._was_held, self._node), _late_nodes_without_folder):
                self._wait_for_restart(self._node in late_nodes)
            if node := self.peers.first_problem("" if self._name == name else self._node):
                raise CheckpointError(
                    f"the nodes do not share {self.root}: {node} does not see what the first node has written there"
                )
        self._is_claimed = True

    def valid(
        self, above: int | None, check: Callable[[Path, Manifest], str], in_memory: tuple[str, float] = ("", 0.0)
    ) -> Iterator[tuple[Path, Manifest]]:
        """Yield the valid checkpoints of steps `above` the one in memory, the newest first.

        With nothing in memory, it is an error if all are damaged. `check` says, on all ranks, why an intact checkpoint
        cannot be used. `in_memory` is the lineage of the state in memory, and when its attempt began.
        """
        chosen = retention.choose_lineage(self.root, self._found, *in_memory) if self.peers.rank == 0 else ""
        names = [(each.step, each.path.name) for each in retention.resumable(chosen, self._found)]
        self.lineage, names = self.peers.broadcast((chosen, names))
        for step, name in names:
            self.newest_step = step
            if above is not None and step <= above:
                return
            manifest, problem = self._verify(self.root / name)
            if manifest is not None and not (problem := check(self.root / name, manifest)):
                yield self.root / name, manifest
            else:
                self._damage[self.root / name] = problem
        self.newest_step = 0
        if names and len(self._damage) == len(names) and above is None:
            problems = "; ".join(f"{path.name}: {problem}" for path, problem in self._damage.items())
            raise CheckpointError(
                f"no checkpoint in {self.root} is valid ({problems}). "
                "Restore one, or move them away to start from step 0"
            )

    def clean_up(self) -> None:
        """Call it only once the resume has worked: a job that is refused must leave the folder as it was."""
        if self.peers.rank != 0:
            return
        if env_vars.job():
            self.confirm_lock()
        folder.clear_scratch(self.root)
        removable = {each.path for each in retention.removable(self.root, self.lineage)} if self._damage else set()
        for each in self._found:
            if each.path in self._damage:
                is_ours = each.path in removable or self._has_lost_its_manifest(each)
                fate = f"It is kept as {folder.set_aside(each).name}" if is_ours else "It is left as it is"
                client.warn(f"skipped {each.path}: {self._damage[each.path]}. {fate}.")
            elif each.manifest and each.step >= self.newest_step and not retention.is_in(self.lineage, each.manifest):
                client.notice(f"{each.path} is another training's, and is neither resumed nor removed.")

    def confirm_lock(self) -> None:
        """Return once this job is sure to hold the folder, which is made again if it has gone. Any thread may call it.

        Raises CheckpointError if another job has taken the folder. It never returns on a node that is cut off.
        """
        if self._lock is not None:
            is_renewed = self._lock.renew()
        else:
            try:
                reply, _ = client.request({"kind": "confirm_lock", "folder": str(self.root)})
            except OSError:
                if env_vars.job():
                    raise
                folder.create(self.root)  # the launcher holds the lock, whether or not it can be reached
                return
            if reply["refusal"]:
                raise CheckpointError(reply["refusal"])
            is_renewed = reply["is_renewed"]
        if is_renewed:
            client.notice(f"{self.root} or its lock had been removed, and has been made again.")

    def has_step(self, step: int) -> bool:
        """Say whether the training has a checkpoint of this step there now. Any one rank may call it."""
        try:
            return any(each.step == step for each in retention.resumable(self.lineage, folder.entries(self.root)))
        except OSError:
            return False

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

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

    def _wait_for_restart(self, must_leave: bool) -> NoReturn:
        """The launchers restart the job without the nodes that have come late and cannot see its folder."""
        if must_leave:
            reason = f"it does not see what the others have written to {self.root}"
            client.send({"kind": "node_unhealthy", "reason": reason})
        while True:
            time.sleep(60)

    def _has_lost_its_manifest(self, entry: Entry) -> bool:
        """Say whether it is this training's although its manifest is unreadable. Rank 0's file has the lineage too."""
        if entry.manifest is not None or not entry.has_original_name:
            return False
        try:
            return CheckpointReader(entry.path, 1).read_rank_file(0).get("lineage") == self.lineage
        except Exception:  # torch has many errors for a damaged file
            return False

    def _take_lock(self) -> None:
        try:
            folder.create(self.root)
            os.listdir(self.root)  # this makes NFS forget that a file was not there
            if client.is_supervised():  # the launcher holds the lock, so that it has no gap between attempts
                reply, _ = client.request({"kind": "lock_folder", "folder": str(self.root)})
                if reply["refusal"]:
                    raise CheckpointError(reply["refusal"])
                is_held, self._was_held = reply["is_held"], reply["was_held"]
                self._name, self._node = reply["name"], reply["node"]
            else:
                self._lock = FolderLock(self.root)
                is_held = self._lock.is_held
            if not is_held:
                client.notice(f"{self.root} is on a file system without locks: a second job would go unnoticed.")
            self._found = folder.entries(self.root) if self.peers.rank == 0 else []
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


def _late_nodes_without_folder(by_rank: list[tuple[str, bool, str]]) -> list[str]:
    """Each rank gives its name for the folder, whether its node has held that before, and the node."""
    held = {name for name, was_held, _ in by_rank if was_held}
    return sorted({node for name, _, node in by_rank if name not in held}) if len(held) == 1 else []
