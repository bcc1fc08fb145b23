"""The sidecar's own process. Its input is a line of settings, and then the events.

After the last event it writes a byte for each of the two things that the launcher waits for, and then exits.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from ft_supervisor.processes.spawn import STOP_SIGNALS
from ft_supervisor.sidecar.client import COMMANDS_DONE, SCRAPED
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
    waits: dict[bytes, Callable[[], object]] = {COMMANDS_DONE: command.wait if command else bool, SCRAPED: bool}
    if settings["listener"] is not None:
        from ft_supervisor.sidecar.server import MetricsServer

        server = MetricsServer(socket.socket(fileno=settings["listener"]))
        handlers.append(server.metrics.handle)
        waits[SCRAPED] = server.wait_for_last_scrape
    all_done = threading.Barrier(len(waits), action=lambda: os._exit(0))

    def report_when_done(news: bytes) -> None:
        waits[news]()
        with contextlib.suppress(OSError):  # the launcher has not waited
            os.write(sys.stdout.fileno(), news)
        all_done.wait()

    try:
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                record = json.loads(line)
                for handle in handlers:
                    handle(record)
                if record["kind"] == "job_ended":
                    for news in waits:
                        threading.Thread(target=report_when_done, args=(news,), daemon=True).start()
    finally:
        if command:
            command.abandon()
    os._exit(0)
