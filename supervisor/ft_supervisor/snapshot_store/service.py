"""Holds each checkpoint folder's lock and snapshot buffers, so that they outlive the ranks, and serves their requests.

The methods run on the event loop. Work that may wait for a disk or another node goes to a thread, which is given
immutable values, and a `SnapshotCache`, which has a lock of its own.
"""

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import TypeVar

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.policy.updates import LogEntry, NodeDesc, RemoveNodes
from ft_supervisor.processes import file_limit
from ft_supervisor.processes.loop import in_background
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_supervisor.snapshot_store.cache import SHARED_MEMORY, SnapshotCache
from ft_supervisor.snapshot_store.compiled import CompiledFiles
from ft_supervisor.snapshot_store.transport import Connection, Mirror
from ft_worker.adapters import framework_checkpoints
from ft_worker.checkpoint.folder import entries
from ft_worker.checkpoint.lock import FolderLock
from ft_worker.errors import CheckpointError
from ft_worker.protocol import ipc, messages

_T = TypeVar("_T")
_Reply = tuple[messages.FolderReply | None, list[int]]  # with descriptors, which are closed once they have been sent
_LOCK_CHECK_INTERVAL = 1.0
_MAX_PEERS_ASKED = 4
_DISK_TIMEOUT = 0.5  # how long the event loop waits for a disk that may hang


