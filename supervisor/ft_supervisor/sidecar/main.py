"""The sidecar's own process. Its input is a line of settings, and then the events."""

import json
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

from ft_supervisor.processes.spawn import STOP_SIGNALS
from ft_supervisor.sidecar.command import EventCommand

_NICENESS = 5


def main() -> NoReturn:
    # A scheduler signals every process, and the events of the stop are still to come. Handlers, unlike SIG_IGN, are
    # not inherited by the command.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.nice(_NICENESS)
    settings = json.loads(sys.stdin.buffer.readline() or os._exit(0))
    command = EventCommand(settings["command"], settings["timeout"]) if settings["command"] else None
    handlers = [command.handle] if command else []
    if settings["listener"] is not None:
        from ft_supervisor.sidecar.metrics import serve

        handlers.append(serve(socket.socket(fileno=settings["listener"])).handle)

    def exit_when_done() -> None:
        if command:
            command.wait()
        os._exit(0)

    try:
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                record = json.loads(line)
                for handle in handlers:
                    handle(record)
                if record["kind"] == "job_ended":
                    threading.Thread(target=exit_when_done, daemon=True).start()
    finally:
        if command:
            command.abandon()
    os._exit(0)
