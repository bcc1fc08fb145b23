"""What an import can leave in the template that a forked rank would lose, share or get out of order."""

import contextlib
import ctypes
import logging
import os
import shutil
import stat
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from ft_supervisor.warm import random_streams
from ft_supervisor.warm.libraries import top_of

_CUDA_ERROR_NOT_INITIALIZED = 3
# jemalloc takes its locks around a fork, and does without this thread in the child. PyArrow brings it, and with that
# pandas, datasets and, where datasets is installed, transformers.
_DISPENSABLE_THREADS = ("jemalloc_bg_thd",)


class Hazards:
    """Make one before an import, and ask it afterwards."""

    def __init__(self) -> None:
        self._files, self._handlers, self._folder = _open_files(), list(logging.root.handlers), os.getcwd()
        self._temporary: list[str] = []
        self._streams: dict[str, random_streams.State] = {}
        for name in random_streams.MODULES:
            self.note_stream(name)

    def note_stream(self, name: str) -> None:
        """Call it when the module of a random stream has just been imported."""
        if name in sys.modules and name not in self._streams:
            self._streams[name] = random_streams.state_of(name)

    @contextlib.contextmanager
    def noting_temporary_files(self) -> Iterator[None]:
        """Overhear `tempfile`'s audit events. An audit hook could not be removed, and would slow every rank."""
        paths = self._temporary

        class Listener:
            def __getattr__(self, name: str) -> Any:
                return getattr(sys, name)

            def audit(self, event: str, path: str) -> None:
                sys.audit(event, path)
                frame = sys._getframe(1)
                while frame.f_back and frame.f_globals is vars(tempfile):
                    frame = frame.f_back
                # Some versions of torch write a generated module to such a folder, and are done with it.
                if top_of(frame.f_globals.get("__name__", "")) != "torch":
                    paths.append(os.path.abspath(path))

        vars(tempfile)["_sys"] = Listener()
        yield
        vars(tempfile)["_sys"] = sys

    def remove_temporary_files(self) -> None:
        """For a process that is thrown away, and so runs no library's clean-up."""
        for path in self._temporary:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)

    def draws(self) -> dict[str, int | None]:
        return {name: random_streams.words_drawn(name, state) for name, state in self._streams.items()}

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
        if any(map(os.path.lexists, self._temporary)):
            return "makes a temporary file or folder, which all ranks would share"
        if None in self.draws().values():
            return "seeds a global random generator, or draws from torch's"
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
    return sum(map(_is_needed, os.listdir("/proc/self/task")))


def _is_needed(thread: str) -> bool:
    try:
        with open(f"/proc/self/task/{thread}/comm") as file:
            return file.read().strip() not in _DISPENSABLE_THREADS
    except OSError:  # it has ended
        return False


def _open_files() -> set[tuple[str, int]]:
    """Leave out devices, such as /dev/urandom and NVML's, which have no position or peer to share."""
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            status = os.fstat(int(fd))
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFSOCK, stat.S_IFIFO):
                found.add((fd, status.st_ino))
    return found
