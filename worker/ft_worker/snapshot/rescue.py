"""After a fault, puts this rank's replicas in shared memory, if they are still those of a boundary that all recorded.

The main thread may be blocked in a collective, so a side thread does it when the launcher asks. A rank that leaves
`Run` on an exception does it itself.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ft_worker import torch_private
from ft_worker.protocol import client, ipc
from ft_worker.snapshot.buffer import Moment, NoRoom
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import BufferPool
from ft_worker.state.placement import Layout, Replicas

_LONGEST_WAIT = 2.0  # for the slower ranks to reach the boundary


@dataclass
class _Boundary:
    moment: Moment
    replicas: list[torch.Tensor]
    indices: set[int]
    write_counts: list[int]
    glance: int
    stamps: set[int]  # with earlier ones of the same step, at which the replicas were the same
    has_stepped: Callable[[], bool] | None = None  # set when an optimizer is next called


class Rescue:
    def __init__(
        self,
        pool: BufferPool,
        node_client: NodeClient,
        replicas: Replicas,
        device: Device,
        optimizers: Sequence[torch.optim.Optimizer],
    ) -> None:
        self.step_time = 0.0
        self._pool, self._node_client, self._replicas, self._device = pool, node_client, replicas, device
        self._boundary: _Boundary | None = None
        self._no_step = threading.Lock()
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in optimizers]
        self._connection = client.open_line("offer_rescue")
        self._thread = threading.Thread(target=self._serve, name="ft-rescue", daemon=True)
        self._thread.start()

    def note(self, moment: Moment, layout: Layout, glance: int) -> None:
        """Call it at a boundary, before its record or snapshot is written."""
        replicas = [moment.tensors[index] for index in layout.replica_indices]
        counts = list(map(torch_private.write_count, replicas))
        now = _Boundary(moment, replicas, set(layout.replica_indices), counts, glance, {moment.header.stamp})
        with self._no_step:
            before, self._boundary = self._boundary, now
            if before and not before.has_stepped and (before.write_counts, before.glance) == (now.write_counts, glance):
                now.stamps |= before.stamps

    def run(self, culprit: int | None = None, *, may_reach_boundary: bool = False) -> bool:
        """Return whether the newest boundary that all ranks of this node have recorded is now whole."""
        deadline = time.monotonic() + min(2 * self.step_time + 0.1, _LONGEST_WAIT)
        limit = None if culprit is None else max(self._pool.stamps(culprit), default=0)
        while boundary := self._boundary:
            is_intact = self._is_intact(boundary)
            if is_intact and (stamps := boundary.stamps & self._pool.common_stamps()):
                return self._write(boundary, max(stamps))
            if is_intact:
                is_hopeless = limit is not None and limit < min(boundary.stamps)
            else:
                is_hopeless = not may_reach_boundary or (limit is not None and limit <= max(boundary.stamps))
            if is_hopeless or time.monotonic() > deadline:
                break
            time.sleep(0.002)
        return False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        client.close_line(self._connection)
        self._thread.join()
        self._connection.close()

    def _serve(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while request := ipc.receive(self._connection)[0]:
                ipc.send(self._connection, {"kind": "begun"})
                try:
                    is_whole = self.run(self._node_client.index_of(request["culprit"]), may_reach_boundary=True)
                except RuntimeError:  # such as a CUDA error, after which this rank's memory cannot be read
                    is_whole = False
                ipc.send(self._connection, {"kind": "whole" if is_whole else "failed"})

    def _before_step(self, _optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A step with a closure, as each of Lightning's is, has the forward and backward passes still before it."""
        if (closure := kwargs.get("closure")) is None:
            self._note_step()
            return None

        def closure_then_note() -> Any:
            loss = closure()
            self._note_step()
            return loss

        return args, kwargs | {"closure": closure_then_note}

    def _note_step(self) -> None:
        with self._no_step:
            if (boundary := self._boundary) and not boundary.has_stepped:
                boundary.has_stepped = self._device.mark() if self._is_unwritten(boundary) else lambda: True

    def _is_unwritten(self, boundary: _Boundary) -> bool:
        return list(map(torch_private.write_count, boundary.replicas)) == boundary.write_counts

    def _is_intact(self, boundary: _Boundary) -> bool:
        is_unchanged = not boundary.has_stepped() if boundary.has_stepped else self._is_unwritten(boundary)
        return is_unchanged and self._device.is_sound()

    def _write(self, boundary: _Boundary, stamp: int) -> bool:
        def is_valid() -> bool:
            with self._device.aside():  # a write through `.data` is not counted, and only this can show it
                return self._is_intact(boundary) and self._replicas.glance() == boundary.glance

        target, moment = self._pool.rescue, boundary.moment
        with target.locked(), self._no_step:
            if any(found.header.stamp >= stamp for found in self._pool.candidates()):
                return True
            layout = Layout(moment.tensors, boundary.indices, 0, 1, "only replicas")
            stamped = dataclasses.replace(moment, header=moment.header._replace(stamp=stamp, is_for_disk=0))
            try:
                return is_valid() and target.write(stamped, layout, _Unpinned(self._device), is_valid)
            except NoRoom:
                return False


class _Unpinned(Device):
    """Pinning memory waits for the device, which may be stuck in a collective."""

    def __init__(self, device: Device) -> None:
        self.copy = device.copy  # type: ignore[method-assign]
