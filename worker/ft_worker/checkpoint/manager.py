"""A job's hold on its checkpoint folder: claim it, and find the newest valid checkpoint. All ranks call each method."""

import contextlib
import errno
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import torch

from ft_worker.checkpoint import disk, failures, file_system, folder, retention, rollbacks, script_checkpoints
from ft_worker.checkpoint.folder import Entry
from ft_worker.checkpoint.listing import Listing
from ft_worker.checkpoint.lock import LOCK_FILE, FolderLock, token_in
from ft_worker.checkpoint.manifest import FROZEN_FILE, Manifest
from ft_worker.checkpoint.reader import CheckpointReader
from ft_worker.checkpoint.repair import repair
from ft_worker.checkpoint.rollbacks import History, Rollback
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, DamagedCheckpoint, DiskError
from ft_worker.protocol import client, env_vars
from ft_worker.protocol.messages import LockReply


class CheckpointManager:
    def __init__(self, peers: Peers, root: Path) -> None:
        self.root, self.peers = root, peers
        self.newest_step = 0  # of the checkpoints that were there when the folder was claimed, less the damaged
        self.lineage = ""  # of this training, once `valid` has looked
        self.rollbacks: list[Rollback] = []  # likewise
        self.listing = Listing()
        self._is_claimed = False
        self._lock: FolderLock | None = None
        self._found: list[Entry] = []  # on rank 0
        self._name = self._node = ""  # of the folder, which is the same on all nodes that share it, and of this node
        self._was_held = False  # by this node, in an earlier attempt
        self._damage: dict[Path, str] = {}
        self._abandoned: dict[Path, int] = {}  # on rank 0

    def claim(self) -> None:
        """Try the folder out, lock it, and check that all nodes share it. A second call does nothing."""
        if self._is_claimed:
            return
        with self.failing_together():
            if self.peers.rank == 0:
                self._take_lock()
                self._found = self._list()
        name = self.peers.broadcast(self._name)
        with self.failing_together():
            if self.peers.rank != 0 and env_vars.job():
                self._take_lock()
            elif self.peers.rank != 0 and name:
                self._name = disk.retry(self.root, self._read_name)
        if env_vars.job():
            late_nodes = self.peers.decide((self._name, self._was_held, self._node), _late_nodes_without_folder)
            if late_nodes:
                reason = f"it does not see what the others have written to {self.root}"
                failures.wait_for_restart(reason if self._node in late_nodes else "")
        node = self._node or f"rank {self.peers.rank} on {socket.gethostname()}"
        if node := self.peers.first_problem("" if self._name == name else node):
            raise CheckpointError(
                f"the nodes do not share {self.root}: {node} does not see what the first node has written there"
            )
        self._is_claimed = True

    def read_history(self) -> History:
        with self.failing_together():
            history = rollbacks.read(self.root) if self.peers.rank == 0 else None
        return msgspec.convert(self.peers.broadcast(history), History)

    def valid(
        self,
        above: int | None,
        check: Callable[[Path, Manifest], str],
        in_memory: tuple[str, float] = ("", 0.0),
        live_tensors: Callable[[], Mapping[str, torch.Tensor]] = dict,
        seen_in_memory: Sequence[Rollback] = (),
    ) -> Iterator[tuple[Path, Manifest]]:
        """Yield the valid checkpoints of steps `above` the one in memory, the newest first.

        With nothing in memory, it is an error if all are damaged. `check` says, on all ranks, why an intact checkpoint
        cannot be used. `in_memory` is the lineage of the state in memory, and when its attempt began. A damaged
        frozen file is repaired if its weights are among the `live_tensors`.
        """
        chosen, known = "", list[Rollback]()
        with self.failing_together():
            if self.peers.rank == 0:
                chosen = retention.choose_lineage(self.root, self._found, *in_memory)
                known = max(rollbacks.read(self.root).of(chosen, self._found), list(seen_in_memory), key=len)
        self._abandoned = retention.abandoned(chosen, known, self._found)
        found = (each for each in retention.resumable(chosen, self._found) if each.path not in self._abandoned)
        names = [(each.step, each.path.name) for each in found]
        self.lineage, names, known = self.peers.broadcast((chosen, names, known))
        self.rollbacks = [Rollback(*each) for each in known]
        for step, name in names:
            self.newest_step = step
            if above is not None and step <= above:
                return
            manifest, problem = self.verify(self.root / name)
            if FROZEN_FILE.match(problem):
                live = live_tensors()
                with self.failing_together():
                    repair(self.root / name, live, self.peers.rank, self.peers.size)
                manifest, problem = self.verify(self.root / name)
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
        for path, number in self._abandoned.items():
            folder.abandon(path, number)
        with contextlib.suppress(OSError):  # they are the script's, and the training does not depend on them
            script_checkpoints.abandon(self.root, self.rollbacks)
        removable = {each.path for each in retention.removable(self.root, self.lineage)} if self._damage else set()
        for each in self._found:
            if each.path in self._damage:
                is_ours = each.path in removable or self._has_lost_its_manifest(each)
                fate = f"It is kept as {folder.set_aside(each).name}" if is_ours else "It is left as it is"
                client.warn(f"skipped {each.path}: {self._damage[each.path]}. {fate}.")
            elif each.manifest and each.step >= self.newest_step and not retention.is_in(self.lineage, each.manifest):
                client.notice(f"{each.path} is another training's, and is neither resumed nor removed.")

    def report(self, history: History) -> None:
        """On rank 0, tell the launcher which training this is, and of rollbacks that were made in its absence."""
        is_ours = history.lineage == self.lineage
        unlogged = list(history.rollbacks[-history.unlogged :]) if is_ours and history.unlogged else []
        client.send({"kind": "training", "folder": str(self.root), "lineage": self.lineage, "rollbacks": unlogged})
        for each in () if client.is_supervised() else unlogged:
            client.print_line(f"{each}.")
        if unlogged:
            with contextlib.suppress(OSError):  # the next attempt logs them again
                rollbacks.write(self.root, self.lineage, self.rollbacks)

    def add_rollback(self, rollback: Rollback) -> None:
        """Return once it is on disk. Raise OSError if it cannot be written."""
        problem = ""
        try:
            if self.peers.rank == 0:
                self.confirm_lock()
                retention.add_rollback(self.root, self.lineage, self.rollbacks, rollback)
        except (OSError, CheckpointError) as error:
            problem = str(error)
        if problem := self.peers.broadcast(problem):
            raise OSError(f"{rollback}. That cannot be noted in {self.root}: {problem}")

    def confirm_lock(self) -> None:
        """Return once this job is sure to hold the folder, which is made again if it has gone. Any thread may call it.

        Raises CheckpointError if another job has taken the folder. It never returns on a node that is cut off.
        """
        if disk.retry(self.root, self._renew_lock):
            client.notice(f"{self.root} or its lock had been removed, and has been made again.")

    def has_step(self, step: int) -> bool:
        """Say whether the training has a checkpoint of this step there now. Any one rank may call it."""
        try:
            found = retention.resumable(self.lineage, folder.scan(self.root))
            return any(each.step == step and not each.failure for each in found)
        except OSError:
            return False

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def failing_together(self, prefix: str = "") -> contextlib.AbstractContextManager[None]:
        return failures.failing_together(self.peers, self.root, prefix)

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
            if self.peers.rank == 0:
                file_system.check(self.root)
            disk.retry(self.root / LOCK_FILE, self._try_lock)
        except DiskError as error:
            if error.errno != errno.EAGAIN:
                raise
            raise CheckpointError(error.strerror) from None  # the lock has stayed fresh, so its holder is alive
        except OSError as error:
            raise CheckpointError(f"cannot keep checkpoints in {self.root}: {error.strerror or error}") from error

    def _try_lock(self) -> None:
        self._look_anew()
        if client.is_supervised():  # the launcher holds the lock, so that it has no gap between attempts
            reply = self._ask_launcher("lock_folder")
            self._was_held, self._name, self._node = reply["was_held"], reply["name"], reply["node"]
            self._name = self._name if env_vars.job() else token_in(self.root)
        else:
            self._lock = FolderLock(self.root)
            self._name = self._lock.token

    def _read_name(self) -> str:
        """Under a launcher that knows of no other nodes, the folder is known by what rank 0 has put in its lock."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, FileExistsError, PermissionError):
            self._look_anew()
            return token_in(self.root)
        return ""

    def _look_anew(self) -> None:
        folder.create(self.root)
        os.listdir(self.root)  # this makes NFS forget that a file was not there

    def _renew_lock(self) -> bool:
        if self._lock is not None:
            return self._lock.renew()
        try:
            return self._ask_launcher("confirm_lock")["is_renewed"]
        except (ConnectionError, FileNotFoundError):
            if env_vars.job():
                raise
            folder.create(self.root)  # the launcher holds the lock, whether or not it can be reached
            return False

    def _ask_launcher(self, kind: Literal["lock_folder", "confirm_lock"]) -> LockReply:
        reply, _ = client.request({"kind": kind, "folder": str(self.root)})
        if refusal := reply["refusal"]:
            raise OSError(reply["errno"], refusal) if reply.get("errno") else CheckpointError(refusal)
        return reply

    def _list(self) -> list[Entry]:
        """An old checkpoint on a bad part of the disk does not keep the job from a newer one."""
        try:
            return folder.entries(self.root)
        except DiskError as error:
            found = folder.scan(self.root)
            if not (found and found[0].manifest):
                raise
            client.notice(f"{error}. That checkpoint is not the newest, and is left as it is.")
            return found

    def verify(self, checkpoint: Path) -> tuple[Manifest | None, str]:
        """Each rank reads a share of the files. Damage counts once a rank far from its finder has seen it too."""
        rank, size = self.peers.rank, self.peers.size
        with self.failing_together():
            manifest, problem = _verify_share(checkpoint, rank, size)
        found = self.peers.decide(problem, lambda by_rank: next((each for each in enumerate(by_rank) if each[1]), None))
        if found is None:
            return manifest, ""
        finder, problem = found
        with self.failing_together():
            if rank == (finder + size // 2) % size and not _verify_share(checkpoint, finder, size)[1]:
                doubt = f"rank {finder} has found that in {checkpoint.name} {problem}, and rank {rank} finds it whole"
                raise DiskError(errno.EIO, doubt, str(self.root))
        return None, problem


def _verify_share(checkpoint: Path, share: int, shares: int) -> tuple[Manifest | None, str]:
    try:
        (manifest := Manifest.read(checkpoint)).verify(checkpoint, share, shares)
    except DamagedCheckpoint as error:
        return None, str(error)
    return manifest, ""


def _late_nodes_without_folder(by_rank: list[tuple[str, bool, str]]) -> list[str]:
    """Each rank gives its name for the folder, whether its node has held that before, and the node."""
    held = {name for name, was_held, _ in by_rank if was_held}
    return sorted({node for name, _, node in by_rank if name not in held}) if len(held) == 1 else []
