"""Simulated launchers that speak the real rendezvous protocol, and count what they ask of the store.

Each launcher is a thread with the product's own rendezvous handler, event loop and policy. Only its 8 ranks are made
up: their reports carry a stack each, and their step times are published as in training. The store is a real one. The
rendezvous tests use them, and so does the `scale` benchmark.
"""

import contextlib
import math
import multiprocessing
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.managers import BaseManager
from typing import Any, NamedTuple

from ft_supervisor import network
from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.node.open_files import STORE_CONNECTIONS_PER_RANK
from ft_supervisor.policy.analysis import AnalysisRules, FaultAnalysis, NodeReport
from ft_supervisor.policy.assignment import JoinTimeouts, NodeReady, assign_ranks
from ft_supervisor.policy.attribution import Evidence
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.restarts import RestartBudget
from ft_supervisor.policy.samples import Collective, StackSample, ThreadStack
from ft_supervisor.policy.stragglers import StepStats
from ft_supervisor.policy.updates import PROTOCOL, AttemptResult, CollectEvidence, CreateJob, JobEnd, JobTerms, NodeDesc
from ft_supervisor.processes.loop import Loop
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.etcd import EtcdStore
from ft_supervisor.rendezvous.handler import NodeEvicted, RendezvousClosed
from ft_supervisor.rendezvous.multi_node import MultiNodeHandler
from ft_supervisor.rendezvous.store import Store, connect_tcp_store, serve_tcp_store

RANKS = 8
TIMEOUT = 120.0
RULES = AnalysisRules(RestartBudget(999))
STACK = tuple((f"/opt/venv/lib/python3.11/site-packages/torch/nn/layer{n}.py", 100 * n, "forward") for n in range(10))
SAMPLE = StackSample((ThreadStack("MainThread", STACK),), (Collective("nccl:", "0", 4000, ""),), 3999, has_torch=True)

StoreCounts = Counter[tuple[str, str]]  # by "rounds" or "keep-alives", and by unit


class CountingStore:
    """A store that counts what passes through it. While `is_plugged` is clear, every call hangs."""

    def __init__(self, store: Store, prefix: str, calls: list[tuple[str, int, int]], is_plugged: threading.Event):
        self._store, self._prefix, self._calls, self._is_plugged = store, prefix, calls, is_plugged

    def __getattr__(self, method: str) -> Callable[..., Any]:
        is_read = method in ("wait", "read_keep_alives", "read_statuses")
        is_direct = "status" in method and isinstance(self._store, EtcdStore)  # from launcher to launcher

        def size(values: Sequence[Any]) -> int:
            kept = [each for each in values if not (is_direct or callable(each))]
            return sum(len(each if isinstance(each, bytes) else codec.encode(each)) for each in kept)

        def call(key: Any, *value: Any) -> Any:
            self._is_plugged.wait()
            keys = key if is_read else [key]
            is_round = method != "has" and keys[0].removeprefix(self._prefix).startswith(("order/", "answer/"))
            part, sent = "rounds" if is_round else "keep-alives", sum(map(len, keys)) + size(value)
            if not (is_read or is_direct):  # a write counts before others can see it, and a read once it has ended
                self._calls.append((part, 1, sent))
            result = getattr(self._store, method)(key, *value)
            if is_read:
                self._calls.append((part, len(keys), sent + size(result)))
            elif method == "put_if_absent":
                self._calls.append((part, 0, len(result)))
            return result

        return call

    def new_connection(self) -> "CountingStore":
        return CountingStore(self._store.new_connection(), self._prefix, self._calls, self._is_plugged)


class View(NamedTuple):
    attempt: int
    restarts: int
    members: tuple[str, ...]


@dataclass
class StepStatus:
    attempt: int
    ranks: list[list[float]]


def report_of(node: str, group_rank: int, is_broken: bool) -> NodeReport:
    now = time.monotonic()
    ranks = [
        Evidence(group_rank * RANKS + n, 40_000 + n, None, step=500, stack_sample=SAMPLE, node=node)
        for n in range(RANKS)
    ]
    if is_broken:
        ranks[-1] = replace(ranks[-1], status=-9, stack_sample=None, ended_at=now)
    return NodeReport(ranks, "failed" if is_broken else "running", now, now, progressed=True, progress_at=now)


