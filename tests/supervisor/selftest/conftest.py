import types

import pytest

from ft_supervisor.ranks import gpu_memory, gpus
from ft_supervisor.selftest import devices

GB = 2**30


@pytest.fixture
def nvml(monkeypatch):
    """Stand in for the driver of a node with eight GPUs, and return them."""
    cards = [types.SimpleNamespace(mode=0, unowned=GB // 2, by_pid={}) for _ in range(8)]
    driver = types.SimpleNamespace(
        NVMLError=gpus.pynvml.NVMLError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetUUID=lambda card: f"GPU-{id(card)}",
        nvmlDeviceGetComputeMode=lambda card: card.mode,
        nvmlDeviceGetMemoryInfo=lambda card: types.SimpleNamespace(used=card.unowned + sum(card.by_pid.values())),
        nvmlDeviceGetComputeRunningProcesses=lambda card: [
            types.SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in card.by_pid.items()
        ],
    )
    for module in (gpus, gpu_memory, devices):
        monkeypatch.setattr(module, "pynvml", driver)
    monkeypatch.setattr(gpu_memory, "_own_gpus", gpus.visible)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return cards
