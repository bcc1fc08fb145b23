"""A program that the launcher runs for itself, beside the event loop. No attempt counts it among its processes."""

import contextlib
import os
import signal
from collections.abc import Callable, Collection, Mapping, Sequence

from ft_supervisor.processes import tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.spawn import spawn

_KEPT = 65536  # bytes, from the end of the output
# Slurm and systemd send these to every process of the job.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

sessions: set[int] = set()  # of the errands that have not been reaped


class Errand:
    def __init__(
        self,
        command: Sequence[str],
        loop: Loop,
        *,
        environment: Mapping[str, str] = os.environ,
        pass_fds: Sequence[int] = (),
        blocked: Collection[int] = (),
        on_exit: Callable[["Errand"], None] = lambda _: None,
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
        sessions.add(self._pid)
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
            if data := os.read(self._reader, _KEPT):
                self._output = (self._output + data)[-_KEPT:]
            else:
                self._loop.forget(self._reader)

    def _finish(self, status: int) -> None:
        self.kill()
        self._read()
        self._loop.forget(self._reader)
        os.close(self._reader)
        sessions.discard(self._pid)
        self.status = status
        self._on_exit(self)