def analysis_cpu_seconds(nodes: int) -> float:
    """Return the CPU time that the leader takes to read all nodes' reports of a killed rank, and to find that rank."""
    job_state, now = (
        JobState(CreateJob(JobTerms(PROTOCOL, "", nodes, nodes), NodeDesc("0", "0", RANKS)), 1),
        time.monotonic(),
    )
    answers = [codec.encode(report_of(str(node), node, node == nodes - 1), now) for node in range(nodes)]
    began = time.thread_time()
    reports = {str(node): codec.decode(each, NodeReport, now) for node, each in enumerate(answers)}
    assert FaultAnalysis(job_state, reports, None, RULES, now).outcome().fault.culprit.rank == nodes * RANKS - 1
    return time.thread_time() - began


class Launcher:
    """Goes through the rounds as the product's job and monitor do."""

    def __init__(self, name: str, rendezvous: RendezvousSettings, changed: threading.Condition, connects: bool) -> None:
        """With `connects`, each rank holds real connections to the ranks' store, which a real launcher must host."""
        self.view: View | None = None  # of the last attempt that it was a member of
        self.exit_reason: str | None = None
        self.statuses: dict[str, StepStatus] = {}  # as it has last read them, if it is the leader
        self.calls: list[tuple[str, int, int]] = []
        self._connects = connects
        self.is_plugged = threading.Event()
        self.is_plugged.set()
        self._name, self._rendezvous, self._changed, self._is_broken = name, rendezvous, changed, False
        threading.Thread(target=self._run, name="ft-simulated", daemon=True).start()

    def kill_a_rank(self, attempt: int) -> None:
        def kill() -> None:
            self._is_broken = self._rdzv.job_state.is_running and self._rdzv.job_state.attempt == attempt

        self._loop.call_soon(kill)

    def _run(self) -> None:
        connector, self._loop = StoreConnector(self._rendezvous), Loop()
        try:
            connector.connect("scale", time.sleep)
            connector.store = CountingStore(connector.store, connector.prefix, self.calls, self.is_plugged)
            self._rdzv = MultiNodeHandler(self._name, RANKS, "default", connector, self._loop)
            try:
                end = self._take_part()
            finally:
                self._rdzv.close()
            self._show(exit_reason=f"exit {end.exit_code}: {end.summary}")
        except RendezvousClosed as error:
            self._show(exit_reason=f"exit {error.exit_code}: {error}")
        except NodeEvicted:
            self._show(exit_reason="the others took it for lost")
        except Exception as error:
            self._show(exit_reason=repr(error))
            raise

    def _show(self, **changes: object) -> None:
        with self._changed:
            vars(self).update(changes)
            self._changed.notify_all()

    def _take_part(self) -> JobEnd:
        rdzv, timeouts = self._rdzv, JoinTimeouts(math.inf, math.inf)
        rdzv.join()
        self._publish()
        while True:
            rdzv.wait_for_attempt_end()
            outcome = rdzv.run_round(
                NodeReady(29500), lambda answers: assign_ranks(rdzv.job_state, answers, timeouts, 0.0, 0.0)
            )
            if isinstance(outcome, JobEnd):
                return outcome
            job_state, self._is_broken = rdzv.job_state, False
            if job_state.is_running and (group_rank := job_state.group_rank_of(rdzv.this_node.id)) is not None:
                if self._connects:
                    address, count = job_state.members[0].address, RANKS * STORE_CONNECTIONS_PER_RANK
                    self._rank_stores = [connect_tcp_store(address, outcome.port) for _ in range(count)]
                self._show(
                    view=View(job_state.attempt, len(job_state.history), tuple(each.name for each in job_state.members))
                )
                self._watch(group_rank)

    def _watch(self, group_rank: int) -> None:
        rdzv, outcome = self._rdzv, None

        def decide(reports: Mapping[str, NodeReport]) -> Any:
            before = outcome if isinstance(outcome, CollectEvidence) else None
            return FaultAnalysis(rdzv.job_state, reports, before, RULES, rdzv.round_started_at).outcome()

        while not isinstance(outcome, AttemptResult):
            self._loop.until(lambda: rdzv.is_analysis_due or self._is_broken)
            if self._is_broken:
                rdzv.request_analysis("failure")
                self._loop.until(lambda: rdzv.is_analysis_due)
            outcome = rdzv.run_round(report_of(rdzv.this_node.id, group_rank, self._is_broken), decide)

    def _publish(self) -> None:
        rdzv = self._rdzv
        self._loop.after(0.25, self._publish)
        if rdzv.job_state.is_running:
            rows = [[rank, *(random.random() for _ in StepStats._fields)] for rank in range(RANKS)]
            rdzv.publish_status(StepStatus(rdzv.job_state.attempt, rows))
            if rdzv.is_leader:
                rdzv.read_statuses(StepStatus, lambda found: setattr(self, "statuses", found))


