"""A trial of `jobs/audited.py` under `ft_launcher`, on one node or several, and the audit of its history."""

import contextlib
import json
import signal
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks import history
from benchmarks.systems import JOBS
from benchmarks.trial import Trial
from ft_worker.protocol import exit_codes
from jobs.ports import free_ports
from support.harness import FTCTL, LAUNCHER
from support.runner import Runner, WaitFailed

T = TypeVar("T")

SCRIPT = JOBS / "audited.py"
SAMPLES = 240
_EXPECTED_EXITS = (exit_codes.STOPPED, -signal.SIGKILL, 128 + signal.SIGKILL)


class AuditedTrial(Trial):
    def __init__(self) -> None:
        super().__init__()
        self._history: list[history.Row] = []

    def history(self) -> list[history.Row]:
        self._history += map(json.loads, self.new_lines("history.jsonl"))
        return self._history


class ScheduledTrial(AuditedTrial):
    """A launcher that is stopped or killed is started again, as a scheduler would do."""

    def __init__(self, nodes: int, ranks: int, arguments: Sequence[str]) -> None:
        """`ranks` is for the whole job, and `arguments` are the script's."""
        super().__init__()
        self.nodes: list[Runner] = []
        self.relaunches = 0
        self._node_count, self._ranks, self._arguments = nodes, ranks, [f"--samples={SAMPLES}", *arguments]
        self._command: list[object] = []

    def start(self, *flags: str, step_time: float = 0.0) -> None:
        rendezvous = ["--standalone"]
        if self._node_count > 1:  # the store runs apart from the nodes, so that any of them may be lost
            endpoint = f"127.0.0.1:{free_ports(1)[0]}"
            self.new_runner().execute(*FTCTL, "store", endpoint)
            rendezvous = [f"--nnodes={self._node_count}", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"]
            rendezvous += ["--rdzv-conf=is_host=0"]
        self._command = [*LAUNCHER, *rendezvous, f"--nproc-per-node={self._ranks // self._node_count}", *flags]
        self._command += ["--rdzv-id=audited", "--log-dir=logs", "--max-restarts=1000000"]
        self._command += [SCRIPT, *self._arguments, f"--sleep={step_time}"]
        self.nodes = [self._launch() for _ in range(self._node_count)]

    def has_ended(self) -> bool:
        return all(each.process.poll() == 0 for each in self.nodes)

    def wait_for(self, condition: Callable[[], T], timeout: float = 180, interval: float = 0.005) -> T:
        def relaunch_and_look() -> T:
            self._relaunch()
            return condition()

        try:
            return super().wait_for(relaunch_and_look, timeout, interval)
        except WaitFailed:
            self.keeps_folder = True
            raise

    def train_for(self, steps: int, after: float | None = None) -> tuple[float, list[psutil.Process]]:
        """Wait until each rank of an attempt has made so many more steps, and return the attempt and its ranks.

        The attempt `after` does not count: it has had a fault, and is about to end.
        """
        read, counts, pids = len(self.history()), Counter[tuple[float, int]](), {}

        def look() -> tuple[float, list[psutil.Process]] | None:
            nonlocal read
            for each in (rows := self.history()[read:]):
                counts[each["attempt"], each["rank"]] += each["kind"] == "step"
                pids[each["attempt"], each["rank"]] = each["pid"]
            read, attempt = read + len(rows), max((attempt for attempt, _ in counts), default=after)
            if attempt != after and all(counts[attempt, rank] >= steps for rank in range(self._ranks)):
                with contextlib.suppress(psutil.NoSuchProcess):  # then another attempt will come
                    return attempt, [psutil.Process(pids[attempt, rank]) for rank in range(self._ranks)]
            return None

        return self.wait_for(look)

    def finish_and_audit(self) -> list[str]:
        """Let the job end, run it again with no fault, and return what is wrong with its history."""
        last_epoch = max(each.get("epoch", 0) for each in self.history()) + 2  # which no rank has begun yet
        self.finish(last_epoch)
        with ScheduledTrial(1, self._ranks, self._arguments) as clean:
            clean.start()
            clean.finish(last_epoch)
            found = list(history.violations(self.history(), clean.history(), self._commits(), SAMPLES))
        self.keeps_folder |= bool(found)
        return found

    def finish(self, last_epoch: int) -> None:
        (self.folder / "last-epoch.new").write_text(str(last_epoch))
        (self.folder / "last-epoch.new").rename(self.folder / "last-epoch")
        while not self.has_ended():  # the timeout is for a job that stands still, and not for a long one
            count = len(self.history())
            self.wait_for(lambda count=count: len(self.history()) > count or self.has_ended(), interval=0.1)

    def _launch(self) -> Runner:
        return self.new_runner(OMP_NUM_THREADS="1").execute(*self._command)

    def _relaunch(self) -> None:
        for node, runner in enumerate(self.nodes):
            if code := runner.process.poll():
                if code not in _EXPECTED_EXITS:
                    raise WaitFailed(f"a launcher has ended with {code}\n{runner.explain()}")
                self.nodes[node] = self._launch()
                self.relaunches += 1

    def _commits(self) -> list[tuple[float, int]]:
        injected = self.events("injected")
        damaged = {Path(each["path"]).parent.name for each in injected if each["fault"] == "damaged-checkpoint"}
        return [(each["at"], each["step"]) for each in self.events("saved") if Path(each["path"]).name not in damaged]
