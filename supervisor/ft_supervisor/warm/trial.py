"""Tries an import in a throwaway fork, so that one that is unfit spoils neither the template nor its standbys."""

import os
import signal
from collections.abc import Callable

from ft_supervisor.processes import linux
from ft_supervisor.warm.preload import Unfit

_PATIENCE = 120


def why_unfit(load: Callable[[], None]) -> str | None:
    """Return the reason with which `load` raises Unfit, or how else it fails. None means that it works."""
    reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    if (child := os.fork()) == 0:
        try:
            linux.signal_on_parent_death(signal.SIGKILL)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_PATIENCE)
            nowhere = os.open(os.devnull, os.O_WRONLY)
            for stream in (1, 2):
                os.dup2(nowhere, stream)
            load()
            os.write(writer, b"\n")
        except Unfit as error:
            os.write(writer, f"{error}\n".encode(errors="replace"))
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(writer)
    with open(reader, "rb", buffering=0) as file:
        verdict = file.read(4096)
    if verdict:
        return verdict.decode(errors="replace").strip() or None
    if status == -signal.SIGALRM:
        return f"importing it takes more than {_PATIENCE} s"
    return f"importing it ends the process with status {status}"