class SnapshotService:
    def __init__(self, spec: JobSpec, rdzv: RendezvousHandler, folder: Path, warn: Callable[[str], None]) -> None:
        """`folder` is the launcher's private one. `warn` is called from other threads."""
        self.caches: tuple[SnapshotCache, ...] = ()  # replaced and never changed, since threads read it
        self._spec, self._rdzv, self._warn = spec, rdzv, warn
        self.compiled = CompiledFiles(folder)
        self._fetching_compiled: futures.Future[None] | None = None
        self._last_attempt = -1  # in which this node ran ranks
        self._is_new = False  # it ran none in the attempt before this one
        self._job: str | None = None
        self._held_before: tuple[SnapshotCache, ...] = ()
        self._mirror: Mirror | None = None
        # By sequence number and request, so that a buffer crosses the network once for all ranks.
        self._fetched: dict[tuple[int, object], int] = {}
        self._fetching = threading.Lock()
        self._has_lost_node = self._is_watching = False
        rdzv.listeners.append(self._on_update)

    def begin_attempt(self) -> None:
        if self._rdzv.is_single_node:
            return
        job = self._rdzv.job_state
        if self._job != job.job_id:
            of_other_job, self.caches, self._job = self.caches, (), job.job_id
            for cache in of_other_job:
                cache.release()
                cache.lock.release()
        self._held_before = self.caches
        self._is_new |= job.attempt > self._last_attempt + 1
        self._last_attempt = job.attempt
        following = job.members[((job.group_rank_of(self._rdzv.this_node.id) or 0) + 1) % len(job.members)]
        neighbour = following if len(job.members) > 1 else None
        if self._mirror is None or self._mirror.neighbour != neighbour:
            if self._mirror is not None:
                self._mirror.close()
            self._mirror = Mirror(neighbour, lambda: self.caches, self._warn)

    def named(self, name: str) -> SnapshotCache | None:
        """Any thread may call it."""
        return next((each for each in self.caches if each.name == name), None)

    def unsaved(self) -> list[SnapshotCache]:
        """Return the folders whose newest state may be in memory only."""
        is_alone = self._rdzv.is_single_node
        return [each for each in self.caches if (each.own_files() if is_alone else each.inventory().snapshots)]

    def step_on_disk(self, step: int | None) -> int | None:
        """Return the `step` that was saved last, or if that has been removed since, the newest that is left."""

        def steps_in(folder: Path) -> list[int]:
            if step is not None and framework_checkpoints.are_in(folder):
                return [step]
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return [found.step for found in entries(folder)]
            return []

        if step is None or not self.caches:
            return step
        steps = _try_briefly(lambda: [found for each in self.caches for found in steps_in(each.path)])
        return step if steps is None else max((each for each in steps if each <= step), default=None)

    def close(self) -> None:
        """Call it as the launcher ends. A frozen node keeps its locks, so they are replaced for the next job."""
        rdzv, self._is_watching = self._rdzv, False
        if not rdzv.is_single_node and (rdzv.is_closed or self._has_lost_node):
            _try_briefly(self._replace_locks)

    def handle_message(self, message: messages.FolderMessage, request: Request) -> None:
        """Raise ValueError for a message that makes no sense."""
        if message["kind"] == "snapshot_settings":
            request.send_reply(self._snapshot_settings(message["world_size"]))
        elif message["kind"] == "lock_folder":
            request.send_reply(self._claim(message["folder"], (request.attempt, request.rank)))
        elif message["kind"] == "await_compiled":
            _reply_in_background(request.keep_connection(), functools.partial(_wait_for, self._fetching_compiled))
        elif (cache := self.find(message["folder"])) is None:
            if message["kind"] not in ("release_buffers", "prune_snapshots"):
                raise ValueError("it asks for buffers that this job does not have")
        elif message["kind"] == "open_buffers" and 0 <= message["index"] < message["count"]:
            request.send_reply(fds=cache.buffers(message["index"], message["count"]))
        elif message["kind"] == "register_ranks" and self._mirror is not None:
            cache.assign(message["world_size"], message["ranks"])
            request.send_reply(fds=[self._mirror.wakeup_fd])
        elif message["kind"] == "list_snapshots":
            job, this_node = self._rdzv.job_state, self._rdzv.this_node
            former = tuple(each for each in job.former_members if message["with_retired"] and each.id in job.nodes)
            _reply_in_background(request.keep_connection(), lambda: _list_snapshots(cache, this_node, former))
        elif message["kind"] == "fetch_snapshot":
            _reply_in_background(request.keep_connection(), functools.partial(self._fetch, cache, message))
        elif message["kind"] == "prune_snapshots":
            needed, attempt = message["sequence"], request.attempt
            cache.prune(lambda each: each.sequence > 0 and (each.sequence == needed or each.attempt == attempt))
            in_background("prune", self._close_fetched)
        elif message["kind"] == "confirm_lock":
            connection = request.keep_connection()
            self._rdzv.when_lease_valid(lambda: _reply_in_background(connection, lambda: _confirm_lock(cache)))
        elif message["kind"] == "release_buffers":
            cache.release()
            cache.claims = frozenset()
        else:
            raise ValueError("it asks for buffers that this job does not have")

    def _claim(self, folder: str, claim: tuple[int, int]) -> messages.LockReply:
        try:
            # Opening and closing the file a second time would drop the lock.
            if (cache := self.find(folder)) is None:
                cache = SnapshotCache(Path(folder), FolderLock(Path(folder), self._job))
                self.caches += (cache,)
                if self._has_lost_node and self._rdzv.is_leader:
                    cache.lock.replace()
            cache.renew()
        except (CheckpointError, OSError) as error:
            return _refusal(error)
        if cache.was_removed and claim in cache.claims:  # the script has removed it between two Runs, to start again
            cache.release()
        cache.claims = frozenset({claim, *(each for each in cache.claims if each[0] == claim[0])})
        cache.was_removed = False
        if self._is_new and self._spec.settings.compile_once:  # now, since a drained node leaves after the resume
            job, self._is_new = self._rdzv.job_state, False
            peers = [each for each in (*job.former_members, *job.members) if each.id != self._rdzv.this_node.id]
            self._fetching_compiled = in_background("compiled", lambda: self._fetch_compiled(cache, peers))
        if not self._is_watching:
            self._is_watching = True
            in_background("locks", self._watch_locks)
        node, was_held = self._rdzv.this_node.name, cache in self._held_before
        return {"refusal": None, "was_held": was_held, "name": cache.name, "node": node}

    def _snapshot_settings(self, world_size: int) -> messages.SnapshotSettings:
        settings, rdzv, problem = self._spec.settings, self._rdzv, None
        ranks_here = world_size if rdzv.is_single_node else self._spec.ranks
        if not os.access(SHARED_MEMORY, os.W_OK):
            problem = f"{SHARED_MEMORY} cannot be written"
        # Each rank opens the buffers of all on its node, and maps some.
        elif 2 * messages.BUFFERS_PER_RANK * ranks_here > file_limit.of_children():
            problem = "snapshots need more open files than `ulimit -n` allows"
        node = None if rdzv.is_single_node else rdzv.this_node.id
        return {
            "snapshot_budget": settings.snapshot_budget,
            "rescue": settings.rescue,
            "problem": problem,
            "node": node,
        }

    def _fetch(self, cache: SnapshotCache, message: messages.FetchSnapshot) -> _Reply:
        address, port, sequence, rank = message["address"], message["port"], message["sequence"], message["owner"]
        try:
            if not address:
                return None, [cache.open(sequence, rank)]
            with self._fetching:
                key = sequence, (message["folder"], address, port, rank, message["with_replicas"])
                for passed_over in [each for each in self._fetched if each[0] != sequence]:
                    os.close(self._fetched.pop(passed_over))
                if key not in self._fetched:
                    with contextlib.closing(Connection.to(address, port, cache)) as connection:
                        self._fetched[key] = connection.fetch(sequence, rank, message["with_replicas"])
                return None, [os.dup(self._fetched[key])]
        except (OSError, OverflowError, ValueError) as error:  # the last two for a port or address that cannot be one
            problem = f"{address or 'this node'}, port {port}: {getattr(error, 'strerror', None) or error}"
            return messages.FetchSnapshotReply(problem=problem), []

    def _fetch_compiled(self, cache: SnapshotCache, peers: Sequence[NodeDesc]) -> None:
        """Take the files of the first peer that has any. Others may be new too."""
        problem, has_any = "", False
        for node in peers[:_MAX_PEERS_ASKED]:
            try:
                with contextlib.closing(Connection.to(node.address, node.snapshot_port, cache)) as connection:
                    for name, content in connection.compiled(cache):
                        has_any = True
                        self.compiled.add(name, content)
                if has_any:
                    return
            except (OSError, ValueError) as error:
                problem = f"what node {node.name} has compiled cannot be had: {error}. This node compiles it again."
        if has_any:  # else the job may compile nothing at all
            self._warn(problem)

    def _close_fetched(self) -> None:
        with self._fetching:
            while self._fetched:
                os.close(self._fetched.popitem()[1])

    def find(self, folder: str) -> SnapshotCache | None:
        """The path counts first, since the folder may have been removed. Another path may lead to the same one."""
        same = (each for each in self.caches if each.lock.guards(Path(folder)) and each.lock.guards(each.path))
        return next((each for each in self.caches if each.path == Path(folder)), None) or next(same, None)

    def _watch_locks(self) -> None:
        """Make removed lock files again, or a second job could use the folder. The next save remakes a folder."""
        while self._is_watching:
            time.sleep(_LOCK_CHECK_INTERVAL)
            for each in self.caches:
                with contextlib.suppress(OSError, CheckpointError):  # the next save meets it too, and reports it
                    if self._is_watching and each.claims and self._rdzv.has_lease and each.path.is_dir():
                        each.renew()

    def _on_update(self, entry: LogEntry, _before: Mapping[str, NodeDesc]) -> None:
        if isinstance(entry.update, RemoveNodes) and entry.update.silent:
            self._has_lost_node = True
            if self._rdzv.is_leader:
                _try_briefly(self._replace_locks)

    def _replace_locks(self) -> None:
        for each in self.caches:
            with contextlib.suppress(OSError, CheckpointError):
                each.lock.replace()


