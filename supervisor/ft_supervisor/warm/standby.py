"""A standby: a fork of the template that waits on its start socket until the launcher makes it a rank."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator

from ft_supervisor.processes import linux
from ft_worker.protocol import exceptions, exit_codes, ipc


def become_rank(start_socket: socket.socket) -> tuple[list[str], int]:
    """Wait to be started, and return what would follow `python -u`, with the descriptor of the table of kept source."""
    tempfile.tempdir = None  # the script may yet set TMPDIR
    try:
        with start_socket:
            request, (source_table_fd, *fds) = ipc.receive(start_socket)
    except EOFError:
        os._exit(0)
    os.setsid()
    linux.signal_on_parent_death(signal.SIGKILL)
    if os.getppid() != request["launcher"]:
        os._exit(0)
    for fd, stream in zip(fds, request["streams"], strict=True):
        os.dup2(fd, stream)
        os.close(fd)
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    os.environ.update(request["variables"])
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return list(request["arguments"]), source_table_fd


@contextlib.contextmanager
def finalising_at_exit() -> Iterator[None]:
    """Get the script's files flushed and its objects finalised when Python shuts down.

    The template has frozen its objects, and the shutdown never collects what a frozen object refers to. So all are
    unfrozen at the end, unless the script fails: with torch loaded, a restart would wait a second for their collection.
    """
    main = sys.modules["__main__"]
    for each in (main, vars(main)):  # tracking an object anew unfreezes it alone
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(each))
        ctypes.pythonapi.PyObject_GC_Track(ctypes.py_object(each))
    del main, each  # a traceback keeps this frame
    atexit.register(_flush_files)  # now, so that it runs after the script's own handlers
    has_failed = False
    try:
        yield
    except (Exception, SystemExit) as error:
        has_failed = exceptions.exit_code_of(error) not in (0, exit_codes.STOPPED)
        raise
    finally:
        if not has_failed:
            atexit.unregister(_flush_files)
            gc.unfreeze()


def _flush_files() -> None:
    """A preloaded library may still hold on to the script's files, and so keep them from being closed."""
    for each in gc.get_objects():  # which leaves out the frozen ones
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()
