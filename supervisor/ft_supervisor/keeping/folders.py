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
from ft_supervisor.keeping.depot import SHARED_MEMORY, Depot
from ft_supervisor.keeping.mirror import Mirror
from ft_supervisor.keeping.port import Connection
from ft_supervisor.node.mailbox import Letter
from ft_supervisor.policy.orders import Card, Entry, Lose
from ft_supervisor.processes.threads import in_background
from ft_supervisor.team.team import Team
from ft_worker.checkpoint.folder import entries
from ft_worker.checkpoint.lock import FolderLock
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.protocol import messages
from ft_worker.protocol.messages import BUFFERS_PER_RANK, Message

_Reply = tuple[Message, list[int]]
_LOOK_EVERY = 1.0  # seconds, at whether the locks are still there
_PATIENCE = 0.5  # with a disk that may hang, as the launcher ends


class Folders:
    def __init__(self, spec: JobSpec, team: Team) -> None:
        self.depots: list[Depot] = []
        self._spec, self._team = spec, team
        self._job: str | None = None
        self._held_before: list[Depot] = []
        self._mirror: Mirror | None = None
        self._borrowed: dict[tuple[str, int, int], int] = {}  # so that a buffer crosses the network once for all ranks
        self._borrowing = threading.Lock()
        self._has_lost_node = self._is_watching = False
        team.listeners.append(self._hear_order)

    def begin_attempt(self) -> None:
        if self._team.is_alone:
            return
        ledger = self._team.ledger
        if self._job != ledger.token:
            while self.depots:
                (depot := self.depots.pop()).release()
                depot.lock.release()
            self._job = ledger.token
        self._held_before = list(self.depots)
        following = ledger.seats[((ledger.seat_of(self._team.card.id) or 0) + 1) % len(ledger.seats)]
        neighbour = following if len(ledger.seats) > 1 else None
        if self._mirror is None or self._mirror.neighbour != neighbour:
            if self._mirror is not None:
                self._mirror.close()
            self._mirror = Mirror(neighbour, lambda: list(self.depots))

    def named(self, name: str) -> Depot | None:
        return next((each for each in list(self.depots) if each.name == name), None)

    def unsaved(self) -> list[Depot]:
        """Return the folders whose newest state may be in memory only."""
        return [
            each for each in self.depots if (each.own_files() if self._team.is_alone else each.holdings()["images"])
        ]

    def step_on_disk(self, step: int | None) -> int | None:
        """Return the `step` that was saved last, or if that has been removed since, the newest that is left."""
        steps: list[int] = []

        def look() -> None:
            for each in self.depots:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    steps.extend(found.step for found in entries(each.path))

        if step is None or not self.depots or not _is_done_soon(look):
            return step
        return max((each for each in steps if each <= step), default=None)

    def close(self) -> None:
        """Call it as the launcher ends. A frozen node, such as the store's host, must not keep the next job out."""
        team, self._is_watching = self._team, False
        if not team.is_alone and (team.is_out or self._has_lost_node):
            _is_done_soon(self._replace_locks)

    def hear(self, letter: Letter) -> None:
        """Take a rank's message about a folder."""
        content = letter.fields
        if letter.kind == "lock":
            letter.answer(**self._claim(content["folder"], (letter.attempt, letter.rank)))
        elif letter.kind == "memory_settings":
            letter.answer(**self._memory_settings(content["size"]))
        elif depot := self._find(content["folder"]):
            self._hear_about(depot, letter)
        elif letter.kind not in ("release", "settled"):
            raise ValueError("it asks for buffers that this job does not have")

    def _hear_about(self, depot: Depot, letter: Letter) -> None:
        content, attempt = letter.fields, letter.attempt
        match letter.kind:
            case "buffers" if 0 <= content["owner"] < content["size"]:
                letter.answer(depot.buffers(content["owner"], content["size"]))
            case "place" if self._mirror is not None:
                depot.place(content["world"], content["ranks"])
                letter.answer([self._mirror.bell])
            case "holdings":
                _reply_later(letter, lambda: self._holdings(depot, content["with_retired"]))
            case "borrow":
                _reply_later(letter, lambda: self._borrow(depot, **content))
            case "settled":
                depot.prune(
                    lambda found: found.stamp > 0 and (found.stamp == content["stamp"] or found.attempt == attempt)
                )
                in_background("return", self._return_borrowed)
            case "may_write":
                line = letter.keep_line()
                self._team.when_sure(lambda: in_background("reply", lambda: _reply(line, lambda: _confirm(depot))))
            case "diverged":
                depot.diverged.add(content["during"])
                letter.answer(count=len(depot.diverged))
            case "release":
                depot.release()
                depot.claims.clear()
            case _:
                raise ValueError("it asks for buffers that this job does not have")

    def _claim(self, folder: str, claim: tuple[int, int]) -> Message:
        try:
            # Opening and closing the file a second time would drop the lock.
            if (held := self._find(folder)) is None:
                self.depots.append(held := Depot(Path(folder), FolderLock(Path(folder), self._job)))
                if self._has_lost_node and self._team.is_chair:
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
        about = {"name": held.name, "node": self._team.card.name, "was_held": held in self._held_before}
        return {"refusal": None, "is_held": held.lock.is_held, **about}

    def _memory_settings(self, size: int) -> Message:
        settings, team, problem = self._spec.settings, self._team, None
        if not os.access(SHARED_MEMORY, os.W_OK):
            problem = f"{SHARED_MEMORY} cannot be written"
        # Each rank opens the buffers of all on its node, and maps some.
        elif 2 * BUFFERS_PER_RANK * (size if team.is_alone else self._spec.ranks) > _most_files():
            problem = "snapshots need more open files than `ulimit -n` allows"
        return {
            "snapshot_budget": settings.snapshot_budget,
            "rescue": settings.rescue,
            "problem": problem,
            "node": None if team.is_alone else team.card.id,
        }

    def _holdings(self, depot: Depot, with_retired: bool) -> _Reply:
        card, ledger = self._team.card, self._team.ledger
        found: list[dict[str, Any]] = [depot.holdings() | {"address": card.address, "port": card.memory_port}]
        for each in [each for each in ledger.retired if with_retired and each.id in ledger.nodes]:
            with (
                contextlib.suppress(OSError, ValueError),
                contextlib.closing(Connection.to(each.address, each.memory_port, depot)) as connection,
            ):
                found.append(connection.holdings() | {"address": each.address, "port": each.memory_port})
        return {"holdings": found}, []

    def _borrow(self, depot: Depot, folder: str, address: str, port: int, stamp: int, owner: int) -> _Reply:
        try:
            if not address:
                return {}, [depot.open(stamp, owner)]
            with self._borrowing:
                if (key := (f"{folder} {address} {port}", stamp, owner)) not in self._borrowed:
                    with contextlib.closing(Connection.to(address, port, depot)) as connection:
                        self._borrowed[key] = connection.fetch(stamp, owner)
                return {}, [os.dup(self._borrowed[key])]
        except OSError as error:
            return {"problem": f"{address or 'this node'}, port {port}: {error.strerror or error}"}, []

    def _return_borrowed(self) -> None:
        with self._borrowing:
            while self._borrowed:
                os.close(self._borrowed.popitem()[1])

    def _find(self, folder: str) -> Depot | None:
        """The path counts first, since the folder may have been removed. Another path may lead to the same one."""
        same = (each for each in self.depots if each.lock.guards(Path(folder)) and each.lock.guards(each.path))
        return next((each for each in self.depots if each.path == Path(folder)), None) or next(same, None)

    def _watch_locks(self) -> None:
        """A second job could enter a folder whose lock has been purged. A folder that has gone waits for its save."""
        while self._is_watching:
            time.sleep(_LOOK_EVERY)
            for each in list(self.depots):
                with contextlib.suppress(OSError, CheckpointError):  # the next save will say so
                    if self._is_watching and each.claims and self._team.is_sure and each.path.is_dir():
                        each.renew()

    def _hear_order(self, entry: Entry, _before: Mapping[str, Card]) -> None:
        if isinstance(entry.order, Lose) and entry.order.silent:
            self._has_lost_node = True
            if self._team.is_chair:
                _is_done_soon(self._replace_locks)

    def _replace_locks(self) -> None:
        for each in list(self.depots):
            with contextlib.suppress(OSError, CheckpointError):
                each.lock.replace()


def _confirm(depot: Depot) -> _Reply:
    try:
        return {"refusal": None, "is_renewed": depot.renew()}, []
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


def _reply_later(letter: Letter, work: Callable[[], _Reply]) -> None:
    line = letter.keep_line()
    in_background("reply", lambda: _reply(line, work))


def _reply(line: socket.socket, work: Callable[[], _Reply]) -> None:
    fds: Sequence[int] = ()
    with line, contextlib.suppress(OSError):  # the rank has died, and its exit will be seen
        fields, fds = work()
        messages.send(line, {"kind": "answer", **fields}, fds)
    for fd in fds:
        os.close(fd)
