"""Simulated launchers that speak the real rendezvous protocol, and count what they ask of the store.

Each launcher is a thread with the product's own rendezvous handler, event loop and policy. Only its 8 ranks are made
up: their reports carry a stack each, and their step times are published as in training. The store is a real one. The
rendezvous tests use them, and so does the `scale` benchmark.
"""

import contextlib
import math
import multiprocessing
import random
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.managers import BaseManager
from typing import Any, NamedTuple

from ft_supervisor import network
from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.policy.analysis import AnalysisRules, FaultAnalysis, NodeReport
from ft_supervisor.policy.assignment import JoinTimeouts, NodeReady, assign_ranks
from ft_supervisor.policy.attribution import Collective, Evidence, StackSample, ThreadStack
from ft_supervisor.policy.restarts import RestartBudget
from ft_supervisor.policy.stragglers import StepStats
from ft_supervisor.policy.updates import AttemptResult, CollectEvidence, JobEnd
from ft_supervisor.processes.loop import Loop
from ft_supervisor.rendezvous import store as c10d
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import NodeEvicted, RendezvousClosed
from ft_supervisor.rendezvous.multi_node import MultiNodeHandler
from ft_supervisor.rendezvous.store import Store

RANKS = 8
PATIENCE = 120.0
RULES = AnalysisRules(RestartBudget(999))
STACK = tuple((f"/opt/venv/lib/python3.11/site-packages/torch/nn/layer{n}.py", 100 * n, "forward") for n in range(10))
SIGHT = StackSample((ThreadStack("MainThread", STACK),), (Collective("nccl:", "0", 4000, ""),), 3999, has_torch=True)

StoreCounts = Counter[tuple[str, str]]  # by "meetings" or "beats", and by unit


class Counted:
    """A store that counts what passes through it. While `is_plugged` is clear, every call hangs."""

    def __init__(self, store: Store, prefix: str, notes: list[tuple[str, int, int]], is_plugged: threading.Event):
        self._store, self._prefix, self._notes, self._is_plugged = store, prefix, notes, is_plugged

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(key: Any, *value: bytes) -> Any:
            self._is_plugged.wait()
            keys = key if method == "wait" else [key]
            is_meeting = method != "has" and keys[0].removeprefix(self._prefix).startswith(("order/", "answer/"))
            part, sent = "meetings" if is_meeting else "beats", sum(map(len, [*keys, *value]))
            if method != "wait":  # a write counts before others can see it, and a wait for the event that ends it
                self._notes.append((part, 1, sent))
            result = getattr(self._store, method)(key, *value)
            if method == "wait":
                self._notes.append((part, len(keys), sent + sum(map(len, result))))
            elif method == "put_if_absent":
                self._notes.append((part, 0, len(result)))
            return result

        return call

    def another(self) -> "Counted":
        return Counted(self._store.another(), self._prefix, self._notes, self._is_plugged)


class View(NamedTuple):
    attempt: int
    restarts: int
    members: tuple[str, ...]


def report_of(node: str, seat: int, is_broken: bool) -> NodeReport:
    now = time.monotonic()
    ranks = [
        Evidence(seat * RANKS + n, 40_000 + n, None, step=500, stack_sample=SIGHT, node=node) for n in range(RANKS)
    ]
    if is_broken:
        ranks[-1] = replace(ranks[-1], status=-9, stack_sample=None, ended_at=now)
    return NodeReport(ranks, "failed" if is_broken else "running", now, now, progressed=True, progress_at=now)


class Launcher:
    """Goes through the meetings as the product's job and monitor do."""

    def __init__(self, name: str, rendezvous: RendezvousSettings, changed: threading.Condition) -> None:
        self.view: View | None = None  # of the last attempt that it had a seat in
        self.ending: str | None = None
        self.notes: list[tuple[str, int, int]] = []
        self.is_plugged = threading.Event()
        self.is_plugged.set()
        self._name, self._rendezvous, self._changed, self._is_broken = name, rendezvous, changed, False
        threading.ThreadStack(target=self._run, name="ft-simulated", daemon=True).start()

    def kill_a_rank(self, attempt: int) -> None:
        def kill() -> None:
            self._is_broken = self._rdzv.job_state.is_running and self._rdzv.job_state.attempt == attempt

        self._loop.call_soon(kill)

    def _run(self) -> None:
        connector, self._loop = StoreConnector(self._rendezvous), Loop()
        try:
            connector.make("scale", time.sleep)
            connector.store = Counted(connector.store, connector.prefix, self.notes, self.is_plugged)
            self._rdzv = MultiNodeHandler(self._name, RANKS, "default", connector, self._loop)
            try:
                end = self._take_part()
            finally:
                self._rdzv.close()
            self._show(ending=f"exit {end.exit_code}: {end.summary}")
        except RendezvousClosed as error:
            self._show(ending=f"exit {error.exit_code}: {error}")
        except NodeEvicted:
            self._show(ending="the others took it for lost")
        except Exception as error:
            self._show(ending=repr(error))
            raise

    def _show(self, **news: object) -> None:
        with self._changed:
            vars(self).update(news)
            self._changed.notify_all()

    def _take_part(self) -> JobEnd:
        rdzv, patience = self._rdzv, JoinTimeouts(math.inf, math.inf)
        rdzv.join()
        self._publish()
        while True:
            rdzv.wait_for_attempt_end()
            outcome = rdzv.run_round(
                NodeReady(29500), lambda answers: assign_ranks(rdzv.job_state, answers, patience, 0.0, 0.0)
            )
            if isinstance(outcome, JobEnd):
                return outcome
            job_state, self._is_broken = rdzv.job_state, False
            if job_state.is_running and (seat := job_state.group_rank_of(rdzv.this_node.id)) is not None:
                self._show(
                    view=View(job_state.attempt, len(job_state.history), tuple(each.name for each in job_state.members))
                )
                self._watch(seat)

    def _watch(self, seat: int) -> None:
        rdzv, outcome = self._rdzv, None

        def judge(reports: Mapping[str, NodeReport]) -> Any:
            before = outcome if isinstance(outcome, CollectEvidence) else None
            return FaultAnalysis(rdzv.job_state, reports, before, RULES, rdzv.round_started_at).outcome()

        while not isinstance(outcome, AttemptResult):
            self._loop.until(lambda: rdzv.is_analysis_due or self._is_broken)
            if self._is_broken:
                rdzv.call("failure")
                self._loop.until(lambda: rdzv.is_analysis_due)
            outcome = rdzv.run_round(report_of(rdzv.this_node.id, seat, self._is_broken), judge)

    def _publish(self) -> None:
        rdzv = self._rdzv
        self._loop.after(0.25, self._publish)
        if rdzv.job_state.is_running:
            rows = [[rank, *(random.random() for _ in StepStats._fields)] for rank in range(RANKS)]
            rdzv.publish_status("paces", {"attempt": rdzv.job_state.attempt, "ranks": rows})
            if rdzv.is_leader:
                rdzv.read_statuses("paces", lambda _: None)


