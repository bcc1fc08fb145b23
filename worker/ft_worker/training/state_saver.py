"""Keeps the state of each boundary in the tiers that it is due for: a record, a snapshot, a checkpoint.

All ranks call each method at the same boundaries.
"""

import contextlib
import os
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ft_worker import distributed
from ft_worker.checkpoint import writer
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.checkpoint.retention import Retention
from ft_worker.errors import CheckpointError, SaveFailed
from ft_worker.protocol import client, ipc
from ft_worker.protocol.client import report
from ft_worker.protocol.ipc import Message
from ft_worker.snapshot.buffer import Buffer, Moment
from ft_worker.snapshot.contents import RankSnapshot
from ft_worker.snapshot.device import device_of
from ft_worker.snapshot.header import Header
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import BufferPool
from ft_worker.snapshot.rescue import Rescue
from ft_worker.snapshot.writer import Snapshots, notice_disk_only
from ft_worker.state import divergence, rng, serialize
from ft_worker.state.divergence import Baseline, NonFinite, error_of
from ft_worker.state.placement import Replicas, is_plain
from ft_worker.state.state import State
from ft_worker.training.resume import ResumeResult
from ft_worker.training.schedule import IntervalTuner, Load, SnapshotInterval

Progress = Callable[[], dict[str, Any]]

_REVIEW_EVERY = 16  # boundaries
_OUTGROWN = 4  # by this boundary all ranks have state of this attempt, and so have their mirrors
_LAST_WAIT = 30.0  # after an exception, for a checkpoint that has no other copy


