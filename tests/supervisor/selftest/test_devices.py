"""What a self-test runs on, over stand-ins for NVML and for torch's count of GPUs."""

import os
import threading

import pytest
import torch

from ft_supervisor.errors import BadInput
from ft_supervisor.selftest import devices, nccl

EXCLUSIVE = 3


@pytest.fixture
def show_gpus(nvml, monkeypatch):
    def show(*numbers):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, numbers)))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(numbers))

    return show


@pytest.mark.parametrize(
    ("gpus", "nodes", "given", "expected"),
    [
        (0, 1, None, ("gloo", 3, False)),
        (0, 4, None, ("gloo", 2, False)),
        (1, 1, None, ("nccl", 3, True)),
        (1, 2, None, ("nccl", 1, False)),
        (2, 1, None, ("nccl", 2, False)),
        (8, 16, None, ("nccl", 8, False)),
        (8, 1, 4, ("nccl", 4, False)),
        (2, 1, 4, ("nccl", 4, True)),
    ],
)
def test_each_gpu_gets_a_rank_and_a_single_one_is_shared(show_gpus, gpus, nodes, given, expected):
    show_gpus(*range(gpus))
    chosen = devices.choose(given, nodes, 60)
    assert (chosen.backend, chosen.ranks, chosen.shares_a_gpu) == expected


def test_exclusive_mode_matters_only_on_a_visible_gpu_that_would_be_shared(nvml, show_gpus):
    nvml[5].mode = EXCLUSIVE
    for visible, nodes in [((4,), 1), ((4, 5), 1), ((5,), 2)]:
        show_gpus(*visible)
        assert devices.choose(None, nodes, 60).backend == "nccl"
    with pytest.raises(BadInput, match="3 ranks cannot share 1 GPU in exclusive compute mode"):
        devices.choose(None, 1, 60)


def test_a_driver_that_hangs_is_named(monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: not is_over.wait())
    with pytest.raises(BadInput, match="the GPU driver has not answered"):
        devices.choose(None, 1, 0.01)
    is_over.set()


@pytest.mark.parametrize(
    ("gpus", "world_size", "index", "host", "interface"),
    [(4, 4, 3, None, "ib0"), (1, 4, 0, "rank-3", "lo"), (2, 8, 1, "rank-3", "ib0")],
)
def test_a_rank_poses_as_a_host_only_on_a_shared_gpu(show_gpus, monkeypatch, gpus, world_size, index, host, interface):
    show_gpus(*range(gpus))
    own = {"RANK": "3", "LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": str(world_size)}
    monkeypatch.setattr(os, "environ", own | {"NCCL_SOCKET_IFNAME": "ib0"})
    monkeypatch.setattr(torch.cuda, "set_device", (current := []).append)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    assert [nccl.take_gpu()] == current == [torch.device("cuda", index)]
    assert (os.environ.get("NCCL_HOSTID"), os.environ["NCCL_SOCKET_IFNAME"]) == (host, interface)
