"""A standby: a fork of the template that waits at its gate until the launcher makes it a rank."""

import os
import select
import signal
import socket
import tempfile

from ft_supervisor.processes import linux
from ft_supervisor.warm import prefault
from ft_worker.protocol import ipc


def become_rank(gate: socket.socket, like: int | None) -> tuple[list[str], int]:
    """Wait for the order to start, take on the rank's setting, and return what would follow `python -u`.

    With that comes the descriptor of the table of kept source. `like` is the pid of a rank that is running now.
    """
    tempfile.tempdir = None  # the script may yet set TMPDIR
    if like is not None:
        poll = select.poll()
        poll.register(gate, select.POLLIN)
        prefault.follow(like, is_needed=lambda: poll.poll(0))
    try:
        order, (source_table_fd, *fds) = ipc.receive(gate)
    except EOFError:
        os._exit(0)
    os.setsid()
    linux.signal_on_parent_death(signal.SIGKILL)
    if os.getppid() != order["launcher"]:
        os._exit(0)
    for fd, stream in zip(fds, order["streams"], strict=True):
        os.dup2(fd, stream)
        os.close(fd)
    if order["cpus"]:
        os.sched_setaffinity(0, order["cpus"])
    os.environ.update(order["environment"])
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return list(order["arguments"]), source_table_fd