class StateSaver:
    def __init__(self, checkpoints: CheckpointManager, state: State, replicas: Replicas, retention: Retention) -> None:
        """Call it once the folder has been claimed."""
        self.pool: BufferPool | None = None
        self.interval: SnapshotInterval | None = None  # until the first boundary
        self._checkpoints, self._peers, self._root = checkpoints, checkpoints.peers, checkpoints.root
        self._state, self._replicas, self._retention = state, replicas, retention
        self._device = device_of(state.inspect())
        # Only modules and optimizers hold replicas. Any other part comes after them, whatever its tensors are views of.
        kinds = torch.nn.Module | torch.optim.Optimizer
        self._loose = [name for name, part in state.parts.items() if not isinstance(part.owner, kinds)]
        names = sorted(state.parts, key=self._loose.__contains__)
        self._givers = {name: rng.giver_for(state.parts[name]) for name in names}
        settings = self._open_bank()
        is_allowed = settings["rescue"] == "on" or (settings["rescue"] == "auto" and not distributed.uses_nccl())
        self._may_rescue = is_allowed and (bool(replicas) and self.pool is not None)
        self._pacer = IntervalTuner(settings["snapshot_budget"] / 100)
        shared = self.pool.of(self.node_client.index) if self.pool else None
        self._snapshots = Snapshots(shared, replicas, self._device, self.node_client)
        self._background = Background(checkpoints, self.node_client)
        self._baseline: Baseline | None = None
        self._notes: dict[str, Any] = {}  # what is the same in all snapshots of this attempt
        self._rescue: Rescue | None = None
        self._load: Load | None = None
        self._stamp = self._boundaries = self._since_snapshot = 0
        self._labels: dict[str, Any] = {}
        self._left_at = 0.0

    def begin(self, start: ResumeResult) -> None:
        self._stamp, unsaved = start.first_stamp, start.unsaved
        is_trained = start.progress is not None and start.progress["step"] > 0
        self._baseline = Baseline(self._state, self._replicas.expected, is_trained)
        self._notes = {
            "retention": tuple(self._retention),
            "lineage": self._checkpoints.lineage,
            "attempt": int(os.environ.get(ipc.ATTEMPT_VARIABLE, 0)),
            "began": time.time(),
        }
        if self.pool and self._may_rescue:
            self._rescue = Rescue(self.pool, self.node_client, self._replicas, self._device, self._state.optimizers)
        if self.pool and (buffer := self.pool.of(self.node_client.index).with_stamp(unsaved) if unsaved else None):
            self._write_from(buffer)

    def at_boundary(self, step: int, progress: Progress, stepped_at: float) -> None:
        """A rank that has run out of room keeps the pace all the same, since FSDP1 gathers its state from all."""
        self._background.raise_if_diverged()
        if self._left_at:
            now = time.perf_counter()
            self._pacer.steps.append(now - self._left_at)
            self._pacer.tails.append(now - stepped_at)
            if self._rescue:
                self._rescue.step_time = self._pacer.steps[-1]
        self._since_snapshot += 1
        if self.interval is None:
            self._first_boundary(step, progress)
        elif 0 < self.interval.interval <= self._since_snapshot:
            self._copy(step, progress, is_snapshot=True)
        elif self.interval.has_records:
            self._copy(step, progress, is_snapshot=False)
        self._left_at = time.perf_counter()

    def is_slow_next(self) -> bool:
        """Say whether this boundary may take longer than a step is allowed to, as a large first snapshot does."""
        return self.interval is None or (
            not self.interval.is_frequent and 0 < self.interval.interval <= self._since_snapshot + 1
        )

    def needs_all_ranks_next(self) -> bool:
        is_first = self.interval is None and self.pool is not None
        return is_first or (self.interval is not None and any(part.is_gathered for part in self._state.parts.values()))

    def propose_interval(self) -> SnapshotInterval | None:
        """Return, on rank 0, a pace that the ranks should agree on."""
        self._boundaries += 1
        if self._boundaries == _OUTGROWN:
            self.node_client.settle(0)
        is_due = self._boundaries == 3 or self._boundaries % _REVIEW_EVERY == 0
        if not (is_due and self._load and self._peers.rank == 0):
            return None
        pace = self._pace_for(self._load) if self._snapshots.is_shared else SnapshotInterval()
        return pace if pace != self.interval else None

    def compare_replicas(self) -> list[bool]:
        """Return, once all ranks are here, whether their parameters are alike, and whether their optimizer state is."""
        if self._peers.size == 1:
            return [True, True]
        return list(self._peers.decide(self._replicas.digests(), _are_alike))

    def save(self, step: int, progress: Progress, labels: dict[str, Any], likeness: list[bool]) -> None:
        """Copy the state, and start writing it. It waits for the checkpoint before, if that is still being written."""
        if isinstance(self.wait(), SaveFailed) and self._labels.get("is_permanent"):
            labels = labels | {"is_permanent": True}  # in the place of the one that failed
        self._labels = labels
        self._trust(likeness)
        moment = self._moment(step, progress, labels)
        if buffer := self._snapshots.take(moment, has_spare=self._has_spare):
            self._since_snapshot = 0
            self._write_from(buffer)
        else:  # with no memory for a copy, training must wait until the live state is on disk
            self._background.start(lambda: moment.as_image(self._snapshots.layout(moment, "share")), lambda _: None)
            self.wait()
        self._left_at = 0.0

    def wait(self) -> Path | SaveFailed | None:
        """Raise FloatingPointError or CheckpointError if the last state to be saved was not finite."""
        return self._background.wait()

    def check_finite(self, step: int) -> None:
        """Raise as `wait` does if the live state is not finite. Any one rank may call it."""
        if self._baseline and (flaw := self._baseline.live_flaw()):
            raise error_of(self.node_client.count_divergence(self._notes["attempt"]), step, flaw)

    def has_saved(self, step: int) -> bool:
        """Wait for the last write. Say, on all ranks alike, whether that worked and the step is still on disk."""
        if isinstance(self.wait(), SaveFailed):
            return False
        return bool(self._peers.decide(None, lambda _: self._checkpoints.holds(step)))

    def release_memory(self) -> None:
        """Call it when the newest state is on disk."""
        if self.pool:
            self.node_client.release()

    def after_exception(self) -> None:
        if self._rescue:
            with contextlib.suppress(OSError, RuntimeError):  # the exception at hand is the one to report
                self._rescue.run()
        if self._snapshots.is_shared:
            self._background.is_idle(0.5)  # the next attempt, or the launcher, writes it from the same snapshot
        else:
            self._background.is_idle(None if self._peers.size == 1 else _LAST_WAIT)

    def close(self) -> None:
        if self._baseline:
            self._baseline.close()
        if self._rescue:
            self._rescue.close()
        self.node_client.close()
        if self._background.is_idle(0):
            self._snapshots.close()
            if self.pool:
                self.pool.close()

    @property
    def _has_spare(self) -> bool:
        return self.interval is not None and self.interval.is_frequent

    def _open_bank(self) -> Message:
        settings: Message = {"rescue": "off", "snapshot_budget": 0, "node": None}
        if client.is_supervised():
            settings = client.ask("memory_settings", size=self._peers.size)[0]
        self.node_client = NodeClient(self._peers, self._root, settings["node"])
        if self.node_client.has_others:  # the ranks must keep the same tiers, whatever their nodes' flags and memory
            settings = self._peers.decide(
                settings, lambda all_: next((each for each in all_ if each["problem"]), all_[0])
            )
        if settings.get("problem"):
            notice_disk_only(str(settings["problem"]))
        elif settings["snapshot_budget"] or settings["rescue"] != "off":
            self.pool = BufferPool(len(self.node_client.ranks), self.node_client.buffers)
        return settings

    def _first_boundary(self, step: int, progress: Progress) -> None:
        """The optimizers have made their state by now, and what is no replica has had a step in which to show it."""
        assert self._baseline is not None
        self._baseline.settle()
        if self.pool is None:
            self.interval = SnapshotInterval()
            return
        self._trust(self.compare_replicas())
        moment = self._moment(step, progress, None)
        is_cheap = not self._device.runs_ahead and all(map(is_plain, moment.tensors))
        share, own = (self._snapshots.layout(moment, holds).nbytes for holds in ("share", "no replicas"))
        self._load = Load(share, own, len(moment.tensors), is_cheap)
        self.interval = SnapshotInterval(*self._peers.broadcast(self._pace_for(self._load)))
        if self._pacer.budget or self.interval.has_records:
            self._copy(step, progress, is_snapshot=bool(self._pacer.budget))

    def _pace_for(self, load: Load) -> SnapshotInterval:
        return self._pacer.interval(
            load, self.interval or SnapshotInterval(), self._may_rescue and bool(self._replicas)
        )

    def _copy(self, step: int, progress: Progress, is_snapshot: bool) -> None:
        self._device.settle()  # before the clock starts: this wait is the step's own time
        began = time.perf_counter()
        moment = self._moment(step, progress, None)
        overhead = time.perf_counter() - began
        if is_snapshot:
            self._snapshots.take(moment, has_spare=self._has_spare)
            self._since_snapshot = 0
        else:
            self._snapshots.record(moment)
        (self._pacer.snapshots if is_snapshot else self._pacer.records).append(overhead + self._snapshots.copy_time)

    def _moment(self, step: int, progress: Progress, labels: dict[str, Any] | None) -> Moment:
        glance = self._replicas.glance()
        assert self._baseline is not None
        self._baseline.agree(self._peers)
        notes = {"glance": glance, "labels": labels or {}, "weights": self._baseline.text, **self._notes}
        values = {name: give() for name, give in self._givers.items()}
        try:
            frozen, tensors = serialize.serialize((values, progress(), notes))
        except CheckpointError:
            self._state.live_tensors()  # raises the same, with the key
            raise
        self._device.settle()  # FSDP1 gathers its state
        self._stamp += 1
        header = Header(self._stamp, step, labels is not None, self._peers.rank)
        moment = Moment(header, frozen, tensors, [values[name] for name in self._loose])
        if self._rescue and self.interval and self.interval.has_records:
            self._rescue.note(moment, self._snapshots.layout(moment, "no replicas"), glance)
        return moment

    def _trust(self, likeness: list[bool]) -> None:
        if self._replicas.trust_only(*likeness):
            self._snapshots.forget_layouts()
            if self._peers.rank == 0:
                what = "the optimizer's state differs" if likeness[0] else "DDP's parameters differ"
                report("notice", text=f"{what} between ranks, so each rank keeps its own copy, and none can rescue it.")

    def _write_from(self, buffer: Buffer) -> None:
        def let_go(is_saved: bool) -> None:
            if is_saved:
                buffer.mark_as_saved()
            buffer.is_held = False

        buffer.is_held = True
        self._background.start(buffer.image, let_go)


