"""Writes one checkpoint at a time on a side thread while training goes on, and tells the launcher how far it is."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from ft_worker.checkpoint import from_memory, writer
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.errors import CheckpointError, NonFiniteState, SaveFailed
from ft_worker.protocol import client
from ft_worker.snapshot.contents import RankSnapshot
from ft_worker.snapshot.node_client import NodeClient

_BETWEEN_REPORTS = 0.5  # seconds
_LONGEST_PAUSE = 60.0  # a first step, or the fast-forward to it, may take any time


class BackgroundWriter:
    def __init__(self, checkpoints: CheckpointManager, node: NodeClient) -> None:
        self.seconds = 0.0  # that the last checkpoint has taken
        self._peers, self._checkpoints, self._node = checkpoints.peers.for_another_thread("writer"), checkpoints, node
        self._thread: threading.Thread | None = None
        self._outcome: Path | BaseException | None = None
        self._write = _Write(0)

    def start(
        self, step: int, read: Callable[[], RankSnapshot], when_done: Callable[[bool], None], *, is_paused: bool = False
    ) -> None:
        """All ranks call it, once `wait` has returned. `when_done` is told whether no checkpoint is due any more."""

        def work() -> None:
            try:
                write.wait_while_paused()
                self._outcome = self._save(read, write)
            except BaseException as error:  # `wait` raises it, or returns it
                self._outcome = error
                if isinstance(error, SaveFailed) and self._peers.rank == 0 and not write.is_abandoned:
                    client.report({"kind": "save_failed", "step": write.step, "text": f"{error}."})
            finally:
                write.report("saved" if isinstance(self._outcome, Path) else "ended")
                when_done(isinstance(self._outcome, Path) or write.is_abandoned)

        self._outcome, self._write = None, (write := _Write(step, is_paused))
        # It is a daemon because it waits for the other ranks, of which one may be dead.
        self._thread = threading.Thread(target=work, name="ft-writer", daemon=True)
        self._thread.start()

    def go_on(self) -> None:
        """End a pause. Waiting for the write does that too."""
        self._write.may_go_on.set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Any thread may use it."""
        (write := self._write).may_go_on.clear()
        try:
            yield
        finally:
            write.may_go_on.set()

    def wait(self) -> Path | SaveFailed | None:
        """Return how the last write ended, which is the same on all ranks."""
        self.join(None)
        if isinstance(self._outcome, BaseException) and not isinstance(self._outcome, SaveFailed):
            raise self._outcome
        return self._outcome

    def raise_if_broken(self) -> None:
        """Raise what `wait` would, except `non_finite`. It does not wait, and is quick enough for every step."""
        if isinstance(self._outcome, BaseException) and not isinstance(self._outcome, SaveFailed | NonFiniteState):
            self.wait()

    @property
    def non_finite(self) -> NonFiniteState | None:
        return self._outcome if isinstance(self._outcome, NonFiniteState) else None

    def join(self, timeout: float | None) -> bool:
        """Return whether no write is under way any more."""
        self.go_on()
        if self._thread is not None:
            self._thread.join(timeout)
        return self._thread is None or not self._thread.is_alive()

    def is_replaceable_by(self, step: int) -> bool:
        """Say whether a checkpoint of `step` would serve as well as the one that is being written."""
        return self._write.is_replaceable and self._write.step < step

    def abandon(self) -> None:
        """All ranks call it. The write ends as one that has failed, unless it is as good as over."""
        self._write.is_abandoned = True

    def _save(self, read: Callable[[], RankSnapshot], write: "_Write") -> Path:
        node, checkpoints = self._node, self._checkpoints
        with writer.failing_together(self._peers, write.step, checkpoints.root):
            from_memory.keep_share_of_node(snapshot := read(), node.number, node.count)
            write.begin(snapshot, with_own=self._peers.rank == 0)
            problem = self._peers.first_problem(snapshot.find_non_finite())
        if problem:
            raise NonFiniteState(snapshot.step, problem)
        path = writer.write(
            self._peers,
            snapshot,
            checkpoints.root,
            checkpoints.confirm_lock,
            write.on_progress,
            listing=checkpoints.listing,
        )
        self.seconds = write.seconds
        if self._peers.rank == 0:
            client.report({"kind": "saved", "step": snapshot.step, "path": str(path), "seconds": self.seconds})
        return path


class _Write:
    """This rank's part of one checkpoint."""

    def __init__(self, step: int, is_paused: bool = False) -> None:
        self.step, self.may_go_on = step, threading.Event()
        if not is_paused:
            self.may_go_on.set()
        self._size = self._written = 0
        self.is_replaceable = self.is_abandoned = False
        self._began = self._reported_at = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def wait_while_paused(self) -> None:
        """The pause is no part of the time that a save takes."""
        if not self.may_go_on.is_set():
            since = time.monotonic()
            self.may_go_on.wait(_LONGEST_PAUSE)
            self.may_go_on.set()
            self._began += time.monotonic() - since

    def begin(self, snapshot: RankSnapshot, with_own: bool) -> None:
        """The size is an estimate: a rank writes nothing that a lower one has too. Tied pieces are one tensor."""
        tensors = [piece.tensor for pieces in snapshot.shared.values() for piece in pieces]
        tensors += snapshot.own.values() if with_own else ()
        self._size = sum(each.numel() * each.element_size() for each in {id(each): each for each in tensors}.values())
        self.is_replaceable = from_memory.is_replaceable(snapshot.metadata["labels"])
        self.report("writing")

    def on_progress(self, count: int) -> None:
        self.wait_while_paused()
        if self.is_abandoned:
            raise CheckpointError("a later step is saved in its place")
        self._written += count
        if (
            time.monotonic() - self._reported_at >= _BETWEEN_REPORTS
            or self._written - count < self._size <= self._written
        ):
            self.report("writing")

    def report(self, state: Literal["writing", "saved", "ended"]) -> None:
        self._reported_at, done = time.monotonic(), min(self._written / self._size, 1.0) if self._size else 1.0
        client.send({"kind": "saving", "state": state, "step": self.step, "seconds": self.seconds, "done": done})
