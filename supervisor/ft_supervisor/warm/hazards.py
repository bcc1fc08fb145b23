"""What an import can leave in the template that a forked rank would lose, share or get out of order."""

import contextlib
import ctypes
import logging
import os
import random
import stat
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

_CUDA_ERROR_NOT_INITIALIZED = 3

# Each rank seeds these anew, which would undo a seed that a library had set.
RANDOM_STREAMS: dict[str, Callable[[Any], object]] = {
    "random": lambda _: random.getstate(),
    "numpy.random": lambda module: repr(module.get_state()[2:]).encode() + module.get_state()[1].tobytes(),
    "torch": lambda module: module.default_generator.initial_seed(),
}


class Hazards:
    """Make one before an import, and ask it afterwards."""

    def __init__(self) -> None:
        self._files, self._handlers, self._folder = _open_files(), list(logging.root.handlers), os.getcwd()
        self._streams: dict[str, object] = {}
        for name in RANDOM_STREAMS:
            self.note_stream(name)

    def note_stream(self, name: str) -> None:
        """Call it when the module of a random stream has just been imported."""
        if name in sys.modules and name not in self._streams:
            self._streams[name] = RANDOM_STREAMS[name](sys.modules[name])

    def found(self) -> str | None:
        """Return what the import did, to follow the words "importing it"."""
        if _is_cuda_driver_initialized():
            return "initialises the CUDA driver, which a forked process cannot use"
        if threading.active_count() > 1:
            return "starts a thread, which a forked process would not have"
        if _native_threads() > 1:
            return "leaves native threads running, on which a forked process would hang"
        if _open_files() - self._files:
            return "leaves a file or socket open, which all ranks would share"
        if any(RANDOM_STREAMS[name](sys.modules[name]) != state for name, state in self._streams.items()):
            return "uses a global random generator"
        if logging.root.handlers != self._handlers:
            return "configures logging, which the script may want to do first"
        if os.getcwd() != self._folder:
            return "changes the working directory"
        return None


def _is_cuda_driver_initialized() -> bool:
    """Ask the driver, since torch knows only of its own use of it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _native_threads() -> int:
    if len(os.listdir("/proc/self/task")) > 1:
        # A pool that is safe to fork, such as OpenBLAS's, ends its threads at a fork.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            if (child := os.fork()) == 0:
                os._exit(0)
        os.waitpid(child, 0)
    return len(os.listdir("/proc/self/task"))


def _open_files() -> set[tuple[str, int]]:
    """Leave out devices, such as /dev/urandom and NVML's, which have no position or peer to share."""
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            status = os.fstat(int(fd))
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFSOCK, stat.S_IFIFO):
                found.add((fd, status.st_ino))
    return found