class LauncherGroup:
    """The launchers of one process."""

    def __init__(self) -> None:
        self._launchers: dict[str, Launcher] = {}
        self._changed = threading.Condition()

    def add(self, names: Sequence[str], rendezvous: RendezvousSettings) -> None:
        self._launchers |= {name: Launcher(name, rendezvous, self._changed) for name in names}

    def kill_ranks(self, names: Sequence[str], attempt: int) -> None:
        for name in self._launchers.keys() & names:
            self._launchers[name].kill_a_rank(attempt)

    def unplug(self, name: str) -> None:
        if launcher := self._launchers.pop(name, None):
            launcher.is_plugged.clear()

    def wait_for(self, attempt: int, patience: float = PATIENCE) -> set[View | str | None]:
        """Return what the launchers make of this attempt: a view, why one has ended, or None if it is not there yet."""

        def fate(name: str, each: Launcher) -> View | str | None:
            is_seated = each.view is not None and each.view.attempt >= attempt
            return f"{name}: {each.ending}" if each.ending else each.view if is_seated else None

        with self._changed:
            self._changed.wait_for(lambda: all(fate(*each) for each in self._launchers.items()), patience)
            return {fate(*each) for each in self._launchers.items()}

    def take_counts(self) -> StoreCounts:
        """Return the counts since the last call."""
        tally = StoreCounts()
        for launcher in self._launchers.values():
            notes = launcher.notes[:]
            del launcher.notes[: len(notes)]
            for part, keys, size in notes:
                tally.update({(part, "calls"): int(keys > 0), (part, "keys"): keys, (part, "bytes"): size})
        return tally

    def rate(self, rendezvous: RendezvousSettings, unit: str, seconds: float) -> float:
        """Return how much of the unit the store serves this process in a second, in calls that suit that unit."""
        (connector := StoreConnector(rendezvous)).make("scale", time.sleep)
        keys = [f"rate/{unit}/{n}" for n in range(256 if unit == "keys" else 1)]
        value = b"x" * (2**18 if unit == "bytes" else 40)
        for key in keys:
            connector.store.put(key, value)

        def work(store: Store) -> float:
            began, calls = time.monotonic(), 0
            while (passed := time.monotonic() - began) < seconds:
                store.put(keys[0], value) if unit == "calls" and calls % 2 else store.wait(keys)
                calls += 1
            return calls / passed * (len(value) if unit == "bytes" else len(keys))

        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(work, [connector.store.another() for _ in range(4)]))


class Processes(BaseManager):
    pass


Processes.register("LauncherGroup", LauncherGroup)


@contextlib.contextmanager
def c10d_store() -> Iterator[RendezvousSettings]:
    server = c10d.serve_tcp_store(network.listen("127.0.0.1", 0))
    try:
        yield RendezvousSettings(1, 1, (("127.0.0.1", server.port),), is_host=False)
    finally:
        del server


@contextlib.contextmanager
def etcd_store() -> Iterator[RendezvousSettings]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, peer = one.getsockname()[1], f"http://127.0.0.1:{other.getsockname()[1]}"
    url = f"http://127.0.0.1:{port}"
    command = ["etcd", f"--listen-client-urls={url}", f"--advertise-client-urls={url}", f"--listen-peer-urls={peer}"]
    command += [f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
    with tempfile.TemporaryDirectory() as data, subprocess.Popen(command, cwd=data, stderr=subprocess.DEVNULL) as etcd:
        try:
            yield RendezvousSettings(1, 1, (("127.0.0.1", port),), backend="etcd", is_host=False)
        finally:
            etcd.kill()


@contextlib.contextmanager
def launcher_groups(processes: int, prepare: Callable[[], None] | None = None) -> Iterator[list[LauncherGroup]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed", MultiNodeHandler.__module__])
    with contextlib.ExitStack() as stack:
        managers = [Processes(ctx=context) for _ in range(processes)]
        for manager in managers:
            manager.start(prepare)
            stack.callback(manager.shutdown)
        yield [manager.LauncherGroup() for manager in managers]
