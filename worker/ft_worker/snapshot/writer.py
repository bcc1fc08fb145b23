"""Writes this rank's snapshots and records, so that there is always an older one that all ranks have."""

import contextlib
import os
import threading
import time

from ft_worker.protocol import client
from ft_worker.snapshot.buffer import Buffer, Capture, NoRoom
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import RankBuffers
from ft_worker.state.placement import Content, Layout, Replicas, is_plain
from ft_worker.state.serialize import serialize


class SnapshotWriter:
    def __init__(self, shared: RankBuffers | None, replicas: Replicas, device: Device, node: NodeClient) -> None:
        """`shared` outlives this rank. Without it there is one private buffer, for checkpoints to be written from."""
        self.copy_time = 0.0  # of the last snapshot or record, without the time to get its memory
        self._shared, self._replicas, self._device, self._node = shared, replicas, device, node
        self._private: Buffer | None = None
        self._layouts: dict[Content, Layout] = {}

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def layout(self, capture: Capture, content: Content) -> Layout:
        """Return which pieces of the tensors go where in a buffer. It is worked out again only if they change."""
        layout = self._layouts.get(content)
        if layout is None or not layout.fits(capture.tensors):
            tensors, addresses = capture.tensors, self._replicas.addresses()
            candidates = tensors[: len(tensors) - len(serialize(capture.unreplicated)[1])]
            replicas = {at for at, each in enumerate(candidates) if is_plain(each) and each.data_ptr() in addresses}
            layout = Layout(tensors, replicas, self._node.index, len(self._node.ranks), content)
            self._layouts[content] = layout
        return layout

    def forget_layouts(self) -> None:
        self._layouts.clear()

    def write_snapshot(self, capture: Capture, *, has_third_buffer: bool) -> Buffer | None:
        """Return the buffer with the snapshot, or None if there is no room for one.

        With `has_third_buffer`, a third buffer stands in while a checkpoint is being written from one of the other two.
        """
        layout = self.layout(capture, "snapshot")
        if self._shared is not None:
            usable = self._shared.snapshots[: 3 if has_third_buffer else 2]
            free = [each for each in usable if not each.is_held][:2]
            try:
                target = self._write(_to_replace(free, capture.header.step), capture, layout)
            except NoRoom as error:
                self._give_up_shared(error)
            else:
                if not has_third_buffer:
                    self._reserve_in_background(free, target.size)
                return target
        if capture.header.is_for_disk:
            # Unlike the shared ones, this buffer is not limited by the size of /dev/shm.
            self._private = self._private or Buffer(os.memfd_create("ft-snapshot"))
            with contextlib.suppress(NoRoom):
                return self._write(self._private, capture, layout)
        return None

    def write_record(self, capture: Capture) -> None:
        if self._shared is not None:
            try:
                oldest = min(self._shared.records, key=lambda each: each.header.sequence)
                self._write(oldest, capture, self.layout(capture, "record"))
            except NoRoom as error:
                self._give_up_shared(error)

    def close(self) -> None:
        if self._private is not None:
            self._private.close()
            self._private = None

    def _write(self, target: Buffer, capture: Capture, layout: Layout) -> Buffer:
        if target.size < layout.nbytes:
            target.make_room_for(capture, layout, self._device)
        began = time.perf_counter()
        if not target.write(capture, layout, self._device, self._device.is_healthy):
            raise RuntimeError("a communicator has failed, and the state on the device cannot be trusted")
        self._node.wake_mirror()
        self.copy_time = time.perf_counter() - began
        return target

    def _reserve_in_background(self, buffers: list[Buffer], size: int) -> None:
        """Fresh memory takes several times as long to fill, so a thread gets the other buffer ready."""

        def reserve(buffer: Buffer) -> None:
            with contextlib.suppress(NoRoom, OSError):  # the buffer's first write tries again, and reports it
                buffer.reserve(size, self._device)

        for each in buffers:
            if each.size == 0:
                threading.Thread(target=reserve, args=[each], name="ft-reserve").start()

    def _give_up_shared(self, error: NoRoom) -> None:
        self._shared = None
        notice_disk_only(str(error))


def notice_disk_only(cause: str) -> None:
    client.notice(f"{cause}. A restart resumes from the last checkpoint on disk.")


def _to_replace(buffers: list[Buffer], step: int) -> Buffer:
    """Return the buffer to overwrite. The other one must keep a snapshot that all ranks have finished writing.

    Usually the older one goes: a step's all-reduce proves that every rank has written the snapshot before that step.
    If the newer one is of this same step, nothing has proved that of it yet, so it goes instead.
    """
    older, newer = buffers[0], buffers[-1]
    if older.header.sequence > newer.header.sequence:
        older, newer = newer, older
    return newer if older.header.sequence and newer.header.step == step else older
