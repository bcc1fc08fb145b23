"""Finds what an import leaves in the template that a forked rank would lose, share or get out of order."""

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

from ft_worker.startup.import_callbacks import when_imported

_CUDA_ERROR_NOT_INITIALIZED = 3
# jemalloc takes its locks around a fork, and does without this thread in the child. PyArrow brings it, and with that
# pandas, datasets and, where datasets is installed, transformers.
_DISPENSABLE_THREAD = "jemalloc_bg_thd"
_GENERATORS = ("random", "numpy.random", "torch")
_WORDS = 624  # in a Mersenne Twister's state, which changes once for that many draws. The position in it comes last
_MOST_TWISTS = 256


class SideEffects:
    """Make one before an import, and ask it afterwards."""

    def __init__(self) -> None:
        self._files, self._handlers, self._folder = _open_files(), list(logging.root.handlers), os.getcwd()
        self._states: dict[str, tuple[int, ...]] = {}
        for name in _GENERATORS:
            when_imported(name, lambda module: self._states.update({module.__name__: _state_of(module.__name__)}))

    def draws(self) -> dict[str, int | None]:
        """Return how many 32-bit words were drawn from each global generator. None means that it cannot be repeated."""
        changed = {name: state for name, state in self._states.items() if state != _state_of(name)}
        return {name: _words_between(state, _state_of(name)) for name, state in changed.items()}

    def problem(self) -> str | None:
        """Return what the import did, to follow the words "importing it"."""
        if is_cuda_driver_initialized():
            return "initialises the CUDA driver, which a forked process cannot use"
        if threading.active_count() > 1:
            return "starts a thread, which a forked process would not have"
        if _has_native_threads():
            return "leaves native threads running, on which a forked process would hang"
        if _open_files() - self._files:
            return "leaves a file or socket open, which all ranks would share"
        if None in self.draws().values():
            return "seeds a global random generator, or draws from torch's"
        if logging.root.handlers != self._handlers:
            return "configures logging, which the script may want to do first"
        if os.getcwd() != self._folder:
            return "changes the working directory"
        return None


def draw(generator: str, words: int) -> None:
    """A warm rank draws as much as the preloaded imports did, so that it goes on to draw what a cold rank does."""
    if generator == "random":
        random.getrandbits(32 * words)
    else:
        sys.modules[generator].bytes(4 * words)


def call_in_fork(function: Callable[[], str]) -> tuple[str, int]:
    """Return what the function returns in a throwaway fork, or "" if it does not return, and the fork's exit status."""
    with open(os.memfd_create("ft-result"), "w+", errors="replace") as result, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        if (child := os.fork()) == 0:
            try:
                print(function(), end="", file=result, flush=True)
            finally:
                os._exit(0)
        status = 0
        with contextlib.suppress(ChildProcessError):  # the script ignores SIGCHLD
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result.seek(0)
        return result.read(), status


def _state_of(generator: str) -> tuple[int, ...]:
    module = sys.modules[generator]
    if generator == "torch":
        return (hash(tuple(module.default_generator.get_state().tolist())),)
    if generator == "random":
        return tuple(module.getstate()[1])
    state = module.get_state(legacy=False)["state"]
    return (*map(int, state.get("key", ())), state.get("pos", 0))


def _words_between(before: tuple[int, ...], after: tuple[int, ...]) -> int | None:
    if not len(before) == len(after) > _WORDS:
        return None
    twister = random.Random()
    twister.setstate((twister.VERSION, (*before[:_WORDS], _WORDS), None))
    for twists in range(_MOST_TWISTS):
        if twister.getstate()[1][:_WORDS] == after[:_WORDS]:
            return words if (words := twists * _WORDS + after[-1] - before[-1]) >= 0 else None
        twister.getrandbits(32 * _WORDS)
    return None


def is_cuda_driver_initialized() -> bool:
    """Ask the driver, since torch knows only of its own use of it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def native_threads() -> dict[int, str]:
    """Return the name of each thread of this process by its id, less those that a fork does without."""
    found = {}
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/self/task/{thread}/comm") as file:
            found[int(thread)] = file.read().strip()
    return {thread: name for thread, name in found.items() if name != _DISPENSABLE_THREAD}


def _has_native_threads() -> bool:
    if len(native_threads()) > 1:
        call_in_fork(str)  # a pool that is safe to fork, such as OpenBLAS's, ends its threads at a fork
    return len(native_threads()) > 1


def _open_files() -> set[tuple[str, int]]:
    """Leave out devices, such as /dev/urandom and NVML's, which have no position or peer to share."""
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            status = os.fstat(int(fd))
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFSOCK, stat.S_IFIFO):
                found.add((fd, status.st_ino))
    return found
