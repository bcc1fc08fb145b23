"""Gets a warm rank's files flushed and its objects finalised at exit.

The template freezes its objects, and Python's shutdown never collects what a frozen object refers to.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
from collections.abc import Iterator

from ft_worker.protocol import exit_codes, ipc


@contextlib.contextmanager
def around_script() -> Iterator[None]:
    """Unfreeze everything at the end, unless the script fails: with torch, a restart would wait a second for that."""
    main = sys.modules["__main__"]
    for each in (main, vars(main)):  # tracking an object anew unfreezes it alone
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(each))
        ctypes.pythonapi.PyObject_GC_Track(ctypes.py_object(each))
    del main, each  # a traceback keeps this frame
    atexit.register(_exit_frozen)  # now, so that it runs after the script's own handlers
    try:
        yield
    except BaseException as error:
        is_stop = isinstance(error, KeyboardInterrupt) or ipc.exit_code_of(error) in (0, exit_codes.STOPPED)
        if is_stop:
            _unfreeze()
        raise
    _unfreeze()


def _unfreeze() -> None:
    atexit.unregister(_exit_frozen)
    gc.unfreeze()


def _exit_frozen() -> None:
    _flush_files()
    # nanobind, which triton uses, would list the frozen objects as leaks. Python and C++ keep their streams.
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    if nowhere := libc.fopen(os.devnull.encode(), b"w"):
        ctypes.c_void_p.in_dll(libc, "stderr").value = nowhere


def _flush_files() -> None:
    """A preloaded library may still hold on to the script's objects, and so keep them from being closed."""
    for each in gc.get_objects():  # which leaves out the frozen ones
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()
