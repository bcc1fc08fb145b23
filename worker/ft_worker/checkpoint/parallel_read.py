"""Reads a range of a file on several threads, where one request at a time gets a fraction of what a server can do."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

_FIRST_BYTES = _SMALLEST_PART = 1 << 20
_MOST_THREADS = 8
# The page cache, and a local disk with the kernel's read-ahead, are faster than this, and threads slow them down.
_SLOW_BYTES_A_SECOND = 500e6


def read_at(fd: int, memory: memoryview, position: int) -> int:
    """Do as `os.preadv`: return how many bytes at the start of `memory` have been filled, or 0 at the file's end.

    No thread is left when it returns or raises, so the caller may close the file and reuse the memory.
    """
    began = time.monotonic()
    count = os.preadv(fd, [memory[:_FIRST_BYTES]], position)
    if count < _FIRST_BYTES or time.monotonic() - began < count / _SLOW_BYTES_A_SECOND:
        return count
    return count + _read_on_threads(fd, memory[count:], position + count)


def _read_on_threads(fd: int, memory: memoryview, position: int) -> int:
    size = max(-(-len(memory) // _MOST_THREADS), _SMALLEST_PART)
    parts = {at: memory[at : at + size] for at in range(0, len(memory), size)}
    with ThreadPoolExecutor(_MOST_THREADS, "ft-read") as threads:
        counts = [_start(threads, fd, part, position + at) for at, part in parts.items()]
    filled = 0
    for count, part in zip(counts, parts.values(), strict=True):
        filled += count.result()
        if count.result() < len(part):
            break
    return filled


def _start(threads: ThreadPoolExecutor, fd: int, memory: memoryview, position: int) -> Future[int]:
    try:
        return threads.submit(_fill, fd, memory, position)
    except RuntimeError:  # Python is shutting down, or the process may have no more threads
        (done := Future[int]()).set_result(_fill(fd, memory, position))
        return done


def _fill(fd: int, memory: memoryview, position: int) -> int:
    filled = 0
    while filled < len(memory) and (count := os.preadv(fd, [memory[filled:]], position + filled)):
        filled += count
    return filled
