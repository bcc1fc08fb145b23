"""The sidecar's own process. Its input is a line of settings, and then the events.

After the last event it writes a byte for each of the two things that the launcher waits for, and then exits. If its
input closes before that event, the launcher has died, and the sidecar makes the event itself.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ft_supervisor.events import reader, schema
from ft_supervisor.policy.notifications import Speaker
from ft_supervisor.processes.spawn import STOP_SIGNALS
from ft_supervisor.sidecar.client import COMMANDS_DONE, SCRAPED
from ft_supervisor.sidecar.command import EventCommand
from ft_supervisor.sidecar.webhook import Webhook

_NICENESS = 5
_TIME_TO_POST, _TIME_TO_POST_A_DEATH = 3.0, 15.0  # the launcher waits for the first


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
    webhook = Webhook(settings["webhook"]) if settings["webhook"] else None
    handlers = [each.handle for each in (command, webhook) if each]

    def finish_telling() -> None:
        if webhook:
            webhook.wait(_TIME_TO_POST)
        if command:
            command.wait()

    waits: dict[bytes, Callable[[], object]] = {COMMANDS_DONE: finish_telling, SCRAPED: bool}
    server = None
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

    last, has_ended = None, False
    try:
        for record in (json.loads(line) for line in sys.stdin.buffer if line.endswith(b"\n")):
            if webhook and record["kind"] == "speaker":
                webhook.speaker = Speaker(**record["fields"])
                continue
            for handle in handlers:
                handle(record)
            last = last if record["kind"] == "step_sample" else record
            if record["kind"] == "job_ended":
                has_ended = True
                for news in waits:
                    threading.Thread(target=report_when_done, args=(news,), daemon=True).start()
        if last and not has_ended:
            if server:
                server.shutdown()
                server.server_close()  # the next launch needs the port
            _tell_of_death(reader.upgrade(last), settings["is_single_node"], command, webhook)
    finally:
        if command:
            command.abandon()
    os._exit(0)


def _tell_of_death(
    last: schema.Event, is_single_node: bool, command: EventCommand | None, webhook: Webhook | None
) -> None:
    summary = f"the launcher on {last.node} was killed, and {'the job' if is_single_node else 'its ranks'} with it."
    end = schema.JobEnded(128 + signal.SIGKILL, summary, closes_job=is_single_node)
    end.time, end.run, end.node, end.attempt = time.time(), last.run, last.node, last.attempt
    if webhook:
        webhook.handle_death(end)
    if command:
        command.handle_death(schema.to_record(end))
    if webhook:
        webhook.wait(_TIME_TO_POST_A_DEATH)
