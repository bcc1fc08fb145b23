"""Snapshots take no memory that the script may need."""

import os
import re
from pathlib import Path

import pytest
import torch

import ft_worker as ft
from ft_worker import cgroup
from ft_worker.snapshot.buffer import Buffer
from ft_worker.snapshot.device import Device


def test_with_no_memory_for_a_copy_a_save_is_written_from_the_live_state(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "free_bytes", lambda: 0)
    state = {"large": torch.zeros(5_000_000)}
    with ft.Run(tmp_path, {"state": state}, save_every=1) as run:
        for _ in run.steps(2):
            state["large"] += 1
    assert ft.load_checkpoint(tmp_path / "step-00000001")["state"]["large"].unique().tolist() == [1]


def test_a_core_dump_leaves_a_buffer_out():
    (buffer := Buffer(os.memfd_create("to-leave-out"))).reserve(4096)
    (flags,) = re.findall(r"to-leave-out.*?VmFlags:(.*?)\n", Path("/proc/self/smaps").read_text(), re.DOTALL)
    buffer.close()
    assert "dd" in flags.split()


def test_a_snapshot_after_a_communicator_has_failed_raises_what_torch_would(tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "is_healthy", lambda _: False)
    with pytest.raises(torch.distributed.DistBackendError, match="a communicator has failed"), ft.Run(tmp_path, {}):
        pass
