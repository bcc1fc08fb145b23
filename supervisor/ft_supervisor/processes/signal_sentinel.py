"""Tells a signal that was sent to the launcher from one that was sent to every process of the job.

Slurm and systemd signal them all. Passing that signal on would give each rank a second one, in the middle of the
handler that saves its work. The sentinel is a small process that nobody has a reason to signal alone.
"""

import math
import os
import sys
import time
from collections.abc import Collection, Sequence

from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.spawn import spawn

_PROGRAM = "import os, signal, sys\nwhile signal.sigwait(list(map(int, sys.argv[1].split(',')))): os.write(1, b'.')"


class SignalSentinel:
    def __init__(self, signals: Collection[int], program: Sequence[str], loop: Loop) -> None:
        """`program` is the script and its arguments, so that a `pkill -f` that finds the ranks finds this too."""
        self.signalled_at = -math.inf
        self._loop = loop
        self._reader, writer = os.pipe()
        command = [sys.executable, "-I", "-S", "-c", _PROGRAM, ",".join(str(int(each)) for each in signals), *program]
        self.session = spawn(command, os.environ, stdout=writer, blocked=signals)
        os.close(writer)
        loop.watch(self._reader, self._read)

    def _read(self) -> None:
        if os.read(self._reader, 64):
            self.signalled_at = time.monotonic()
        else:
            self._loop.forget(self._reader)