def _list_snapshots(cache: SnapshotCache, this_node: NodeDesc, former_members: Sequence[NodeDesc]) -> _Reply:
    found = [(this_node, cache.inventory())]
    for node in former_members:
        with (
            contextlib.suppress(OSError, ValueError),  # it may have left since, and the job resumes without it
            contextlib.closing(Connection.to(node.address, node.snapshot_port, cache)) as connection,
        ):
            found.append((node, connection.inventory()))
    nodes: list[object] = [each._replace(address=node.address, port=node.snapshot_port) for node, each in found]
    return messages.ListSnapshotsReply(nodes=nodes), []


def _wait_for(work: futures.Future[None] | None) -> _Reply:
    futures.wait([work] if work else [])
    return None, []


def _confirm_lock(cache: SnapshotCache) -> _Reply:
    try:
        return messages.LockReply(refusal=None, is_renewed=cache.renew()), []
    except (CheckpointError, OSError) as error:
        return _refusal(error), []


def _refusal(error: Exception) -> messages.LockReply:
    """The rank asks again if the disk has only failed."""
    if isinstance(error, OSError):
        return {"refusal": error.strerror or repr(error), "errno": error.errno}
    return {"refusal": str(error)}


def _try_briefly(work: Callable[[], _T]) -> _T | None:
    """Return None if the disk fails or hangs."""
    with contextlib.suppress(OSError, futures.TimeoutError):
        return in_background("disk", work, catches=(OSError,)).result(_DISK_TIMEOUT)
    return None


def _reply_in_background(connection: socket.socket, work: Callable[[], _Reply]) -> None:
    def reply() -> None:
        fds: Sequence[int] = ()
        with connection, contextlib.suppress(OSError):  # the rank has died, or raises when the connection closes
            fields, fds = work()
            ipc.send_reply(connection, fields, fds)
        for fd in fds:
            os.close(fd)

    in_background("reply", reply)
