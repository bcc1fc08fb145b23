"""What the launcher holds for each checkpoint folder, so that it outlives the ranks: its lock, and its buffers."""

import contextlib
import os
import resource
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.keeping.depot import SHARED_MEMORY, Depot
from ft_supervisor.keeping.mirror import Mirror
from ft_supervisor.keeping.port import Connection
from ft_supervisor.node.mailbox import Letter
from ft_supervisor.processes.threads import in_background
from ft_supervisor.team.team import Team
from ft_worker.checkpoint.lock import FolderLock
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.protocol import messages
from ft_worker.protocol.messages import BUFFERS_PER_RANK, Message

_Reply = tuple[Message, list[int]]


class Folders:
    def __init__(self, spec: JobSpec, team: Team) -> None:
        self.depots: list[Depot] = []
        self._spec, self._team = spec, team
        self._job: str | None = None
        self._held_before: list[Depot] = []
        self._mirror: Mirror | None = None
        self._borrowed: dict[tuple[str, int, int], int] = {}  # so that a buffer crosses the network once for all ranks
        self._borrowing = threading.Lock()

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
        held = [each for each in self.depots if each.lock.guards(each.path)]
        return [each for each in held if (each.own_files() if self._team.is_alone else each.holdings()["images"])]

    def hear(self, letter: Letter) -> None:
        """Take a rank's message about a folder."""
        content = letter.fields
        if letter.kind == "lock":
            letter.answer(**self._claim(content["folder"]))
        elif letter.kind == "memory_settings":
            letter.answer(**self._memory_settings(content["size"]))
        elif letter.kind == "may_commit":
            line = letter.keep_line()
            self._team.when_sure(lambda: _reply(line, lambda: ({}, [])))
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
            case "release":
                depot.release()
            case _:
                raise ValueError("it asks for buffers that this job does not have")

    def _claim(self, folder: str) -> Message:
        try:
            # Opening and closing the file a second time would drop the lock.
            if (held := self._find(folder)) is None:
                self.depots.append(held := Depot(Path(folder), FolderLock(Path(folder), self._job)))
        except CheckpointError as error:
            return {"refusal": str(error)}
        except OSError as error:
            return {"refusal": f"cannot keep checkpoints in {folder}: {error.strerror}"}
        for each in self.depots:
            if not each.lock.guards(each.path):  # whoever removed the folder wants to start again
                each.release()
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
        return next((each for each in self.depots if each.lock.guards(Path(folder))), None)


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
