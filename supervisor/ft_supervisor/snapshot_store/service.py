"""What the launcher holds for each checkpoint folder, so that it outlives the ranks: its lock, and its buffers."""

import contextlib
import os
import resource
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.policy.updates import LogEntry, NodeDesc, RemoveNodes
from ft_supervisor.processes.loop import in_background
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_supervisor.snapshot_store.cache import SHARED_MEMORY, SnapshotCache
from ft_supervisor.snapshot_store.transport import Connection, Mirror
from ft_worker.checkpoint.folder import FolderLock, entries
from ft_worker.errors import CheckpointError
from ft_worker.protocol import ipc
from ft_worker.protocol.ipc import BUFFERS_PER_RANK, Message

_Reply = tuple[Message, list[int]]
_LOOK_EVERY = 1.0  # seconds, at whether the locks are still there
_PATIENCE = 0.5  # with a disk that may hang, as the launcher ends


class SnapshotService:
    def __init__(self, spec: JobSpec, rdzv: RendezvousHandler) -> None:
        self.caches: list[SnapshotCache] = []
        self._spec, self._rdzv = spec, rdzv
        self._job: str | None = None
        self._held_before: list[SnapshotCache] = []
        self._mirror: Mirror | None = None
        self._borrowed: dict[tuple[str, int, int], int] = {}  # so that a buffer crosses the network once for all ranks
        self._borrowing = threading.Lock()
        self._has_lost_node = self._is_watching = False
        rdzv.listeners.append(self._hear_order)

    def begin_attempt(self) -> None:
        if self._rdzv.is_single_node:
            return
        job_state = self._rdzv.job_state
        if self._job != job_state.job_id:
            while self.caches:
                (cache := self.caches.pop()).release()
                cache.lock.release()
            self._job = job_state.job_id
        self._held_before = list(self.caches)
        following = job_state.members[
            ((job_state.group_rank_of(self._rdzv.this_node.id) or 0) + 1) % len(job_state.members)
        ]
        neighbour = following if len(job_state.members) > 1 else None
        if self._mirror is None or self._mirror.neighbour != neighbour:
            if self._mirror is not None:
                self._mirror.close()
            self._mirror = Mirror(neighbour, lambda: list(self.caches))

    def named(self, name: str) -> SnapshotCache | None:
        return next((each for each in list(self.caches) if each.name == name), None)

    def unsaved(self) -> list[SnapshotCache]:
        """Return the folders whose newest state may be in memory only."""
        return [
            each
            for each in self.caches
            if (each.own_files() if self._rdzv.is_single_node else each.holdings()["images"])
        ]

    def step_on_disk(self, step: int | None) -> int | None:
        """Return the `step` that was saved last, or if that has been removed since, the newest that is left."""
        steps: list[int] = []

        def look() -> None:
            for each in self.caches:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    steps.extend(found.step for found in entries(each.path))

        if step is None or not self.caches or not _is_done_soon(look):
            return step
        return max((each for each in steps if each <= step), default=None)

    def close(self) -> None:
        """Call it as the launcher ends. A frozen node, such as the store's host, must not keep the next job out."""
        rdzv, self._is_watching = self._rdzv, False
        if not rdzv.is_single_node and (rdzv.is_closed or self._has_lost_node):
            _is_done_soon(self._replace_locks)

    def handle(self, request: Request) -> None:
        """Take a rank's message about a folder."""
        content = request.fields
        if request.kind == "lock":
            request.reply(**self._claim(content["folder"], (request.attempt, request.rank)))
        elif request.kind == "memory_settings":
            request.reply(**self._memory_settings(content["size"]))
        elif cache := self._find(content["folder"]):
            self._hear_about(cache, request)
        elif request.kind not in ("release", "settled"):
            raise ValueError("it asks for buffers that this job does not have")

    def _hear_about(self, cache: SnapshotCache, request: Request) -> None:
        content, attempt = request.fields, request.attempt
        match request.kind:
            case "buffers" if 0 <= content["owner"] < content["size"]:
                request.reply(cache.buffers(content["owner"], content["size"]))
            case "place" if self._mirror is not None:
                cache.place(content["world"], content["ranks"])
                request.reply([self._mirror.bell])
            case "holdings":
                _reply_later(request, lambda: self._holdings(cache, content["with_retired"]))
            case "borrow":
                _reply_later(request, lambda: self._borrow(cache, **content))
            case "settled":
                cache.prune(
                    lambda found: found.stamp > 0 and (found.stamp == content["stamp"] or found.attempt == attempt)
                )
                in_background("return", self._return_borrowed)
            case "may_write":
                line = request.keep_connection()
                self._rdzv.when_lease_valid(
                    lambda: in_background("reply", lambda: _reply(line, lambda: _confirm(cache)))
                )
            case "diverged":
                cache.diverged.add(content["during"])
                request.reply(count=len(cache.diverged))
            case "release":
                cache.release()
                cache.claims.clear()
            case _:
                raise ValueError("it asks for buffers that this job does not have")

    def _claim(self, folder: str, claim: tuple[int, int]) -> Message:
        try:
            # Opening and closing the file a second time would drop the lock.
            if (held := self._find(folder)) is None:
                self.caches.append(held := SnapshotCache(Path(folder), FolderLock(Path(folder), self._job)))
                if self._has_lost_node and self._rdzv.is_leader:
                    held.lock.replace()
            held.renew()
        except CheckpointError as error:
            return {"refusal": str(error)}
        except OSError as error:
            return {"refusal": f"cannot keep checkpoints in {folder}: {error.strerror}"}
        if held.was_removed and claim in held.claims:  # the script has removed it between two Runs, to start again
            held.release()
        held.claims = {claim, *(each for each in held.claims if each[0] == claim[0])}
        held.was_removed = False
        if not self._is_watching:
            self._is_watching = True
            in_background("locks", self._watch_locks)
        about = {"name": held.name, "node": self._rdzv.this_node.name, "was_held": held in self._held_before}
        return {"refusal": None, "is_held": held.lock.is_held, **about}

    def _memory_settings(self, size: int) -> Message:
        settings, rdzv, problem = self._spec.settings, self._rdzv, None
        if not os.access(SHARED_MEMORY, os.W_OK):
            problem = f"{SHARED_MEMORY} cannot be written"
        # Each rank opens the buffers of all on its node, and maps some.
        elif 2 * BUFFERS_PER_RANK * (size if rdzv.is_single_node else self._spec.ranks) > _most_files():
            problem = "snapshots need more open files than `ulimit -n` allows"
        return {
            "snapshot_budget": settings.snapshot_budget,
            "rescue": settings.rescue,
            "problem": problem,
            "node": None if rdzv.is_single_node else rdzv.this_node.id,
        }

    def _holdings(self, cache: SnapshotCache, with_retired: bool) -> _Reply:
        card, job_state = self._rdzv.this_node, self._rdzv.job_state
        found: list[dict[str, Any]] = [cache.holdings() | {"address": card.address, "port": card.snapshot_port}]
        for each in [each for each in job_state.former_members if with_retired and each.id in job_state.nodes]:
            with (
                contextlib.suppress(OSError, ValueError),
                contextlib.closing(Connection.to(each.address, each.snapshot_port, cache)) as connection,
            ):
                found.append(connection.holdings() | {"address": each.address, "port": each.snapshot_port})
        return {"holdings": found}, []

    def _borrow(self, cache: SnapshotCache, folder: str, address: str, port: int, stamp: int, owner: int) -> _Reply:
        try:
            if not address:
                return {}, [cache.open(stamp, owner)]
            with self._borrowing:
                if (key := (f"{folder} {address} {port}", stamp, owner)) not in self._borrowed:
                    with contextlib.closing(Connection.to(address, port, cache)) as connection:
                        self._borrowed[key] = connection.fetch(stamp, owner)
                return {}, [os.dup(self._borrowed[key])]
        except OSError as error:
            return {"problem": f"{address or 'this node'}, port {port}: {error.strerror or error}"}, []

    def _return_borrowed(self) -> None:
        with self._borrowing:
            while self._borrowed:
                os.close(self._borrowed.popitem()[1])

    def _find(self, folder: str) -> SnapshotCache | None:
        """The path counts first, since the folder may have been removed. Another path may lead to the same one."""
        same = (each for each in self.caches if each.lock.guards(Path(folder)) and each.lock.guards(each.path))
        return next((each for each in self.caches if each.path == Path(folder)), None) or next(same, None)

    def _watch_locks(self) -> None:
        """A second job could enter a folder whose lock has been purged. A folder that has gone waits for its save."""
        while self._is_watching:
            time.sleep(_LOOK_EVERY)
            for each in list(self.caches):
                with contextlib.suppress(OSError, CheckpointError):  # the next save will say so
                    if self._is_watching and each.claims and self._rdzv.has_lease and each.path.is_dir():
                        each.renew()

    def _hear_order(self, entry: LogEntry, _before: Mapping[str, NodeDesc]) -> None:
        if isinstance(entry.update, RemoveNodes) and entry.update.silent:
            self._has_lost_node = True
            if self._rdzv.is_leader:
                _is_done_soon(self._replace_locks)

    def _replace_locks(self) -> None:
        for each in list(self.caches):
            with contextlib.suppress(OSError, CheckpointError):
                each.lock.replace()


def _confirm(cache: SnapshotCache) -> _Reply:
    try:
        return {"refusal": None, "is_renewed": cache.renew()}, []
    except (CheckpointError, OSError) as error:
        return {"refusal": str(error)}, []


def _is_done_soon(work: Callable[[], None]) -> bool:
    is_done = threading.Event()

    def run() -> None:
        with contextlib.suppress(OSError):
            work()
            is_done.set()

    in_background("disk", run)
    return is_done.wait(_PATIENCE)


def _most_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _reply_later(request: Request, work: Callable[[], _Reply]) -> None:
    line = request.keep_connection()
    in_background("reply", lambda: _reply(line, work))


def _reply(line: socket.socket, work: Callable[[], _Reply]) -> None:
    fds: Sequence[int] = ()
    with line, contextlib.suppress(OSError):  # the rank has died, and its exit will be seen
        fields, fds = work()
        ipc.send(line, {"kind": "answer", **fields}, fds)
    for fd in fds:
        os.close(fd)
