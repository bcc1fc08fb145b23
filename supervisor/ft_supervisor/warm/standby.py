"""A standby: a fork that waits on its start socket until the launcher makes it a rank."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import signal
import socket
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ft_supervisor.processes import linux
from ft_worker.protocol import exceptions, exit_codes, ipc


@dataclass(frozen=True)
class Start:
    """What a standby is told when it becomes a rank."""

    arguments: list[str]  # what would follow `python -u`
    variables: dict[str, str]
    cpus: list[int]
    source_table_fd: int
    leaves_setup_fork: bool


def serve(channel: socket.socket, answer: Callable[[Any], Mapping[str, object]] = dict) -> socket.socket:
    """Fork a standby for each socket that the launcher sends. Only a standby returns, with its socket.

    `answer` gives the reply to a message that has no sockets. Exit once the launcher has closed the channel.
    """
    with contextlib.suppress(EOFError, ConnectionError), channel:
        while True:
            message, fds = ipc.receive(channel)
            if not fds:
                ipc.send(channel, answer(message))
                continue
            sockets = [socket.socket(fileno=fd) for fd in fds]
            index, pids = fork_orphans(len(sockets))
            for each in sockets:
                if index is None or each is not sockets[index]:
                    each.close()
            if index is not None:
                return sockets[index]
            ipc.send(channel, {"kind": "forked", "pids": pids})
    os._exit(0)


def fork_orphans(count: int) -> tuple[int | None, list[int]]:
    """Return each fork's index in that fork, and here None with the pids, which are fewer if a fork has failed.

    A process in between forks them and exits, so that the launcher adopts them and sees their exits.
    """
    reader, writer = os.pipe()
    with open(reader, "rb") as pids, contextlib.suppress(OSError):
        with open(writer, "wb", buffering=0) as file:
            if (parent := os.fork()) == 0:
                with contextlib.suppress(OSError):
                    for index in range(count):
                        if (pid := os.fork()) == 0:
                            return index, []
                        file.write(b"%d\n" % pid)
                os._exit(0)
        with contextlib.suppress(ChildProcessError):  # the script ignores SIGCHLD
            os.waitpid(parent, 0)
        return None, [int(line) for line in pids]
    return None, []


def become_rank(start_socket: socket.socket, copies: Mapping[int, Collection[int]] | None = None) -> Start:
    """Wait to be started. `copies` has the descriptors that stand for stdout and stderr, if those are not 1 and 2."""
    try:
        with start_socket:
            start_socket.settimeout(None)  # the script may have set a default
            request, (source_table_fd, *fds) = ipc.receive(start_socket)
    except EOFError:
        os._exit(0)
    os.setsid()
    linux.signal_on_parent_death(signal.SIGKILL)
    if os.getppid() != request["launcher"]:
        os._exit(0)
    for fd, stream in zip(fds, request["streams"], strict=True):
        for each in copies[stream] if copies else [stream]:
            os.dup2(fd, each, os.get_inheritable(each))
        os.close(fd)
    return Start(
        request["arguments"],
        request["variables"],
        request["cpus"],
        source_table_fd,
        request["leaves_setup_fork"],
    )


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
