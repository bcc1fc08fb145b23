"""Forks Python programs from a process that has imported torch and the launcher, which costs more than a short job.

Each is a process with its own session, environment, folder and streams. Only its command line in `ps` and its parent
differ. So the launcher's modules must read nothing of their process while they are imported.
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

MARK = "FT_TEST_MARK"  # a variable that all processes of one runner inherit, and by which it finds them
MARK_LENGTH = 16
NETWORK = "FT_TEST_NETWORK"  # the path of a network namespace to run in


class ForkServer:
    def __init__(self, environment, *modules):
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        environment = environment | {MARK: "0" * MARK_LENGTH, "OMP_NUM_THREADS": "1"}  # no thread, for the fork
        with theirs:
            self._process = subprocess.Popen([sys.executable, __file__, *modules], stdin=theirs, env=environment)

    def start(self, arguments, folder, environment, streams, forks_template=False):
        """As `python *arguments`, in a new session. `streams` are the files for descriptors 0, 1 and 2."""
        reader, writer = os.pipe()
        request = json.dumps([arguments, forks_template, str(folder), environment]).encode()
        socket.send_fds(self._channel, [request], [writer, *(each.fileno() for each in streams)])
        os.close(writer)
        return Forked(reader)

    def close(self):
        self._channel.close()
        self._process.wait()


class Forked:
    """A forked program, with as much of `subprocess.Popen` as the tests use."""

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
    """Return in a new process, with its arguments."""
    import forked_template  # this file runs as a script, beside that one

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
            arguments, forks_template, *setting = json.loads(request)
            standard_path = sys.path[1:]
            _set_up_process(*setting, streams)
            os.write(reports, b"%d\n" % os.getpid())
            os.close(reports)
            if forks_template:
                forked_template.install(standard_path)
            return arguments
        for fd in fds:
            os.close(fd)


def _report_exit(pid, reports, streams):
    for fd in streams:
        os.close(fd)
    with contextlib.suppress(BrokenPipeError):
        os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _set_up_process(folder, environment, streams):
    os.setsid()
    if NETWORK in environment:
        with open(environment[NETWORK]) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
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
    sys.path[:1] = [folder, *environment["PYTHONPATH"].split(os.pathsep)]


def _run(first, *rest):
    if first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv[:] = [first, *rest]
        sys.path[0] = os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[1:]:
        __import__(name)
    gc.freeze()
    gc.enable()
    _run(*_serve())
