"""After a fault, puts this rank's replicas in shared memory, if they are still those of a boundary that all recorded.

The main thread may be blocked in a collective, so a side thread does it when the launcher asks. A rank that leaves
`Run` on an exception does it itself.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ft_worker import torch_private
from ft_worker.protocol import client, ipc
from ft_worker.protocol.messages import RescueStatus
from ft_worker.snapshot.buffer import Capture
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import BufferPool
from ft_worker.snapshot.preallocation import Preallocation
from ft_worker.snapshot.room import NoRoom
from ft_worker.state.placement import Layout, Replicas

_LONGEST_WAIT = 2.0  # for the slower ranks to reach the boundary


@dataclass
class _Boundary:
    capture: Capture
    replicas: list[torch.Tensor]
    indices: set[int]
    write_counts: list[int]
    quick_digest: int
    sequences: set[int]  # its own, and earlier ones of the same step at which the replicas were the same
    has_stepped: Callable[[], bool] | None = None  # set when an optimizer is next called


class Rescue:
    def __init__(
        self,
        pool: BufferPool,
        node: NodeClient,
        replicas: Replicas,
        device: Device,
        optimizers: Sequence[torch.optim.Optimizer],
        pausing_saves: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.step_time = 0.0
        self._pausing_saves = pausing_saves
        self._preallocation: Preallocation | None = None
        self._pool, self._node, self._replicas, self._device = pool, node, replicas, device
        self._boundary: _Boundary | None = None
        self._step_lock = threading.Lock()  # no optimizer can begin a step while it is held
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in optimizers]
        self._connection = client.open_connection({"kind": "offer_rescue"})
        self._thread = threading.Thread(target=self._serve, name="ft-rescue", daemon=True)
        self._thread.start()

    def at_boundary(self, capture: Capture, layout: Layout, quick_digest: int) -> None:
        """Call it before the boundary's record or snapshot is written."""
        replicas = [capture.tensors[index] for index in layout.replica_indices]
        if self._preallocation is None and self._node.index == 0:
            self._preallocation = Preallocation.of_rescue(self._pool, sum(each.nbytes for each in replicas))
        counts = list(map(torch_private.write_count, replicas))
        now = _Boundary(capture, replicas, set(layout.replica_indices), counts, quick_digest, {capture.header.sequence})
        with self._step_lock:
            last, self._boundary = self._boundary, now
            if last and not last.has_stepped and (last.write_counts, last.quick_digest) == (counts, quick_digest):
                now.sequences |= last.sequences

    def run(self, culprit: int | None = None, *, may_reach_boundary: bool = False) -> bool:
        """Return whether the newest boundary that all ranks of this node have recorded is now complete."""
        deadline = time.monotonic() + min(2 * self.step_time + 0.1, _LONGEST_WAIT)
        limit = None if culprit is None else max(self._pool.sequences(culprit), default=0)
        while boundary := self._boundary:
            is_intact = self._is_intact(boundary)
            if is_intact and (sequences := boundary.sequences & self._pool.common_sequences()):
                with self._pausing_saves():
                    return self._write(boundary, max(sequences))
            if is_intact:
                is_hopeless = limit is not None and limit < min(boundary.sequences)
            else:
                is_hopeless = not may_reach_boundary or (limit is not None and limit <= max(boundary.sequences))
            if is_hopeless or time.monotonic() > deadline:
                break
            time.sleep(0.002)
        return False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._preallocation:
            self._preallocation.close()
        client.shut_down(self._connection)
        self._thread.join()
        self._connection.close()

    def _serve(self) -> None:
        with contextlib.suppress(EOFError, OSError):  # the connection has been closed, by either end
            while request := ipc.receive(self._connection)[0]:
                ipc.send(self._connection, RescueStatus(kind="started"))
                is_complete = False
                try:
                    # After a CUDA error, for one, this rank's memory cannot be read.
                    with contextlib.suppress(RuntimeError, OSError):
                        is_complete = self.run(self._node.index_of(request["culprit"]), may_reach_boundary=True)
                finally:  # or the launcher would wait for its timeout
                    ipc.send(self._connection, RescueStatus(kind="succeeded" if is_complete else "failed"))

    def _before_step(
        self, _optimizer: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        """Note that the weights are about to change. With a closure, as in Lightning, that is only once it has run."""
        if not callable(closure := args[1] if len(args) == 2 else kwargs.get("closure")):
            self._note_step()
            return None

        def closure_then_note() -> object:
            loss = closure()
            self._note_step()
            return loss

        if len(args) == 2:  # the optimizer comes first. A wrapper passes the closure on like this
            return (args[0], closure_then_note), kwargs
        return args, kwargs | {"closure": closure_then_note}

    def _note_step(self) -> None:
        with self._step_lock:
            if (boundary := self._boundary) and not boundary.has_stepped:
                boundary.has_stepped = self._device.record_event() if self._is_unwritten(boundary) else lambda: True

    def _is_unwritten(self, boundary: _Boundary) -> bool:
        return list(map(torch_private.write_count, boundary.replicas)) == boundary.write_counts

    def _is_intact(self, boundary: _Boundary) -> bool:
        is_unchanged = not boundary.has_stepped() if boundary.has_stepped else self._is_unwritten(boundary)
        return is_unchanged and self._device.is_healthy()

    def _write(self, boundary: _Boundary, sequence: int) -> bool:
        def is_valid() -> bool:
            with self._device.side_stream():  # a write through `.data` is not counted, and only the digest shows it
                return self._is_intact(boundary) and self._replicas.quick_digest() == boundary.quick_digest

        target, capture = self._pool.rescue, boundary.capture
        with target.locked(), self._step_lock:
            if any(each.header.sequence >= sequence for each in self._pool.candidates()):
                return True
            layout = Layout(capture.tensors, boundary.indices, 0, 1, "rescue")
            capture = capture._replace(header=capture.header._replace(sequence=sequence, is_for_disk=0))
            try:
                return is_valid() and target.write_unmapped(capture, layout, self._device, is_valid)
            except NoRoom:
                return False