def _are_alike(digests_by_rank: list[list[str]]) -> list[bool]:
    return [len(set(each)) == 1 for each in zip(*digests_by_rank, strict=True)]


# Writes one checkpoint at a time on a side thread, while training goes on.


class Background:
    def __init__(self, checkpoints: CheckpointManager, node_client: NodeClient) -> None:
        self._peers, self._checkpoints, self._node_client = (
            checkpoints.peers.for_another_thread("writer"),
            checkpoints,
            node_client,
        )
        self._thread: threading.Thread | None = None
        self._outcome: Path | BaseException | None = None

    def start(self, read: Callable[[], RankSnapshot], when_done: Callable[[bool], None]) -> None:
        """All ranks call it, once `wait` has returned."""

        def work() -> None:
            began = time.monotonic()
            try:
                image, node_client = read(), self._node_client
                if node_client.count > 1:
                    image.keep_replicas(
                        lambda key: zlib.crc32(ascii(key).encode()) % node_client.count == node_client.number
                    )
                self._outcome = path = self._write(image)
                if self._peers.rank == 0:
                    report("saved", step=image.progress["step"], path=str(path), seconds=time.monotonic() - began)
            except BaseException as error:
                self._outcome = error
                if isinstance(error, SaveFailed) and self._peers.rank == 0:
                    report("warning", text=f"{error}.")
            finally:
                when_done(isinstance(self._outcome, Path))

        self._outcome = None
        # A daemon, because it waits for the other ranks, of which one may be dead.
        self._thread = threading.Thread(target=work, name="ft-writer", daemon=True)
        self._thread.start()

    def wait(self) -> Path | SaveFailed | None:
        """Return how the last write ended, which is the same on all ranks."""
        self.is_idle(None)
        if isinstance(self._outcome, BaseException) and not isinstance(self._outcome, SaveFailed):
            raise self._outcome
        return self._outcome

    def raise_if_diverged(self) -> None:
        """It does not wait, and is quick enough for every step."""
        if isinstance(self._outcome, (FloatingPointError, CheckpointError)):
            self.wait()

    def is_idle(self, timeout: float | None) -> bool:
        if self._thread is not None:
            self._thread.join(timeout)
        return self._thread is None or not self._thread.is_alive()

    def _write(self, image: RankSnapshot) -> Path:
        try:
            return writer.write(self._peers, self._checkpoints.root, image, self._checkpoints.confirm)
        except NonFinite as flaw:
            attempt, step = image.notes["attempt"], image.progress["step"]
            raise divergence.error_for(self._peers, self._node_client, attempt, step, str(flaw)) from None
