"""Writes this rank's snapshots and records, so that there is always an older one that all ranks have.

With room for only one snapshot, that is overwritten. A fault during the copy then goes back to the disk.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from ft_worker.protocol import client
from ft_worker.protocol.spike_rule import steps_to_keep
from ft_worker.snapshot.buffer import Buffer, Capture
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.header import Header
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import RankBuffers
from ft_worker.snapshot.preallocation import Preallocation
from ft_worker.snapshot.room import NoRoom
from ft_worker.state.frozen import frozen_among
from ft_worker.state.placement import Content, Layout, Replicas, is_plain
from ft_worker.state.serialize import serialize
from ft_worker.state.state import State


class SnapshotWriter:
    def __init__(
        self,
        shared: RankBuffers | None,
        state: State,
        replicas: Replicas,
        device: Device,
        node: NodeClient,
        back: int = 0,
    ) -> None:
        """`shared` outlives this rank. Without it there is one private buffer, for checkpoints to be written from.

        Where there is room, up to two more snapshots are kept, so that the job can go `back` that many steps.
        """
        self.copy_time = 0.0  # of the last snapshot or record, without the time to get its memory
        self._shared, self._replicas, self._device, self._node = shared, replicas, device, node
        self._state, self._back = state, back
        self._usable = list(shared.snapshots) if shared else []  # less those for which there has been no room
        self._records = shared.records if shared else []
        self._private: Buffer | None = None
        self._kept: Buffer | None = None
        self._preallocation = Preallocation([], 0)
        self._layouts: dict[Content, Layout] = {}

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    @property
    def is_preallocating(self) -> bool:
        return not self._preallocation.is_over

    def preallocate(self, size: int) -> None:
        if self._shared is not None:
            self._preallocation = Preallocation.of_snapshots(self._shared, size)

    def layout(self, capture: Capture, content: Content) -> Layout:
        """Return which pieces of the tensors go where in a buffer. It is worked out again only if they change.

        Which of them are frozen is looked at again for each checkpoint.
        """
        layout, tensors = self._layouts.get(content), capture.tensors
        if layout and content == "snapshot" and capture.header.is_for_disk:
            layout = layout if layout.frozen == frozen_among(tensors, self._state) else None
        if layout is None or not layout.fits(tensors):
            frozen, addresses = frozen_among(tensors, self._state), self._replicas.addresses()
            candidates = tensors[: len(tensors) - len(serialize(capture.unreplicated)[1])]
            replicas = {at for at, each in enumerate(candidates) if is_plain(each) and each.data_ptr() in addresses}
            layout = Layout(tensors, replicas, self._node.index, len(self._node.ranks), content, frozen)
            self._layouts[content] = layout
        return layout

    def forget_layouts(self) -> None:
        self._layouts.clear()

    def keep(self, is_wanted: Callable[[Header], bool]) -> None:
        """Keep the newest snapshot that is wanted, if any is, for as long as two other buffers are free."""
        wanted = (each for each in self._usable if is_wanted(each.header))
        self._kept = max(wanted, key=lambda each: each.header.sequence, default=self._kept)

    def write_snapshot(self, capture: Capture, *, has_third_buffer: bool) -> Buffer | None:
        """Return the buffer with the snapshot, or None if there is no room for one, or no buffer is free.

        With `has_third_buffer`, a third buffer stands in while a checkpoint is being written from one of the other two.
        """
        self._preallocation.close()
        layout = self.layout(capture, "snapshot")
        shortage = None
        while self._shared is not None:
            free = [each for each in self._not_kept()[: 3 if has_third_buffer else 2] if not each.is_held]
            if not (free := [each for each in free if len(free) < 3 or each is not self._kept][:2]):
                return None
            target = _to_replace(free, capture.header.step)
            is_new = shortage is not None or not target.is_ready_for(layout)
            try:
                self._write(target, capture, layout)
                if is_new:  # meanwhile another rank may have found no room, and then this snapshot is of no use
                    self._shared.room.check(target.fd)
            except NoRoom as error:
                self._do_without(target, layout, shortage := error)
                continue
            if shortage and len(self._usable) == 1:
                client.notice(f"{shortage}. Only one snapshot fits, so a fault while it is copied costs more steps.")
            elif not has_third_buffer:
                self._reserve_in_background(free, target.size)
            return target
        if capture.header.is_for_disk:
            # Unlike the shared ones, this buffer is not limited by the size of /dev/shm.
            self._private = self._private or Buffer(os.memfd_create("ft-snapshot"))
            with contextlib.suppress(NoRoom):
                return self._write(self._private, capture, layout)
        return None

    def write_record(self, capture: Capture) -> None:
        if self._records:
            try:
                oldest = min(self._records, key=lambda each: each.header.sequence)
                self._write(oldest, capture, self.layout(capture, "record"))
            except NoRoom as error:
                self._give_up_records()
                client.notice(f"{error}. A fault cannot be followed by a rescue.")

    def close(self) -> None:
        self._preallocation.close()
        if self._private is not None:
            self._private.close()
            self._private = None

    def _not_kept(self) -> list[Buffer]:
        if not self._back:
            return self._usable
        by_step = {each.header.step: each for each in self._usable if each.header.sequence}
        kept = [by_step[each] for each in steps_to_keep(by_step, self._back)[: max(len(self._usable) - 2, 0)]]
        return [each for each in self._usable if each not in kept]

    def _write(self, target: Buffer, capture: Capture, layout: Layout) -> Buffer:
        if not target.is_ready_for(layout):
            target.make_room_for(capture, layout, self._device)
        began = time.perf_counter()
        if not target.write(capture, layout, self._device, self._device.is_healthy):
            raise dist.DistBackendError("a communicator has failed, and the state on the device cannot be trusted")
        self._node.wake_mirror()
        self.copy_time = time.perf_counter() - began
        return target

    def _reserve_in_background(self, buffers: list[Buffer], size: int) -> None:
        """Fresh memory takes several times as long to fill, so a thread gets the other buffer ready."""

        def reserve(buffer: Buffer) -> None:
            with contextlib.suppress(NoRoom, OSError):  # the buffer's first write tries again, and reports it
                buffer.reserve(size)

        for each in buffers:
            if each.size == 0:
                threading.Thread(target=reserve, args=[each], name="ft-reserve").start()

    def _do_without(self, buffer: Buffer, layout: Layout, cause: NoRoom) -> None:
        self._usable.remove(buffer)
        buffer.free(claim=0 if self._usable else layout.nbytes)
        if not self._usable:
            self._shared = None
            self._give_up_records()
            notice_disk_only(str(cause))

    def _give_up_records(self) -> None:
        for each in self._records:
            each.free()
        self._records = []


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
