"""Starts children, each of which leads its own session and dies with this process."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence

from ft_supervisor.processes import file_limit, linux, tree
from ft_supervisor.processes.loop import Loop

_KEPT_OUTPUT = 65536  # bytes, from the end of the output
# Slurm and systemd send these to every process of the job.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

helper_sessions: set[int] = set()  # of the helper processes that have not been reaped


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
        file_limit.restore()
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


class HelperProcess:
    """A program that the launcher runs for itself. No attempt counts it among its processes."""

    def __init__(
        self,
        command: Sequence[str],
        loop: Loop,
        *,
        environment: Mapping[str, str] = os.environ,
        pass_fds: Sequence[int] = (),
        blocked: Collection[int] = (),
        on_exit: Callable[["HelperProcess"], None] = lambda _: None,
    ) -> None:
        """Raise OSError if the program cannot be run."""
        self.status: int | None = None  # its exit code, or minus its signal
        self._loop, self._on_exit, self._output = loop, on_exit, b""
        self._reader, writer = os.pipe()
        try:
            self._pid = spawn(command, environment, stdout=writer, stderr=writer, pass_fds=pass_fds, blocked=blocked)
        except OSError:
            os.close(self._reader)
            raise
        finally:
            os.close(writer)
        helper_sessions.add(self._pid)
        os.set_blocking(self._reader, False)
        loop.watch(self._reader, self._read)
        loop.on_exit(self._pid, self._finish)

    @property
    def lines(self) -> list[str]:
        """What it has printed, on either stream."""
        return [line.strip() for line in self._output.decode(errors="replace").splitlines() if line.strip()]

    @property
    def last_line(self) -> str:
        return "".join(self.lines[-1:])[:300]

    def kill(self) -> None:
        """Kill it with its children, and do not wait: one that is stuck in a driver may never go."""
        if self.status is None:
            tree.send_to_group(self._pid, signal.SIGKILL)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._reader, _KEPT_OUTPUT):
                self._output = (self._output + data)[-_KEPT_OUTPUT:]
            else:
                self._loop.forget(self._reader)

    def _finish(self, status: int) -> None:
        self.kill()
        self._read()
        self._loop.forget(self._reader)
        os.close(self._reader)
        helper_sessions.discard(self._pid)
        self.status = status
        self._on_exit(self)
