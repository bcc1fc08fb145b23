"""Snapshots take no memory that the script may need."""

import torch

import ft_worker as ft
from ft_worker import cgroup


def test_with_no_memory_for_a_copy_a_save_is_written_from_the_live_state(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "free_bytes", lambda: 0)
    state = {"large": torch.zeros(5_000_000)}
    with ft.Run(tmp_path, {"state": state}, save_every=1) as run:
        for _ in run.steps(2):
            state["large"] += 1
    assert ft.load_checkpoint(tmp_path / "step-00000001")["state"]["large"].unique().tolist() == [1]
