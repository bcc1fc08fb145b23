"""Starts a child that leads its own session and dies with this process."""

import os
import signal
import subprocess
from collections.abc import Collection, Mapping, Sequence

from ft_supervisor.processes import linux


def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    stdout: int | None = None,
    stderr: int | None = None,
    pass_fds: Sequence[int] = (),
    blocked: Collection[int] = (),
    cpus: Collection[int] = (),
) -> int:
    """Return the child's pid. The caller reaps it. Raise OSError if the program cannot be run."""

    def prepare() -> None:
        signal.set_wakeup_fd(-1)
        linux.signal_on_parent_death(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        if cpus:
            os.sched_setaffinity(0, cpus)

    process = subprocess.Popen(
        command,
        env=environment,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        start_new_session=True,
        preexec_fn=prepare,
    )
    process.returncode = 0  # or else `subprocess` would reap the child, and its exit code would be lost
    return process.pid