class LauncherGroup:
    """The launchers of one process."""

    def __init__(self) -> None:
        self._launchers: dict[str, Launcher] = {}
        self._changed = threading.Condition()

    def add(self, names: Sequence[str], rendezvous: RendezvousSettings, connects: bool = False) -> None:
        self._launchers |= {name: Launcher(name, rendezvous, self._changed, connects) for name in names}

    def stop(self, name: str) -> None:
        """Have this launcher stop the job, as a scheduler's warning does."""
        launcher = self._launchers[name]
        launcher._loop.call_soon(lambda: launcher._rdzv.request_stop(signal.SIGUSR1))

    def statuses(self) -> dict[str, StepStatus]:
        return {node: status for each in self._launchers.values() for node, status in each.statuses.items()}

    def kill_ranks(self, names: Sequence[str], attempt: int) -> None:
        for name in self._launchers.keys() & names:
            self._launchers[name].kill_a_rank(attempt)

    def unplug(self, name: str) -> None:
        if launcher := self._launchers.pop(name, None):
            launcher.is_plugged.clear()

    def wait_for(self, attempt: int, timeout: float = TIMEOUT) -> set[View | str | None]:
        """Return what the launchers make of this attempt: a view, why one has ended, or None if it is not there yet."""

        def state_of(name: str, each: Launcher) -> View | str | None:
            is_member = each.view is not None and each.view.attempt >= attempt
            return f"{name}: {each.exit_reason}" if each.exit_reason else each.view if is_member else None

        with self._changed:
            self._changed.wait_for(lambda: all(state_of(*each) for each in self._launchers.items()), timeout)
            return {state_of(*each) for each in self._launchers.items()}

    def take_counts(self) -> StoreCounts:
        """Return the counts since the last call."""
        counts = StoreCounts()
        for launcher in self._launchers.values():
            calls = launcher.calls[:]
            del launcher.calls[: len(calls)]
            for part, keys, size in calls:
                counts.update({(part, "calls"): int(keys > 0), (part, "keys"): keys, (part, "bytes"): size})
        return counts

    def rate(self, rendezvous: RendezvousSettings, unit: str, seconds: float) -> float:
        """Return how much of the unit the store serves this process in a second, in calls that suit that unit."""
        (connector := StoreConnector(rendezvous)).connect("scale", time.sleep)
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
            return sum(pool.map(work, [connector.store.new_connection() for _ in range(4)]))


class Processes(BaseManager):
    pass


Processes.register("LauncherGroup", LauncherGroup)


@contextlib.contextmanager
def c10d_store() -> Iterator[RendezvousSettings]:
    server = serve_tcp_store(network.listen("127.0.0.1", 0))
    try:
        yield RendezvousSettings(1, 1, (("127.0.0.1", server.port),), is_host=False)
    finally:
        del server


def on_etcd(endpoint: str, **settings: Any) -> RendezvousSettings:
    host, port = endpoint.split(":")
    return replace(RendezvousSettings(1, 1, ((host, int(port)),), backend="etcd", is_host=False), **settings)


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
