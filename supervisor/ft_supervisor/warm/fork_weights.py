"""Gives a rank its own copy of the weights that it shares with its set-up fork, in one call for each tensor.

Training on the CPU writes every page of them, and a page fault for each takes two to four times as long.
"""

import ctypes
import mmap
import os
from collections.abc import Iterable
from typing import Any

_MADV_POPULATE_WRITE = 23  # Linux 5.14. It changes no byte, and fails where the memory cannot be written
_SMALLEST = 1 << 20  # bytes
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def pages_of(parameters: Iterable[Any]) -> list[range]:
    """Return the addresses of those that will be trained where they are. With a GPU they will move there instead."""
    if any(map(os.path.exists, _GPU_DRIVERS)):
        return []
    plain = (each for each in parameters if type(each).__name__ == "Parameter" and str(each.layout) == "torch.strided")
    storages = [each.untyped_storage() for each in plain if each.requires_grad and each.is_cpu]
    spans = {(each.data_ptr(), each.nbytes()) for each in storages if each.nbytes() >= _SMALLEST}
    return [range(start - start % mmap.PAGESIZE, start + size) for start, size in spans]


def copy_now(pages: Iterable[range]) -> None:
    madvise = ctypes.CDLL(None).madvise
    for each in pages:
        madvise(ctypes.c_void_p(each.start), ctypes.c_size_t(len(each)), _MADV_POPULATE_WRITE)
