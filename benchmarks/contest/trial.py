"""One contender's job in a folder of its own: its steps as they come, and the faults that can be done to it."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
from launchers import NO_DNS, kill

from contest.contenders import JOBS, PEERS, Contender, Setup
from contest.record import Step

T = TypeVar("T")


class Stuck(Exception):
    """The job has ended, or did not get there in time."""


class Fault(NamedTuple):
    at: float
    lives: set[tuple[int, int]]  # that had made steps before it


class Trial:
    def __init__(self, contender: Contender, setup: Setup, folder: Path) -> None:
        self.setup, self.folder, self.processes = setup, folder, list[psutil.Popen]()
        self._contender, self._steps, self._read = contender, list[Step](), 0
        self._struck = list[psutil.Process]()  # and their children, which may now have no parent
        (folder / "steps").touch()
        for rank in range(setup.ranks):
            os.mkfifo(folder / f"gate-{rank}")
        self.began = time.monotonic()

    def start(self) -> None:
        package = self._contender.package
        path = [JOBS.parents[1], *[PEERS / package] * bool(package)]
        environment = os.environ | NO_DNS | {"TMPDIR": str(self.folder), "PYTHONPATH": ":".join(map(str, path))}
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with open(self.folder / "output", "a") as output:
            for command in self._contender.commands(self.setup):
                process = psutil.Popen(
                    command, cwd=self.folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
                self.processes.append(process)

    def end(self) -> None:
        kill([*self.family(), *self._struck])
        for each in self.processes:
            each.wait()

    def family(self) -> list[psutil.Process]:
        return [member for each in self.processes if each.poll() is None for member in _family(each)]

    def lines(self, name: str) -> list[list[str]]:
        text = (self.folder / name).read_text() if (self.folder / name).exists() else ""
        return [line.split() for line in text[: text.rfind("\n") + 1].splitlines()]

    def steps(self) -> list[Step]:
        with open(self.folder / "steps") as file:
            file.seek(self._read)
            text = file.read()
        self._read += (end := text.rfind("\n") + 1)
        self._steps += [Step(float(at), *map(int, rest)) for at, *rest in map(str.split, text[:end].splitlines())]
        return self._steps

    def wait_for(self, condition: Callable[[], T], patience: float = 120, pause: float = 0.05) -> T:
        deadline = time.monotonic() + patience
        while not (result := condition()):
            if self.processes[0].poll() is not None or time.monotonic() > deadline:
                raise Stuck((self.folder / "output").read_text(errors="replace")[-3000:])
            time.sleep(pause)
        return result

    def first(self, is_wanted: Callable[[Step], bool], since: int = 0, patience: float = 120) -> Step:
        """Wait for such a step among those from the index `since` on."""
        return min(self.wait_for(lambda: list(filter(is_wanted, self.steps()[since:])), patience))

    def settle(self, steps: int) -> Step:
        """Wait until all ranks have made so many more steps together, and return the first of them."""
        since = len(self.steps())
        began = self.first(lambda each: each.size == self.setup.ranks, since)
        self.first(lambda each: each.size == self.setup.ranks and each.number >= began.number + steps, since)
        return began

    def strike(self) -> Fault:
        """Do the fault to the last rank, or the last node. Rank 0 hosts the store of some contenders."""
        if self.setup.fault == "node":
            victims = _family(self.processes[-1])
        else:
            pid = next(each.pid for each in reversed(self.steps()) if each.rank == self.setup.ranks - 1)
            victims = _family(psutil.Process(pid))
        self._struck += victims
        lives, at = {each.life for each in self.steps()}, time.monotonic()
        if self.setup.fault == "node":
            kill(victims)
        else:
            victims[0].send_signal(signal.SIGKILL if self.setup.fault == "kill" else signal.SIGSTOP)
        return Fault(at, lives)

    def megabytes(self) -> float:
        """Return the memory of all its processes. A page that they share is counted once."""
        total = 0
        for each in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += each.memory_full_info().pss
        return total / 1e6


def _family(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


@contextlib.contextmanager
def trial_of(contender: Contender, setup: Setup) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trial = Trial(contender, setup, Path(folder))
        try:
            trial.start()
            yield trial
        finally:
            trial.end()
