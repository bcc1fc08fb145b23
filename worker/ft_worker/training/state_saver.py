"""Saves the state of each step boundary in the forms that it is due for: a record, a snapshot, a checkpoint.

All ranks call each method at the same boundaries.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from ft_worker import distributed, torch_private
from ft_worker.checkpoint import rollbacks
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.checkpoint.retention import Retention
from ft_worker.errors import CheckpointError, NonFiniteState, SaveFailed
from ft_worker.protocol import client, env_vars
from ft_worker.protocol.messages import SnapshotSettings
from ft_worker.snapshot.buffer import Buffer, Capture
from ft_worker.snapshot.contents import Labels, Metadata
from ft_worker.snapshot.device import device_of
from ft_worker.snapshot.header import Header
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import BufferPool
from ft_worker.snapshot.rescue import Rescue
from ft_worker.snapshot.writer import SnapshotWriter, notice_disk_only
from ft_worker.state.divergence import LiveWeights
from ft_worker.state.placement import Replicas, is_plain
from ft_worker.state.serialize import cached_state_dict, serialize
from ft_worker.state.state import State
from ft_worker.training.background_writer import BackgroundWriter
from ft_worker.training.replica_check import Budget, ReplicaCheck
from ft_worker.training.resume import ResumeResult
from ft_worker.training.schedule import IntervalTuner, SnapshotInterval, SnapshotSize
from ft_worker.training.step_counter import LongestStep

GetProgress = Callable[[], dict[str, object]]  # returns the entries of `progress.Progress`

_RETUNE_EVERY = 16  # boundaries
_PRUNE_AT = 4  # by this boundary all ranks have snapshots of this attempt, and so have their mirrors
_LAST_WAIT = 30.0  # after an exception, for a checkpoint that has no other copy
_BRIEF_WAIT = 1.0  # for a checkpoint, before the ranks see whether a stop has a better use for the time


class StateSaver:
    def __init__(
        self,
        checkpoints: CheckpointManager,
        state: State,
        replicas: Replicas,
        replica_check: ReplicaCheck,
        retention: Retention,
    ) -> None:
        """Call it once the folder has been claimed."""
        self.pool: BufferPool | None = None
        self.interval: SnapshotInterval | None = None  # None until the first boundary
        self.is_doubted = False  # the live state, by this rank, which then copies no more of it
        self._checkpoints, self._peers = checkpoints, checkpoints.peers
        self._state, self._replicas, self._retention = state, replicas, retention
        self._replica_check = replica_check
        self._device = device_of(state.inspect())
        # Only modules and optimizers hold replicas. Any other part comes after them, whatever its tensors are views of.
        kinds = torch.nn.Module | torch.optim.Optimizer
        self._unreplicated = [name for name, part in state.parts.items() if not isinstance(part.owner, kinds)]
        names = sorted(state.parts, key=self._unreplicated.__contains__)
        self._state_dicts = {name: cached_state_dict(state.parts[name]) for name in names}
        settings = self._open_pool()
        is_allowed = settings["rescue"] == "on" or (settings["rescue"] == "auto" and not distributed.uses_nccl())
        self._may_rescue = is_allowed and bool(replicas) and self.pool is not None
        self._attempt = int(os.environ.get(env_vars.ATTEMPT, 0))
        self._tuner = IntervalTuner(settings["snapshot_budget"] / 100, is_first_attempt=self._attempt == 0)
        self._buffers = self.pool.of(self.node_client.index) if self.pool else None
        self._snapshots = SnapshotWriter(self._buffers, state, replicas, self._device, self.node_client, retention.back)
        self._background = BackgroundWriter(checkpoints, self.node_client)
        self._weights: LiveWeights | None = None
        self._rescue: Rescue | None = None
        self._size: SnapshotSize | None = None
        self._sequence = self._boundaries = self._since_snapshot = 0
        self._is_put_off = False  # the first snapshot
        self._is_timed = False
        self._kept_step: int | None = None
        self._collectives = 0  # begun by the last boundary
        self._labels: Labels = {}
        self._began = self._left_at = 0.0
        self._longest_step = LongestStep()

    def begin(self, resumed: ResumeResult) -> None:
        self._sequence, self._began = resumed.first_sequence, time.time()
        self._rollbacks = rollbacks.as_text(self._checkpoints.rollbacks)
        self._replica_check.begin((resumed.progress or {}).get("replicas"), self._checkpoints.rollbacks, self)
        is_trained = resumed.progress is not None and resumed.progress["step"] > 0
        self._background.seconds = resumed.progress.get("save_seconds", 0.0) if resumed.progress else 0.0
        if self.node_client.index == 0 and self.save_seconds:
            client.send({"kind": "earlier_save", "seconds": self.save_seconds})
        self._weights = LiveWeights(self._state, self._replicas.expected, is_trained)
        if self.pool and self._may_rescue:
            optimizers, pausing = self._state.optimizers, self._background.paused
            self._rescue = Rescue(self.pool, self.node_client, self._replicas, self._device, optimizers, pausing)
        if self._buffers and resumed.unsaved and (buffer := self._buffers.with_sequence(resumed.unsaved)):
            # It waits for the first step, but only after one fault, or faults in a row would keep it from the disk.
            self._write_from(buffer, is_paused=buffer.read().metadata["attempt"] == self._attempt - 1)

    @property
    def weights(self) -> LiveWeights:
        assert self._weights is not None
        return self._weights

    @property
    def non_finite_checkpoint(self) -> NonFiniteState | None:
        return self._background.non_finite

    @property
    def save_seconds(self) -> float:
        """Return how long the last checkpoint took, in this launch or an earlier one. Zero is unknown."""
        return self._background.seconds

    def time_step(self) -> None:
        """Call it at each boundary. The launcher learns how long a stop may have to wait for the next."""
        self._background.go_on()
        self._longest_step.at_boundary(is_told=self.node_client.index == 0)

    def at_boundary(self, step: int, progress: GetProgress, stepped_at: float) -> None:
        """Write a snapshot or a record if one is due, also with no room left: FSDP1 gathers state from all ranks."""
        self._background.raise_if_broken()
        if self._left_at:
            now = time.perf_counter()
            self._tuner.steps.append(now - self._left_at)
            self._tuner.tails.append(now - stepped_at)
            if self._rescue:
                self._rescue.step_time = self._tuner.steps[-1]
        self._since_snapshot += 1
        if self._size and self._size.is_small and self._peers.size > 1:
            self._keep_a_third_snapshot()
        if self.interval is None:
            self._first_boundary(step, progress)
        else:
            self._copy_due(step, progress, has_snapshot=0 < self.interval.boundaries <= self._since_snapshot)
        self._left_at = time.perf_counter()

    def bring_snapshot_forward(self) -> None:
        self._since_snapshot += self.interval.boundaries if self.interval else 0

    def is_slow_next(self) -> bool:
        """Say whether this boundary may take longer than a step is allowed to, as a large first snapshot does."""
        interval = self.interval
        return interval is None or (not interval.is_frequent and 0 < interval.boundaries <= self._since_snapshot + 1)

    def needs_all_ranks_next(self) -> bool:
        return self.interval is None or self._state.is_gathered

    def propose_interval(self) -> SnapshotInterval | None:
        """Call it at each boundary. On rank 0 it may return a new interval that the ranks should agree on."""
        self._boundaries += 1
        if self._boundaries == _PRUNE_AT:
            self.node_client.prune(0)
        # A step is first timed by the third boundary, or later after a save, since the steps beside one are left out.
        is_newly_timed, self._is_timed = bool(self._tuner.steps) != self._is_timed, bool(self._tuner.steps)
        is_due = self._has_first_snapshot_advanced() or is_newly_timed or self._boundaries % _RETUNE_EVERY == 0
        if not (is_due and self._size and self._peers.rank == 0):
            return None
        interval = self._interval_for(self._size) if self._snapshots.is_shared else SnapshotInterval()
        return interval if interval != self.interval else None

    def forget_replicas(self, parameters: list[torch.Tensor]) -> None:
        self._replicas.forget(parameters)
        self._snapshots.forget_layouts()

    def budget(self) -> Budget:
        return Budget(self._tuner.budget * self._tuner.step_time, self._size is None or self._size.is_small)

    def on_fewer_replicas(self) -> None:
        """Each rank has more to copy now, so the next boundary is as the first."""
        self._snapshots.forget_layouts()
        self.interval = None

    def save(self, step: int, progress: GetProgress, labels: Labels) -> None:
        """Copy the state, and start writing it. It waits for the checkpoint before, if that is still being written."""
        if isinstance(self.wait(), SaveFailed) and self._labels.get("is_permanent"):
            labels = labels | {"is_permanent": True}  # in the place of the one that failed
        self._labels = labels
        capture = self._capture(step, progress, labels)
        if buffer := self._snapshots.write_snapshot(capture, has_third_buffer=self._has_third_buffer):
            self._since_snapshot = 0
            if not self._tuner.snapshots:  # there is no first snapshot to put off any more
                self._tuner.snapshots.append(self._snapshots.copy_time)
            self._write_from(buffer)
        else:  # with no memory for a copy, training must wait until the live state is on disk
            layout = self._snapshots.layout(capture, "snapshot")
            self._background.start(step, lambda: capture.without_copy(layout), lambda _: None)
            self.wait()
        self._left_at = 0.0

    def wait(self) -> Path | SaveFailed | None:
        """Return how the last write ended. Raise NonFiniteState if its state was not finite."""
        return self._background.wait()

    def wait_for_write_or_stop(
        self, stop_signal: Callable[[], int], while_waiting: contextlib.AbstractContextManager[None]
    ) -> int:
        """Return once the last write has ended, or with the signal as soon as any rank has been asked to stop."""

        def look(timeout: float) -> list[int]:
            mine = [not self._background.join(timeout), stop_signal()]
            return self._peers.decide(mine, lambda by_rank: [max(each) for each in zip(*by_rank, strict=True)])

        is_writing, number = look(0)  # before the section opens, so a rank that never comes is not excused
        with while_waiting if is_writing else contextlib.nullcontext():
            while is_writing and not number:
                is_writing, number = look(_BRIEF_WAIT)
        return number

    def make_way_for(self, step: int) -> None:
        """In a stop, abandon the write of an earlier step if the launcher of the slowest node advises it."""
        vote = (2.0, False)  # the part that is done, and whether to abandon it. The lowest vote wins
        if client.is_supervised() and not self._background.join(_BRIEF_WAIT):
            if not self._background.is_replaceable_by(step) or self.weights.find_non_finite():
                vote = (-1.0, False)
            elif self.node_client.index == 0:
                with contextlib.suppress(OSError):
                    advice, _ = client.request({"kind": "advise_on_save"})
                    vote = (advice["done"], advice["should_abandon"])
        if self._peers.decide(vote, lambda by_rank: min(map(tuple, by_rank)))[1]:
            self._background.abandon()

    def has_saved(self, step: int) -> bool:
        """Wait for the last write. Say, on all ranks alike, whether that worked and the step is still on disk."""
        if isinstance(self.wait(), SaveFailed):
            return False
        return self._peers.decide(None, lambda _: self._checkpoints.has_step(step))

    def release_memory(self) -> None:
        """Call it when the newest state is on disk."""
        if self.pool:
            self.node_client.release()

    def before_restart(self) -> None:
        """Finish a checkpoint that the next attempt could not write from the same snapshot."""
        if not self._snapshots.is_shared:
            self._background.join(None)

    def after_exception(self) -> None:
        if self._rescue:
            with contextlib.suppress(OSError, RuntimeError):  # the exception at hand is the one to report
                self._rescue.run()
        if self._snapshots.is_shared:
            self._background.join(0.5)  # the next attempt, or the launcher, writes it from the same snapshot
        else:
            self._background.join(None if self._peers.size == 1 else _LAST_WAIT)

    def close(self) -> None:
        if self._weights:
            self._weights.close()
        if self._rescue:
            self._rescue.close()
        self.node_client.close()
        if self._background.join(0):
            self._snapshots.close()
            if self.pool:
                self.pool.close()

    @property
    def _has_third_buffer(self) -> bool:
        return self.interval is not None and self.interval.is_frequent

    def _open_pool(self) -> SnapshotSettings:
        settings = SnapshotSettings(rescue="off", snapshot_budget=0, node=None, problem=None)
        if client.is_supervised():
            settings, _ = client.request({"kind": "snapshot_settings", "world_size": self._peers.size})
        self.node_client = node = NodeClient(self._peers, self._checkpoints.root, settings["node"])
        if node.is_multi_node:  # all ranks must save in the same forms, whatever their nodes' flags and memory
            settings = self._peers.decide(settings, lambda every: max(every, key=lambda each: bool(each["problem"])))
        if settings["problem"]:
            notice_disk_only(settings["problem"])
        elif settings["snapshot_budget"] or settings["rescue"] != "off":
            self.pool = BufferPool(len(node.ranks), node.open_buffers)
        return settings

    def _first_boundary(self, step: int, progress: GetProgress) -> None:
        """The optimizers have made their state by now, and what is no replica has had a step in which to show it."""
        self._replica_check.compare(step)
        if self.pool is None:
            self.interval = SnapshotInterval()
            return
        capture = self._capture(step, progress, None)
        is_cheap = not self._device.runs_ahead and all(map(is_plain, capture.tensors))
        snapshot, record = (self._snapshots.layout(capture, content).nbytes for content in ("snapshot", "record"))
        self._size = SnapshotSize(snapshot, record, len(capture.tensors), is_cheap)
        self.interval = SnapshotInterval(*self._peers.broadcast(self._interval_for(self._size)))
        self._is_put_off = self.interval.has_records and self.interval.boundaries > 1
        if self._is_put_off:
            self._snapshots.preallocate(snapshot)
        self._copy_due(step, progress, has_snapshot=bool(self._tuner.budget) and not self._is_put_off)

    def _keep_a_third_snapshot(self) -> None:
        """Few of a small state's snapshots are compared, and a rollback needs one that was.

        With no replicas, there may be no all-reduce that stops a rank from running two snapshots ahead of the others.
        """
        if not self._replicas and self.pool:
            before, self._collectives = self._collectives, torch_private.collectives_begun()
            if self._collectives == before:
                common = self.pool.common_sequences()
                self._snapshots.keep(lambda header: header.sequence in common)
        elif (step := self._replica_check.equal_at) != self._kept_step:
            self._kept_step = step
            self._snapshots.keep(lambda header: header.step == step and header.sequence > 0)

    def _has_first_snapshot_advanced(self) -> bool:
        """Say whether one that was put off has got its memory, or has been taken, since the last call."""
        if self._is_put_off and self._tuner.snapshots:
            self._is_put_off = False
            return True
        if self._is_put_off and not (self._tuner.has_memory or self._snapshots.is_preallocating):
            self._tuner.has_memory = True
            return True
        return False

    def _interval_for(self, size: SnapshotSize) -> SnapshotInterval:
        may_rescue = self._may_rescue and bool(self._replicas)
        return self._tuner.interval(size, self.interval or SnapshotInterval(), may_rescue)

    def _copy_due(self, step: int, progress: GetProgress, *, has_snapshot: bool) -> None:
        """The record comes first, so that a rank which dies during the snapshot can still be rescued."""
        if self.interval and self.interval.has_records:
            self._copy(step, progress, is_snapshot=False)
        if has_snapshot:
            self._copy(step, progress, is_snapshot=True)

    def _copy(self, step: int, progress: GetProgress, is_snapshot: bool) -> None:
        self._device.synchronize()  # before the clock starts: this wait is the step's own time
        began = time.perf_counter()
        if is_snapshot:
            self._replica_check.before_snapshot(step)
        capture = self._capture(step, progress, None)
        overhead = time.perf_counter() - began
        # Only now, since the other ranks may have needed this one for their capture, and a GPU has now done its work.
        if self.is_doubted or self.weights.sample.is_non_finite():
            self._since_snapshot *= not is_snapshot
            return
        if is_snapshot:
            self._snapshots.write_snapshot(capture, has_third_buffer=self._has_third_buffer)
            self._since_snapshot = 0
        else:
            self._snapshots.write_record(capture)
        (self._tuner.snapshots if is_snapshot else self._tuner.records).append(overhead + self._snapshots.copy_time)

    def _capture(self, step: int, progress: GetProgress, labels: Labels | None) -> Capture:
        """`labels` is None unless a checkpoint is to be written from it."""
        self.weights.agree(self._peers)
        quick_digest = self._replicas.quick_digest()
        metadata: Metadata = {
            "quick_digest": self._replica_check.digest(quick_digest),
            "finite_limits": self.weights.limits_as_json,
            "labels": labels or {},
            "retention": self._retention[:],  # a plain tuple
            "lineage": self._checkpoints.lineage,
            "rollbacks": self._rollbacks,
            "attempt": self._attempt,
            "began": self._began,
        }
        try:
            values = {name: state_dict() for name, state_dict in self._state_dicts.items()}
            data, tensors = serialize((values, progress(), metadata))
        except CheckpointError:
            self._state.live_tensors()  # it raises the same error, with the key
            raise
        self._device.synchronize()  # FSDP1 has queued work to gather its state
        self._sequence += 1
        header = Header(self._sequence, step, int(labels is not None), self._peers.rank)
        capture = Capture(header, data, tensors, [values[name] for name in self._unreplicated])
        if self._rescue and self.interval and self.interval.has_records:
            self._rescue.at_boundary(capture, self._snapshots.layout(capture, "record"), quick_digest)
        return capture

    def _write_from(self, buffer: Buffer, *, is_paused: bool = False) -> None:
        def release(is_settled: bool) -> None:
            if is_settled:
                buffer.mark_as_saved()
            buffer.is_held = False

        buffer.is_held = True
        self._background.start(buffer.header.step, buffer.read, release, is_paused=is_paused)
