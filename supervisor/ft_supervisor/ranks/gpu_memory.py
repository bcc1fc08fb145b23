"""Whether the old ranks have freed the job's GPUs. The driver may give a dead process's memory back seconds later.

Memory that belongs to another process is not counted. In a container NVML may report the host's pids, which say nothing
about whose a process is. So a process counts as another's only if it is alive here, or was there before the ranks.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import pynvml

from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks import gpus


@dataclass(frozen=True)
class Usage:
    total: int
    by_pid: dict[int, int]

    def growth_since(self, before: "Usage") -> int:
        others = sum(used for pid, used in self.by_pid.items() if pid in before.by_pid or psutil.pid_exists(pid))
        return (self.total - others) - (before.total - sum(before.by_pid.values()))


class GpuMemory:
    def __init__(self, tolerance_mb: float, loop: Loop) -> None:
        self._tolerance, self._loop = tolerance_mb * 2**20, loop
        self._baseline = self._latest = gpus.call_nvml(measure)
        concurrent.futures.wait([self._baseline], gpus.START_TIMEOUT)

    def reset_baseline(self) -> None:
        """Take what `held` has last seen in use as not the ranks'."""
        self._baseline = self._latest

    def held(self, timeout: float, is_cancelled: Callable[[], object]) -> dict[int, int] | None:
        """Return the megabytes that are not free yet, by GPU, or None if the driver does not answer in time."""
        if not self._latest.done():  # it has had its time
            return None
        if not (before := self._baseline.result()):
            return {}
        self._latest = latest = gpus.call_nvml(measure)
        self._loop.until(lambda: latest.done() or is_cancelled(), timeout)
        if not latest.done():
            return None
        growth = {gpu: now.growth_since(before[gpu]) for gpu, now in latest.result().items() if gpu in before}
        return {gpu: size // 2**20 for gpu, size in growth.items() if size > self._tolerance}


def measure() -> dict[int, Usage]:
    """Leave out a GPU that cannot be read."""
    found = {}
    for gpu in _own_gpus():
        with contextlib.suppress(pynvml.NVMLError):
            device = pynvml.nvmlDeviceGetHandleByIndex(gpu)
            by_pid = {each.pid: each.usedGpuMemory or 0 for each in pynvml.nvmlDeviceGetComputeRunningProcesses(device)}
            found[gpu] = Usage(pynvml.nvmlDeviceGetMemoryInfo(device).used, by_pid)
    return found


@functools.cache
def _own_gpus() -> list[int]:
    try:
        pynvml.nvmlInit()
        return gpus.visible()
    except pynvml.NVMLError:  # there is no driver
        return []
