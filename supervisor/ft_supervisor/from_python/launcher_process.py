"""Runs the launcher as a child of the caller: with its output shown there, its signals, and no life beyond it."""

import codecs
import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TextIO

from ft_supervisor.from_python import child

_POLL_INTERVAL = 0.1


class Ended(NamedTuple):
    exit_code: int
    signals: list[int]  # that the caller has received meanwhile
    events: child.LastEvents


def run(arguments: Sequence[str], environment: Mapping[str, str], stop_signals: Collection[int]) -> Ended:
    """Return once the launcher has exited, with the caller's signal handlers as they were."""
    received: list[int] = []
    started: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        for each in started:
            each.send_signal(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, pass_on))
        report = stack.enter_context(tempfile.TemporaryFile())
        relays = [_Relay(sys.stdout, 1, stack), _Relay(sys.stderr, 2, stack)]
        piped = {each.reader: each for each in relays if each.reader is not None}
        process = subprocess.Popen(
            [sys.executable, "-m", child.__name__, str(os.getpid()), str(report.fileno()), *arguments],
            env=environment,
            stdout=relays[0].writer,
            stderr=relays[1].writer,
            pass_fds=[report.fileno(), *piped],  # with a reader left, the ranks can print after the caller's death
            start_new_session=True,  # or Ctrl-C would come twice, which kills the ranks
        )
        early = received[:1]
        started.append(process)
        try:
            for number in early:
                process.send_signal(number)
            _wait(process, piped)
        finally:  # after an exception from another signal's handler, say
            process.terminate()
            _wait(process, piped)
        return Ended(process.returncode, received, child.read_report(report))


class _Relay:
    """Shows the job's output on a stream that is not the process's own, such as a notebook's cell."""

    def __init__(self, stream: TextIO | None, fd: int, stack: contextlib.ExitStack) -> None:
        self.reader: int | None = None
        self.writer: int | None = None
        self._stream, self._decoder = stream, codecs.getincrementaldecoder("utf-8")("replace")
        self._show("")  # what the caller has printed comes first
        if stream is not (sys.__stdout__ if fd == 1 else sys.__stderr__):
            self.reader, self.writer = os.pipe()
            stack.callback(os.close, self.reader)
            stack.callback(os.close, self.writer)

    def copy_from(self, reader: int) -> None:
        self._show(self._decoder.decode(os.read(reader, 1 << 20)))

    def _show(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a stream that fails is no reason to end the training
            if self._stream:
                self._stream.write(text)
                self._stream.flush()


def _wait(process: subprocess.Popen[bytes], piped: Mapping[int, _Relay]) -> None:
    poller = select.poll()
    for reader in piped:
        poller.register(reader, select.POLLIN)
    while piped:
        has_exited = process.poll() is not None
        for reader, _ in poller.poll(0 if has_exited else 1000 * _POLL_INTERVAL):
            piped[reader].copy_from(reader)
        if has_exited:
            break
    process.wait()
