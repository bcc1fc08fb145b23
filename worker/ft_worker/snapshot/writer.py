"""Writes this rank's snapshots and records, so that there is always an older one that all ranks have."""

import contextlib
import threading
import time

from ft_worker.protocol.client import report
from ft_worker.snapshot.buffer import Buffer, Moment, NoRoom
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import BufferPool, Buffers, private_files
from ft_worker.state.placement import Holds, Layout, Replicas


class Snapshots:
    def __init__(self, shared: Buffers | None, replicas: Replicas, device: Device, node_client: NodeClient) -> None:
        """`shared` outlives this rank. Without it there is one private buffer, for checkpoints to be written from."""
        self.copy_time = 0.0  # of the last snapshot or record, without the time to get its memory
        self._shared, self._private = shared, BufferPool(1, private_files)
        self._replicas, self._device, self._node_client = replicas, device, node_client
        self._layouts: dict[Holds, Layout] = {}

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def layout(self, moment: Moment, holds: Holds) -> Layout:
        layout = self._layouts.get(holds)
        if layout is None or not layout.fits(moment.tensors):
            layout = moment.layout(
                self._replicas.addresses(), self._node_client.index, len(self._node_client.ranks), holds
            )
            self._layouts[holds] = layout
        return layout

    def forget_layouts(self) -> None:
        self._layouts.clear()

    def take(self, moment: Moment, *, has_spare: bool) -> Buffer | None:
        """Return the buffer with the snapshot, or None if there is no room for one.

        With `has_spare`, a third buffer stands in for one that a checkpoint is being written from.
        """
        layout = self.layout(moment, "share")
        if self._shared is not None:
            free = [each for each in self._shared.snapshots[: 2 + has_spare] if not each.is_held][:2]
            try:
                target = self._write(_to_replace(free, moment.header.step), moment, layout)
            except NoRoom as error:
                self._give_up_shared(error)
            else:
                if not has_spare:
                    self._prepare(free, target.size)
                return target
        if moment.header.is_for_disk:
            with contextlib.suppress(NoRoom):
                return self._write(self._private.of(0).snapshots[0], moment, layout)
        return None

    def record(self, moment: Moment) -> None:
        if self._shared is not None:
            try:
                oldest = min(self._shared.records, key=lambda each: each.header.stamp)
                self._write(oldest, moment, self.layout(moment, "no replicas"))
            except NoRoom as error:
                self._give_up_shared(error)

    def close(self) -> None:
        self._private.close()

    def _write(self, target: Buffer, moment: Moment, layout: Layout) -> Buffer:
        if target.size < layout.nbytes:
            target.make_room_for(moment, layout, self._device)
        began = time.perf_counter()
        if not target.write(moment, layout, self._device, self._device.is_sound):
            raise RuntimeError("a communicator has failed, and the state on the device cannot be trusted")
        self._node_client.wake_mirror()
        self.copy_time = time.perf_counter() - began
        return target

    def _prepare(self, buffers: list[Buffer], size: int) -> None:
        """Fresh memory takes several times as long to fill, so a thread gets the other buffer ready."""

        def reserve(buffer: Buffer) -> None:
            with contextlib.suppress(NoRoom, OSError):  # its first use will say so
                buffer.reserve(size, self._device)

        for each in buffers:
            if each.size == 0:
                threading.Thread(target=reserve, args=[each], name="ft-reserve").start()

    def _give_up_shared(self, error: NoRoom) -> None:
        self._shared = None
        notice_disk_only(str(error))


def notice_disk_only(cause: str) -> None:
    report("notice", text=f"{cause}. A restart resumes from the last checkpoint on disk.")


def _to_replace(buffers: list[Buffer], step: int) -> Buffer:
    """A step's collectives prove that all ranks have the snapshot before it. Between two of one step there are none."""
    older, newer = buffers[0], buffers[-1]
    if older.header.stamp > newer.header.stamp:
        older, newer = newer, older
    return newer if older.header.stamp and newer.header.step == step else older
