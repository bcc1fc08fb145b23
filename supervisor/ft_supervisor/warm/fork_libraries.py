"""What the usual libraries need before a rank forks at the end of its set-up, and afterwards."""

import contextlib
import ctypes
import gc
import io
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ft_supervisor.warm import fork_weights

_OPENMP = re.compile(r"/\S*/lib[gi]?omp[^/\s]*\.so[^/\s]*")
_OMP_PAUSE_SOFT = 1
_CLASSES = {
    "writer": [("torch.utils.tensorboard.writer", "SummaryWriter"), ("tensorboardX.writer", "SummaryWriter")],
    "pool": [("multiprocessing.pool", "Pool"), ("multiprocess.pool", "Pool")],
    "process": [("psutil", "Process")],
    "bar lock": [("tqdm.std", "TqdmDefaultWriteLock")],
    "parameter": [("torch.nn", "Parameter")],
    "file": [("io", "TextIOWrapper"), ("io", "BufferedWriter"), ("io", "BufferedRandom")],
}


@dataclass
class Objects:
    text_files: set[int] = field(default_factory=set)  # the descriptors to which text is written with nothing between


@contextlib.contextmanager
def paused() -> Iterator[Objects]:
    """End the threads and connections that a library makes again when it needs them."""
    found, objects, pid = _find_objects(), Objects(), os.getpid()
    for writer in found["writer"]:
        writer.close()  # at its next event it begins another file in the same folder
    for pool in found["pool"]:
        _release_if_ended(pool)
    for thread in threading.enumerate():
        if type(thread).__module__ == "tqdm._monitor":
            thread.exit()  # type: ignore[attr-defined]  # the next bar starts another
    for lock in found["bar lock"]:  # a rank may be killed while it holds the semaphore that this has
        lock.locks = [lock.th_lock]
        with contextlib.suppress(AttributeError):
            del type(lock).mp_lock
    if close_session := getattr(sys.modules.get("huggingface_hub.utils._http"), "close_session", None):
        close_session()
    _pause_openmp()
    _flush(found["file"], objects)
    locks, processes = found["bar lock"], [each for each in found["process"] if each.pid == pid]
    weights = fork_weights.pages_of(found["parameter"])
    del found
    try:
        yield objects
    finally:
        fork_weights.copy_now(weights)
        for lock in locks:
            lock.__init__()
        for process in processes if os.getpid() != pid else ():
            type(process).__init__(process)


def most_harmless_threads() -> int:
    """Return how many threads the pools have, at most, that a fork replaces or does without."""
    count = 0
    if torch := sys.modules.get("torch"):
        count += torch.get_num_threads() - 1  # XNNPACK's, which `set_num_threads` starts
    if pyarrow := sys.modules.get("pyarrow"):
        count += pyarrow.cpu_count() + pyarrow.io_thread_count() + 1  # the last waits for signals
    # A fork encodes on one thread, unless the user has told it to use the pool that it no longer has.
    if "tokenizers" in sys.modules and os.environ.get("TOKENIZERS_PARALLELISM", "0").lower() in ("0", "false", "off"):
        count += len(os.sched_getaffinity(0))
    return count


def _find_objects() -> dict[str, list[Any]]:
    """The collector does not list what the template has made, so this takes a time that fits the script's own work."""
    objects = gc.get_objects()
    kinds, found = set(map(type, objects)), {}
    for key, names in _CLASSES.items():
        bases = tuple(base for module, name in names if (base := getattr(sys.modules.get(module), name, None)))
        wanted = {kind for kind in kinds if issubclass(kind, bases)}
        found[key] = [each for each in objects if type(each) in wanted] if wanted else []
    return found


def _release_if_ended(pool: Any) -> None:
    """After `with Pool() as pool`, the variable keeps the pipes and semaphores of a pool that can take no more work."""
    if getattr(pool, "_state", None) == "CLOSE" and not pool._cache:  # its workers are about to exit
        pool.join()
    if (handler := getattr(pool, "_result_handler", None)) and not handler.is_alive():
        pool.terminate()
        names = ("_inqueue", "_outqueue", "_quick_put", "_quick_get", "_change_notifier")
        vars(pool).update(dict.fromkeys(names), _pool=[], _cache={})


def _pause_openmp() -> None:
    """A fork would wait for ever for the pool's threads. Each wheel may bring a copy of the runtime."""
    with open("/proc/self/maps", errors="replace") as file:
        paths = set(_OPENMP.findall(file.read()))
    for path in paths:
        with contextlib.suppress(OSError, AttributeError):  # its threads are then found to be left
            ctypes.CDLL(path, mode=os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _flush(files: list[Any], objects: Objects) -> None:
    """What stays in a buffer would be written again by each attempt."""
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            file.flush()
            if type(getattr(file.buffer, "raw", file.buffer)) is io.FileIO:
                objects.text_files.add(file.fileno())
    ctypes.CDLL(None).fflush(None)
