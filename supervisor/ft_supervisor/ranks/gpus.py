"""Which GPUs this job has, according to NVML, which makes no CUDA context.

A call into a bad driver can hang for good, so the launcher's event loop never makes one.
"""

import concurrent.futures
import os
from collections.abc import Callable
from typing import TypeVar

import pynvml

from ft_supervisor.processes.loop import in_background

_T = TypeVar("_T")

START_TIMEOUT = 5.0  # seconds for which the launcher's start waits for NVML


def call_nvml(work: Callable[[], _T], catches: tuple[type[Exception], ...] = ()) -> concurrent.futures.Future[_T]:
    """Run `work` on a thread, for which the caller waits only as long as it likes."""
    return in_background("nvml", work, catches)


def may_exist() -> bool:
    """A driver that fails or does not answer may have some too."""

    def ask() -> bool:
        try:
            pynvml.nvmlInit()
            return bool(pynvml.nvmlDeviceGetCount())
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            return False
        except pynvml.NVMLError:
            return True

    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    try:
        return call_nvml(ask).result(START_TIMEOUT)
    except concurrent.futures.TimeoutError:
        return True


def visible() -> list[int]:
    """Return NVML's numbers for the job's GPUs. CUDA's are the same, unless a node mixes models."""
    gpus = range(pynvml.nvmlDeviceGetCount())
    if (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus)
    names = [name.strip() for name in variable.split(",") if name.strip()]
    return [gpu for name in names for gpu in gpus if name == str(gpu) or _has_uuid(gpu, name)]


def _has_uuid(gpu: int, start: str) -> bool:
    try:
        return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(gpu))).startswith(start)
    except pynvml.NVMLError:
        return False
