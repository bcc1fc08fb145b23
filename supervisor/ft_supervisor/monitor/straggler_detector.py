"""Finds ranks that hold the others up.

Each node publishes its ranks' step times. The leader compares them with `policy.stragglers`, and tells all nodes.
"""

import itertools
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from ft_supervisor.events import schema
from ft_supervisor.node.node import Node
from ft_supervisor.policy.stragglers import WINDOW, StepStats, Straggler, StragglerTracker, step_stats
from ft_supervisor.processes import linux
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol.slot import StepTiming, StepTimings

_STEPS_IN_WINDOW = 3 * WINDOW  # since only a third of the steps have their waits timed


class _NodeStepStats(msgspec.Struct):
    attempt: int
    ranks: list[tuple[int, StepStats]]


class _StragglerFinding(msgspec.Struct):
    """What the leader tells all nodes of a rank."""

    attempt: int
    rank: int
    node: str
    straggler: Straggler | None  # None once it keeps up again
    step: int | None = None
    is_replaced: bool = False


class StragglerDetector:
    def __init__(self, node: Node) -> None:
        self._rdzv, self._log, self._settings = node.rdzv, node.log, node.spec.settings
        self._tracker: StragglerTracker | None = None  # while an attempt runs
        self._recent: dict[StepTimings, _RecentSteps] = {}
        self._reported: set[int] = set()  # in this attempt
        self._replaced: set[int] = set()
        self._step: int | None = None
        self._is_publishing = self._is_cordoned = False
        node.rdzv.subscribe(_StragglerFinding, self._on_finding)

    def begin(self) -> None:
        self._tracker, self._reported = StragglerTracker(self._settings.straggler_threshold / 100), set()
        self._is_cordoned = False

    def end(self) -> None:
        self._tracker = None

    def check(self, trainers: Sequence[Rank], step: int | None) -> dict[int, StepStats]:
        """Return the step times by rank, less the ranks that have made too few steps, or whose waits cannot be seen."""
        ranks = {rank.probe.timings: rank for rank in trainers if rank.probe}
        self._recent = {timings: self._recent.get(timings) or _RecentSteps() for timings in ranks}
        stats = {r.number: each for timings, r in ranks.items() if (each := self._recent[timings].read(timings, r.pid))}
        if stats or self._is_publishing:
            self._rdzv.publish_status(_NodeStepStats(self._log.attempt, list(stats.items())))
        self._is_publishing, self._step = bool(stats), step
        if stats and self._rdzv.is_leader:
            self._rdzv.read_statuses(_NodeStepStats, self._compare)
        return stats

    def _compare(self, by_node: Mapping[str, _NodeStepStats]) -> None:
        if self._tracker is None:
            return
        attempt = self._log.attempt
        rows = [(node, *row) for node, each in by_node.items() if each.attempt == attempt for row in each.ranks]
        nodes = {rank: node for node, rank, _ in rows}
        found, recovered = self._tracker.update({rank: stats for _, rank, stats in rows}, time.monotonic())
        for each in found:
            # A rank that is slow on a spare too is slow for what it does, such as logging, and would use up all spares.
            is_replaced = self._settings.stragglers == "replace" and each.rank not in self._replaced
            self._rdzv.broadcast(_StragglerFinding(attempt, each.rank, nodes[each.rank], each, self._step, is_replaced))
        for rank in recovered:
            self._rdzv.broadcast(_StragglerFinding(attempt, rank, nodes[rank], None))

    def _on_finding(self, finding: _StragglerFinding) -> None:
        rank, node, found, is_echo = finding.rank, finding.node, finding.straggler, finding.node != self._log.node
        if finding.is_replaced:
            self._replaced.add(rank)
        if self._tracker is None or finding.attempt != self._log.attempt:
            return
        if found is None:
            self._reported.discard(rank)
            self._log.emit(schema.StragglerRecovered(rank, node, is_echo=is_echo))
        elif rank not in self._reported:  # else a new leader has found it again
            self._reported.add(rank)
            times = found.busy, found.others_busy, found.step_time
            self._log.emit(schema.Straggler(rank, *times, node, finding.step, is_echo=is_echo))
            if finding.is_replaced and not is_echo and not self._is_cordoned:
                self._is_cordoned = True  # once for all the ranks of a slow node
                self._rdzv.cordon(f"rank {rank} holds the others up")


@dataclass
class _RecentSteps:
    """The latest steps of one rank."""

    seen: int = 0
    last: StepTiming | None = None
    steps: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=WINDOW))  # duration and wait
    queueing: deque[tuple[int, float]] = field(default_factory=deque)  # a count of steps, and the time queued by then

    def read(self, timings: StepTimings, pid: int) -> StepStats | None:
        self.seen, fresh = timings.since(self.seen)
        if fresh:
            pairs = itertools.pairwise([self.last, *fresh] if self.last else fresh)
            self.steps += [(b.at - a.at, b.waited) for a, b in pairs if b.step == a.step + 1 and b.waited]
            self.last = fresh[-1]
            self.queueing.append((self.seen, linux.time_queued(pid)))
            while len(self.queueing) > 2 and self.queueing[1][0] <= self.seen - _STEPS_IN_WINDOW:
                self.queueing.popleft()
        if len(self.steps) < WINDOW:
            return None
        (first, before), (last, after) = self.queueing[0], self.queueing[-1]
        return step_stats(self.seen, self.steps, max(after - before, 0.0) / max(last - first, 1))
