"""Forks launchers from a process that has imported torch, which is a third of what a short test job costs.

A launcher is still a process with its own session, environment, folder and streams, and imports our code afresh. It
starts its template and ranks as always. Only its command line and its parent differ.
"""

import contextlib
import ctypes
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile

MARK = "FT_TEST_MARK"
MARK_LENGTH = 16


class ForkServer:
    def __init__(self, environment):
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        environment = environment | {MARK: "0" * MARK_LENGTH, "OMP_NUM_THREADS": "1"}  # no thread, for the fork
        with theirs:
            self._process = subprocess.Popen([sys.executable, __file__], stdin=theirs, env=environment)

    def start(self, module, arguments, folder, environment, streams):
        """As `python -m module`, in a new session. `streams` are the files for descriptors 0, 1 and 2."""
        reader, writer = os.pipe()
        request = json.dumps([module, arguments, str(folder), environment]).encode()
        socket.send_fds(self._channel, [request], [writer, *(each.fileno() for each in streams)])
        os.close(writer)
        return Forked(reader)

    def close(self):
        self._channel.close()
        self._process.wait()


class Forked:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, reports):
        self._reports, self.returncode = open(reports, "rb", buffering=0), None  # noqa: SIM115
        self.pid = int(self._reports.readline())

    def poll(self):
        if self.returncode is None and select.select([self._reports], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Return in a new launcher, with its module."""
    channel = socket.socket(fileno=os.dup(0))
    while True:
        request, fds, *_ = socket.recv_fds(channel, 1 << 20, 4)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not request:
            os._exit(0)
        if os.fork() == 0:
            channel.close()
            reports, *streams = fds
            if pid := os.fork():
                _report_exit(pid, reports, streams)
            module, *setting = json.loads(request)
            _take_on(*setting, streams)
            os.write(reports, b"%d\n" % os.getpid())
            os.close(reports)
            return module
        for fd in fds:
            os.close(fd)


def _report_exit(pid, reports, streams):
    for fd in streams:
        os.close(fd)
    with contextlib.suppress(BrokenPipeError):
        os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _take_on(arguments, folder, environment, streams):
    os.setsid()
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    # /proc shows the variables that a process began with, and the tests find a job's processes there.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), environment[MARK].encode(), MARK_LENGTH)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    sys.path[:1] = [folder, environment["PYTHONPATH"]]
    sys.argv[1:] = arguments


if __name__ == "__main__":
    gc.disable()
    import torch.distributed.elastic.multiprocessing  # noqa: F401

    gc.freeze()
    gc.enable()
    runpy.run_module(_serve(), run_name="__main__", alter_sys=True)
