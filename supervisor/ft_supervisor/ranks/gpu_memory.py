"""Whether the old ranks have freed the GPUs. The driver may give a dead process's memory back seconds later.

It asks NVML, which makes no CUDA context. Memory that belongs to another living process is not counted.
"""

from collections.abc import Collection

import pynvml


class GpuMemory:
    def __init__(self, tolerance_mb: float) -> None:
        self._tolerance = tolerance_mb * 2**20
        try:
            pynvml.nvmlInit()
            self._devices = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError:  # there is no driver
            self._devices = []
        self.reset_baseline()

    def reset_baseline(self) -> None:
        """Take what is in use now as not the ranks'."""
        self._baseline = [_unowned(device, ()) for device in self._devices]

    def held(self, old_pids: Collection[int]) -> dict[int, int]:
        """Return the megabytes that are not free yet, by GPU."""
        excess = {}
        for index, (device, baseline) in enumerate(zip(self._devices, self._baseline, strict=True)):
            now = _unowned(device, old_pids)
            if now is not None and baseline is not None and now - baseline > self._tolerance:
                excess[index] = (now - baseline) // 2**20
        return excess


def _unowned(device: object, old_pids: Collection[int]) -> int | None:
    try:
        owners = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
        used = pynvml.nvmlDeviceGetMemoryInfo(device).used
    except pynvml.NVMLError:
        return None
    return int(used - sum(each.usedGpuMemory or 0 for each in owners if each.pid not in old_pids))
