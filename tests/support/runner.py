"""Starts a command, finds every process that came from it, and ends them all.

The tests and the benchmarks run all their launchers and daemons through it. It knows nothing of the command, and needs
no pytest.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from support.fork_server import MARK, MARK_LENGTH, NETWORK

# Each client of a c10d store asks DNS for the name of its address. No traffic may leave this machine, and a dropped
# answer would cost 5 s.
NO_DNS = {"RES_OPTIONS": "attempts:0"}
NO_WARNINGS = {"PYTHONWARNINGS": "ignore:The pynvml package is deprecated"}
_NOT_INHERITED = ("PET_", "SLURM_", "OMP_", "WANDB_")


class WaitFailed(AssertionError):
    """What was waited for did not happen in time, or can no longer happen."""


def wait_until(condition, explain=lambda: "", is_hopeless=lambda: False, timeout=200, interval=None):
    """Return the first true result of `condition`. With no `interval` it looks often at first, and then less often."""
    began = time.monotonic()
    while True:
        was_hopeless = is_hopeless() or time.monotonic() > began + timeout
        if result := condition():
            return result
        if was_hopeless:
            raise WaitFailed(f"what was waited for has not happened\n{explain()}")
        time.sleep(interval or (0.005 if time.monotonic() < began + 1 else 0.02))


def ask_each(processes, method):
    """Return the answers by process, less those that have ended: a launcher's helpers come and go at any time."""
    answers = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            answers[process] = method(process)
    return answers


def signal_each(processes, number):
    ask_each(processes, lambda process: process.send_signal(number))


def kill_together(processes):
    """Stop all before killing any, so that none lives to see another die. Return once they hold no port or lock."""
    signal_each(processes, signal.SIGSTOP)
    signal_each(processes, signal.SIGKILL)
    wait_until(lambda: not any(ask_each(processes, _is_dying).values()))


def _is_dying(process):
    return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)


class Runner:
    """Runs one command after another in a working folder.

    The last command's output is in the files `stdout` and `stderr` of `output_folder`, which by default is the working
    folder. Several runners may share a working folder if each has an output folder of its own.
    """

    def __init__(self, folder, output_folder=None):
        self.folder, self._output_folder = folder, output_folder or folder
        self.temporary = Path(tempfile.mkdtemp(prefix="ft-test-"))
        self.process = None
        self._mark = secrets.token_hex(MARK_LENGTH // 2)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(_NOT_INHERITED)}
        self.env = inherited | NO_DNS | NO_WARNINGS
        self.env |= {MARK: self._mark, "TMPDIR": str(self.temporary), "GLOO_SOCKET_IFNAME": "lo"}
        self._output_folder.mkdir(parents=True, exist_ok=True)

    def execute(self, *command, fork_server=None, **options):
        """Start the command in a new session. `options` are those of `Popen`.

        With a `fork_server` the command must be `python ...`, and `options` are those of `ForkServer.start`.
        """
        command = list(map(str, command))
        with self._streams() as (stdin, stdout, stderr):
            if fork_server:
                self.process = fork_server.start(command[1:], self.folder, self.env, [stdin, stdout, stderr], **options)
            else:
                options = {"stdin": stdin, "stdout": stdout, "stderr": stderr, **options}
                command = ["nsenter", f"--net={self.env[NETWORK]}", *command] if NETWORK in self.env else command
                self.process = subprocess.Popen(
                    command, cwd=self.folder, env=self.env, start_new_session=True, **options
                )
        return self

    @contextlib.contextmanager
    def _streams(self):
        with (
            open(os.devnull) as stdin,
            open(self._output_folder / "stdout", "w") as stdout,
            open(self._output_folder / "stderr", "w") as stderr,
        ):
            yield stdin, stdout, stderr

    def has_ended(self):
        return self.process.poll() is not None

    def wait_for(self, condition):
        """Fail as soon as the command has ended and the condition is still false."""
        return wait_until(condition, self.explain, self.has_ended)

    def finish(self, exit_code=0):
        wait_until(self.has_ended, self.explain)
        found = self.process.returncode
        assert found == exit_code, f"the exit code is {found}, and not {exit_code}\n{self.explain()}"
        return self

    @property
    def stdout(self):
        return (self._output_folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self._output_folder / "stderr").read_text(errors="replace")

    def explain(self):
        return f"--- stdout\n{self.stdout[-3000:]}\n--- stderr\n{self.stderr[-9000:]}"

    def processes(self):
        """Return every living process that came from this runner's commands, wherever it has moved in the tree."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark:
                    found.append(process)
        return found

    def signal_everything(self, number):
        signal_each(self.processes(), number)

    def clean_up(self):
        def kill_the_rest():  # one may have forked before it was stopped
            kill_together(processes := self.processes())
            return not processes

        wait_until(kill_the_rest)
        if self.process:
            self.process.kill()  # in the midst of an `exec` it shows no variables, and so was not found
            self.process.wait()
        shutil.rmtree(self.temporary, ignore_errors=True)
