"""The launcher's process under `launch`. It stops the job if the caller dies, and reports how the job has ended."""

import contextlib
import os
import pickle
import signal
import sys
from dataclasses import dataclass
from typing import IO

from ft_supervisor.events import schema
from ft_supervisor.processes import linux


@dataclass
class LastEvents:
    started: schema.AttemptStarted | None = None
    fault: schema.Fault | None = None
    stop: schema.StopRequested | None = None
    ended: schema.JobEnded | None = None


def read_report(file: IO[bytes]) -> LastEvents:
    file.seek(0)
    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # the launcher was killed
        return LastEvents(**pickle.load(file))
    return LastEvents()


def main() -> None:
    caller, report = int(sys.argv.pop(1)), int(sys.argv.pop(1))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # which the caller may ignore
    linux.signal_on_parent_death(signal.SIGTERM)
    if os.getppid() != caller:
        return
    last = LastEvents()

    def note(event: schema.Event) -> None:
        match event:
            case schema.AttemptStarted():
                last.started = event
            case schema.Fault():
                last.fault = event
            case schema.StopRequested():
                last.stop = event
            case schema.JobEnded():
                last.ended = event
                with contextlib.suppress(OSError):  # the caller still has the exit code
                    os.write(report, pickle.dumps(vars(last)))

    from ft_supervisor import launcher  # the caller imports this module too, and has no need of that

    launcher.main(note)


if __name__ == "__main__":
    main()
